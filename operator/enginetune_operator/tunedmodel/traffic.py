"""Follows the sizes of the calls that a TunedModel's servers get, and decides when to tune for them."""

from collections import deque
from collections.abc import Mapping, Sequence

from enginetune.api.base import fingerprint
from enginetune.api.serving import ServerReport
from enginetune.api.spec import Traffic
from enginetune.api.traffic import SizeClass, has_moved, is_steady, merged, mix_of
from enginetune.api.tunedmodel import LearnedTraffic, TunedModelSpec
from enginetune.api.units import to_seconds
from enginetune_operator.kube.client import to_moment, to_text
from enginetune_operator.settings import Learning
from enginetune_operator.tunedmodel.observed import ObservedModel

# All must agree. The first may still hold the end of the change, so the mix is that of the others.
_WINDOWS = 3


class Windows:
    """Cuts the servers' running counts into windows of time. It lives in memory, so a restart begins anew."""

    def __init__(self, learning: Learning, now: int) -> None:
        self.closed: deque[list[Traffic]] = deque(maxlen=_WINDOWS)
        self._learning, self._opened = learning, now
        self._open: list[Traffic] = []
        self._seen: dict[str, dict[SizeClass, Traffic]] = {}

    def add(self, reports: Mapping[str, ServerReport], now: int) -> None:
        """Takes each pod's report. What a pod had counted before it was first seen may be of any age."""
        counts = {pod: merged(report.calls) for pod, report in reports.items()}
        for pod in counts.keys() & self._seen.keys():
            for key, call in counts[pod].items():
                new = call.share - (before.share if (before := self._seen[pod].get(key)) else 0)
                self._open += [call.replace(share=new)] * (new > 0)
        self._seen, self._open = counts, list(merged(self._open).values())
        has_enough = sum(call.share for call in self._open) >= self._learning.min_calls
        if has_enough and now - self._opened >= to_seconds(self._learning.window):
            self.closed.append(self._open)
            self._open, self._opened = [], now


def new_mix(
    spec: TunedModelSpec, learned: LearnedTraffic | None, observed: ObservedModel, learning: Learning
) -> LearnedTraffic | None:
    """Returns the mix to tune for, once the traffic has settled away from what was last tuned for."""
    report = next((pod.report for pod in observed.servers.pods if pod.report), None)
    is_early = learned and observed.now - to_moment(learned.time) < to_seconds(learning.pause)
    if is_early or not report or len(observed.windows) < _WINDOWS:
        return None
    goal = spec.template.objective.goal
    mixes: Sequence[list[Traffic]] = [mix_of(window, goal) for window in observed.windows]
    # A mix that was tried and held back is not tried again.
    tuned_for = learned.mix if learned else mix_of(report.tuned_for, goal)
    if not all(is_steady(mix, mixes[-1]) and has_moved(mix, tuned_for, report.sizes) for mix in mixes):
        return None
    mix = mix_of([call for window in observed.windows[1:] for call in window], goal)
    return LearnedTraffic(time=to_text(observed.now), inputs=fingerprint(spec.template.inputs), mix=mix)
