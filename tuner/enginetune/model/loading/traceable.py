"""Copies a model of transformers, and gives the copy forms that export in place of those that branch on values.

The model itself stays as it is, so an export is checked against transformers' own code.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional


def sharing_copy(module: Any) -> Any:
    """Returns a copy that shares the weights. A call may change a model for good, as a short text does BigBird."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})


def with_wide_experts(module: Any) -> Any:
    """Returns a copy in which each mixture of experts is a `WideExperts`."""
    own = sharing_copy(module)
    for name, layer in list(own.named_modules()):
        is_mixture = hasattr(layer, "_apply_gate") and hasattr(layer, "is_transposed")
        # A norm of each expert's result does not pass through their sum.
        if is_mixture and not getattr(layer, "has_post_expert_norm", False):
            own.set_submodule(name, WideExperts(layer))
    return own


def freeze_rotary(module: Any) -> None:
    """Keeps the frequencies of short texts. transformers changes them for a whole batch once one row is long."""

    def frozen(kind: str) -> str:
        return "default" if kind in ("dynamic", "longrope") else kind

    for layer in module.modules():
        if isinstance(kind := getattr(layer, "rope_type", None), str):
            layer.rope_type = frozen(kind)
        elif kind:
            layer.rope_type = {name: frozen(each) for name, each in kind.items()}


class WideExperts(torch.nn.Module):
    """Runs all experts as one wide layer, and zeroes those that a token has not chosen.

    So no shape depends on the routing, and the weights are those of two plain products, which any back end compiles and
    quantizes. `graph.patterns.experts` finds this form again.
    """

    def __init__(self, experts: Any) -> None:
        super().__init__()
        first = "gate_up_proj" if experts.has_gate else "up_proj"
        up, down = getattr(experts, first), experts.down_proj
        up, down = (up.mT, down.mT) if experts.is_transposed else (up, down)
        self._count, self._width = up.shape[:2]
        self._activate = experts._apply_gate if experts.has_gate else experts.act_fn
        self.up, self.down = Parameter(up.flatten(0, 1)), Parameter(down.transpose(0, 1).flatten(1))
        self.up_bias = Parameter(getattr(experts, f"{first}_bias").flatten()) if experts.has_bias else None
        self.down_bias = experts.down_proj_bias if experts.has_bias else None

    def forward(self, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Takes [tokens, width], and each token's experts and their weights as [tokens, chosen]."""
        is_chosen = chosen[:, None, :] == torch.arange(self._count)[:, None]
        shares = torch.where(is_chosen, weights[:, None, :], 0.0).sum(2, keepdim=True)
        wide = functional.linear(states, self.up, self.up_bias)
        inner = self._activate(wide.unflatten(1, (self._count, self._width)))
        # In 16 bits an expert may overflow on a token that is not its own, and zero times that is no number.
        result = functional.linear(torch.where(shares == 0, 0.0, inner * shares).flatten(1), self.down)
        return result if self.down_bias is None else result + shares.flatten(1) @ self.down_bias
