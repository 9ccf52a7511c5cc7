"""On one machine, does for a target what the operator does in a cluster: reuse, and the gate's decision."""

from enginetune.api.catalog import Entry, Slot, current_of, reusable
from enginetune.api.gate import gate_note, readmission, work_key
from enginetune.api.spec import Target
from enginetune.api.status import ModelStatus, TargetStatus
from enginetune.catalog.stored import StoreCatalog
from enginetune.device.discover import describe
from enginetune.pipeline.observer import Observer
from enginetune.pipeline.prepare import prepared_identity
from enginetune.pipeline.publish import published
from enginetune.pipeline.run import Run
from enginetune.pipeline.target import tune_target
from enginetune.search.offers import runtime_versions


def tune_or_reuse(run: Run, target: Target, model: ModelStatus, observer: Observer) -> TargetStatus:
    catalog, metadata = StoreCatalog(run.store), run.job.metadata
    slot, device = Slot(metadata.namespace, model.name or "", target.name), describe(target.device)
    work = work_key(run.job.spec, target, prepared_identity(run), device, runtime_versions(device))
    entries = [entry for entry in catalog.entries(slot.namespace) if catalog.manages(entry)]

    twin = reusable(entries, slot, work)
    if twin and (standing := readmission(entries, twin)):
        catalog.change([(twin, standing)])
    outcome = published(run, twin.name) if twin else None
    outcome = outcome or tune_target(run, target, observer=observer, current=current_of(entries, slot), work=work)
    assert outcome, "worker 0 always has an outcome"
    assert outcome.status.best
    entry, late_comparison = catalog.admit(slot.namespace, outcome.status.best.engine)

    notes = []
    if (job := entry.spec.source.job) != metadata.name:
        notes.append(f"Reused from the identical job {job}. Set spec.rerun to tune it again")
    if late_comparison:
        notes.append(gate_note(late_comparison))
    notes += _not_current(entry, current_of(catalog.entries(slot.namespace), slot))
    return outcome.status.replace(notes=[*notes, *outcome.status.notes])


def _not_current(entry: Entry, current: Entry | None) -> list[str]:
    if not current or current.name == entry.name:
        return []
    pinned = ", which is pinned" if current.standing.pinned else ""
    return [f"The current engine stays {current.name}{pinned}. To replace it: enginetune catalog promote {entry.name}"]
