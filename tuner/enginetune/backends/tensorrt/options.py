"""TensorRT's options. Their conditions import the library, but only when a search space is built."""

from collections.abc import Mapping
from dataclasses import replace

from enginetune.api.spec import Precision
from enginetune.backends.context import TuningContext
from enginetune.backends.options import shared
from enginetune.backends.options.conditions import (
    CAPTURABLE,
    GPU,
    REPEATABLE,
    Requirement,
    compute_capability,
    condition,
    has_operator,
)
from enginetune.backends.options.option import (
    DEFAULT,
    SIZE,
    LayerKind,
    Option,
    OptionStage,
    matching,
    one_of,
    whole_number,
)


def _is_pruned(context: TuningContext) -> bool:
    from enginetune.backends.tensorrt.sparsity import has_sparse_weights

    return has_sparse_weights(context.model.path)


def _routes(context: TuningContext) -> tuple[str, ...]:
    from enginetune.backends.tensorrt.survey import survey_of, worth_trying

    return (DEFAULT, *worth_trying(survey_of(context).knobs, context.model.info.facts.operators))


def _why_not_replayable(context: TuningContext) -> str | None:
    from enginetune.backends.tensorrt.survey import survey_of

    if names := survey_of(context).shape_inputs:
        return f"TensorRT reads input {names[0]!r} on the host, and a graph would replay its first value"
    return None


def _why_not_capturable(context: TuningContext) -> str | None:
    """The compiled parts of a graph that is cut hold no control flow and no data-dependent shape."""
    from enginetune.backends.tensorrt.survey import survey_of

    reason = CAPTURABLE.why_not(context)
    return REPEATABLE.why_not(context) if reason and survey_of(context).lacking else reason


def _is_full_tensorrt(_: TuningContext) -> bool:
    return LEVEL.name not in unsupported()


def _has_several_sizes(context: TuningContext) -> bool:
    return len(context.model.calls.traffic) > 1


_NOT_RTX = condition("not TensorRT-RTX", _is_full_tensorrt)

LEVEL = Option(
    "builder_optimization_level",
    OptionStage.BUILD,
    "How long the builder searches for kernels",
    takes=one_of("3", "5", "4", "2", "1", "0"),
    default="3",
    searched_with=(_NOT_RTX,),
    # Level 5 times its generated kernels against the prebuilt ones, where level 3 picks by a rule that can be far off.
    first_guess="5",
    slows_builds={"4": 2, "5": 4},
)
WORKSPACE = Option(
    "workspace",
    OptionStage.BUILD,
    "The most scratch memory that a kernel may take",
    takes=SIZE.or_default(),
    default=DEFAULT,
    searched_values=(DEFAULT, "2Gi", "256Mi"),
)
TILING = Option(
    "tiling_optimization_level",
    OptionStage.BUILD,
    "How long the builder searches for tilings that stay in the cache",
    takes=one_of("none", "fast", "moderate", "full"),
    default="none",
    searched_with=(_NOT_RTX,),
    slows_builds={"moderate": 2, "full": 4},
)
AUX_STREAMS = Option(
    "max_aux_streams",
    OptionStage.BUILD,
    "How many further streams may run branches side by side",
    takes=whole_number(0, 99).or_default(),
    default=DEFAULT,
    searched_with=(_NOT_RTX,),
    searched_values=(DEFAULT, "0", "3"),
)
TACTIC_SOURCES = Option(
    "tactic_sources",
    OptionStage.BUILD,
    "Which optional families of convolution kernels the builder tries",
    takes=one_of(DEFAULT, "none", "edge_mask_convolutions", "jit_convolutions"),
    default=DEFAULT,
    searched_with=(_NOT_RTX, condition("a convolution", lambda c: has_operator(c, "Conv", "ConvTranspose"))),
    touches=LayerKind.CONVOLUTION,
)
SPARSITY = Option(
    "sparse_weights",
    OptionStage.BUILD,
    "Uses sparse tensor cores",
    searched_with=(_NOT_RTX, compute_capability(8, 0), condition("weights pruned to 2:4", _is_pruned)),
    first_guess="1",
    precisions=frozenset({Precision.FP16, Precision.BF16, Precision.INT8, Precision.FP8}),
)
BUILD_ROUTE = Option(
    "build_route",
    OptionStage.BUILD,
    "Settings of the compiler inside TensorRT",
    takes=matching(r"-[\w:.-]+=[\w.-]+( -[\w:.-]+=[\w.-]+)*", "settings like -knob=value").or_default(),
    default=DEFAULT,
    searched_with=(condition("TensorRT 11", lambda context: len(_routes(context)) > 1),),
    searched_values=_routes,
)
PROFILES = Option(
    "optimization_profiles",
    OptionStage.BUILD,
    "For how many sizes of the traffic, at most, the builder chooses kernels",
    takes=whole_number(1, 16),
    default="1",
    # RTX compiles kernels for each shape as it meets it.
    searched_with=(_NOT_RTX, condition("traffic of several sizes", _has_several_sizes)),
    searched_values=("1", "4"),
    first_guess="4",
    slows_builds={"4": 4},
)
VERSION_COMPATIBLE = Option(
    "version_compatible", OptionStage.BUILD, "Lets later releases of TensorRT load the plan", searched_with=None
)
HARDWARE_COMPATIBILITY = Option(
    "hardware_compatibility_level",
    OptionStage.BUILD,
    "Lets other GPUs load the plan",
    takes=one_of("none", "same_compute_capability", "ampere_plus"),
    default="none",
    searched_with=None,
)
SHAPE_HEADROOM = Option(
    "shape_input_headroom",
    OptionStage.BUILD,
    "By what factor an input that decides shapes may differ from the examples",
    takes=whole_number(1, 9999),
    default="4",
    searched_with=None,
)
CUDA_GRAPH = replace(
    shared.CUDA_GRAPH,
    requires=(
        GPU,
        replace(CAPTURABLE, why_not=_why_not_capturable),
        Requirement("no input that decides shapes", _why_not_replayable, "CUDA graphs"),
    ),
)

ALL = (
    *(LEVEL, WORKSPACE, TILING, AUX_STREAMS, TACTIC_SOURCES, SPARSITY, BUILD_ROUTE, PROFILES),
    *(VERSION_COMPATIBLE, HARDWARE_COMPATIBILITY, SHAPE_HEADROOM, CUDA_GRAPH, shared.STREAMS, shared.TOKEN_BUDGET),
)


def for_build(options: Mapping[str, str]) -> dict[str, str]:
    """Returns the candidate's options that make a plan differ from the default one."""
    return {o.name: options[o.name] for o in ALL if o.stage is OptionStage.BUILD and o.is_set_in(options)}


def for_tactics(options: Mapping[str, str]) -> dict[str, str]:
    """Returns the candidate's options, besides the level, that change which kernels the builder may choose."""
    deciding = (WORKSPACE, TILING, TACTIC_SOURCES, SPARSITY, VERSION_COMPATIBLE, HARDWARE_COMPATIBILITY)
    return {o.name: options[o.name] for o in deciding if o.is_set_in(options)}


def unsupported() -> set[str]:
    """Returns the options that the installed release accepts and does nothing with, or does not have."""
    from enginetune.backends.tensorrt import library

    not_in_rtx = (AUX_STREAMS, HARDWARE_COMPATIBILITY, LEVEL, SPARSITY, TACTIC_SOURCES, TILING, VERSION_COMPATIBLE)
    names = {option.name for option in not_in_rtx} if library.IS_RTX else set()
    return names if library.HAS_BUILD_ROUTES else names | {BUILD_ROUTE.name}
