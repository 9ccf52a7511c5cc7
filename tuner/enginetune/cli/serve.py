"""`enginetune serve`, and the places where it finds engines."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich.text import Text

from enginetune import logs
from enginetune.api.errors import BadInputError, installed
from enginetune.api.units import format_bytes, to_bytes, to_seconds
from enginetune.catalog.leases import leased
from enginetune.catalog.locate import entry_at
from enginetune.cli.flags import flag, with_catalog
from enginetune.cli.help import add_command
from enginetune.cli.python.catalog import Catalog
from enginetune.cli.python.console import out
from enginetune.runtime.stored import RETRY_TIMEOUT_SECONDS, LocalEngine, Origin, fetch
from enginetune.serve.limits import COPIES_OF_A_REQUEST, DEFAULT_MAX_QUEUE, DEFAULT_MAX_ROWS
from enginetune.serve.source import ServedSource, ServerSettings, scratch_folder
from enginetune.store.connect import local_path
from enginetune.store.objects import Store

N = TypeVar("N", int, float)
_MAX_PORT = 65535
_LEAST_MEMORY = 2**20


def register(app: typer.Typer) -> None:
    add_command(app, serve, "serve resnet50", "serve resnet50 --follow --host 0.0.0.0", "serve ./engine --name resnet")


@with_catalog()
def serve(
    catalog: Catalog,
    engine_or_model: Annotated[
        str, typer.Argument(metavar="ENGINE|MODEL", help="An engine's name, folder or URI, or a model's name.")
    ],
    host: Annotated[str, flag("The address to listen on (default 127.0.0.1).", "ADDRESS")] = ServerSettings.host,
    http_port: Annotated[int, flag("For HTTP and /metrics (default 8000; 0: any).", "PORT")] = ServerSettings.http_port,
    grpc_port: Annotated[int, flag("For gRPC (default 8001; 0: any).", "PORT")] = ServerSettings.grpc_port,
    name: Annotated[str | None, flag("The model's name in requests (default: the tuned model's).", "TEXT")] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Swap in each engine that becomes current.")] = False,
    poll_interval: Annotated[str, flag("How often --follow looks (default 10s).", "DURATION")] = "10s",
    no_proof: Annotated[bool, typer.Option("--no-proof", help="Swap without first trying live calls.")] = False,
    no_batching: Annotated[bool, typer.Option("--no-batching", help="Run each request alone.")] = False,
    batch_delay: Annotated[str, flag("How long a batch may wait to fill (default 0s).", "DURATION")] = "0s",
    max_queue: Annotated[
        int | None, flag(f"The most waiting requests (default {DEFAULT_MAX_QUEUE}, more for a fast engine).", "N")
    ] = None,
    max_request_size: Annotated[
        str | None, flag("The largest request (default 64Mi, less in a small pod).", "SIZE")
    ] = None,
    max_rows: Annotated[
        int | None, flag(f"The most rows in a request (default {DEFAULT_MAX_ROWS}, or a larger batch size).", "N")
    ] = None,
    request_memory: Annotated[
        str | None, flag("For all requests and answers (default: a third of what is free, up to 1Gi).", "SIZE")
    ] = None,
    workers: Annotated[int | None, flag("Processes that parse and tokenize (default: by the cores).", "N")] = None,
    idle_timeout: Annotated[str, flag("How long an idle connection stays open (default 75s).", "DURATION")] = "75s",
    drain_timeout: Annotated[str, flag("How long requests get after SIGTERM (default 25s).", "DURATION")] = "25s",
    shutdown_delay: Annotated[str, flag("How long it still serves after SIGTERM (default 0s).", "DURATION")] = "0s",
    api_key_file: Annotated[Path | None, flag("Keys, one on each line, of which a request needs one.", "FILE")] = None,
    tls_cert: Annotated[Path | None, flag("A certificate chain in PEM, for TLS on both ports.", "FILE")] = None,
    tls_key: Annotated[Path | None, flag("The certificate's private key.", "FILE")] = None,
) -> None:
    """Serve an engine over HTTP and gRPC.

    It speaks the Open Inference Protocol of KServe and Triton, and has OpenAI's route for embeddings and vLLM's for
    reranking. It batches requests with the tuned settings.
    """
    for port_flag, port in (("--http-port", http_port), ("--grpc-port", grpc_port)):
        if not 0 <= port <= _MAX_PORT:
            raise BadInputError(f"{port_flag}: give a number from 0 to {_MAX_PORT}.")
    if name is not None and (name in ("", ".", "..") or "/" in name or not name.isprintable()):
        raise BadInputError(f"--name: {name!r} cannot be part of a URL's path. Give a name without a slash.")
    if (tls_cert is None) != (tls_key is None):
        raise BadInputError("--tls-cert and --tls-key: give both, or neither.")
    largest, memory = _size("--max-request-size", max_request_size), _size("--request-memory", request_memory)
    if memory and memory < (least := max(COPIES_OF_A_REQUEST * (largest or 0), _LEAST_MEMORY)):
        raise BadInputError(
            f"--request-memory: give at least {format_bytes(least)}. It must hold {COPIES_OF_A_REQUEST} copies of the "
            "largest request."
        )
    poll_seconds = _positive("--poll-interval", _parsed("--poll-interval", poll_interval, to_seconds))
    settings = ServerSettings(
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        name=name,
        batching=not no_batching,
        batch_delay_seconds=_parsed("--batch-delay", batch_delay, to_seconds),
        max_queue=None if max_queue is None else _positive("--max-queue", max_queue),
        max_request_bytes=largest,
        memory_bytes=memory,
        workers=None if workers is None else _positive("--workers", workers),
        max_rows=None if max_rows is None else _positive("--max-rows", max_rows),
        poll_seconds=poll_seconds if follow else None,
        proves=not no_proof,
        leaving_seconds=_parsed("--shutdown-delay", shutdown_delay, to_seconds),
        drain_seconds=_parsed("--drain-timeout", drain_timeout, to_seconds),
        idle_seconds=_positive("--idle-timeout", _parsed("--idle-timeout", idle_timeout, to_seconds)),
        key_file=api_key_file,
        tls_files=(tls_cert, tls_key) if tls_cert and tls_key else None,
    )
    run_server(source_of(engine_or_model, catalog, follow=follow), settings)


def run_server(source: ServedSource, settings: ServerSettings) -> None:
    with installed("enginetune serve", "enginetune[serve]"):
        from enginetune.serve import server

    logs.for_pod()
    logging.getLogger(Catalog.__module__).addFilter(_Once())
    server.serve(source, settings, lambda line: out.print(Text(line), soft_wrap=True))


def source_of(reference: str, catalog: Catalog, *, follow: bool) -> ServedSource:
    """Returns the source of the engine that a user names."""
    if catalog.is_location(reference):
        return LocationSource(reference, catalog)
    if follow and not (listing := catalog.read(reference)).matching(reference) and (entry := listing.named(reference)):
        raise BadInputError(f"--follow: the engine {reference} never changes. Name its model, {entry.slot.model}.")
    return CatalogSource(reference, catalog)


class CatalogSource:
    """A model's current engine in a catalog, or the engine of one name."""

    def __init__(self, engine_or_model: str, catalog: Catalog) -> None:
        self._choice = engine_or_model
        self._catalog = catalog

    def current(self) -> str:
        self._entry = self._catalog.choose(self._choice)
        return self._entry.spec.digest

    def is_asked_for(self) -> bool:
        return self._entry.state.is_pinned_by_hand

    @contextmanager
    def fetch(self, digest: str) -> Iterator[LocalEngine]:
        with self._catalog.lease(self._entry), _pulled(self._catalog, self._entry.name, digest) as engine:
            yield engine


