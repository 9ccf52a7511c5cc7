"""Decides what a TunedModel needs next. It is a pure function of what was observed."""

from enginetune.api import labels
from enginetune.api.catalog import Entry, Slot
from enginetune.api.engine import Hold
from enginetune.api.errors import DamagedStateError, InvalidSpecError
from enginetune.api.protocol import Problem
from enginetune.api.spec import Promotion, Target
from enginetune.api.tunedmodel import GpuType, TunedModelSpec, TunedModelStatus, TunedTarget, in_template
from enginetune.api.units import to_seconds
from enginetune.api.validation import parse_job
from enginetune.catalog.rules.admission import hold_note
from enginetune.catalog.rules.succession import current_of
from enginetune_operator.engines import LabelEngine
from enginetune_operator.settings import Settings
from enginetune_operator.tunedmodel import jobs
from enginetune_operator.tunedmodel.gpu_types import gpu_types
from enginetune_operator.tunedmodel.jobs import look
from enginetune_operator.tunedmodel.observed import ModelAction, ModelDecision, ObservedModel
from enginetune_operator.tunedmodel.pins import Pins
from enginetune_operator.tuningjob.reconcile import REFUSAL_SECONDS, RESYNC_SECONDS
from enginetune_operator.tuningjob.stages import claims_of
from enginetune_operator.tuningjob.status import conditions_of
from enginetune_operator.tuningjob.steps import stop

_NO_GPU = Problem.of("NoGpuNode", "No node has the label of a GPU. Check spec.nodeSelector, or list targets.")


def reconcile(observed: ObservedModel, settings: Settings) -> ModelDecision:
    if "deletionTimestamp" in observed.metadata:
        return ModelDecision()
    try:
        spec = _parsed(observed)
    except InvalidSpecError as error:
        problem = Problem.of(error.reason, in_template(str(error)))
        return _decision(observed, [], observed.status, problem, stalled=True, rechecks=[])
    template, model = spec.template, spec.template.model.name or ""
    actions: list[ModelAction] = []
    rechecks: list[float] = []
    check = None
    if spec.check_interval and not template.suspend:
        check, actions, due = look(template, to_seconds(spec.check_interval), observed, settings)
        rechecks.append(due)
    else:
        actions += [action for job in observed.looks for action in stop(job)]

    entries, troubles = [], []
    for target, gpu, has_node in _targets(spec, observed, settings):
        try:
            group = observed.catalog.of_slot(Slot(observed.metadata["namespace"], model, target.name))
        except DamagedStateError as error:
            # Servers that read the status stay on what it names.
            problem = Problem.from_error(error)
            last = next((each for each in observed.status.targets if each.name == target.name), None)
            entries.append((last or TunedTarget(name=target.name, gpu=gpu)).replace(**dict(problem)))
            troubles.append((True, problem))
            continue
        pins = Pins(group, labels.label_value(observed.metadata["name"]))
        # A first engine has no check to pass, and must not serve in place of the pinned version.
        promotion = Promotion.MANUAL if spec.pinned_version and not pins.current else template.promotion
        wanted = template.replace(targets=[target], promotion=promotion)
        progress = jobs.advance(wanted, has_node, check, observed, settings)
        if spec.pinned_version:
            changes, unmet = pins.pin(spec.pinned_version)
        else:
            changes, unmet = next((pins.unpin(e) for e in group if e.name == progress.engine), []), None
        actions += [*progress.actions, *(LabelEngine(entry.name, state.to_labels()) for entry, state in changes)]
        rechecks += [progress.recheck] if progress.recheck else []
        states = {entry.name: state for entry, state in changes}
        group = [entry.replace(state=states.get(entry.name, entry.state)) for entry in group]
        entry, stalled = _entry(target.name, gpu, group, progress, unmet)
        entries.append(entry)
        # An engine that serves makes up for a type that is away, or for a newer engine that was held back or pruned.
        is_made_up_for = entry.current and entry.reason in ("HeldBack", "EngineDeleted")
        if entry.reason and not (entry.reason == jobs.NO_NODE or is_made_up_for):
            troubles.append((stalled, Problem.of(entry.reason, f"Target {entry.name}: {entry.message}")))
    names = {entry.name for entry in entries}
    if not template.targets:  # A type that the status does not know yet is missing only until the nodes are listed.
        known = {target.name for target in observed.status.targets}
        names |= {job["metadata"]["labels"].get(labels.TARGET) for job in observed.tuning_jobs} - known
    actions += [
        jobs.deletion(job) for job in observed.tuning_jobs if job["metadata"]["labels"].get(labels.TARGET) not in names
    ]

    if not troubles and not any(entry.current for entry in entries):
        troubles.append((False, _NO_GPU))
    stalled, headline = max(troubles, key=lambda trouble: trouble[0]) if troubles else (False, None)
    status = TunedModelStatus(model=model, targets=entries, weights=check)
    return _decision(observed, actions, status, headline, stalled=stalled, rechecks=rechecks)


