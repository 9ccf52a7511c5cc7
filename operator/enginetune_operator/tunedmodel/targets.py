"""Brings each target of a TunedModel to what its spec asks for, and says how far that is."""

from dataclasses import dataclass, field, replace

from enginetune.api import labels
from enginetune.api.base import fingerprint
from enginetune.api.catalog import Entry, Slot
from enginetune.api.engine import Hold
from enginetune.api.errors import DamagedStateError
from enginetune.api.protocol import Problem
from enginetune.api.spec import Promotion, Target
from enginetune.api.tunedmodel import GpuType, LearnedTraffic, TunedModelSpec, TunedTarget, WeightsCheck
from enginetune.catalog.rules.admission import hold_note
from enginetune_operator.engines import LabelEngine
from enginetune_operator.settings import Settings
from enginetune_operator.tunedmodel import jobs
from enginetune_operator.tunedmodel.gpu_types import gpu_types
from enginetune_operator.tunedmodel.jobs import JobOrder, JobProgress
from enginetune_operator.tunedmodel.observed import ModelAction, ObservedModel
from enginetune_operator.tunedmodel.pins import HELD_BACK, Pins, is_barred

_NOT_CURRENT, _DELETED = "NotCurrent", "EngineDeleted"


@dataclass(frozen=True)
class Trouble:
    """What keeps a TunedModel from being Ready."""

    problem: Problem
    stalled: bool = False
    """True if somebody has to act."""


@dataclass(frozen=True)
class TargetStep:
    """The state of one target, and the actions that advance it."""

    order: JobOrder
    status: TunedTarget
    trouble: Trouble | None = None
    group: list[Entry] = field(default_factory=list)
    """The engines of its slot, with the states that the actions give them. Empty if those cannot be read."""
    is_settled: bool = False
    """True if its job has ended, and had the weights that are current."""
    actions: tuple[ModelAction, ...] = ()
    recheck: float | None = None


def advance_targets(
    spec: TunedModelSpec, weights: WeightsCheck | None, observed: ObservedModel, settings: Settings
) -> list[TargetStep]:
    def order(target: Target, gpu: GpuType | None = None, *, has_node: bool = True) -> JobOrder:
        target = target.replace(node_selector=spec.node_selector | (target.node_selector or {}) or None)
        is_served = observed.status.serving and observed.status.serving.target == target.name
        learned = learned_traffic(spec, observed) if is_served else None
        return JobOrder(spec.template.replace(targets=[target]), has_node, gpu, learned)

    present = gpu_types(observed.nodes, spec.node_selector)
    # A type that was seen once stays, and keeps the label by which it was first found.
    known = present | {target.name: target.gpu for target in observed.status.targets if target.gpu}
    orders = [order(target) for target in spec.template.targets or ()] or [
        order(jobs.target_for(name, gpu, settings), gpu, has_node=name in present)
        for name, gpu in sorted(known.items())
    ]
    return [_advance(each, spec, weights, observed, settings) for each in orders]


def learned_traffic(spec: TunedModelSpec, observed: ObservedModel) -> LearnedTraffic | None:
    """Returns the mix in the status, while it holds."""
    learned = observed.status.traffic
    is_on = spec.serving and spec.serving.learn_traffic
    return learned if is_on and learned and learned.inputs == fingerprint(spec.template.inputs) else None


