"""The Events that tell how a TunedModel's status has changed."""

from collections.abc import Iterator

from enginetune.api.traffic import described
from enginetune.api.tunedmodel import TunedModelStatus
from enginetune_operator.tunedmodel.pins import HELD_BACK
from enginetune_operator.tuningjob.observed import JobEvent

# A job tells of these itself.
_ROUTINE = ("Pending", "Preparing", "Tuning")


def events_between(before: TunedModelStatus, after: TunedModelStatus) -> Iterator[JobEvent]:
    earlier = {target.name: target for target in before.targets}
    headline = next(each for each in after.conditions if each.type == "Ready")
    for target in after.targets:
        last, prefix = earlier.get(target.name), f"Target {target.name}: "
        if target.job and target.job != (last and last.job):
            yield JobEvent("JobStarted", f"{prefix}the job is {target.job}.")
        if target.current and target.current != (last and last.current):
            yield JobEvent("Promoted", f"{prefix}{_named(target.current, target.version)} is current.")
        if target.reason == HELD_BACK and not (last and (last.reason, last.job) == (target.reason, target.job)):
            yield JobEvent(HELD_BACK, f"{prefix}{target.message}", warning=True)
    if after.traffic and after.traffic != before.traffic:
        yield JobEvent("TrafficMoved", f"The calls are now {described(after.traffic.mix)}. That is tuned for.")
    if after.ready_replicas and after.ready_replicas != before.ready_replicas:
        yield JobEvent("Scaled", f"Servers that take requests: {after.ready_replicas}.")
    stalled = any(each.type == "Stalled" and each.status == "True" for each in after.conditions)
    said = [(each.reason, each.message) for each in before.conditions if each.type == "Ready"]
    is_new = headline.reason not in dict(said) or (
        headline.status == "True" and (headline.reason, headline.message) not in said
    )
    if is_new and headline.reason not in (HELD_BACK, *_ROUTINE):
        yield JobEvent(headline.reason, headline.message, warning=stalled)


def _named(engine: str, version: str | None) -> str:
    return f"{engine} (version {version})" if version else engine
