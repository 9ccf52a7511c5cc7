"""The options that make few bits more accurate on a CPU, and their pass, which any back end can declare."""

import onnx_ir as ir

from enginetune.api.spec import Precision
from enginetune.backends.options.conditions import CPU, MATMULS, condition, has_operator, has_samples, is_convolutional
from enginetune.backends.options.option import Option, OptionStage, one_of
from enginetune.backends.rewriting.declarations import Pass, PassPhase
from enginetune.graph.precision.outliers import even_out
from enginetune.graph.stages import PassInput

_SAMPLES = condition("samples", has_samples)
OUTLIERS = Option(
    "outliers",
    OptionStage.GRAPH,
    "Evens out the inputs of MatMuls: `smooth` moves outlying channels into the weights, as SmoothQuant does, and "
    "`rotate` adds a Hadamard rotation",
    takes=one_of("keep", "smooth", "rotate"),
    default="keep",
    requires=(CPU, condition("a MatMul", lambda context: has_operator(context, *MATMULS))),
    searched_with=(_SAMPLES, condition("mostly MatMuls", lambda context: not is_convolutional(context))),
    first_guess="rotate",
    precisions=frozenset({Precision.INT8}),
    computes_weights=True,
)
ROUNDING = Option(
    "rounding",
    OptionStage.GRAPH,
    "How weights are rounded. With `gptq`, each makes up for the errors of those before it",
    takes=one_of("gptq", "nearest"),
    default="gptq",
    requires=(CPU, _SAMPLES),
    # It costs a call no time, so a search would choose by chance.
    searched_with=None,
    precisions=frozenset({Precision.INT8, Precision.INT8_WEIGHTS, Precision.INT4_WEIGHTS}),
    computes_weights=True,
)


def wants_gptq(given: PassInput) -> bool:
    return given.values[ROUNDING.name] == "gptq" and given.model.info.data != "synthetic"


def _even_out(graph: ir.Model, given: PassInput) -> int:
    return even_out(graph, given, rotates=given.values[OUTLIERS.name] == "rotate")


EVEN_OUT = Pass(_even_out, PassPhase.CALIBRATED, (OUTLIERS,))