def _advance(
    order: JobOrder, spec: TunedModelSpec, weights: WeightsCheck | None, observed: ObservedModel, settings: Settings
) -> TargetStep:
    assert order.spec.targets
    name = order.spec.targets[0].name
    try:
        group = observed.catalog.of_slot(Slot(observed.metadata["namespace"], spec.template.model.name or "", name))
    except DamagedStateError as error:
        # Servers that read the status stay on what it names.
        problem = Problem.from_error(error)
        last = next(
            (each for each in observed.status.targets if each.name == name), TunedTarget(name=name, gpu=order.gpu)
        )
        return TargetStep(order, last.replace(**dict(problem)), Trouble(problem, stalled=True))
    pins = Pins(group, labels.label_value(observed.metadata["name"]), spec.accept_regression)
    if spec.pinned_version and not pins.current:
        # A first engine has no check to pass, and must not serve in place of the pinned version.
        order = replace(order, spec=order.spec.replace(promotion=Promotion.MANUAL))
    progress = jobs.advance(order, weights, observed, settings)
    latest = next((entry for entry in group if entry.name == progress.engine), None)
    if spec.pinned_version:
        changes, unmet = pins.pin(spec.pinned_version)
    else:
        changes, unmet = (pins.unpin(latest) or pins.accept(latest) if latest else []), None
    states = {entry.name: state for entry, state in changes}
    pins = replace(pins, group=[entry.replace(state=states.get(entry.name, entry.state)) for entry in group])
    latest, current = next((entry for entry in pins.group if entry.name == progress.engine), None), pins.current

    trouble = Trouble(progress.problem, progress.stalled) if progress.problem else None
    if not trouble and (why := unmet or _why_not_current(latest, pins, progress)):
        trouble = Trouble(why, stalled=True)
    status = TunedTarget(name=name, job=progress.job, gpu=order.gpu, **(dict(trouble.problem) if trouble else {}))
    if current:
        engine = current.spec.replace(comparison=None)
        status = status.replace(
            current=current.name, version=engine.model.version, speedup=engine.speedup, engine=engine
        )
    has_same_weights = bool(current and (not latest or latest.spec.model.digest == current.spec.model.digest))
    # Nobody has asked for a new image or a new mix, so an earlier engine for this very spec does as well.
    is_as_asked = has_same_weights and status.current in progress.forerunners
    if trouble and trouble.problem.reason in (HELD_BACK, _NOT_CURRENT, _DELETED):
        is_made_up_for = not unmet and bool(spec.pinned_version or is_as_asked)
    else:
        is_made_up_for = status.reason == jobs.NO_NODE or (progress.is_for_traffic and is_as_asked and not unmet)
    if trouble:
        trouble = replace(trouble, problem=Problem.of(trouble.problem.reason, f"Target {name}: {status.message}"))
    return TargetStep(
        order,
        status,
        None if is_made_up_for else trouble,
        pins.group,
        is_settled=bool(progress.engine) and has_same_weights,
        actions=(*progress.actions, *(LabelEngine(entry.name, state.to_labels()) for entry, state in changes)),
        recheck=progress.recheck,
    )


def _why_not_current(latest: Entry | None, pins: Pins, progress: JobProgress) -> Problem | None:
    """Says why the engine of a job that has succeeded does not serve, if it does not."""
    current = pins.current
    if not latest:
        return Problem.of(_DELETED, f"Its engine is gone. Delete the job {progress.job}.")
    has_other_weights = current and latest.spec.model.digest != current.spec.model.digest
    if current and has_other_weights and (not latest.held_back or latest.state.held is Hold.SUPERSEDED):
        if current.state.is_pinned_by_hand:
            advice = f"To go on, run: enginetune catalog promote {latest.name} --unpin"
            return Problem.of(_NOT_CURRENT, f"{current.name} was pinned by hand. {advice}")
        if current.state.pinned:
            return Problem.of(_NOT_CURRENT, f"{current.name} is pinned.")
        # Earlier weights in the template alone never undo a release.
        model = latest.spec.model
        advice = f"To go back to them, set spec.pinnedVersion to {model.version or model.digest[:19]}."
        is_own = latest.spec.source == current.spec.source  # A refit of the job's engine has taken over.
        return None if is_own else Problem.of(_NOT_CURRENT, f"The catalog has moved on from these weights. {advice}")
    if is_barred(latest):
        return pins.why_barred(latest)
    return Problem.of(HELD_BACK, hold_note(latest.name, latest.state)) if latest.held_back else None
