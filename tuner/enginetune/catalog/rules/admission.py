"""Decides what a job's engine does to the catalog: whether an earlier one is reused, and whether it becomes current."""

from enginetune.api.base import fingerprint
from enginetune.api.catalog import Entry, PromotionState, Slot
from enginetune.api.engine import CheckResult, Comparison, EngineSpec, Hold
from enginetune.api.identity import is_earlier
from enginetune.api.messages import spec_field
from enginetune.api.spec import Target, TuningJobSpec
from enginetune.catalog.rules.regression import by_records, not_compared, why_unrelated
from enginetune.catalog.rules.succession import current_of, is_past, next_revision, retired_in, weights_key

_WHY_HELD = {
    None: "it has regressed",
    Hold.MANUAL: "the job leaves promotion to a person",
    Hold.PINNED: "the current engine was pinned",
    Hold.INCONCLUSIVE: "its regression check was inconclusive",
    Hold.NOT_COMPARED: "it was not compared with the current engine",
    Hold.SUPERSEDED: "the catalog has moved on from this version of the model, or from this job",
    Hold.ROLLED_BACK: "it was rolled back",
}


def admission(
    entries: list[Entry], engine: EngineSpec, found: Comparison | None, *, promote: bool = True, work: str | None = None
) -> tuple[PromotionState, Comparison | None]:
    """The promotion state of a new engine, and the comparison that decides it. `found` is the one made while tuning."""
    slot = Slot(engine.source.namespace, engine.model.name, engine.source.target)
    current = current_of(entries, slot)
    if not current:
        found = None
    elif not found or found.against != current.name:
        if why := why_unrelated(current.spec, engine):
            found = not_compared(current.name, engine, why)
        else:
            found = by_records(current.name, current.spec, engine, "it became current while this one was tuned")

    if current and _is_superseded([entry for entry in entries if entry.slot == slot], current, engine, work):
        return PromotionState(regressed=bool(found and found.regressed), held=Hold.SUPERSEDED), found
    if found and found.regressed:
        return PromotionState(regressed=True), found
    if found and found.result is not CheckResult.PASSED:
        return PromotionState(held=Hold(found.result.value)), found
    if not promote:
        return PromotionState(held=Hold.MANUAL), found
    if current and current.standing.pinned:
        return PromotionState(held=Hold.PINNED), found
    return PromotionState(revision=next_revision(entries, slot)), found


def readmission(entries: list[Entry], twin: Entry, *, promote: bool = True) -> PromotionState | None:
    """The new state of a reused engine. Only one that waits for a person gets one, once its job stops asking so."""
    if not (promote and twin.standing.held is Hold.MANUAL and is_waiting(entries, twin)):
        return None
    others = [entry for entry in entries if entry.name != twin.name]
    standing, _ = admission(others, twin.spec, twin.spec.comparison)
    return standing.replace(retired=twin.standing.retired)


def is_waiting(entries: list[Entry], entry: Entry) -> bool:
    """Whether it has passed against the engine that is still current, and lacks only a person's word."""
    current, found = current_of(entries, entry.slot), entry.spec.comparison
    has_passed = not current or bool(found and found.against == current.name)
    return has_passed and entry.standing.held in (Hold.MANUAL, Hold.PINNED)


def why_held(standing: PromotionState) -> str:
    return _WHY_HELD[standing.held]


def hold_note(name: str, standing: PromotionState) -> str:
    return f"Held back, as {why_held(standing)}. To make it current: enginetune catalog promote {name}"


def reuse_note(job: str) -> str:
    return f"Reused from the identical job {job}. Raise " + spec_field("rerun") + " to tune it again"


def work_key(spec: TuningJobSpec, target: Target, *context: object, job: str = "") -> str:
    """Equal for jobs that ask the same of the search. `context` stands for the model, its inputs and the runtimes.

    A rerun is that one job's own wish, which is met once however often the job is applied.
    """
    asked = (spec.objective, spec.accuracy, spec.search, spec.refit, spec.budget)
    own = [*([spec.model.version] if spec.model.version else []), *([job, spec.rerun] if spec.rerun else [])]
    return fingerprint(*asked, target.replace(workers=1), *context, *own)


def _is_superseded(group: list[Entry], current: Entry, engine: EngineSpec, work: str | None) -> bool:
    """Old jobs are applied again, or restored. However well one does, it must not undo a release."""
    retired = retired_in(group)
    if work and work != current.work and (work in retired or any(entry.work == work for entry in group)):
        return True
    if engine.model.digest == current.spec.model.digest:
        return False
    return (
        is_earlier(engine.model.version, current.spec.model.version)
        or weights_key(engine) in retired
        or any(is_past(entry, current) for entry in group if entry.spec.model.digest == engine.model.digest)
    )
