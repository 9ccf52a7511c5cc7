"""Times the kernels of a compiled program, under the names of the nodes that they compute."""

import bisect
import itertools
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from enginetune.api.figures import LayerTime

_PREFIX = "enginetune steps "
# A fused kernel is named after the node that takes most of its time. That is the last of these that it has, as
# it holds only the tails of those before.
_HEAVY = ("Attention", "Conv", "Gemm", "MatMul", "Norm", "Pool", "Reduce", "Resize", "Softmax")
_FREE = ("Cast", "Expand", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def marker(steps: Collection[int]) -> str:
    return _PREFIX + " ".join(map(str, sorted(steps)))


class StepClock:
    """Collects the time that each step of a program takes in each run."""

    def __init__(self, steps: Sequence[tuple[str, str]], *, on_gpu: bool) -> None:
        self._steps, self._on_gpu = steps, on_gpu
        self._runs: list[Counter[int]] = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Times one run, and waits for the device to end it."""
        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu]) as recording:
            yield
            with record_function(_PREFIX):  # Ends the last kernel.
                pass
        assert recording.profiler is not None
        self._runs.append(run := Counter[int]())
        for name, nanoseconds in self._marked(recording.profiler.kineto_results.events()):
            if numbers := list(map(int, name.removeprefix(_PREFIX).split())):
                run[max(numbers, key=lambda number: (_weight(self._steps[number][1]), number))] += nanoseconds

    def medians(self) -> list[LayerTime]:
        times = {n: statistics.median(run[n] for run in self._runs) / 1e6 for run in self._runs[:1] for n in run}
        return [LayerTime(name=self._steps[n][0], operator=self._steps[n][1], ms=ms) for n, ms in times.items() if ms]

    def _marked(self, events: Sequence[Any]) -> Iterator[tuple[str, int]]:
        """Returns each marker with the nanoseconds of the work that follows it."""
        on_host = [event for event in events if event.device_type() == DeviceType.CPU]
        marks = sorted((event.start_ns(), event.name()) for event in on_host if event.name().startswith(_PREFIX))
        starts, spent = [start for start, _ in marks], [0] * len(marks)
        if self._on_gpu:
            launches = {event.correlation_id(): event.start_ns() for event in on_host if event.name().startswith("cu")}
            for event in events:
                if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
                    spent[bisect.bisect(starts, launches.get(event.correlation_id(), 0)) - 1] += event.duration_ns()
        else:
            spent[:-1] = [end - start for start, end in itertools.pairwise(starts)]
        return zip((name for _, name in marks), spent, strict=True)


def _weight(operator: str) -> int:
    return any(word in operator for word in _HEAVY) - (operator in _FREE)
