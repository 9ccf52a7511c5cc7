"""On one machine, does for a target what the operator does in a cluster: reuse, and the regression check's decision."""

from contextlib import AbstractContextManager

import filelock

from enginetune.api.catalog import Entry, Slot
from enginetune.api.spec import Promotion, Target
from enginetune.api.status import ModelStatus, TargetOutcome, TargetStatus, brief
from enginetune.catalog.files import is_whole
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.rules.admission import hold_note, readmission, reuse_note, work_key
from enginetune.catalog.rules.regression import regression_note
from enginetune.catalog.rules.succession import current_of, reusable
from enginetune.device.discover import describe
from enginetune.tuning.observer import Observer
from enginetune.tuning.publish import published
from enginetune.tuning.run import Run
from enginetune.tuning.search.space_builder import runtime_versions
from enginetune.tuning.target import tune_target


def tune_or_reuse(run: Run, target: Target, model: ModelStatus, observer: Observer) -> TargetStatus:
    catalog, metadata, spec = StoreCatalog(run.store), run.job.metadata, run.job.spec
    slot, device = Slot(metadata.namespace, model.name or "", target.name), describe(target.device)
    versions = runtime_versions(device, spec.search.backends)
    work = work_key(spec, target, model.digest, model.inputs_digest, device, versions, job=metadata.name)
    promote = spec.promotion is Promotion.AUTO

    with _turn_for(run, work, observer):
        entries = catalog.managed(slot.namespace)
        outcome = _reused(run, [e for e in entries if e.spec.model.digest == model.digest], slot, work)
        outcome = outcome or tune_target(run, target, observer=observer, current=current_of(entries, slot), work=work)
        assert outcome, "worker 0 always has an outcome"
        assert outcome.status.best
        entry, late_comparison = catalog.admit(slot.namespace, outcome.status.best.engine, promote=promote)
        with catalog.locked():
            if standing := readmission(catalog.managed(slot.namespace), entry, promote=promote):
                catalog.change([(entry, standing)])
                entry = entry.replace(standing=standing)

    status = outcome.status.replace(held=entry.standing.held)
    if (job := entry.spec.source.job) != metadata.name:
        # What the regression check said then is still true only of an engine that is still held back.
        comparison = status.comparison if entry.held_back else None
        status = status.replace(reused_from=job, comparison=comparison, notes=[reuse_note(job)])
    if late_comparison:
        outdated = brief([regression_note(status.comparison)]) if status.comparison else []
        notes = [regression_note(late_comparison), *(note for note in status.notes if note not in outdated)]
        status = status.replace(comparison=late_comparison, notes=notes)
    current = current_of(catalog.managed(slot.namespace), slot)
    return status.replace(notes=[*_not_current(entry, current), *status.notes])


def _turn_for(run: Run, work: str, observer: Observer) -> AbstractContextManager[object]:
    """Of two identical jobs at once, the second waits and then reuses the first one's engine."""
    lock = filelock.FileLock(run.scratch.with_name(f"{run.job.metadata.namespace}.{work}.work.lock"))
    try:
        return lock.acquire(timeout=0)
    except filelock.Timeout:
        observer.stage("Waiting for an identical job")
        return lock.acquire()


def _reused(run: Run, entries: list[Entry], slot: Slot, work: str) -> TargetOutcome | None:
    found = reusable((entry for entry in entries if entry.work == work and is_whole(run.store, entry)), slot, work)
    return published(run, found.name) if found else None


def _not_current(entry: Entry, current: Entry | None) -> list[str]:
    if entry.held_back:
        return [hold_note(entry.name, entry.standing)]
    if not current or current.name == entry.name:
        return []
    return [f"The current engine stays {current.name}. To replace it: enginetune catalog promote {entry.name}"]
