"""ONNX's own operators for transformers, the kernels of attention, and the masks that those take."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from enginetune.backends.inductor.choices import REFERENCE, described
from enginetune.backends.inductor.operators.table import lowers
from enginetune.backends.inductor.options import ATTENTION_KERNEL, MEASURED
from enginetune.backends.inductor.scope import NodeCall, Scope
from enginetune.backends.inductor.tensors import HALVES
from enginetune.graph.ir.edit import attribute, made_by, operands
from enginetune.graph.ir.neutral import MaskKind
from enginetune.graph.ir.shapes import Shapes

READS_CACHE = "reads a cache"
"""A key of Scope.shared, set if some attention has one query. Its kernels then do the concatenations too."""

# In the original's fp32, a score that is added to a number below these is lost in the rounding.
_ABSORBING, _ABSORBING_IN_FP16 = -1e8, -3e4
_ALIGNMENT = 8
_CHUNK = 32


@dataclass(frozen=True)
class KernelMask:
    """A mask with four axes. A row that hides every key is spelled out, as kernels differ in what they make of one."""

    bias: Tensor
    has_scores: Tensor
    """False for a row whose scores the original loses in rounding. Such a row weighs its least hidden keys equally."""
    has_result: Tensor | None
    """False for a row that the original sets to zero."""


def row_states(bias: Tensor, dtype: torch.dtype, *, guarded: bool) -> KernelMask:
    """Returns the KernelMask for a bias. `guarded` says that a row of only minus infinity gives zeros."""
    bias = bias[(None,) * (4 - bias.ndim)]
    top = bias.amax(-1, keepdim=True)
    has_scores = top > (_ABSORBING_IN_FP16 if bias.dtype == torch.float16 else _ABSORBING)
    levelled = torch.where(has_scores, bias, torch.where(bias == top, 0.0, -torch.inf))
    return KernelMask(levelled.to(dtype), has_scores, top > -torch.inf if guarded else None)


class AttentionStep:
    """A neutral attention node. Keys and values that the graph repeats for several heads are read once."""

    def __init__(self, shapes: Shapes, node: ir.Node) -> None:
        query, key, value, *masks = operands(node)
        self._is_swapped = bool(attribute(node, "key_is_swapped"))
        swap = made_by(key, "Transpose")
        if self._is_swapped and swap and tuple(attribute(swap, "perm", ())) == (0, 1, 3, 2):
            key, self._is_swapped = operands(swap)[0], False
        shared_key, shared_value = _before_repeat(shapes, key), _before_repeat(shapes, value)
        if shared_key and shared_value and (shapes.of(shared_key) or ())[1] == (shapes.of(shared_value) or ())[1]:
            key, value = shared_key, shared_value
        self.node, self.reads, self.writes = node, [query, key, value, *masks], list(node.outputs)

    def run(self, scope: Scope) -> list[Tensor]:
        query, key, value = map(scope.tensor, self.reads[:3])
        key = key.transpose(2, 3) if self._is_swapped else key
        return [attend(scope, self, query, key, value, self._mask(scope, query.dtype), attribute(self.node, "scale"))]

    def _mask(self, scope: Scope, dtype: torch.dtype) -> KernelMask | None:
        kinds, fills, guarded = (attribute(self.node, name) for name in ("masks", "fills", "guarded"))
        parts = tuple(zip(self.reads[3:], kinds, fills, strict=True))
        if parts and (parts, guarded, dtype) not in scope.shared:
            zero = torch.zeros((), dtype=dtype, device=scope.device)
            bias = summed_masks(self.node, list(map(scope.tensor, self.reads[3:])), zero)
            scope.shared[parts, guarded, dtype] = row_states(bias, dtype, guarded=bool(guarded))
        mask: KernelMask | None = scope.shared.get((parts, guarded, dtype))
        return mask


class PackedAttentionStep(AttentionStep):
    """A neutral attention node on packed tokens."""

    def run(self, scope: Scope) -> list[Tensor]:
        query, key, value, spans, slots, places, *table = map(scope.tensor, self.reads)
        key = key.transpose(2, 3) if self._is_swapped else key
        query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value.to(query.dtype)))
        scale, bias = attribute(self.node, "scale") or 1 / math.sqrt(query.shape[3]), table[0] if table else None
        kernels: dict[str, Callable[[], Tensor]] = {
            REFERENCE: functools.partial(_unpacked, query, key, value, spans, slots, places, bias, scale)
        }
        if query.is_cuda and query.dtype in HALVES and key.shape[1] == value.shape[1]:
            from enginetune.backends.inductor.operators.triton_attention import packed_attentions

            kernels |= packed_attentions(query, key, value, spans, slots.shape[1], bias, scale)
        facts = ("packed attention", query, key, value, slots, bias)
        return [scope.choices.pick(self, kernels, MEASURED, lambda: described(*facts), lambda run: (run, run()))()]


def _unpacked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    slots: Tensor,
    places: Tensor,
    table: Tensor | None,
    scale: float,
) -> Tensor:
    """Computes attention on padded rows, and packs its result."""
    columns = torch.arange(slots.shape[1], device=slots.device)
    bias = torch.where(columns < spans[:, 1, None, None, None].clamp(min=1), 0.0, -torch.inf)
    if table is not None:
        bias = bias + table[:, table.shape[1] // 2 + columns - columns[:, None]]
    query, key, value = (x[0].transpose(0, 1)[slots].transpose(1, 2) for x in (query, key, value))
    result = _any(query, key, value, bias.to(query.dtype).expand(*query.shape[:3], -1), scale)
    return result[places[:, 0], :, places[:, 1]].transpose(0, 1)[None]


def summed_masks(node: ir.Node, masks: Sequence[Tensor], bias: Tensor) -> Tensor:
    """Applies the masks of a neutral attention node to a bias."""
    for mask, kind, fill in zip(masks, attribute(node, "masks"), attribute(node, "fills"), strict=True):
        if kind == MaskKind.ADDED:
            bias = bias + mask
        else:
            bias = torch.where(mask if kind == MaskKind.VISIBLE_WHERE_TRUE else ~mask, bias, fill)
    return bias


def _before_repeat(shapes: Shapes, value: ir.Value) -> ir.Value | None:
    """Sees through Unsqueeze, Expand and Reshape, with which exporters repeat each head for its group."""
    merge = made_by(value, "Reshape")
    repeat = made_by(merge.inputs[0], "Expand") if merge else None
    spread = made_by(repeat.inputs[0], "Unsqueeze", "Reshape") if repeat else None
    if repeat is None or spread is None:
        return None
    source = operands(spread)[0]
    few, single, wide, many = (shapes.of(v) or () for v in (source, spread.outputs[0], repeat.outputs[0], value))
    if len(few) != 4 or len(wide) != 5 or single != (*few[:2], 1, *few[2:]) or wide != (*few[:2], wide[2], *few[2:]):
        return None
    return source if many == (few[0], few[1] * wide[2], *few[2:]) else None


def attend(
    scope: Scope, layer: object, query: Tensor, key: Tensor, value: Tensor, mask: KernelMask | None, scale: float | None
) -> Tensor:
    """Computes attention on [batch, heads, tokens, head size]. The keys and values may have fewer heads."""
    scale, family = scale or 1 / math.sqrt(query.shape[3]), ATTENTION_KERNEL.value_in(scope.options)
    batch = torch.broadcast_shapes(*(x.shape[:1] for x in (query, key, value, *([mask.bias] if mask else []))))[0]
    heads = max(x.shape[1] for x in (query, key, value))
    shared = max(key.shape[1], value.shape[1])
    query, key = query.expand(batch, heads, -1, -1), key.expand(batch, shared, -1, -1)
    value = value.to(query.dtype).expand(batch, shared, -1, -1)
    if (
        query.is_cuda
        and family == MEASURED
        and shared == heads
        and isinstance(query.shape[2], int)
        and query.shape[2] == 1
    ):
        scope.shared[READS_CACHE] = True
        return _masked(_as_reductions, query, key, value, mask, scale)

    query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value))
    libraries: dict[str, Callable[..., Tensor]] = {REFERENCE: _any}
    is_fast = (
        query.is_cuda and query.dtype in HALVES and query.shape[3] % _ALIGNMENT == value.shape[3] % _ALIGNMENT == 0
    )
    if is_fast and not mask:
        libraries["flash"] = _flash
    # cuDNN plans anew for each shape and refuses some lengths. The other needs a mask whose rows are aligned.
    if is_fast and isinstance(query.shape[2], int) and isinstance(key.shape[2], int):
        libraries |= {"cudnn": _cudnn} if isinstance(batch, int) else {}
        libraries["efficient"] = _efficient
    kernels: dict[str, Callable[[], Tensor]] = {
        name: functools.partial(_masked, library, query, key, value, mask, scale) for name, library in libraries.items()
    }
    if is_fast:
        from enginetune.backends.inductor.operators.triton_attention import tiled_attentions

        kernels |= tiled_attentions(query, key, value, mask, scale)
    facts = ("attention", query, key, value, mask and mask.bias, mask and mask.has_result is None)
    return scope.choices.pick(layer, kernels, family, lambda: described(*facts), lambda kernel: (kernel, kernel()))()


def _masked(
    library: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: KernelMask | None, scale: float
) -> Tensor:
    if mask is None:
        return library(query, key, value, None, scale)
    bias = mask.bias.expand(*query.shape[:3], key.shape[2])
    result = library(query * mask.has_scores, key, value, bias, scale)
    return result if mask.has_result is None else result * mask.has_result


def _as_reductions(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Computes attention for one query as sums, so that the compiler reads a cache without appending to it first."""
    scores = (query.float() * key.float()).sum(3) * scale
    shares = torch.softmax(scores if bias is None else scores + bias[:, :, 0], 2)
    # In two stages, since one long sum for each of so few results would leave most of the GPU idle.
    chunks = (key.shape[2] + _CHUNK - 1) // _CHUNK
    terms = functional.pad(shares[..., None] * value.float(), (0, 0, 0, chunks * _CHUNK - key.shape[2]))
    return terms.reshape(*terms.shape[:2], chunks, _CHUNK, -1).sum(3).sum(2, keepdim=True).to(query.dtype)


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _any(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    key, value = (_repeated(x, query.shape[1]) for x in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)


def _cudnn(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    return torch._scaled_dot_product_cudnn_attention(query, key, value, bias, False, scale=scale)[0]


def _flash(query: Tensor, key: Tensor, value: Tensor, bias: None, scale: float) -> Tensor:
    return torch._scaled_dot_product_flash_attention(query, key, value, scale=scale)[0]


def _efficient(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    key, value = (_repeated(x, query.shape[1]) for x in (key, value))
    return torch._scaled_dot_product_efficient_attention(query, key, value, bias, False, scale=scale)[0]


def _heads_first(x: Tensor, heads: int) -> Tensor:
    return x if x.ndim == 4 else x.unflatten(-1, (heads, -1)).transpose(1, 2)


@lowers("Attention")
def attention(call: NodeCall) -> tuple[Tensor, Tensor, Tensor]:
    call.expect(softcap=0.0)
    call.ignore("softmax_precision", "qk_matmul_output_mode")
    query = _heads_first(call[0], call.attribute("q_num_heads"))
    key, value = (_heads_first(call[index], call.attribute("kv_num_heads")) for index in (1, 2))
    past, bias = 0, call.optional(3)
    if call.value(4) is not None:
        past, key, value = call[4].shape[2], torch.cat([call[4], key], 2), torch.cat([call[5], value], 2)
    if bias is not None:
        bias = torch.where(bias, 0.0, -torch.inf) if bias.dtype == torch.bool else bias
        bias = functional.pad(bias, (0, key.shape[2] - bias.shape[-1]), value=-torch.inf)
    if call.attribute("is_causal", 0):
        rows, columns = (torch.arange(tensor.shape[2], device=call.device) for tensor in (query, key))
        bias = torch.where(columns <= rows[:, None] + past, 0.0 if bias is None else bias, -torch.inf)
    mask = None if bias is None else row_states(bias, query.dtype, guarded=True)
    result = attend(call.scope, call.node, query, key, value, mask, call.attribute("scale"))
    return result if call[0].ndim == 4 else result.transpose(1, 2).flatten(2), key, value


@lowers("RotaryEmbedding")
def rotary_embedding(call: NodeCall) -> Tensor:
    x = _heads_first(call[0], call.attribute("num_heads"))
    width, interleaved = call.attribute("rotary_embedding_dim", 0) or x.shape[-1], call.attribute("interleaved", 0)
    cos, sin, positions = call[1], call[2], call.optional(3)
    if positions is not None:
        positions = positions.clamp(0, cos.shape[0] - 1)
        cos, sin = cos[positions], sin[positions]
    cos, sin = cos[:, None, :, : width // 2], sin[:, None, :, : width // 2]
    turned = x[..., :width]
    first, second = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    parts = [cos * first - sin * second, sin * first + cos * second]
    turned = torch.stack(parts, -1).flatten(-2) if interleaved else torch.cat(parts, -1)
    result = torch.cat([turned, x[..., width:]], -1)
    return result if call[0].ndim == 4 else result.transpose(1, 2).flatten(2)
