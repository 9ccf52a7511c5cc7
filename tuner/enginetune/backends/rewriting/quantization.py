"""The options that make few bits more accurate, and their passes, which any back end can declare."""

from collections.abc import Callable

import onnx_ir as ir

from enginetune.api.spec import Precision
from enginetune.backends.context import TuningContext
from enginetune.backends.options.conditions import (
    MATMULS,
    Requirement,
    condition,
    has_operator,
    has_samples,
    is_convolutional,
    is_on_gpu,
)
from enginetune.backends.options.option import Option, OptionStage, one_of
from enginetune.backends.rewriting.declarations import Pass, PassPhase, PrecisionSupport
from enginetune.graph.precision.lowering import Half, Lowering
from enginetune.graph.precision.outliers import even_out
from enginetune.graph.precision.weights import WeightQuantizer
from enginetune.graph.stages import PassInput

_SAMPLES = condition("samples", has_samples)
_MATMUL = condition("a MatMul", lambda context: has_operator(context, *MATMULS))
_MOSTLY_MATMULS = condition("mostly MatMuls", lambda context: not is_convolutional(context))
# Smaller groups are slower, and at 8 bits hardly more accurate.
_GROUP_OF_8_BITS = 128
OUTLIERS = Option(
    "outliers",
    OptionStage.GRAPH,
    "Evens out the inputs of MatMuls: `smooth` moves outlying channels into the weights, as SmoothQuant does, and "
    "`rotate` adds a Hadamard rotation",
    takes=one_of("keep", "smooth", "rotate"),
    default="keep",
    requires=(_MATMUL,),
    searched_with=(_SAMPLES, _MOSTLY_MATMULS),
    # On a GPU a rotation is a kernel of its own, and smoothing is a part of the norm or the activation before it.
    first_guess=lambda context: "smooth" if is_on_gpu(context) else "rotate",
    buys_accuracy=True,
    precisions=frozenset({Precision.INT8}),
    computes_weights=True,
)
SCALES = Option(
    "scales",
    OptionStage.GRAPH,
    "What shares a scale in the input of a MatMul: the whole tensor, with a calibrated one, or each row, with its own "
    "largest magnitude",
    takes=one_of("tensor", "row"),
    default="tensor",
    requires=(_MATMUL,),
    searched_with=(_MOSTLY_MATMULS,),
    first_guess=lambda _: "row",
    buys_accuracy=True,
    precisions=frozenset({Precision.INT8, Precision.FP8}),
)
ROUNDING = Option(
    "rounding",
    OptionStage.GRAPH,
    "How weights are rounded. With `gptq`, each makes up for the errors of those before it",
    takes=one_of("gptq", "nearest"),
    default="gptq",
    requires=(_SAMPLES,),
    # It costs a call no time, so a search would choose by chance.
    searched_with=None,
    precisions=frozenset({Precision.INT8, Precision.INT8_WEIGHTS, Precision.INT4_WEIGHTS}),
    computes_weights=True,
)
GROUP_SIZE = Option(
    "group_size",
    OptionStage.GRAPH,
    "How many weights of 4 bits share a scale",
    takes=one_of("32", "64", "128"),
    default="32",
    precisions=frozenset({Precision.INT4_WEIGHTS}),
    computes_weights=True,
)


def wants_gptq(given: PassInput) -> bool:
    return given.values[ROUNDING.name] == "gptq" and given.model.info.data != "synthetic"


def wants_rows(given: PassInput) -> bool:
    return given.values[SCALES.name] == "row"


def few_bits(
    precision: Precision, device: Requirement, rest: Callable[[PassInput], Half] | None = None
) -> PrecisionSupport:
    """Declares `int8-weights` or `int4-weights`. `rest` lowers all other numbers."""

    def lowering(given: PassInput) -> Lowering:
        bits, size = int(8 * precision.weight_bytes), int(given.values.get(GROUP_SIZE.name, _GROUP_OF_8_BITS))
        return WeightQuantizer(given, bits, size, rest(given) if rest else None, gptq=wants_gptq(given))

    def is_wanted(context: TuningContext) -> bool:
        return bool(context.model.calls.rules.state) or precision in (context.spec.search.precisions or ())

    options = (GROUP_SIZE, ROUNDING) if precision is Precision.INT4_WEIGHTS else (ROUNDING,)
    wanted = condition("a state, or a job that names it", is_wanted)
    return PrecisionSupport(precision, (device, wanted, _MATMUL), lowering, options)


def _even_out(graph: ir.Model, given: PassInput) -> int:
    return even_out(graph, given, rotates=given.values[OUTLIERS.name] == "rotate")


EVEN_OUT = Pass(_even_out, PassPhase.CALIBRATED, (OUTLIERS,))
