"""Runs the nodes that a decoder with a fixed cache has."""

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from enginetune.backends.inductor.operators.attention import READS_CACHE
from enginetune.backends.inductor.scope import Scope
from enginetune.graph.ir.edit import attribute, operands
from enginetune.graph.ir.shapes import Shapes

# With this many groups, the 20 likeliest tokens lie in 20 different ones nine times in ten.
_GROUPS = 2048


class _NeutralStep:
    def __init__(self, _: Shapes, node: ir.Node) -> None:
        self.node, self.reads, self.writes = node, operands(node), list(node.outputs)


class CachedAttentionStep(_NeutralStep):
    """Attention over a cache at an address."""

    def run(self, scope: Scope) -> list[Tensor]:
        from enginetune.backends.inductor.caching.triton_attention import attend_cached

        query, table, place, *new = (x if x.stride(-1) == 1 else x.contiguous() for x in map(scope.tensor, self.reads))
        scope.shared[READS_CACHE] = True
        settings = {name: attribute(self.node, name) for name in ("scale", "cap", "shared", "biased", "alignment")}
        return [attend_cached(query, table, place, [x.to(query.dtype) for x in new], **settings)]


class ShortlistStep(_NeutralStep):
    """Sifts the scores of the next token. Neighbouring tokens are alike, so each goes to another group."""

    def run(self, scope: Scope) -> list[Tensor]:
        logits = scope.tensor(self.reads[0]).float()
        scores = functional.pad(logits, (0, -logits.shape[1] % _GROUPS), value=-torch.inf).unflatten(1, (-1, _GROUPS))
        best, place = scores.max(1)
        is_best = torch.arange(scores.shape[1], device=scope.device)[:, None] == place[:, None]
        tokens = place * _GROUPS + torch.arange(_GROUPS, device=scope.device)
        top, floor = best.amax(1), torch.where(is_best, -torch.inf, scores).amax(1).amax(1)
        likeliest = torch.where(best < top[:, None], logits.shape[1], tokens).amin(1)
        return [torch.stack([best, tokens.float()], 1), torch.stack([likeliest.float(), top, floor], 1)]
