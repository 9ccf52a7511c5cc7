"""The options of ONNX Runtime's sessions, grouped by the way in which they reach one."""

from collections.abc import Mapping

from enginetune.api.spec import Precision
from enginetune.backends.context import TuningContext
from enginetune.backends.onnxruntime.rewrite_options import FUSE_TRANSFORMER
from enginetune.backends.options.conditions import (
    CPU,
    GPU,
    MEMORY_LIMIT,
    Requirement,
    condition,
    has_operator,
    is_on_gpu,
)
from enginetune.backends.options.option import SWITCH, LayerKind, Option, OptionStage, Values, one_of, whole_number
from enginetune.backends.options.shared import CUDA_GRAPH, PREFETCH, STREAMS, TOKEN_BUDGET, is_ranged, thread_counts

_THREADS = whole_number(0, 4096)
_ANY_NUMBER = whole_number(0, 2**64 - 1)
_CONVOLUTIONS = Requirement(
    "a convolution",
    lambda c: (
        None
        if has_operator(c, "Conv", "ConvTranspose", "com.microsoft::FusedConv")
        else "the model has no convolutions"
    ),
    "cuDNN and NHWC options",
)
_CUDNN = (GPU, _CONVOLUTIONS)


def _unsearched(
    name: str, summary: str, default: str = "0", takes: Values = SWITCH, requires: tuple[Requirement, ...] = ()
) -> Option:
    return Option(name, OptionStage.SESSION, summary, takes, default, requires, searched_with=None)


def _threads_beside_callers(counts: tuple[str, ...], calls: int) -> str:
    """Returns a size for the thread pool that leaves a core to each caller, since callers compute too."""
    room = max(1, max(map(int, counts)) - calls + 1)
    return str(max(int(count) for count in counts if int(count) <= room))


def _needs_for_attention(context: TuningContext) -> Mapping[Option, str]:
    has_own = any("Attention" in operator for operator in context.model.info.facts.operators)
    return {} if has_own else {FUSE_TRANSFORMER: "1"}


LEVEL = Option(
    "graph_optimization_level",
    OptionStage.SESSION,
    "Which of its own rewrites ONNX Runtime applies",
    takes=one_of("all", "extended", "basic", "disabled"),
    default="all",
    searched_values=lambda context: ("all", "basic") if is_on_gpu(context) else ("all", "extended", "basic"),
    as_written="disabled",
)
EXECUTION_MODE = _unsearched(
    "execution_mode", "Whether branches of the graph run side by side", "sequential", one_of("sequential", "parallel")
)
ATTRIBUTES = (
    Option(
        "intra_op_num_threads",
        OptionStage.SESSION,
        "The threads that share one operator. 0 counts the machine's cores, and ignores a container's limit",
        takes=_THREADS,
        searched_with=(CPU,),
        searched_values=lambda context: ("0", *thread_counts(context)),
        first_guess=lambda context: thread_counts(context)[0],
        for_parallel_calls=_threads_beside_callers,
    ),
    LEVEL,
    Option(
        "enable_mem_pattern",
        OptionStage.SESSION,
        "Reuses the last call's memory layout",
        default="1",
        searched_with=(CPU,),
    ),
    Option(
        "enable_cpu_mem_arena",
        OptionStage.SESSION,
        "Keeps freed host memory",
        default="1",
        searched_with=(CPU, MEMORY_LIMIT),
    ),
    EXECUTION_MODE,
    _unsearched("inter_op_num_threads", "The threads that run branches side by side", takes=_THREADS),
)
"""Attributes of SessionOptions."""

