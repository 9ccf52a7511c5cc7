"""The declarations with which a back end says what graphs it wants, and the precisions as most back ends have them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from enginetune.api.spec import DeviceKind, Precision
from enginetune.backends.options.conditions import GPU, WEIGHTED_LAYERS, Requirement, calibration, compute_capability
from enginetune.backends.options.option import Option
from enginetune.graph.precision.lowering import Half, Lowering, StaticQuantizer
from enginetune.graph.stages import PassInput

USUAL_OPSET = 17
"""The first operator set that has LayerNormalization."""


class PassPhase(IntEnum):
    """A group of passes. The graph is cached after each, so what varies most among trials comes last."""

    STRUCTURE = 1
    """Fusions, on the graph in its own precision."""
    CALIBRATED = 2
    """Rewrites that measure the graph of the first phase."""
    PRECISION = 3
    """Rewrites of the graph that has been lowered to the recipe's precision."""
    SHAPES = 4
    """The only phase that knows the batch size."""


@dataclass(frozen=True)
class Pass:
    """One rewrite of a graph."""

    run: Callable[[ir.Model, PassInput], int]
    """Changes the graph in place, and returns the number of changes. A pass that only prepares for others returns 0."""
    phase: PassPhase
    options: tuple[Option, ...] = ()
    """The pass runs if any of these options is set, or always if there are none. Its changes count for them."""
    needs: tuple[Option, ...] = ()
    """The pass runs only if all of these options are set too. Its changes count for them as well."""
    device: DeviceKind | None = None
    precision: Precision | None = None
    assumes_values: bool = False
    """Whether its changes are right only for the values that the job has fixed for some inputs."""

    @property
    def name(self) -> str:
        return f"{self.run.__module__}.{self.run.__qualname__}"


@dataclass(frozen=True)
class PrecisionSupport:
    """A precision that a back end runs, when it does, and how a graph is brought to it."""

    precision: Precision
    requires: tuple[Requirement, ...] = ()
    lowering: Callable[[PassInput], Lowering] | None = None
    """Converts a graph to the precision. Without it the graph stays in fp32, and the runtime has a switch."""
    options: tuple[Option, ...] = ()
    """The options that the lowering reads."""
    opset: int = USUAL_OPSET
    enforced: bool = False
    """Whether the runtime computes in this precision even where the model's own types are 16 bits wide."""


@dataclass(frozen=True)
class Rewrites:
    """A back end's passes, in order within each phase, and its precisions."""

    passes: tuple[Pass, ...]
    precisions: tuple[PrecisionSupport, ...]

    @property
    def options(self) -> tuple[Option, ...]:
        """The options of the passes and of the lowerings. An option comes after those that its pass needs."""
        of_passes = [option for each in self.passes for option in (*each.needs, *each.options)]
        return tuple(dict.fromkeys([*of_passes, *(option for each in self.precisions for option in each.options)]))

    def support(self, precision: Precision) -> PrecisionSupport | None:
        return next((support for support in self.precisions if support.precision is precision), None)


def _fp16(given: PassInput) -> Half:
    return Half(given, ir.DataType.FLOAT16)


def _bf16(given: PassInput) -> Lowering:
    return Half(given, ir.DataType.BFLOAT16)


def _int8(given: PassInput) -> Lowering:
    return StaticQuantizer(given, ir.DataType.INT8, rest=_fp16(given))


def _fp8(given: PassInput) -> Lowering:
    return StaticQuantizer(given, ir.DataType.FLOAT8E4M3FN, rest=_fp16(given))


FP32 = PrecisionSupport(Precision.FP32)
TF32 = PrecisionSupport(Precision.TF32, (GPU, compute_capability(8, 0)))
FP16 = PrecisionSupport(Precision.FP16, (GPU, compute_capability(6, 0)), _fp16)
# Operator set 22 is the first with bf16 convolutions, and 19 the first with fp8 and 16-bit scales in Q/DQ nodes.
BF16 = PrecisionSupport(Precision.BF16, (GPU, compute_capability(8, 0)), _bf16, opset=22)
INT8 = PrecisionSupport(
    Precision.INT8,
    (GPU, compute_capability(7, 5), WEIGHTED_LAYERS, calibration(Precision.INT8, "int8")),
    _int8,
    opset=19,
)
FP8 = PrecisionSupport(
    Precision.FP8, (GPU, compute_capability(8, 9), WEIGHTED_LAYERS, calibration(Precision.FP8, "fp8")), _fp8, opset=19
)