class LocationSource:
    """The engine that is in a folder, or at a URI."""

    def __init__(self, uri: str, catalog: Catalog) -> None:
        self._uri = uri
        self._catalog = catalog

    def current(self) -> str:
        return entry_at(self._uri).spec.digest

    def is_asked_for(self) -> bool:
        return False

    @contextmanager
    def fetch(self, digest: str) -> Iterator[LocalEngine]:
        with (
            leased(
                Origin.at(self._uri).uri, lambda root: nullcontext(Store(root, retry_timeout=RETRY_TIMEOUT_SECONDS))
            ),
            nullcontext(fetch(self._uri, digest))
            if local_path(self._uri)
            else _pulled(self._catalog, self._uri, digest) as engine,
        ):
            yield engine


@contextmanager
def _pulled(catalog: Catalog, reference: str, digest: str) -> Iterator[LocalEngine]:
    """Downloads an engine past the cache of `enginetune.load`, which would keep every engine that was ever served."""
    with scratch_folder() as folder:
        pulled = catalog.pull(reference, folder)
        Origin.at(str(pulled.folder)).read(digest)  # Another engine may have taken its place since `current`.
        yield pulled


class _Once(logging.Filter):
    """Lets each message through once. A catalog repeats its warnings at every poll."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new


def _parsed(flag_name: str, text: str, parse: Callable[[str], N]) -> N:
    try:
        return parse(text)
    except (ValueError, OverflowError) as error:
        raise BadInputError(f"{flag_name}: {error}.") from None


def _size(flag_name: str, text: str | None) -> int | None:
    return None if text is None else _positive(flag_name, _parsed(flag_name, text, to_bytes))


def _positive(flag_name: str, value: N) -> N:
    if value <= 0:
        raise BadInputError(f"{flag_name}: give more than zero.")
    return value