def refused(observed: ObservedModel, message: str) -> ModelDecision:
    """Returns the decision after the API server has refused one of the actions, as for a quota."""
    problem = Problem.of("Refused", f"The cluster refused a job: {message}")
    return _decision(observed, [], observed.status, problem, stalled=True, rechecks=[REFUSAL_SECONDS])


def model_name(observed: ObservedModel) -> str:
    name: str = observed.document["spec"]["template"]["model"].get("name") or observed.metadata["name"]
    return name


def _parsed(observed: ObservedModel) -> TunedModelSpec:
    document = observed.document["spec"]
    job = parse_job({"metadata": observed.metadata, "spec": document["template"]})
    claims_of(job)
    # Its jobs are its memory, so none may expire.
    template = job.spec.replace(
        model=job.spec.model.replace(name=model_name(observed)), ttl_seconds_after_finished=None
    )
    return TunedModelSpec.model_validate(document | {"template": template}, extra="ignore")


def _targets(
    spec: TunedModelSpec, observed: ObservedModel, settings: Settings
) -> list[tuple[Target, GpuType | None, bool]]:
    """Returns each target, with its GPU type if that was found, and whether it can be tuned now."""

    def narrowed(target: Target) -> Target:
        return target.replace(node_selector=spec.node_selector | (target.node_selector or {}) or None)

    if spec.template.targets:
        return [(narrowed(target), None, True) for target in spec.template.targets]
    present = gpu_types(observed.nodes, spec.node_selector)
    # A type that was seen once stays, and keeps the label by which it was first found.
    known = present | {target.name: target.gpu for target in observed.status.targets if target.gpu}
    return [
        (narrowed(jobs.target_for(name, gpu, settings)), gpu, name in present) for name, gpu in sorted(known.items())
    ]


def _entry(
    name: str, gpu: GpuType | None, group: list[Entry], progress: jobs.JobProgress, unmet_pin: Problem | None
) -> tuple[TunedTarget, bool]:
    """Returns a target's status, and whether somebody has to act."""
    current = current_of(group, group[0].slot) if group else None
    latest = next((entry for entry in group if entry.name == progress.engine), None)
    problem, stalled = progress.problem, progress.stalled
    if not problem and unmet_pin:
        problem, stalled = unmet_pin, True
    elif not problem and latest and current and _is_revert(latest, current):
        digest = latest.spec.model.digest[:19]
        advice = f"To go back to them, set spec.pinnedVersion to {latest.spec.model.version or digest}."
        problem, stalled = Problem.of("NotCurrent", f"The catalog has moved on from these weights. {advice}"), True
    elif not problem and latest and latest.held_back:
        problem, stalled = Problem.of("HeldBack", hold_note(latest.name, latest.state)), True
    elif not problem and not latest:
        problem, stalled = Problem.of("EngineDeleted", f"Its engine is gone. Delete the job {progress.job}."), True
    entry = TunedTarget(name=name, job=progress.job, gpu=gpu, **(dict(problem) if problem else {}))
    if current:
        engine = current.spec.replace(comparison=None)
        entry = entry.replace(current=current.name, version=engine.model.version, speedup=engine.speedup, engine=engine)
    return entry, stalled


def _is_revert(latest: Entry, current: Entry) -> bool:
    """True if the template has earlier weights again, which alone never undoes a release."""
    differs = latest.spec.model.digest != current.spec.model.digest and latest.spec.source != current.spec.source
    is_past = not latest.held_back or latest.state.held is Hold.SUPERSEDED
    return differs and is_past and not current.state.pinned


def _decision(
    observed: ObservedModel,
    actions: list[ModelAction],
    status: TunedModelStatus,
    trouble: Problem | None,
    *,
    stalled: bool,
    rechecks: list[float],
) -> ModelDecision:
    serving = ", ".join(target.current for target in status.targets if target.current)
    failed_look = (
        f" The last look for new weights failed: {m}" if status.weights and (m := status.weights.message) else ""
    )
    headline = trouble or Problem.of("Tuned", f"Current: {serving}.{failed_look}")
    holds = {"Ready": not trouble, "Reconciling": bool(trouble) and not stalled, "Stalled": stalled}
    conditions = conditions_of(
        holds, headline, observed.status.conditions, observed.metadata["generation"], observed.now
    )
    status = status.replace(observed_generation=observed.metadata["generation"], conditions=conditions)
    return ModelDecision(
        tuple(actions), None if status == observed.status else status, min([*rechecks, RESYNC_SECONDS])
    )
