"""The settings of a server."""

from dataclasses import dataclass

DEFAULT_MAX_QUEUE = 256
DEFAULT_MAX_ROWS = 1024


@dataclass(frozen=True)
class ServerSettings:
    """The settings of a server: where it listens, what it accepts, and how it batches."""

    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    name: str | None = None
    """The model's name in requests. By default that of the tuned model."""
    batching: bool = True
    batch_delay_seconds: float = 0
    """How long a batch that is not full may wait for more requests."""
    max_queue: int | None = None
    """The most requests that are accepted and not yet answered. By default enough for the engine's batches."""
    max_request_bytes: int = 64 * 2**20
    max_rows: int | None = None
    """The most rows in one request, which bounds its answer. By default at least the engine's batch size."""
    poll_seconds: float | None = None
    """The time between two looks for another engine. Without it the first engine stays."""
    drain_seconds: float = 25
