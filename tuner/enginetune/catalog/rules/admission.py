"""Decides whether an engine becomes current, and what its job's status says of that, on a laptop and in a cluster."""

from dataclasses import dataclass

from enginetune.api.base import fingerprint
from enginetune.api.catalog import Entry, PromotionState, Slot
from enginetune.api.engine import CheckResult, Comparison, EngineSource, Hold, ModelIdentity
from enginetune.api.identity import is_earlier, lineage_of, without_version
from enginetune.api.messages import spec_field
from enginetune.api.spec import ModelSource, Promotion, Target, TuningJobSpec
from enginetune.api.status import Best, TargetStatus, brief
from enginetune.catalog.rules.listing import Listing
from enginetune.catalog.rules.regression import by_records, not_compared, regression_note, why_unrelated
from enginetune.catalog.rules.succession import current_of, is_past, next_revision, retired_in, weights_key

_WHY_HELD = {
    None: "it has regressed",
    Hold.MANUAL: "the job leaves promotion to a person",
    Hold.PINNED: "the current engine was pinned",
    Hold.INCONCLUSIVE: "its regression check was inconclusive",
    Hold.NOT_COMPARED: "it was not compared with the current engine",
    Hold.UNCHECKED: "the accuracy of its weights has never been checked",
    Hold.SUPERSEDED: "the catalog has moved on from this version of the model, or from this job",
    Hold.ROLLED_BACK: "it was rolled back",
    Hold.NOT_ADMITTED: "the command that was adding or removing it has not finished",
    Hold.UNKNOWN: "its state is unknown",
    Hold.STATE_LOST: "its state was lost, and another engine was promoted",
}


@dataclass(frozen=True)
class Arrival:
    """An engine that a job or an import brings to the catalog. Its comparison is the one made while it was tuned."""

    entry: Entry
    promotion: Promotion = Promotion.AUTO
    source: ModelSource | None = None
    """The model of the job. An import has none."""


def decide(listing: Listing, outcome: Arrival) -> Entry:
    """Returns the engine's entry, with its state and the comparison that decided it. Repeating it changes nothing."""
    entry = outcome.entry.replace(lineage=lineage_of(outcome.source.uri)) if outcome.source else outcome.entry
    group = listing.of_slot(entry.slot)
    known = next((each for each in group if each.name == entry.name and each.state.is_admitted), None)
    others = [each for each in group if each.name != entry.name and each.state.is_admitted]
    if not known:
        state, found = _first_decision(others, entry, outcome)
        return entry.replace(state=state, spec=entry.spec.replace(comparison=found))
    # An engine that waits for a person is decided again, once its job stops asking for one.
    if outcome.promotion is Promotion.AUTO and known.state.held is Hold.MANUAL and is_waiting(group, known):
        state, _ = _first_decision(others, known.replace(reuse_key=None), Arrival(known))
        return known.replace(state=state.replace(retired=known.state.retired))
    return known


def decided_status(status: TargetStatus, entry: Entry, *, reused: bool) -> TargetStatus:
    """Returns a target's status with the catalog's decision on its engine, which `decide` has made."""
    found, notes = entry.spec.comparison, status.notes
    if reused:
        # What the regression check said then is still true only of an engine that is still held back.
        found = found if entry.held_back else None
        note = (
            f"Reused from the identical job {entry.spec.source.job}. Raise " + spec_field("rerun") + " to tune it again"
        )
        status, notes = status.replace(reused_from=entry.spec.source.job, comparison=None), [note]
    if found != (outdated := status.comparison):
        notes = [note for note in notes if not outdated or [note] != brief([regression_note(outdated)])]
        notes = [regression_note(found), *notes] if found else notes
    best = Best.of(entry.name, entry.spec)
    return status.replace(best=best, comparison=found, held=entry.state.held, notes=brief(notes))


def name_conflict(entries: list[Entry], maker: EngineSource, source: ModelSource, model: ModelIdentity) -> str | None:
    """Returns why a name that was taken from a URI may be the wrong one, if it may. The job must then give a name."""
    if source.name:
        return None
    ours = [entry for entry in entries if entry.slot.namespace == maker.namespace and entry.state.is_admitted]
    if namesakes := [entry for entry in ours if entry.slot.model == model.name]:
        if any(_is_same_model(entry, maker, source, model) for entry in namesakes):
            return None
        job = namesakes[-1].spec.source.job
        found = f"The catalog has a model named {model.name} from another place, tuned by the job {job}. Set "
        choice = f" to {model.name} if this is a new version of that model, or else to a name of its own."
        return found + spec_field("model.name") + choice
    # On the Hub, a repository's name is its identity, even with a version in it.
    family = None if source.uri.startswith("hf://") else without_version(model.name)
    if kin := [
        entry.slot.model
        for entry in ours
        if family and (without_version(entry.slot.model) or entry.slot.model) == family
    ]:
        found = f"{model.name} may be a new version of the catalog's model {kin[-1]}. Set "
        choice = f" to {kin[-1]} to check it against that model and replace it, or to {model.name} to keep them apart."
        return found + spec_field("model.name") + choice
    return None


