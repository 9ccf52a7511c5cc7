"""Shows how the time and the peak memory of the prepare stage grow with a model's weights.

    python benchmarks/prepare_scaling.py

Needs Linux and 6 GB of free space in TMPDIR. Fails unless time grows no faster than linearly, and
memory stays under three times the weights plus 500 MiB.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from enginetune.api.spec import ModelSource, TuningJobSpec
from enginetune.api.units import format_bytes

WIDTH = 2048
LAYER_BYTES = WIDTH * WIDTH * 4
CASES = [(6, "inline"), (60, "inline"), (6, "external"), (60, "external"), (150, "external")]


def write_model(path: Path, layers: int, storage: str) -> None:
    import numpy as np
    from onnx import TensorProto, helper

    rng = np.random.default_rng(0)
    values = [helper.make_tensor_value_info(f"h{n}", TensorProto.FLOAT, ["batch", WIDTH]) for n in (0, layers)]
    nodes = [helper.make_node("MatMul", [f"h{n}", f"w{n}"], [f"h{n + 1}"]) for n in range(layers)]
    graph = helper.make_graph(nodes, "stack", values[:1], values[1:])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    for n in range(layers):
        weight = model.graph.initializer.add(name=f"w{n}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
        content = (rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5).tobytes()
        if storage == "inline":
            weight.raw_data = content
        else:
            path.with_name(weight.name).write_bytes(content)
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value=weight.name)
    path.write_bytes(model.SerializeToString())


def measure(path: Path) -> tuple[float, int]:
    """Seconds, and the peak resident bytes of this process and the one that it starts, added up."""
    from enginetune.model.prepare import prepare_model

    start = time.perf_counter()
    prepare_model(TuningJobSpec(model=ModelSource(uri=str(path))), path.parent / "prepared")
    seconds = time.perf_counter() - start
    return seconds, 1024 * sum(
        resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )


def main() -> int:
    print(f"{'weights':>10} {'storage':>9} {'seconds':>8} {'s per GB':>9} {'peak':>10} {'of allowed':>11}")
    rates: dict[str, list[float]] = {}
    within_memory = True
    # A new process for each step, since a peak of memory cannot be reset.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for layers, storage in CASES:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "model.onnx")
                processes.submit(write_model, path, layers, storage).result()
                seconds, peak = processes.submit(measure, path).result()
            weights = layers * LAYER_BYTES
            rate, share = seconds / weights * 1e9, peak / (3 * weights + 500 * 2**20)
            rates.setdefault(storage, []).append(rate)
            within_memory &= share < 1
            memory = f"{format_bytes(peak):>10} {share:11.0%}"
            print(f"{weights / 1e9:7.2f} GB {storage:>9} {seconds:8.1f} {rate:9.1f} {memory}")
    growth = max(group[-1] / group[-2] for group in rates.values())
    print(f"A GB of the largest model takes at most {growth:.2f}x the time of a GB of the next smaller one.")
    return 0 if within_memory and growth < 1.5 else 1


if __name__ == "__main__":
    sys.exit(main())
