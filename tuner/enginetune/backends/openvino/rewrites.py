"""Declares the passes and the precisions of OpenVINO. It takes standard operators, and does its own fusing."""

from dataclasses import replace

from enginetune.api.spec import Precision
from enginetune.backends.context import TuningContext
from enginetune.backends.openvino.bf16 import Bf16
from enginetune.backends.options.conditions import WEIGHTED_LAYERS, Condition, calibration, condition
from enginetune.backends.options.shared import PIN_DIMENSIONS
from enginetune.backends.rewriting.declarations import Pass, Phase, PrecisionSupport, Rewrites
from enginetune.backends.rewriting.precisions import BF16
from enginetune.graph.passes.normalize import pin_dimensions
from enginetune.graph.precision.lowering import StaticQuantizer


def _instructions_for(precision: Precision) -> Condition:
    def has_instructions(_: TuningContext) -> bool:
        from enginetune.backends.openvino.library import has_instructions_for

        return has_instructions_for(precision)

    return condition(f"a CPU with {precision} instructions", has_instructions)


# With fixed shapes it plans its memory and picks its kernels once.
_PIN = replace(PIN_DIMENSIONS, first_guess="1")

REWRITES = Rewrites(
    passes=(Pass(pin_dimensions, Phase.SHAPES, (_PIN,)),),
    precisions=(
        PrecisionSupport(Precision.FP32, enforced=True),
        PrecisionSupport(Precision.FP16, (_instructions_for(Precision.FP16),)),
        replace(BF16, requires=(_instructions_for(Precision.BF16),), lowering=Bf16),
        PrecisionSupport(Precision.INT8, (WEIGHTED_LAYERS, calibration(Precision.INT8, "int8")), StaticQuantizer),
    ),
)
