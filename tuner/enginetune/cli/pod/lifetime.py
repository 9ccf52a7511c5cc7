"""Reads a pod's request, runs its stage, and leaves its termination message however that ends."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from pydantic import ValidationError

from enginetune import logs
from enginetune.api.errors import (
    BadInputError,
    EnginetuneError,
    InvalidSpecError,
    MissingDependencyError,
    StoreUnreachableError,
)
from enginetune.api.protocol import MAX_REPORT_BYTES, REQUEST_VARIABLE, Problem, Report, Request
from enginetune.cli.pod.progress import PodState, serving

_TERMINATED = 128 + signal.SIGTERM
_PROBE_SECONDS = 3

log = logging.getLogger(__name__)


def run_in_pod(stage: Callable[[Request, PodState], Report], report_file: Path, address: str, port: int) -> int:
    """Runs a stage with the pod's request, writes its report, and returns the exit status."""
    logs.for_pod()
    signal.signal(signal.SIGTERM, _leave)
    state, limit = PodState("", None), MAX_REPORT_BYTES
    try:
        request = _read_request()
        job, worker = request.job.metadata, worker_number() if request.target else None
        logs.for_pod(namespace=job.namespace, job=job.name, target=request.target, worker=worker)
        state, limit = PodState(job.name, request.target), request.report_bytes
        with serving(state, address, port), _watching_store(request.store, state):
            report, status = stage(request, state), 0
    except (KeyboardInterrupt, SystemExit):
        log.info("Stopped. Finished trials are in the store.")
        problem = Problem.of("Interrupted", "The pod was told to stop.")
        report, status = Report(target=state.target, problem=problem), _TERMINATED
    except EnginetuneError as error:
        log.error("%s: %s", error.reason, error, extra={"reason": error.reason})
        report = Report(target=state.target, problem=Problem.from_error(error))
        # Another pod would have the same image.
        status = BadInputError.exit_status if isinstance(error, MissingDependencyError) else error.exit_status
    except Exception as error:
        log.exception("The tuner has a bug.")
        problem = Problem.of("InternalError", f"{error!r}. This is a bug: please report it with the pod's log.")
        report, status = Report(target=state.target, problem=problem), 1
    # The stage is over, and a late signal must not cut its report short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    report_file.write_text(report.encode(limit), encoding="utf-8")
    return status


def worker_number() -> int:
    return int(os.environ.get("JOB_COMPLETION_INDEX", "0"))


def _leave(*_: object) -> NoReturn:
    # Unwinding stops the child process and marks the trial in flight. A second signal must not interrupt that.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit(_TERMINATED)


def _read_request() -> Request:
    if REQUEST_VARIABLE not in os.environ:
        raise InvalidSpecError(f"{REQUEST_VARIABLE} is not set. Outside the operator's pods, use `enginetune tune`.")
    try:
        return Request.model_validate_json(os.environ[REQUEST_VARIABLE])
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise InvalidSpecError(
            f"This tuner does not understand the operator's request ({field}). Use an image of the operator's version."
        ) from None


@contextmanager
def _watching_store(uri: str, state: PodState) -> Iterator[None]:
    """Reports an outage of the store within seconds, since the stage itself waits for minutes in silence."""
    from enginetune.store import layout
    from enginetune.store.objects import Store

    store, done = Store(uri, retry_timeout=_PROBE_SECONDS), threading.Event()

    def watch() -> None:
        while not done.is_set():
            # Any other error reaches the stage too, which reports it.
            with suppress(EnginetuneError):
                try:
                    store.get(layout.PROBE(name="reachable"))
                except StoreUnreachableError as error:
                    state.metrics.store_errors.inc()
                    # Kept as first seen: the wording varies with each attempt, and each change is a status write.
                    state.problem = state.problem or Problem.from_error(error)
                else:
                    state.problem = None
            done.wait(_PROBE_SECONDS)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
