"""The messages between the operator and its servers.

A server has no API token. It reads a plan from a mounted ConfigMap, and reports over HTTP.
"""

from enginetune.api.base import Record
from enginetune.api.domain import ServedSizes
from enginetune.api.spec import Traffic

HTTP_PORT, GRPC_PORT = 8000, 8001
STATUS_PATH = "/status"
LEAVING_SECONDS = 5
"""How long a Service may still send requests to a pod that has been told to stop."""


class PlannedEngine(Record):
    """Where a server finds an engine."""

    uri: str
    digest: str


class ServingPlan(Record):
    """What the servers of one image are to run."""

    first: PlannedEngine
    """The engine that a server starts with, and goes back to."""
    next: PlannedEngine | None = None
    is_accepted: bool = False
    """True if the next engine need not prove itself on live calls."""


class Setback(Record):
    """The reason why a server has not switched to an engine."""

    is_refusal: bool
    """True if the engine did not prove itself. Otherwise it did not load, and is tried again."""
    message: str


class ServerReport(Record):
    """What a server runs, and the sizes of its calls. It holds nothing else of any request."""

    engine: str
    digest: str
    following: str
    """The digest of the engine that its source last named."""
    setback: Setback | None = None
    calls: list[Traffic] = []
    """The calls since it started. Each share is a number of calls."""
    tuned_for: list[Traffic] = []
    sizes: dict[str, ServedSizes] = {}
