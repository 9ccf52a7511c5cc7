"""Runs a whole job on this machine, with a folder as the store. It reuses and admits engines as the operator does."""

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import filelock

from enginetune.api.catalog import Entry, Slot
from enginetune.api.engine import EngineSource, ModelIdentity
from enginetune.api.errors import (
    BackendUnavailableError,
    BadInputError,
    DeviceUnavailableError,
    DiskFullError,
    EngineNotFoundError,
    EnginetuneError,
    InvalidSpecError,
)
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import DeviceKind, Target, TuningJob
from enginetune.api.status import Condition, ModelStatus, Phase, TargetOutcome, TargetStatus, TuningJobStatus, brief
from enginetune.api.units import timestamp
from enginetune.api.validation import suggestion
from enginetune.backends.registry import backend
from enginetune.catalog.files import is_whole, prefix_of
from enginetune.catalog.folder import StoreCatalog, job_scratch
from enginetune.catalog.locate import DEFAULT_OUTPUT
from enginetune.catalog.rules.admission import (
    Arrival,
    decide,
    decided_status,
    hold_note,
    name_conflict,
    reusable,
    reuse_key,
)
from enginetune.catalog.rules.regression import regressed_condition
from enginetune.catalog.rules.succession import current_of
from enginetune.device.discover import describe
from enginetune.store import layout
from enginetune.store.objects import Store
from enginetune.tuning.jobfile import read_jobs
from enginetune.tuning.prepare import prepare
from enginetune.tuning.publish import published
from enginetune.tuning.run import Run
from enginetune.tuning.search.space_builder import check_device, runtime_versions
from enginetune.tuning.search.trial import Observer
from enginetune.tuning.target import tune_target


def tune(
    job: TuningJob,
    *,
    output: str | os.PathLike[str] = DEFAULT_OUTPUT,
    target: str | None = None,
    observer: Observer | None = None,
) -> TuningJobStatus:
    """Tunes a job, and publishes each engine below `output`.

    Running it again with the same `output` resumes. Raises an EnginetuneError if no engine was published.
    """
    observer = observer or Observer()
    targets, skipped = _choose_targets(job, target)
    with open_run(job, Path(output)) as run:
        observer.stage("Preparing the model")
        started = time.monotonic()
        model = prepare(run, observer.stage)
        observer.stage(
            f"Prepared in {time.monotonic() - started:.0f} s. The budget of {job.spec.budget.time} starts now"
        )
        results, errors = [], []
        for chosen in targets:
            try:
                status = tune_or_reuse(run, chosen, model, observer)
                results.append(status.replace(notes=brief([*skipped, *status.notes])))
            except EnginetuneError as error:
                errors.append(error)
                results.append(
                    TargetStatus(name=chosen.name, phase=Phase.FAILED, reason=error.reason, message=str(error))
                )
    if len(errors) == len(targets):
        raise errors[0]
    return final_status(errors[0] if errors else None, model, results)


def read_job(path: Path, name: str | None = None) -> TuningJob:
    jobs = {job.metadata.name: job for job in read_jobs(path)}
    if name is None and len(jobs) > 1:
        raise InvalidSpecError(f"{path} holds several jobs: {', '.join(jobs)}. Choose one with --job.")
    if name is not None and name not in jobs:
        raise InvalidSpecError(f"{path} has no job named {name!r}; {suggestion(name, jobs)}")
    return jobs[name] if name else next(iter(jobs.values()))


def final_status(
    error: EnginetuneError | None, model: ModelStatus | None = None, targets: list[TargetStatus] | None = None
) -> TuningJobStatus:
    ready = Condition(
        type="Ready",
        status="False" if error else "True",
        reason=error.reason if error else "Succeeded",
        message=str(error or "Every target has published an engine."),
        last_transition_time=timestamp(),
    )
    phase = Phase.FAILED if error else Phase.SUCCEEDED
    conditions = filter(None, [ready, regressed_condition(targets or [], ready.last_transition_time)])
    return TuningJobStatus(phase=phase, conditions=list(conditions), model=model, targets=targets or [])


@contextmanager
def open_run(job: TuningJob, output: Path) -> Iterator[Run]:
    if "://" in str(output) or ":/" in str(output)[:6]:
        raise BadInputError(f"The output must be a folder on this machine, not {output}.")
    store = Store(str(output))
    assert store.folder
    # In the output folder, so that a model moves into the store without a copy, and the next run finds leftovers.
    scratch, lock = job_scratch(store.folder, job.metadata.namespace, job.metadata.name)
    try:
        with lock:
            shutil.rmtree(scratch, ignore_errors=True)
            try:
                yield Run(job, store, scratch, catalog=StoreCatalog(store))
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except filelock.Timeout:
        raise BadInputError(
            f"Another process is tuning {job.metadata.name} in {output}. Wait for it, or name another --output."
        ) from None
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise DiskFullError(f"The disk that holds {output} is full. Free some space and run again.") from None
        if isinstance(error, PermissionError) or error.errno == errno.EROFS:
            raise BadInputError(f"Cannot write {error.filename}: {error.strerror}. Name another --output.") from None
        raise


