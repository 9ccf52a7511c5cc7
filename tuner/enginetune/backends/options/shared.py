"""The options of shared passes, and those that an engine acts on itself. A back end lists those that it supports."""

import math
from collections.abc import Mapping
from dataclasses import replace

from enginetune.api.spec import Io, Precision
from enginetune.backends.context import TuningContext
from enginetune.backends.options.conditions import (
    CAPTURABLE,
    CONVOLUTION,
    CPU,
    GPU,
    REPEATABLE,
    STATE,
    compute_capability,
    condition,
    first_unmet,
    has_operator,
    is_on_gpu,
    runs_in_bulk,
)
from enginetune.backends.options.option import LayerKind, Option, OptionStage, one_of, resolve, whole_number
from enginetune.model.inputs.ragged import MOST_TOKENS

# Weights up to this size stay in a recent GPU's cache from call to call.
_CACHED_BYTES = 16 * 2**20
MOST_FIXED_PROGRAMS = 3
_MANY_VALUES = 2_000_000  # About a millisecond of copying.


def has_axis_to_pin(context: TuningContext) -> bool:
    signature = context.model.info.signature
    return bool(signature.batch_dim) or any(dim.is_fixed for dim in signature.dims.values())


def thread_counts(context: TuningContext) -> tuple[str, ...]:
    """Returns the numbers of threads to try: all, half, a quarter and one of the usable cores."""
    cores = context.device.cores or 1
    return tuple(map(str, sorted({1, max(1, cores // 4), max(1, cores // 2), cores}, reverse=True)))


def _has_fp32_tensor(context: TuningContext) -> bool:
    signature = context.model.info.signature
    return any(tensor.dtype == "float32" for tensor in (*signature.inputs, *signature.outputs))


def _can_split_batch(context: TuningContext) -> bool:
    signature = context.model.info.signature
    return max(context.batch_sizes) > 1 and all(t.batch_axis == 0 for t in (*signature.inputs, *signature.outputs))


def _has_smaller_calls(context: TuningContext) -> bool:
    """Whether the job says that some calls do not fill a batch."""
    largest = max(context.batch_sizes)
    return any((call.rows or largest) < largest for call in context.model.calls.traffic)


def has_partial_batches(context: TuningContext) -> bool:
    """Returns whether the mix has calls that do not fill a batch, as it does unless the job's traffic has none."""
    is_batched = bool(context.model.info.signature.batch_dim) and max(context.batch_sizes) > 1
    return is_batched and (not context.model.calls.is_given or _has_smaller_calls(context))


def pays_for_spare_rows(context: TuningContext) -> bool:
    """Returns whether to guess against a fixed batch. On a CPU, a row that only fills a batch costs its full time."""
    return has_partial_batches(context) and not is_on_gpu(context)


def _expects_any_size(context: TuningContext) -> bool:
    """Returns whether to guess a dynamic batch. Where an axis varies already, a fixed batch gains little."""
    return _has_smaller_calls(context) or (is_ranged(context) and len(context.batch_sizes) > 1)


def is_ranged(context: TuningContext) -> bool:
    return not all(dim.is_fixed for dim in context.model.info.signature.dims.values())


def _has_length_to_pad(context: TuningContext) -> bool:
    ranged = [axis for axis, dim in context.model.info.signature.dims.items() if not dim.is_fixed]
    return len(ranged) == 1 and ranged[0] in context.model.calls.rules.padding


def _copies_are_slow(context: TuningContext) -> bool:
    signature = context.model.info.signature
    sizes = {name: dim.opt for name, dim in signature.dims.items()} | {signature.batch_dim: max(context.batch_sizes)}
    values = sum(
        math.prod(sizes.get(axis, 1) if isinstance(axis, str) else axis for axis in tensor.shape)
        for tensor in (*signature.inputs, *signature.outputs)
    )
    return context.spec.objective.io is Io.HOST and values > _MANY_VALUES


PIN_DIMENSIONS = Option(
    "pin_dimensions",
    OptionStage.GRAPH,
    "Fixes the batch size and each axis that has one size, so that shape arithmetic folds away",
    requires=(condition("an axis to fix", lambda context: has_axis_to_pin(context) or has_operator(context, "Shape")),),
    first_guess=lambda context: "1" if is_on_gpu(context) else None,
)
DYNAMIC_BATCH = Option(
    "dynamic_batch",
    OptionStage.BUILD,
    "Compiles for any number of rows up to the batch size, so that a smaller call is not padded to a full batch",
    requires=(
        condition("batches of several rows", lambda c: c.model.info.signature.batch_dim and max(c.batch_sizes) > 1),
    ),
    searched_with=(condition("smaller calls in the mix", lambda c: has_partial_batches(c) or len(c.batch_sizes) > 1),),
    first_guess=lambda context: "1" if _expects_any_size(context) or pays_for_spare_rows(context) else None,
    fragile=True,
)
RAGGED = condition("padding that no output shows", lambda context: context.model.calls.rules.ragged)
HOST_ARRAYS = condition("host arrays", lambda context: context.spec.objective.io is Io.HOST or not is_on_gpu(context))
_ATTENTION = condition("attention", lambda context: has_operator(context, "Softmax", "Attention"))
TOKEN_BUDGET = Option(
    "token_budget",
    OptionStage.LANE,
    "The most tokens in one run, once a call's padding is dropped. With 0, the batch size alone limits a run, or 8,192 "
    "tokens one that is packed",
    takes=whole_number(0, MOST_TOKENS),
    requires=(RAGGED, HOST_ARRAYS),
    searched_with=(condition("batches of several rows", lambda context: max(context.batch_sizes) > 1),),
    searched_values=lambda context: ("4096", "16384") if is_on_gpu(context) else ("256", "1024"),
    first_guess=lambda context: None if is_on_gpu(context) else "1024",
)
PACK_TOKENS = Option(
    "pack_tokens",
    OptionStage.GRAPH,
    "Computes the tokens of all rows as one row without padding. A run then takes any number of rows",
    requires=(RAGGED, HOST_ARRAYS, _ATTENTION),
    searched_with=(GPU,),
    first_guess="1",
    fragile=True,
    computes_weights=True,
)


def takes_any_rows(options: Mapping[str, str]) -> bool:
    """Returns whether a graph is rewritten and compiled with its batch axis left open."""
    has_cache = FIXED_CACHE.is_set_in(options) and not PIN_DIMENSIONS.is_set_in(options)
    return has_cache or DYNAMIC_BATCH.is_set_in(options) or PACK_TOKENS.is_set_in(options)


def unless_any_size(option: Option) -> Option:
    """Returns an option as a back end has it that packs tokens and fixes caches, as it has no effect with either."""

    def needs(context: TuningContext) -> Mapping[Option, str]:
        allowed = (o for o in (PACK_TOKENS, FIXED_CACHE_ON_GPU) if not (o.computes_weights and context.spec.refit))
        possible = (each for each in allowed if not first_unmet((*each.requires, GPU), context))
        return {**resolve(option.needs, context), **dict.fromkeys(possible, "0")}

    return replace(option, needs=needs)


FIXED_PROGRAMS = Option(
    "fixed_programs",
    OptionStage.BUILD,
    "How many of the most frequent sizes get a program of their own, beside the one for every size. All share one "
    "set of weights",
    takes=whole_number(0, MOST_FIXED_PROGRAMS),
    requires=(condition("calls of several sizes", lambda c: is_ranged(c) or _has_smaller_calls(c)),),
    # A decoder's cache has another length in every step.
    searched_with=(condition("no state", lambda context: not context.model.calls.rules.state),),
    searched_values=lambda context: ("0", "1", *[str(MOST_FIXED_PROGRAMS)] * (len(context.model.calls.traffic) > 1)),
    first_guess="1",
    slows_builds={"1": 1.2, "2": 2, "3": 3},
    extends_build=True,
)
PAD_LENGTHS = Option(
    "pad_lengths",
    OptionStage.LANE,
    "Pads short texts to a few lengths, since each change of the length costs the runtime a new plan",
    requires=(condition("one axis that varies and may be padded", _has_length_to_pad),),
    first_guess=lambda context: "1" if len(context.model.calls.traffic) > 1 else None,
)
NARROW_IO = Option(
    "narrow_io",
    OptionStage.GRAPH,
    "Copies inputs and outputs as fp16",
    requires=(GPU, condition("an fp32 input or output", _has_fp32_tensor)),
    # With host arrays the cast falls to the CPU, which takes longer than the smaller copy saves.
    first_guess=lambda context: "1" if context.spec.objective.io is Io.DEVICE else None,
    precisions=frozenset({Precision.FP16, Precision.INT8, Precision.FP8}),
)
RESHAPE_STEM = Option(
    "reshape_stem",
    OptionStage.GRAPH,
    "Reads blocks of pixels as channels in the first convolution",
    requires=(GPU, CONVOLUTION),
    first_guess="1",
    precisions=frozenset({Precision.FP16}),
    computes_weights=True,
    touches=LayerKind.CONVOLUTION,
)
CUDA_GRAPH = Option(
    "enable_cuda_graph",
    OptionStage.LANE,
    "Launches all kernels of a call as one CUDA graph",
    requires=(GPU, CAPTURABLE),
    first_guess="1",
    fragile=True,
)
CUDA_GRAPH_OF_PARTS = replace(CUDA_GRAPH, requires=(GPU, REPEATABLE))
"""The same, for a back end that leaves control flow and data-dependent shapes to another part of the engine."""
PREFETCH = Option(
    "prefetch_weights",
    OptionStage.LANE,
    "Brings the next layers' weights into the GPU's cache while earlier ones run",
    requires=(GPU, condition("over 16 MiB of weights", lambda c: c.model.info.facts.weight_bytes > _CACHED_BYTES)),
    # The kernels of a decoder's step fetch their own weights ahead.
    first_guess=lambda context: None if runs_in_bulk(context) or context.model.calls.rules.state else "1",
    needs={CUDA_GRAPH: "1"},
)
OVERLAP = Option(
    "overlap_launches",
    OptionStage.LANE,
    "Starts each of the compiler's kernels while the kernel before it ends",
    requires=(GPU, compute_capability(9, 0)),
    first_guess="1",
    needs={CUDA_GRAPH: "1"},
)
STREAMS = Option(
    "batch_streams",
    OptionStage.LANE,
    "Splits a batch over streams, so that copies overlap with compute",
    takes=whole_number(1, 16),
    default="1",
    requires=(GPU, CAPTURABLE, condition("a batch on every tensor's first axis", _can_split_batch)),
    searched_values=("1", "2", "4"),
    first_guess=lambda context: "2" if _copies_are_slow(context) and not _expects_any_size(context) else None,
    # Only a captured graph is queued fast enough for one thread to keep several streams busy.
    needs={CUDA_GRAPH: "1"},
    divides_batch=True,
)
EIGHT_BIT_LAYERS = Option(
    "eight_bit_layers",
    OptionStage.BUILD,
    "The layers that are quantized: those that measure faster in 8 bits than in fp16 at the usual size, or all",
    takes=one_of("faster", "all"),
    default="faster",
    requires=(GPU,),
    searched_with=None,
    precisions=frozenset({Precision.INT8, Precision.FP8}),
)
FIXED_CACHE = Option(
    "fixed_cache",
    OptionStage.GRAPH,
    "Writes a decoder's cache in place, and attends to its filled part",
    requires=(CPU, STATE, _ATTENTION),
    first_guess="1",
    fragile=True,
)
FIXED_CACHE_ON_GPU = replace(FIXED_CACHE, requires=(GPU, STATE, HOST_ARRAYS, _ATTENTION))
"""The same, for a back end that follows `backends.caches`."""
