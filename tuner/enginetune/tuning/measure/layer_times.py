"""Times a build layer by layer, for the report and for a repair that weighs each layer's error against its gain."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import onnx_ir as ir

from enginetune.api.figures import LayerTime
from enginetune.api.spec import DeviceKind
from enginetune.backends.base import Profiling
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import CUDA_GRAPH, STREAMS
from enginetune.backends.rewriting.savings import saved_in_profiles
from enginetune.model.prepared import Purpose, ShapePoint
from enginetune.runtime.inspector import Inspector
from enginetune.tuning.measure.builder import Build, Builder
from enginetune.tuning.measure.failures import describe_failure, kind_of
from enginetune.tuning.measure.layer_precision import saved_in_eight_bits
from enginetune.tuning.measure.variants import Use

logger = logging.getLogger(__name__)

_PROFILED_RUNS, _MOST_PROFILED_RUNS = 5, 25


@dataclass(frozen=True)
class LayerTimes:
    """Profiles builds inside `quiet`."""

    context: TuningContext
    builder: Builder
    quiet: Callable[[], AbstractContextManager[None]] = nullcontext

    def of(self, build: Build, seconds: float = 0) -> list[LayerTime]:
        """Profiles a few calls at the usual size, and more of them as long as `seconds` last."""
        # A replayed graph hides its layers from the runtime.
        rows = build.candidate.rows_per_run
        plain = build.candidate.without((CUDA_GRAPH.name, STREAMS.name)).replace(batch_size=rows, concurrency=1)
        inputs = self.builder.check_for(Purpose.SEARCH).batches(ShapePoint.OPT, rows)[0].inputs
        with self.quiet(), self.builder.open(Build(build.folder, plain), Use.PROFILE) as engine:
            end = time.monotonic() + seconds
            for count in range(_MOST_PROFILED_RUNS):
                if count >= _PROFILED_RUNS and time.monotonic() >= end:
                    break
                engine.run(inputs)
            session = Inspector(engine).session
            return session.layer_times() if isinstance(session, Profiling) else []

    def saved(self, candidate: Candidate, deadline: float, graph: ir.Model, nodes: list[ir.Node]) -> dict[str, float]:
        """Measures what each layer saves in the candidate's precision. Returns none if it cannot do that in time."""
        if self.context.device.kind is DeviceKind.CUDA:
            return saved_in_eight_bits(self.context, candidate)
        profiles = []
        for keep in ((), tuple(sorted(str(node.name) for node in nodes))):
            if time.monotonic() >= deadline:
                return {}
            try:
                build = self.builder.build(candidate.replace(keep=keep))
                profiles.append(self.of(build, (deadline - time.monotonic()) / 4))
            except Exception as error:
                if kind_of(error, DeviceKind.CPU).spoils_the_rest:
                    raise
                logger.warning("The layers could not be timed for a repair: %s", describe_failure(error))
                return {}
        return saved_in_profiles(graph, nodes, *profiles)
