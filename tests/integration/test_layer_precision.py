"""Only the layers that 8 bits speed up are quantized. The kernels run on the CPU here, and their times are made up."""

from dataclasses import replace

import onnx_ir as ir
import pytest
import torch

from enginetune.api.spec import DeviceKind
from enginetune.backends.inductor import build, choices
from enginetune.backends.inductor.backend import Inductor
from enginetune.backends.inductor.fused import epilogue
from enginetune.device.discover import describe
from enginetune.graph.ir.edit import made_by
from enginetune.graph.recipe import MODEL_FILE
from enginetune.tuning.measure.builder import Builder
from tests.builders import candidate, context_for
from tests.tensorrt_releases import H100
from tests.unit.graph.networks import Encoder, sentences


@pytest.fixture
def built(tmp_path, monkeypatch):
    """Builds with 8 bits twice as fast for the weights of some shapes, and returns those of the quantized layers."""
    builder = Builder(
        context_for(Encoder("causal").model(), tmp_path, H100, samples=sentences(16, 16), dims={"tokens": 16})
    )
    monkeypatch.setattr(Inductor, "build", lambda _, request: request.graph.path.parent)
    on_cpu = lambda _, request: build.time_layers(replace(request, device=describe(DeviceKind.CPU)))  # noqa: E731
    monkeypatch.setattr(Inductor, "time_layers", on_cpu)
    monkeypatch.setattr(epilogue, "_trial", lambda kernel: (kernel, None))

    def run(gains, **options):
        def microseconds(kernel):
            weight = kernel.args[1]
            return 1 if weight.dtype == torch.int8 and gains(*weight.shape) else 2

        monkeypatch.setattr(choices, "microseconds", microseconds)
        result = builder.build(candidate("int8", 4, 1, "inductor", **options))
        layers = [node for node in ir.load(result.folder / MODEL_FILE).graph if node.op_type in ("MatMul", "Gemm")]
        weights = (made_by(node.inputs[1], "DequantizeLinear") for node in layers)
        return result.candidate, {tuple(node.inputs[0].shape) for node in weights if node}

    return run


def test_a_layer_that_gains_nothing_stays_in_fp16(built):
    _, every = built(lambda *_: False, eight_bit_layers="all")
    chosen, some = built(lambda width, depth: depth > width)
    assert chosen.precision == "int8"
    assert set() < some == {(depth, width) for depth, width in every if depth > width} < every


def test_without_any_such_layer_the_engine_is_one_in_fp16(built):
    chosen, quantized = built(lambda *_: False, outliers="smooth")
    assert (chosen.precision, chosen.options, quantized) == ("fp16", {}, set())