def _choose_targets(job: TuningJob, name: str | None) -> tuple[list[Target], list[str]]:
    """Returns one target for each kind of device that is here, and notes on the others."""
    targets = job.spec.targets or [Target(name="gpu"), Target(name="cpu", device=DeviceKind.CPU)]
    if name is not None:
        names = [target.name for target in targets]
        if name not in names:
            raise InvalidSpecError(f"The job has no target named {name!r}; {suggestion(name, names)}")
        targets = [targets[names.index(name)]]
    chosen: dict[DeviceKind, Target] = {}
    notes, errors = [], []
    for target in targets:
        try:
            check_device(describe(target.device), job.spec.search.backends)
        except (DeviceUnavailableError, BackendUnavailableError) as error:
            errors.append(error)
            if job.spec.targets or Path("/dev/nvidiactl").exists():
                notes.append(f"Target {target.name} skipped: " + str(error))
            continue
        if target.device in chosen:
            notes.append(f"Target {target.name} skipped: it would use the same device as {chosen[target.device].name}")
        chosen.setdefault(target.device, target)
    if not chosen:
        raise errors[0]
    return list(chosen.values())[: None if job.spec.targets else 1], notes


def tune_or_reuse(run: Run, target: Target, model: ModelStatus, observer: Observer) -> TargetStatus:
    catalog, metadata, spec = run.catalog, run.job.metadata, run.job.spec
    assert catalog
    slot, device = Slot(metadata.namespace, model.name or "", target.name), describe(target.device)
    versions = runtime_versions(device, spec.search.backends)
    key = reuse_key(spec, target, model.digest, model.inputs_digest, device, versions, job=metadata.name)
    maker = EngineSource(namespace=slot.namespace, job=metadata.name, target=target.name)
    identity = ModelIdentity(name=slot.model, version=model.version, digest=model.digest)

    with _turn_for(run, key, observer):
        listing = catalog.read(slot.namespace)
        group = listing.of_slot(slot)
        if conflict := name_conflict(listing.entries, maker, spec.model, identity):
            raise InvalidSpecError(conflict)
        outcome = _reused(run, reusable(group, slot, key), device)
        outcome = outcome or tune_target(run, target, observer=observer, current=current_of(group, slot), reuse_key=key)
        assert outcome, "worker 0 always has an outcome"
        assert outcome.status.best
        with catalog.locked():
            listing = catalog.read(slot.namespace)
            if not (stored := listing.named(name := outcome.status.best.engine)):
                raise EngineNotFoundError(f"The engine {name} was removed while the job ran. Run the job again.")
            entry = decide(listing, Arrival(stored, spec.promotion, spec.model))
            if entry != stored:
                catalog.add(entry)
            current = catalog.read(slot.namespace).current(slot)

    status = decided_status(outcome.status, entry, reused=entry.spec.source.job != metadata.name)
    return status.replace(notes=[*_not_current(entry, current), *status.notes])


def _turn_for(run: Run, key: str, observer: Observer) -> AbstractContextManager[object]:
    """Takes a lock, so that the second of two identical jobs waits and then reuses the first one's engine."""
    assert run.store.folder
    lock = filelock.FileLock(run.store.folder / layout.REUSE_LOCK(namespace=run.job.metadata.namespace, key=key))
    try:
        return lock.acquire(timeout=0)
    except filelock.Timeout:
        observer.stage("Waiting for an identical job")
        return lock.acquire()


def _reused(run: Run, candidates: list[Entry], device: DeviceInfo) -> TargetOutcome | None:
    # Two CPUs of one name can have different instructions.
    runnable = (entry for entry in candidates if not backend(entry.spec.backend).why_not_on(entry.spec, device))
    whole = (entry for entry in runnable if is_whole(run.store, prefix_of(entry), entry.spec.digest))
    return next((published(run, entry.name) for entry in whole), None)


def _not_current(entry: Entry, current: Entry | None) -> list[str]:
    if entry.held_back:
        return [hold_note(entry.name, entry.state)]
    if not current or current.name == entry.name:
        return []
    return [f"The current engine stays {current.name}. To replace it: enginetune catalog promote {entry.name}"]
