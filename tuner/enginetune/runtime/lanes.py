"""Opens the lanes of an engine's programs, and those of the original model for the calls that the programs leave."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from enginetune.api.errors import BackendUnavailableError
from enginetune.api.signature import CallRules, Signature
from enginetune.api.spec import DeviceKind, Precision
from enginetune.backends.base import LoadRequest
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import CUDA_GRAPH, FIXED_CACHE, OVERLAP, PREFETCH
from enginetune.backends.registry import BASELINE, as_written_options, backend, exact_options
from enginetune.device.discover import describe
from enginetune.runtime.guard import Bounds
from enginetune.runtime.lane import HostLane, Lane, LanePool
from enginetune.runtime.programs import HostChain, Programs

if TYPE_CHECKING:
    from enginetune.runtime.cuda.runner import CudaRunner


def open_lanes(
    request: LoadRequest,
    programs: Programs,
    signature: Signature,
    device: DeviceKind,
    rules: CallRules,
    bounds: Bounds | None = None,
) -> list[Lane]:
    candidate = request.candidate
    if device is DeviceKind.CUDA:
        from enginetune.runtime.cuda.lane import CudaLane

        runner = functools.partial(_runner, request, programs, signature, rules)
        if FIXED_CACHE.is_set_in(candidate.options):
            return _cached_lanes(request, [runner() for _ in range(candidate.concurrency)], signature, bounds)
        return [
            CudaLane([runner() for _ in range(candidate.streams)], signature, bounds)
            for _ in range(candidate.concurrency)
        ]
    if programs.parts:
        session = HostChain(programs, request, signature)
        return [HostLane(session, signature)] * candidate.concurrency
    return [HostLane(backend(candidate.backend).load_host(request), signature)] * candidate.concurrency


def _cached_lanes(
    request: LoadRequest, runners: list["CudaRunner"], signature: Signature, bounds: Bounds | None
) -> list[Lane]:
    from enginetune.runtime.cuda.cached_lane import CachedLane, layouts_of

    layouts = layouts_of(runners[0].session, signature)
    lanes = [CachedLane(runner, signature, layouts, bounds) for runner in runners]
    for lane in () if request.profile else lanes:
        lane.capture_steps(request.candidate.batch_size)
    return list(lanes)


def _runner(request: LoadRequest, programs: Programs, signature: Signature, rules: CallRules) -> "CudaRunner":
    from enginetune.device.cuda import Stream
    from enginetune.runtime.cuda.chain import RunnerChain, WholeChain
    from enginetune.runtime.cuda.runner import CudaRunner

    options, runtime = request.candidate.options, backend(request.candidate.backend)
    captures = CUDA_GRAPH.is_set_in(options)
    runner = functools.partial(
        CudaRunner,
        stream=Stream(),
        prefetch=PREFETCH.is_set_in(options),
        overlap=OVERLAP.is_set_in(options),
        keeps_graphs=FIXED_CACHE.is_set_in(options),
        prepared_only=rules.variants is not None,
    )
    if not programs.parts:
        is_static = runtime.has_static_shapes or not signature.data_dependent_shapes
        return runner(
            functools.partial(runtime.load_device, request), capture=captures, fixed_shapes=is_static, state=rules.state
        )
    parts = programs.parts
    loads = [
        functools.partial(backend(each.candidate.backend).load_device, each) for each in programs.requests(request)
    ]
    if all(part.is_capturable for part in parts):

        def whole(stream: int) -> WholeChain:
            return WholeChain(parts, [load(stream) for load in loads], signature)

        return runner(whole, capture=captures, fixed_shapes=True, state=rules.state)
    inner = [
        runner(load, capture=captures and part.is_capturable, fixed_shapes=part.is_capturable)
        for part, load in zip(parts, loads, strict=True)
    ]
    return runner(lambda _: RunnerChain(parts, inner, signature), capture=False, fixed_shapes=False)


class Original:
    """The original model on ONNX Runtime in fp32. It takes no memory until a call needs it."""

    def __init__(
        self, folder: Path, signature: Signature, device: DeviceKind, concurrency: int, *, as_written: bool = False
    ) -> None:
        candidate = Candidate(backend=BASELINE, precision=Precision.FP32, batch_size=1, concurrency=concurrency)
        candidate = candidate.replace(options=exact_options() | (as_written_options() if as_written else {}))
        self._open: Callable[[DeviceKind], list[Lane]] = lambda kind: open_lanes(
            LoadRequest(folder, candidate), Programs(), signature, kind, CallRules(variants=[])
        )
        self._device, self._lock = device, threading.Lock()
        self._pool: LanePool | None = None
        self.calls = 0

    @contextmanager
    def lane(self) -> Iterator[Lane]:
        with self._lock:
            is_first, pool = self._pool is None, self._pool or LanePool(self._open(self._usable_device()))
            self._pool = pool
            self.calls += 1
        lane = pool.take()
        try:
            yield lane
        except Exception:
            if is_first:  # A call that the model itself refuses must not cost a second model's memory for good.
                self._pool = None
            raise
        finally:
            pool.give_back(lane)

    def _usable_device(self) -> DeviceKind:
        try:
            backend(BASELINE).version(describe(self._device))
        except BackendUnavailableError:
            return DeviceKind.CPU
        return self._device
