"""The processes that work ahead of the trials, as far as the host has cores for them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from enginetune.api.spec import DeviceKind
from enginetune.backends.context import TuningContext
from enginetune.device.host import usable_cores
from enginetune.tuning.measure.lookahead import Lookahead

_CORES_FOR_REWRITING, _CORES_FOR_BUILDING = 4, 8


class SpareCores:
    """One process for graphs and one for slow builds, so that no graph waits for a compiler."""

    def __init__(self, context: TuningContext, *, builds: bool) -> None:
        cores, on_gpu = usable_cores(), context.device.kind is DeviceKind.CUDA
        self.rewriter = Lookahead(context) if on_gpu and cores >= _CORES_FOR_REWRITING else None
        self.builder = Lookahead(context, builds=True) if builds and cores >= _CORES_FOR_BUILDING else None
        self._all = [each for each in (self.rewriter, self.builder) if each]

    def pause(self, paused: bool) -> None:
        for each in self._all:
            each.pause(paused)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self.pause(True)
        try:
            yield
        finally:
            self.pause(False)

    @contextmanager
    def working(self) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self._all:
                stack.enter_context(each)
            yield
