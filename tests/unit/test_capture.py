"""Capturing a CUDA graph where the driver misbehaves, which no real one does on demand."""

from cuda.bindings.runtime import cudaError_t

from enginetune.device import cuda
from enginetune.runtime.cuda import capture
from tests.doubles.host_cuda import HostCuda, install


def test_a_graph_that_the_driver_fails_to_edit_is_recorded_again(monkeypatch, caplog):
    def fail_half_way(graph):
        graph.clear()
        raise RuntimeError("cuGraphAddKernelNode failed")

    install(monkeypatch.setattr, runtime := HostCuda())
    monkeypatch.setattr(capture, "replace_memsets", fail_half_way)
    stream, done = cuda.Stream(), []

    replay = capture.capture(stream, lambda: runtime.launch(lambda: done.append("work"), stream.handle))
    replay()

    assert done == ["work"]
    assert "cuGraphAddKernelNode failed" in caplog.text


def test_an_edited_graph_that_fails_to_instantiate_is_recorded_again(monkeypatch, caplog):
    runtime = HostCuda()
    runtime.cudaGraphInstantiate = lambda graph, _: (cudaError_t.cudaErrorInvalidValue if None in graph else 0, graph)
    install(monkeypatch.setattr, runtime)
    monkeypatch.setattr(capture, "replace_memsets", lambda graph: graph.append(None))
    stream, done = cuda.Stream(), []

    capture.capture(stream, lambda: runtime.launch(lambda: done.append("work"), stream.handle))()

    assert done == ["work"]
    assert "cudaErrorInvalidValue" in caplog.text