def is_waiting(entries: list[Entry], entry: Entry) -> bool:
    """True if the engine has passed against the one that is still current, and lacks only a person's word."""
    current, found = current_of(entries, entry.slot), entry.spec.comparison
    has_passed = not current or bool(found and found.against == current.name)
    return has_passed and entry.state.held in (Hold.MANUAL, Hold.PINNED)


def why_held(state: PromotionState) -> str:
    return _WHY_HELD[state.held]


def hold_note(name: str, state: PromotionState) -> str:
    return f"Held back, as {why_held(state)}. To make it current: enginetune catalog promote {name}"


def reuse_key(spec: TuningJobSpec, target: Target, *context: object, job: str = "") -> str:
    """Returns a key that is equal for jobs that ask the same of the search.

    `context` stands for the model, its inputs and the runtimes. A rerun belongs to one job, and happens once however
    often that job is applied.
    """
    asked = (spec.objective, spec.accuracy, spec.search, spec.refit, spec.budget)
    own = [*([spec.model.version] if spec.model.version else []), *([job, spec.rerun] if spec.rerun else [])]
    return fingerprint(*asked, target.replace(workers=1), *context, *own)


def reusable(group: list[Entry], slot: Slot, key: str) -> list[Entry]:
    """Returns what identical jobs have published, the best first. Another namespace's figures are only its word."""
    same = [entry for entry in group if entry.slot == slot and entry.reuse_key == key]
    return sorted(same, key=lambda e: (not e.held_back, e.state.revision, e.created, e.name), reverse=True)


def _first_decision(others: list[Entry], entry: Entry, outcome: Arrival) -> tuple[PromotionState, Comparison | None]:
    engine, current = entry.spec, current_of(others, entry.slot)
    found = engine.comparison if current else None
    if current and outcome.source and name_conflict(others, engine.source, outcome.source, engine.model):
        found = not_compared(current.name, engine, "it came from another place while this one was tuned")
    elif current and (not found or found.against != current.name):
        if why := why_unrelated(current.spec, engine):
            found = not_compared(current.name, engine, why)
        else:
            found = by_records(current.name, current.spec, engine, "it became current while this one was tuned")
    regressed = bool(found and found.regressed)
    if current and _is_superseded(others, current, entry):
        return PromotionState(regressed=regressed, held=Hold.SUPERSEDED), found
    if regressed:
        return PromotionState(regressed=True), found
    # Labelled samples can vouch for weights that were never held against their original.
    if not engine.accuracy and not (found and found.task and found.task.vouches):
        return PromotionState(held=Hold.UNCHECKED), found
    if found and found.result is not CheckResult.PASSED:
        return PromotionState(held=Hold(found.result.value)), found
    if outcome.promotion is Promotion.MANUAL:
        return PromotionState(held=Hold.MANUAL), found
    if current and current.state.pinned:
        return PromotionState(held=Hold.PINNED), found
    return PromotionState(revision=next_revision(others, entry.slot)), found


def _is_superseded(others: list[Entry], current: Entry, entry: Entry) -> bool:
    """True for an old job that was applied again, or restored. However well it does, it must not undo a release."""
    retired, key, model = retired_in(others), entry.reuse_key, entry.spec.model
    if key and key != current.reuse_key and (key in retired or any(each.reuse_key == key for each in others)):
        return True
    if model.digest == current.spec.model.digest:
        return False
    return (
        is_earlier(model.version, current.spec.model.version)
        or weights_key(entry.spec) in retired
        or any(is_past(each, current) for each in others if each.spec.model.digest == model.digest)
    )


def _is_same_model(entry: Entry, maker: EngineSource, source: ModelSource, model: ModelIdentity) -> bool:
    if entry.spec.model.digest == model.digest:
        return True
    if entry.lineage:
        return entry.lineage == lineage_of(source.uri)
    # The entry was imported, or stored without a lineage. Its job's name and its version are all that tells.
    return entry.spec.source.job == maker.job or bool(entry.spec.model.version and model.version)
