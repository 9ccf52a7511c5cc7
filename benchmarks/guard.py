"""Measures what the guard on an input's values costs the calls that are inside their range.

    python -m benchmarks.guard cpu
    python -m benchmarks.guard cuda

One build runs with a guard and without, in turns. A GPU also gets tensors that are already there.
"""

import argparse
import copy
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from enginetune.api.domain import Domain, ValueRange
from enginetune.api.spec import DeviceKind, TuningJobSpec
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.device.discover import describe
from enginetune.model.examine import examine_model
from enginetune.runtime.programs import Programs
from enginetune.tuning.measure.builder import Builder, on_gpu
from enginetune.tuning.measure.variants import Use

# The widths of dense layers, and the rows of a call. The last model does little more than read its input.
CASES = {
    "detector": ((256, 2048, 2048), (1, 256)),
    "wide input": ((16384, 1024, 256), (1, 256)),
    "one narrow layer": ((16384, 16), (256,)),
}
# Static scales have narrow bounds, and on a CPU a limit on each row's spread. An engine in 16 bits has far ones.
GUARDS = {
    DeviceKind.CPU: {
        "narrow": ValueRange(min=-10, max=10, spread=2),
        "far": ValueRange(min=-4000, max=4000, is_far=True),
    },
    DeviceKind.CUDA: {"narrow": ValueRange(min=-10, max=10)},
}
SETTINGS = {
    DeviceKind.CPU: ("int8", {"quantization": "static"}),
    DeviceKind.CUDA: ("fp16", {"enable_cuda_graph": "1"}),
}


def write_model(widths: tuple[int, ...], path: Path) -> None:
    rng, nodes, weights, name = np.random.default_rng(0), [], [], "x"
    for layer, shape in enumerate(itertools.pairwise(widths)):
        weights.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5, f"w{layer}"))
        nodes += [helper.make_node("MatMul", [name, f"w{layer}"], [f"sum{layer}"])]
        nodes += [helper.make_node("Relu", [f"sum{layer}"], [name := f"layer{layer}"])]
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, ["batch", w])
        for n, w in (("x", widths[0]), (name, widths[-1]))
    )
    graph = helper.make_graph(nodes, "dense", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def in_turns(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    """Returns the median time of each call, in microseconds. The turns are short, so that both meet the same noise."""
    times: list[list[float]] = [[] for _ in calls]
    ends = time.monotonic() + seconds
    while time.monotonic() < ends:
        for call, own in zip(calls, times, strict=True):
            for _ in range(4):
                started = time.perf_counter()
                call()
                own.append(time.perf_counter() - started)
    return [1e6 * statistics.median(own) for own in times]


def measure(context: TuningContext, values: ValueRange, rows: int, seconds: float) -> dict[str, list[float]]:
    kind, builder = context.device.kind, Builder(context)
    precision, options = SETTINGS[kind]
    options = options | ({"intra_op_num_threads": "1"} if kind is DeviceKind.CPU else {})  # Idle threads would spin.
    plain = builder.build(Candidate(backend="onnxruntime", precision=precision, batch_size=rows, options=options))
    domain = Domain(values={"x": values})
    guarded = replace(plain, programs=Programs(has_original=True, domain=domain))
    width = context.model.info.signature.inputs[0].shape[1]
    call = {"x": np.random.default_rng(1).standard_normal((rows, int(width)), np.float32)}
    with ExitStack() as stack:
        engines = [stack.enter_context(builder.open(build, Use.RACE)) for build in (plain, guarded)]
        if kind is DeviceKind.CPU:  # Two loads differ by more than the guard costs, so these share their weights.
            engines[0] = copy.copy(engines[1])
            engines[0]._guard = None
        ways = {"host arrays": call} | ({"GPU tensors": on_gpu(call)} if kind is DeviceKind.CUDA else {})
        found = {
            way: in_turns([functools.partial(engine.run, inputs) for engine in engines], seconds)
            for way, inputs in ways.items()
        }
        if kind is DeviceKind.CUDA:
            found["resident"] = in_turns([stack.enter_context(each.resident(call)).run for each in engines], seconds)
        assert not engines[1].original_calls
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", type=DeviceKind)
    parser.add_argument("--seconds", type=float, default=2)
    arguments = parser.parse_args()
    for name, (widths, batches) in CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            write_model(widths, folder / "dense.onnx")
            spec = TuningJobSpec.model_validate({"model": {"uri": str(folder / "dense.onnx")}})
            context = TuningContext(
                examine_model(spec, folder / "prepared", folder), spec, describe(arguments.device), folder
            )
            for rows, (bounds, values) in itertools.product(batches, GUARDS[arguments.device].items()):
                for way, (plain, guarded) in measure(context, values, rows, arguments.seconds).items():
                    cost = f"{guarded / plain - 1:+.1%}"
                    print(
                        f"{name}, {rows} rows, {way}, {bounds} bounds: {plain:.1f} us, guarded {guarded:.1f} us, {cost}"
                    )


if __name__ == "__main__":
    main()