EXACT_INT8 = Option(
    "session.x64quantprecision",
    OptionStage.SESSION,
    "Keeps int8 sums from saturating on a CPU without VNNI",
    requires=(CPU,),
    precisions=frozenset({Precision.INT8}),
    mends_quantized_models=True,
)
CONFIG_ENTRIES = (
    Option(
        "session.intra_op.allow_spinning",
        OptionStage.SESSION,
        "Lets idle threads spin",
        default="1",
        searched_with=(CPU,),
    ),
    EXACT_INT8,
    Option(
        "ep.cuda.enable_gemm_auto_tune",
        OptionStage.SESSION,
        "Picks MatMul kernels by timing them",
        requires=(GPU,),
        searched_with=(condition("a MatMul", lambda context: has_operator(context, "MatMul")),),
        precisions=frozenset({Precision.FP16, Precision.BF16}),
        touches=LayerKind.MATMUL,
    ),
    _unsearched("mlas.enable_gemm_fastmath_arm64_bfloat16", "Multiplies in bf16 on Arm", requires=(CPU,)),
    _unsearched("optimization.enable_gelu_approximation", "Replaces GELU by its tanh form"),
    _unsearched("session.disable_prepacking", "Keeps weights in their stored layout"),
    _unsearched("session.dynamic_block_base", "Splits parallel loops more finely", takes=whole_number(0, 2**31 - 1)),
    _unsearched("session.force_spinning_stop", "Stops threads spinning at the end of a call"),
    _unsearched("session.inter_op.allow_spinning", "Lets the branches' idle threads spin", "1"),
    # Its default depends on the CPU, so either value is passed on.
    _unsearched("session.qdqisint8allowed", "Keeps signed int8 activations", "default", SWITCH.or_default()),
    _unsearched("session.use_device_allocator_for_initializers", "Keeps weights out of the memory arena"),
)
"""The entries that a job may set. ONNX Runtime ignores a misspelt one, and some others name files to write."""

PROVIDER_OPTIONS = (
    Option(
        "prefer_nhwc",
        OptionStage.SESSION,
        "Keeps channels last, as tensor cores want them",
        requires=_CUDNN,
        first_guess="1",
        touches=LayerKind.CONVOLUTION,
    ),
    Option(
        "fuse_conv_bias",
        OptionStage.SESSION,
        "Adds the bias inside each convolution's kernel",
        requires=_CUDNN,
        # With sizes that vary, a detector took four times as long to load and to check, and its CUDA graphs failed.
        searched_with=(condition("fixed sizes", lambda context: not is_ranged(context)),),
        # ONNX Runtime asks cuDNN to fuse a ConvTranspose's bias too, and fails the call if cuDNN proposes no kernel.
        first_guess=lambda context: None if has_operator(context, "ConvTranspose") else "1",
        touches=LayerKind.CONVOLUTION,
    ),
    Option(
        "cudnn_conv_algo_search",
        OptionStage.SESSION,
        "How cuDNN picks a kernel for each convolution",
        takes=one_of("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
        default="EXHAUSTIVE",
        requires=_CUDNN,
        searched_values=("EXHAUSTIVE", "HEURISTIC"),
        first_guess="HEURISTIC",
        touches=LayerKind.CONVOLUTION,
    ),
    Option(
        "cudnn_conv_use_max_workspace",
        OptionStage.SESSION,
        "Lets cuDNN use more memory for faster kernels",
        default="1",
        requires=_CUDNN,
        touches=LayerKind.CONVOLUTION,
    ),
    Option(
        "sdpa_kernel",
        OptionStage.SESSION,
        "Which attention kernel runs: 0 its own choice, 1 flash, 2 efficient, 4 TensorRT's, 8 cuDNN's, 16 unfused",
        takes=whole_number(0, 2**16),
        requires=(GPU,),
        searched_values=("0", "1", "2", "4", "8", "16"),
        needs=_needs_for_attention,
        touches=LayerKind.ATTENTION,
    ),
    Option(
        "arena_extend_strategy",
        OptionStage.SESSION,
        "How the GPU's memory arena grows",
        takes=one_of("kNextPowerOfTwo", "kSameAsRequested"),
        default="kNextPowerOfTwo",
        requires=(GPU,),
        searched_with=(MEMORY_LIMIT,),
    ),
    _unsearched("cudnn_conv1d_pad_to_nc1d", "Runs 1-D convolutions as 2-D ones of height 1", requires=_CUDNN),
    _unsearched(
        "gpu_mem_limit", "The most bytes in the GPU's memory arena", "default", _ANY_NUMBER.or_default(), (GPU,)
    ),
    _unsearched("tunable_op_enable", "Uses tunable operators", requires=(GPU,)),
    _unsearched("tunable_op_tuning_enable", "Tunes those operators in the first call", requires=(GPU,)),
)
"""Options of the CUDA provider."""

ALL = (*ATTRIBUTES, *CONFIG_ENTRIES, CUDA_GRAPH, PREFETCH, *PROVIDER_OPTIONS, STREAMS, TOKEN_BUDGET)


def chosen(group: tuple[Option, ...], options: Mapping[str, str]) -> dict[str, str]:
    """Returns the candidate's options that belong to one group."""
    return {option.name: options[option.name] for option in group if option.name in options}
