"""Leaves a report with every run, whether it published an engine or failed."""

import html
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from enginetune.api.catalog import Entry
from enginetune.api.engine import StoredEngine
from enginetune.api.errors import EnginetuneError, StoreUnreachableError
from enginetune.api.figures import DeviceInfo
from enginetune.api.messages import redact
from enginetune.api.protocol import Problem
from enginetune.api.units import timestamp
from enginetune.catalog.rules.admission import Arrival, decide
from enginetune.catalog.rules.listing import Listing
from enginetune.runtime.stored import catalog_spec
from enginetune.store.objects import Store
from enginetune.tuning.report.data import ReportData, installed_versions
from enginetune.tuning.report.find import JobPart, sealed
from enginetune.tuning.report.page import render
from enginetune.tuning.run import Run
from enginetune.tuning.search.trial import Trial

_STORE_SECONDS = 5

logger = logging.getLogger(__name__)


def engine_report(run: Run, record: StoredEngine, trials: list[Trial], current: Entry | None = None) -> str:
    """Returns an engine's report. It is one of the engine's files, so it foretells what the catalog will decide."""
    uri = run.store.uri_of(run.engine_prefix(record.name))
    target, versions = record.source.target, installed_versions()
    entry = Entry(
        name=record.name, created=record.created, spec=catalog_spec(record, uri, ""), reuse_key=record.reuse_key
    )
    listing = run.catalog.read(record.source.namespace) if run.catalog else Listing([current] if current else [])
    others = Listing([each for each in listing.entries if each.name != entry.name and not each.state.is_unknown])
    state = decide(others, Arrival(entry, run.job.spec.promotion, run.job.spec.model)).state
    data = ReportData(
        run.job, record.created, target, record.device, trials, record, uri, versions=versions, state=state
    )
    return _page(data)


@contextmanager
def failure_reported(run: Run, target: str | None) -> Iterator[None]:
    """Leaves a report if the block fails, and otherwise removes the report of an earlier failure."""
    try:
        yield
    except Exception as error:
        report_failure(run, target, error, None, [])
        raise
    clear_failure(run, target)


def report_failure(
    run: Run, target: str | None, error: Exception, device: DeviceInfo | None, trials: list[Trial]
) -> None:
    """Stores the report of a failed target, or of the model's preparation if `target` is None."""
    if isinstance(error, StoreUnreachableError):
        return
    reason, message = (error.reason, error) if isinstance(error, EnginetuneError) else ("InternalError", repr(error))
    problem, now = Problem(reason=reason, message=str(message)), timestamp()
    data = ReportData(run.job, now, target, device, trials, problem=problem, versions=installed_versions())
    key, content = _failure_key(run, target), sealed(_page(data).encode())
    if _briefly(run, lambda store: store.put(key, content)):
        logger.info("The report of this failure is %s.", run.store.uri_of(key))


def clear_failure(run: Run, target: str | None) -> None:
    _briefly(run, lambda store: store.delete(_failure_key(run, target)))


def _failure_key(run: Run, target: str | None) -> str:
    return JobPart(run.job.metadata.namespace, run.job.metadata.name, target).failure_key


def _page(data: ReportData) -> str:
    """A fault in the page must cost neither the engine nor the real error."""
    try:
        return render(data)
    except Exception:
        logger.exception("The report could not be drawn. This is a bug: please report it.")
        facts = data.engine or data.problem
        text = html.escape(redact(facts.to_json(indent=1))) if facts else ""
        return f'<!doctype html><meta charset="utf-8"><title>enginetune</title><pre>{text}</pre>'


def _briefly(run: Run, request: Callable[[Store], None]) -> bool:
    """True if the request succeeded in a few seconds. The run's own store would wait out an outage for minutes."""
    done = threading.Event()

    def attempt() -> None:
        try:
            request(Store(run.store.uri, retry_timeout=_STORE_SECONDS / 2))
            done.set()
        except Exception as error:
            logger.info("The report in the store could not be updated: %s", error)

    # A thread, because a server that accepts and then says nothing holds a request for a minute.
    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_STORE_SECONDS)
    return done.is_set()
