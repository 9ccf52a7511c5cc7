"""The options with which Inductor's programs are built. Each default is the first guess, as a build is slow."""

from enginetune.api.spec import Precision
from enginetune.backends.options.conditions import CONVOLUTION, GPU, MATMULS, condition, has_operator
from enginetune.backends.options.option import LayerKind, Option, OptionStage, one_of
from enginetune.backends.options.shared import (
    CUDA_GRAPH_OF_PARTS,
    DYNAMIC_BATCH,
    EIGHT_BIT_LAYERS,
    FIXED_PROGRAMS,
    OVERLAP,
    PREFETCH,
    STREAMS,
    TOKEN_BUDGET,
    unless_any_size,
)

MEASURED = "measured"
"""The value with which each shape of layer gets the kernel that is fastest for it."""

_NARROW = frozenset({Precision.FP16, Precision.BF16, Precision.INT8, Precision.FP8})
_MATMUL = condition("a MatMul", lambda context: has_operator(context, *MATMULS))
ATTENTION = condition("a Softmax or an Attention", lambda context: has_operator(context, "Softmax", "Attention"))

LAYOUT = Option(
    "layout",
    OptionStage.BUILD,
    "The order of an image's axes in memory",
    takes=one_of("channels_last", "channels_first"),
    default="channels_last",
    requires=(CONVOLUTION,),
    precisions=frozenset({Precision.FP32, Precision.TF32, Precision.FP16, Precision.BF16}),
    touches=LayerKind.CONVOLUTION,
)
CONVOLUTION_KERNEL = Option(
    "convolution_kernel",
    OptionStage.BUILD,
    "The kernel of each convolution that it suits. `cudnn_fused` includes the bias, a residual and a ReLU, and "
    "`cublas` takes 1x1 and patch convolutions as MatMuls",
    takes=one_of(MEASURED, "cudnn", "cudnn_fused", "cublas", "triton"),
    default=MEASURED,
    requires=(GPU, CONVOLUTION),
    searched_values=(MEASURED, "cudnn", "cudnn_fused"),
    precisions=_NARROW,
    needs={LAYOUT: "channels_last"},
    touches=LayerKind.CONVOLUTION,
)
MATMUL_KERNEL = Option(
    "matmul_kernel",
    OptionStage.BUILD,
    "The kernel of each MatMul with weights that it suits. `cublaslt` and `triton` include the activation, and "
    "compute GELU in its tanh form",
    takes=one_of(MEASURED, "cublas", "cublaslt", "triton"),
    default=MEASURED,
    requires=(GPU, _MATMUL),
    searched_values=(MEASURED, "cublas", "cublaslt"),
    precisions=_NARROW,
    touches=LayerKind.MATMUL,
)
ATTENTION_KERNEL = Option(
    "attention_kernel",
    OptionStage.BUILD,
    "The kernel of each attention that it suits",
    takes=one_of(MEASURED, "cudnn", "flash", "efficient", "triton"),
    default=MEASURED,
    requires=(GPU, ATTENTION),
    searched_values=(MEASURED, "cudnn", "triton"),
    precisions=_NARROW,
    touches=LayerKind.ATTENTION,
)
PACK_MATMULS = Option(
    "pack_matmuls",
    OptionStage.BUILD,
    "Computes MatMuls that read the same tensor, such as query, key and value, as one",
    default="1",
    requires=(_MATMUL,),
)
AUTOTUNE = Option(
    "autotune",
    OptionStage.BUILD,
    "How hard Inductor searches: among a few launch settings for each of its kernels, step by step from the best of "
    "them, or among its own MatMuls and convolutions too, which takes minutes",
    takes=one_of("quick", "descent", "max"),
    default="quick",
    searched_with=(GPU,),
    slows_builds={"descent": 2, "max": 6},
)

BUILD = (
    LAYOUT,
    CONVOLUTION_KERNEL,
    MATMUL_KERNEL,
    ATTENTION_KERNEL,
    PACK_MATMULS,
    AUTOTUNE,
    unless_any_size(DYNAMIC_BATCH),
    unless_any_size(FIXED_PROGRAMS),
)
ALL = (*BUILD, EIGHT_BIT_LAYERS, CUDA_GRAPH_OF_PARTS, PREFETCH, OVERLAP, unless_any_size(STREAMS), TOKEN_BUDGET)
