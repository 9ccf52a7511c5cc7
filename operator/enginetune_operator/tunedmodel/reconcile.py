"""Decides what a TunedModel needs next. It is a pure function of what was observed."""

from pydantic import ValidationError

from enginetune.api import labels
from enginetune.api.errors import InvalidSpecError
from enginetune.api.protocol import Problem
from enginetune.api.tunedmodel import TunedModelSpec, TunedModelStatus, in_template
from enginetune.api.units import to_seconds
from enginetune.api.validation import parse_job
from enginetune_operator.settings import Settings
from enginetune_operator.tunedmodel import jobs
from enginetune_operator.tunedmodel.events import events_between
from enginetune_operator.tunedmodel.observed import ModelAction, ModelDecision, ObservedModel
from enginetune_operator.tunedmodel.servers import advance_servers
from enginetune_operator.tunedmodel.targets import Trouble, advance_targets, learned_traffic
from enginetune_operator.tunedmodel.traffic import new_mix
from enginetune_operator.tunedmodel.weights import look
from enginetune_operator.tuningjob.reconcile import REFUSAL_SECONDS, RESYNC_SECONDS
from enginetune_operator.tuningjob.stages import volumes_of
from enginetune_operator.tuningjob.status import conditions_of
from enginetune_operator.tuningjob.steps import stop

_NO_GPU = Problem.of(
    "NoGpuNode", "No node has the label of a GPU that is not shared. Check spec.nodeSelector, or list targets."
)
_READINGS_OF_A_WINDOW = 4


def reconcile(observed: ObservedModel, settings: Settings) -> ModelDecision:
    if "deletionTimestamp" in observed.metadata:
        return ModelDecision()
    try:
        spec = _parsed(observed)
    except InvalidSpecError as error:
        problem = Problem.of(error.reason, in_template(str(error)))
        return _decision(observed, [], observed.status, Trouble(problem, stalled=True), [])
    actions: list[ModelAction] = []
    check = due = None
    if spec.check_interval and not spec.template.suspend:
        check, actions, due = look(spec.template, to_seconds(spec.check_interval), observed, settings)
    else:
        actions += [action for job in observed.looks for action in stop(job)]

    targets = advance_targets(spec, check, observed, settings)
    servers = advance_servers(spec, targets, observed, settings)
    names = {target.status.name for target in targets}
    if not spec.template.targets:  # A type that the status does not know is missing only until the nodes are listed.
        known = {target.name for target in observed.status.targets}
        names |= {job["metadata"]["labels"].get(labels.TARGET) for job in observed.tuning_jobs} - known
    actions += [action for target in targets for action in target.actions]
    actions += [
        jobs.deletion(job) for job in observed.tuning_jobs if job["metadata"]["labels"].get(labels.TARGET) not in names
    ]
    actions += servers.actions
    rechecks = [due, servers.recheck, *(target.recheck for target in targets)]

    troubles = [each.trouble for each in targets if each.trouble] + ([servers.trouble] if servers.trouble else [])
    if not troubles and not any(target.status.current for target in targets):
        troubles.append(Trouble(_NO_GPU))
    entries, learned = [target.status for target in targets], learned_traffic(spec, observed)
    status = TunedModelStatus(model=spec.template.model.name, targets=entries, weights=check, **servers.fields)
    if spec.serving and spec.serving.learn_traffic:
        rechecks.append(to_seconds(settings.learn_traffic.window) / _READINGS_OF_A_WINDOW)
        served = [each for each in targets if status.serving and each.status.name == status.serving.target]
        if not troubles and any(each.is_settled for each in served):
            # The job follows from the status in the next look, so a restart in between makes neither none nor two.
            learned = new_mix(spec, learned, observed, settings.learn_traffic) or learned
    trouble = max(troubles, key=lambda each: each.stalled, default=None)
    return _decision(observed, actions, status.replace(traffic=learned), trouble, rechecks)


def refused(observed: ObservedModel, message: str) -> ModelDecision:
    """Returns the decision after the API server has refused one of the actions, as for a quota."""
    trouble = Trouble(Problem.of("Refused", f"The cluster refused one of its objects: {message}"), stalled=True)
    return _decision(observed, [], observed.status, trouble, [REFUSAL_SECONDS])


def model_name(observed: ObservedModel) -> str:
    name: str = observed.document["spec"]["template"]["model"].get("name") or observed.metadata["name"]
    return name


def _parsed(observed: ObservedModel) -> TunedModelSpec:
    document = observed.document["spec"]
    job = parse_job({"metadata": observed.metadata, "spec": document["template"]})
    volumes_of(job)
    # Its jobs are its memory, so none may expire.
    template = job.spec.replace(
        model=job.spec.model.replace(name=model_name(observed)), ttl_seconds_after_finished=None
    )
    try:
        return TunedModelSpec.model_validate(document | {"template": template}, extra="ignore")
    except ValidationError as error:  # The API server cannot check a quantity.
        first = error.errors()[0]
        raise InvalidSpecError(f"spec.{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def _decision(
    observed: ObservedModel,
    actions: list[ModelAction],
    status: TunedModelStatus,
    trouble: Trouble | None,
    rechecks: list[float | None],
) -> ModelDecision:
    current = ", ".join(target.current for target in status.targets if target.current)
    served = status.serving.engine if status.serving else None
    well = Problem.of("Tuned", f"Current: {current}.")
    if served:
        version = f" (version {served.version})" if served.version else ""
        well = Problem.of("Serving", f"{served.name}{version} serves at {status.url}.")
        well = well if status.replicas else Problem.of("Tuned", f"Current: {current}. It is scaled to no server.")
    failed_look = (
        f" The last look for new weights failed: {m}" if status.weights and (m := status.weights.message) else ""
    )
    headline = trouble.problem if trouble else Problem.of(well.reason, well.message + failed_look)
    stalled = bool(trouble and trouble.stalled)
    holds = {"Ready": not trouble, "Reconciling": bool(trouble) and not stalled, "Stalled": stalled}
    is_available = bool(current if status.ready_replicas is None else status.ready_replicas)
    availability = well if is_available else Problem.of("NoServer" if current else "NoEngine", "")
    since = (observed.status.conditions, observed.metadata["generation"], observed.now)
    conditions = [
        *conditions_of(holds, headline, *since),
        *conditions_of({"Available": is_available}, availability, *since),
    ]
    status = status.replace(observed_generation=observed.metadata["generation"], conditions=conditions)
    recheck = min([*filter(None, rechecks), RESYNC_SECONDS])
    if status == observed.status:
        return ModelDecision(tuple(actions), None, recheck)
    return ModelDecision(tuple(actions), status, recheck, tuple(events_between(observed.status, status)))
