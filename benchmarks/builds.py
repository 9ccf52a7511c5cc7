"""For the benchmarks that compare given builds on a GPU, without a search."""

from collections.abc import Mapping
from pathlib import Path

from enginetune.api.spec import BackendName, DeviceKind, Goal, Io, Precision, TuningJobSpec
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.device.discover import describe
from enginetune.device.turns import turn_at
from enginetune.model.examine import examine_model
from enginetune.model.prepared import Purpose, ShapePoint
from enginetune.runtime.engine import Engine
from enginetune.tuning.measure import timing
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.workloads import workload
from enginetune.tuning.search.space_builder import build_space

INDUCTOR = BackendName("inductor")


def gpu_context(model: Path, samples: Path, batch: int, folder: Path, **fields: object) -> TuningContext:
    spec = TuningJobSpec(
        model={"uri": str(model)},
        inputs={"samples": {"uri": str(samples)}},
        search={"batchSizes": [batch], "backends": [INDUCTOR]},
        **fields,
    )
    (scratch := folder / "scratch").mkdir()
    return TuningContext(examine_model(spec, folder / "prepared", scratch), spec, describe(DeviceKind.CUDA), folder)


def first_guess(context: TuningContext, precision: str) -> Candidate:
    """What a search would try first with Inductor in this precision."""
    return build_space(context).first_guess(INDUCTOR, Precision(precision), context.batch_sizes[0], 1)


def race(context: TuningContext, engines: Mapping[str, Engine]) -> dict[str, timing.Timing]:
    """In turns, with the tensors on the GPU."""
    inputs = AccuracyCheck(context.model, Purpose.SEARCH).batches(ShapePoint.OPT, context.batch_sizes[0])[0].inputs
    workloads = {name: workload(engine, inputs, Io.DEVICE) for name, engine in engines.items()}
    with turn_at(DeviceKind.CUDA):
        return timing.race(workloads, Goal.LATENCY, seconds=3)
