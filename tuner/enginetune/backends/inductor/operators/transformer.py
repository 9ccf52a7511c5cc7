"""ONNX's own operators for transformers."""

import torch
from torch import Tensor
from torch.nn import functional

from enginetune.backends.inductor.operators.attention import attend, row_states
from enginetune.backends.inductor.operators.table import lowers
from enginetune.backends.inductor.scope import NodeCall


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
