import ctypes

import numpy as np
import onnx
import pytest
from cuda.bindings import driver, runtime

from enginetune.backends.context import TuningContext
from enginetune.device import cuda
from enginetune.runtime.cuda import capture, prefetch
from enginetune.runtime.cuda.driver import add_kernel, call, compiled
from enginetune.tuning.measure.builder import Builder
from tests.builders import candidate
from tests.preparing import Preparer

WIDTH, LAYERS = 1024, 10


def perceptron():
    random = np.random.default_rng(0)
    weights = [random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype(np.float32) for _ in range(LAYERS)]
    body = "".join(f"p{i} = MatMul(x{i}, w{i}) x{i + 1} = Tanh(p{i}) " for i in range(LAYERS))
    header = f'<ir_version: 8, opset_import: ["": 17]> g (float[n, {WIDTH}] x0) => (float[n, {WIDTH}] x{LAYERS})'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{i}") for i, w in enumerate(weights))
    return model


@pytest.mark.parametrize(("precision", "itemsize"), [("fp32", 4), ("fp16", 2)])
def test_the_weights_are_found_and_fetching_them_changes_no_output(tmp_path, gpu, monkeypatch, precision, itemsize):
    prepare, graph, fetched = Preparer(tmp_path), perceptron(), []
    builder = Builder(
        TuningContext(prepare(graph), prepare.spec(graph, search={"batchSizes": [64]}), gpu, prepare.folder())
    )
    monkeypatch.setattr(capture, "prefetch_weights", lambda graph: fetched.append(prefetch.prefetch_weights(graph)))
    batches = np.random.default_rng(1).normal(size=(3, 64, WIDTH)).astype(np.float32)

    def outputs(**options):
        with builder.open(builder.build(candidate(precision, 64, enable_cuda_graph="1", **options))) as engine:
            return [engine.run({"x0": batch})[f"x{LAYERS}"] for batch in batches]

    assert np.array_equal(outputs(), outputs(prefetch_weights="1"))
    assert max(fetched) >= LAYERS // 2 * WIDTH**2 * itemsize


def test_a_fetch_of_freed_memory_does_no_harm():
    """Stale bytes among a kernel's arguments could pass for the address of memory that another engine later frees."""
    stream, size = cuda.Stream(), 2**26
    fetch = compiled(prefetch._FETCH, "enginetune_prefetch")
    (start,) = call(runtime.cudaMalloc, size)
    (graph,) = call(driver.cuGraphCreate, 0)
    add_kernel(graph, [], fetch, (prefetch._BLOCKS, 1), (ctypes.c_uint64 * 128)(start, start + size))
    (executable,) = call(driver.cuGraphInstantiate, graph, 0)
    call(runtime.cudaFree, start)

    call(driver.cuGraphLaunch, executable, stream.handle)

    assert runtime.cudaStreamSynchronize(stream.handle) == (runtime.cudaError_t.cudaSuccess,)
