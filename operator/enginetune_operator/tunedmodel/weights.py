"""Looks for new weights at a TunedModel's URI."""

from dataclasses import replace

from enginetune.api.base import fingerprint
from enginetune.api.spec import JobMetadata, TuningJob, TuningJobSpec
from enginetune.api.tunedmodel import WeightsCheck
from enginetune_operator.kube.client import to_moment, to_text
from enginetune_operator.settings import Settings
from enginetune_operator.tunedmodel.observed import ModelAction, ObservedModel
from enginetune_operator.tuningjob.diagnosis import why_failed
from enginetune_operator.tuningjob.manifests import start_job
from enginetune_operator.tuningjob.policy import violation
from enginetune_operator.tuningjob.stages import stages_of
from enginetune_operator.tuningjob.steps import stop

_LOOKING_SECONDS = 3
# A look that has not ended by then, as for a missing Secret, gives way to the next.
_LONGEST_LOOK_SECONDS = 3600


def look(
    template: TuningJobSpec, interval: float, observed: ObservedModel, settings: Settings
) -> tuple[WeightsCheck, list[ModelAction], float]:
    """Looks for new weights at the model's URI, with the Job that prepares a model. The operator fetches nothing.

    Returns the latest finding, the actions towards the next, and in how many seconds to go on.
    """
    metadata, last = observed.metadata, observed.status.weights
    template = template.replace(suspend=False, targets=None)
    if not last or last.run != fingerprint(template):
        # The jobs for this template fetch the model themselves, so the first look is one interval away.
        last = WeightsCheck(time=to_text(observed.now), run=fingerprint(template))
    job = TuningJob(metadata=JobMetadata(name=metadata["name"], namespace=metadata["namespace"]), spec=template)
    stage, _ = stages_of(job, metadata["uid"], settings)
    stage = replace(stage, run=fingerprint(stage.run, last.time)[:10], owner_kind="TunedModel")
    actions: list[ModelAction] = [action for each in observed.looks if each.name != stage.name for action in stop(each)]
    if (left := to_moment(last.time) + interval - observed.now) > 0:
        return last, actions, left
    if problem := violation(stage, settings.policy):
        return last.replace(time=to_text(observed.now), message=problem.message), actions, interval
    if not (running := next((each for each in observed.looks if each.name == stage.name), None)):
        return last, [*actions, start_job(stage, metadata, settings)], _LOOKING_SECONDS

    pods = sorted((pod for pod in observed.pods if pod.job_uid == running.uid), key=lambda pod: pod.created)
    began = last.replace(time=to_text(running.created))
    for pod in pods:
        if pod.exit and pod.exit.report and pod.exit.report.model:
            return began.replace(digest=pod.exit.report.model.digest, message=None), actions, _LOOKING_SECONDS
    if running.failure is not None or running.complete or observed.now - running.created > _LONGEST_LOOK_SECONDS:
        cause = why_failed(stage, pods[-1]).message if pods else f"The Job {running.name} had no pod."
        return last.replace(time=to_text(observed.now), digest=None, message=cause), actions, _LOOKING_SECONDS
    return last, actions, _LOOKING_SECONDS
