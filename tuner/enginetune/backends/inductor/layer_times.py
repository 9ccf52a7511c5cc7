"""Times the kernels of a compiled program, under the names of the nodes that they compute."""

import bisect
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from enginetune.api.figures import LayerTime

_PREFIX = "enginetune steps "
_RUNS = 5
# A fused kernel is named after the node that takes most of its time. That is the last of these that it has, as
# it holds only the tails of those before.
_HEAVY = ("Attention", "Conv", "Gemm", "MatMul", "Norm", "Pool", "Reduce", "Resize", "Softmax")
_FREE = ("Cast", "Expand", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def marker(steps: Collection[int]) -> str:
    return _PREFIX + " ".join(map(str, sorted(steps)))


def layer_times(run: Callable[[], object], steps: Sequence[tuple[str, str]], *, on_gpu: bool) -> list[LayerTime]:
    """Returns the median time of each step. `run` has to wait until the device is done."""
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as recording:
        for _ in range(_RUNS):
            run()
            with record_function(_PREFIX):  # Ends the last kernel.
                pass
    assert recording.profiler is not None
    events = recording.profiler.kineto_results.events()
    on_host = [event for event in events if event.device_type() == DeviceType.CPU]
    marks = sorted((event.start_ns(), event.name()) for event in on_host if event.name().startswith(_PREFIX))
    starts, spent = [start for start, _ in marks], [0] * len(marks)
    if on_gpu:
        launches = {event.correlation_id(): event.start_ns() for event in on_host if event.name().startswith("cu")}
        for event in events:
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
                spent[bisect.bisect(starts, launches.get(event.correlation_id(), 0)) - 1] += event.duration_ns()
    else:
        spent[:-1] = [end - start for start, end in itertools.pairwise(starts)]

    runs: list[dict[int, int]] = [defaultdict(int)]
    for (_, name), nanoseconds in zip(marks, spent, strict=True):
        if numbers := list(map(int, name.removeprefix(_PREFIX).split())):
            runs[-1][max(numbers, key=lambda number: (_weight(steps[number][1]), number))] += nanoseconds
        else:
            runs.append(defaultdict(int))
    times = {number: statistics.median(run[number] for run in runs[:_RUNS]) / 1e6 for number in list(runs[0])}
    return [LayerTime(name=steps[number][0], operator=steps[number][1], ms=ms) for number, ms in times.items() if ms]


def _weight(operator: str) -> int:
    return any(word in operator for word in _HEAVY) - (operator in _FREE)
