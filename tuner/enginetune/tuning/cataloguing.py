"""On one machine, does for a target what the operator does in a cluster: it reuses an engine, or admits a new one."""

from contextlib import AbstractContextManager

import filelock

from enginetune.api.catalog import Entry, Slot
from enginetune.api.engine import EngineSource, ModelIdentity
from enginetune.api.errors import EngineNotFoundError, InvalidSpecError
from enginetune.api.spec import Target
from enginetune.api.status import ModelStatus, TargetOutcome, TargetStatus
from enginetune.catalog.files import is_whole, prefix_of
from enginetune.catalog.rules.admission import (
    Arrival,
    decide,
    decided_status,
    hold_note,
    name_conflict,
    reusable,
    reuse_key,
)
from enginetune.catalog.rules.succession import current_of
from enginetune.device.discover import describe
from enginetune.store import layout
from enginetune.tuning.publish import published
from enginetune.tuning.run import Run
from enginetune.tuning.search.observer import Observer
from enginetune.tuning.search.space_builder import runtime_versions
from enginetune.tuning.target import tune_target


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
        outcome = _reused(run, reusable(group, slot, key))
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


def _reused(run: Run, candidates: list[Entry]) -> TargetOutcome | None:
    whole = (entry for entry in candidates if is_whole(run.store, prefix_of(entry), entry.spec.digest))
    return next((published(run, entry.name) for entry in whole), None)


def _not_current(entry: Entry, current: Entry | None) -> list[str]:
    if entry.held_back:
        return [hold_note(entry.name, entry.state)]
    if not current or current.name == entry.name:
        return []
    return [f"The current engine stays {current.name}. To replace it: enginetune catalog promote {entry.name}"]
