"""Writes a job's trials as a journal file that Optuna and optuna-dashboard open."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from enginetune.api.catalog import Entry
from enginetune.api.errors import BadInputError
from enginetune.backends.registry import backend, backend_names
from enginetune.catalog.base import CatalogBackend
from enginetune.catalog.locate import origin_of
from enginetune.runtime.stored import TRIALS_FILE
from enginetune.store import layout
from enginetune.tuning.search.params import frozen
from enginetune.tuning.search.space import BACKEND, BATCH, CONCURRENCY, PRECISION
from enginetune.tuning.search.study import last_run
from enginetune.tuning.search.trial import Trial


@dataclass(frozen=True)
class Recorded:
    """The trials of one run of one target."""

    name: str
    """The name of the engine that the run has published, or was to publish."""
    namespace: str
    ended: datetime
    trials: list[Trial]


def export_studies(catalog: CatalogBackend, job: str, namespace: str | None, file: Path) -> list[Recorded]:
    """Writes one study for each engine of the job, and one for each search that is still going on or has failed."""
    entries = (listing := catalog.read(namespace)).entries
    own = [entry for entry in entries if job in (entry.spec.source.job, entry.name)]
    # A study that was carried over leaves an earlier copy of its run behind.
    unpublished = sorted(_unpublished(catalog, job, namespace, own), key=lambda run: run.ended)
    runs = {run.name: run for run in [*unpublished, *_published(catalog, own)]}
    if not runs:
        raise listing.not_found("job with trials", job, [entry.spec.source.job for entry in entries])
    if len(namespaces := sorted({run.namespace for run in runs.values()})) > 1:
        raise BadInputError(f"There is a job named {job} in {' and '.join(namespaces)}. Choose one with --namespace.")
    try:
        with tempfile.TemporaryDirectory(dir=file.parent) as drafts:
            storage = JournalStorage(JournalFileBackend(str(draft := Path(drafts, "journal"))))
            for run in runs.values():
                _write(optuna.create_study(storage=storage, study_name=run.name, direction="minimize"), run)
            draft.replace(file)
    except OSError as error:
        raise BadInputError(f"Cannot write {file}: {error.strerror}. Name another file.") from None
    return list(runs.values())


def _published(catalog: CatalogBackend, entries: list[Entry]) -> Iterator[Recorded]:
    for entry in entries:
        with origin_of(catalog, entry) as origin:
            record, _ = origin.read(entry.spec.digest)
            content = origin.read_file(record, TRIALS_FILE) if TRIALS_FILE in record.files else b""
        if trials := [Trial.model_validate_json(line) for line in content.splitlines()]:
            yield Recorded(entry.name, entry.spec.source.namespace, datetime.fromisoformat(entry.created), trials)


def _unpublished(catalog: CatalogBackend, job: str, namespace: str | None, entries: list[Entry]) -> Iterator[Recorded]:
    roots = [split[0] for entry in entries if (split := layout.ENGINE.split(entry.spec.uri))]
    for root in dict.fromkeys([*roots, *catalog.stores(namespace)]):
        with catalog.connect(root) as store:
            keys = sorted(store.sizes(layout.JOURNAL_ENTRY.listing(namespace=namespace, job=job)))
            studies = {
                layout.STUDY(**parts): parts["namespace"]
                for parts in map(layout.JOURNAL_ENTRY.parse, keys)
                if parts and parts["job"] == job
            }
            for prefix, owner in studies.items():
                if found := last_run(store, prefix):
                    yield Recorded(found[0], owner, *found[1:])


def _write(study: optuna.Study, run: Recorded) -> None:
    """Adds a run's trials to a study. Only what varied is a param, and its choices are the values that were tried."""
    defaults = {
        f"{trial.candidate.backend}.{name}": _default(trial, name)
        for trial in run.trials
        for name in trial.candidate.options
    }
    points = [_point(trial, defaults) for trial in run.trials]
    axes = dict.fromkeys(axis for point in points for axis in point)
    choices = {axis: tuple(dict.fromkeys(point[axis] for point in points if axis in point)) for axis in axes}
    started = run.ended - timedelta(seconds=max(trial.clock for trial in run.trials))
    study.set_user_attr("value", "milliseconds a call for latency, or milliseconds a sample for throughput")
    for trial, point in zip(run.trials, points, strict=True):
        result = frozen(
            trial, {axis: value for axis, value in point.items() if len(choices[axis]) > 1}, choices, started
        )
        result.user_attrs = {"trial": trial.number, "candidate": str(trial.candidate), "outcome": trial.outcome.value}
        result.user_attrs |= {"reason": trial.reason} if trial.reason else {}
        if figures := trial.evaluation:
            result.user_attrs |= {
                "p50 ms": figures.timing.latency_ms.p50,
                "p99 ms": figures.timing.latency_ms.p99,
                "samples a second": figures.timing.throughput,
                "memory bytes": figures.memory_bytes,
            }
        study.add_trial(result)


def _default(trial: Trial, name: str) -> str:
    known = backend(trial.candidate.backend).options if trial.candidate.backend in backend_names() else {}
    return known[name].default if name in known else "default"


def _point(trial: Trial, defaults: dict[str, str]) -> dict[str, str]:
    own = trial.candidate
    basics = {BACKEND: own.backend, PRECISION: own.precision, BATCH: own.batch_size, CONCURRENCY: own.concurrency}
    unset = {axis: value for axis, value in defaults.items() if axis.startswith(f"{own.backend}.")}
    options = {f"{own.backend}.{name}": value for name, value in own.options.items()}
    return {axis: str(value) for axis, value in basics.items()} | unset | options
