"""The epilogue of a layer: what follows its sums. A kernel includes what it can, and the compiler fuses the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from enginetune.backends.inductor.choices import described
from enginetune.backends.inductor.fused.layers import Piece
from enginetune.backends.inductor.operators.elementwise import saturated
from enginetune.backends.inductor.scope import Scope

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu6": functional.relu6,
    "silu": functional.silu,
}
"""The activations that a kernel can include. Our Triton kernels know each by its index here."""
OVERLAPPED = "overlapped"
"""A step's kernel that is preferred wherever it runs. It gains from overlapping launches, which no timing shows."""


@dataclass(frozen=True)
class Epilogue:
    """The steps that follow a layer's product, such as its bias and activation. The tensors have channels last."""

    dtype: torch.dtype
    scales: Tensor | None = None
    """The scales of an 8-bit layer: one for each channel, then the residual's, then one over the result's."""
    is_scaled: bool = True
    """Whether the sums have been multiplied by the channels' scales."""
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: str = ""
    levels: torch.dtype | None = None
    """The 8-bit type of the result, if it has one."""
    is_gated: bool = False
    """Whether the first half of the channels is multiplied by the second, which alone gets the activation."""
    shortcut: Piece[Tensor] | None = None
    """What is added last."""
    row_scales: Tensor | None = None
    """A column of further scales, which go with those of the channels."""

    def done(self) -> Self:
        """Returns what remains after a kernel that includes all but a gate and a shortcut."""
        return replace(self, is_scaled=True, bias=None, residual=None, activation="", levels=None)

    @property
    def outline(self) -> tuple[object, ...]:
        residual = None if self.residual is None else self.residual.dtype
        last = self.is_gated, self.shortcut is not None, self.row_scales is not None
        return self.is_scaled, self.bias is not None, residual, self.activation, self.levels, *last

    def applied(self, sums: Tensor) -> Tensor:
        result = self._before_shortcut(sums)
        if self.shortcut is not None:
            return result + self.shortcut.whole.narrow(-1, self.shortcut.start, self.shortcut.count)
        return result

    def _before_shortcut(self, sums: Tensor) -> Tensor:
        if self.outline == self.done().outline:
            return torch.mul(*sums.chunk(2, -1)) if self.is_gated else sums
        result = sums.float()
        if self.scales is not None and not self.is_scaled:
            result = result * self.scales[:-2] * (1 if self.row_scales is None else self.row_scales)
        if self.bias is not None:
            result = result + self.bias
        if self.residual is not None:
            result = result + self.residual.float() * (1 if self.scales is None else self.scales[-2])
        # The error function would take longer than the pass over memory, for digits that 8 bits do not keep.
        is_quick = self.scales is not None and self.activation.startswith("gelu")
        gated, result = result.chunk(2, -1) if self.is_gated else (None, result)
        result = _quick_gelu(result) if is_quick else ACTIVATIONS[self.activation](result)
        result = result if gated is None else gated * result
        if self.scales is None or self.levels is None:
            return result.to(self.dtype)
        result = result * self.scales[-1]
        return saturated(result if self.levels.is_floating_point else result.round(), self.levels)


@dataclass(frozen=True)
class Surroundings:
    """What the kernel of a decoder's step computes before and after its product."""

    epilogue: Epilogue
    scale: Tensor | None = None
    shift: Tensor | None = None
    epsilon: float | None = None
    """That of a norm before the scale, if there is one."""
    is_centred: bool = False
    gate: int | None = None
    """Which half of the outputs goes through a SiLU, to be multiplied with the other half."""
    shortcut: Tensor | None = None

    def normalized(self, x: Tensor) -> Tensor:
        """Returns the product's input, for a kernel that leaves the norm to the compiler."""
        if self.epsilon is not None:
            x = x.float() - x.float().mean(-1, keepdim=True) if self.is_centred else x.float()
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon)
        x = x if self.scale is None else x * self.scale
        return x if self.shift is None else x + self.shift

    def finished(self, sums: Tensor) -> Tensor:
        """Returns the result, for a kernel that leaves all after its product to the compiler."""
        result = self.epilogue.applied(sums)
        if self.gate is not None:
            halves = result.chunk(2, -1)
            result = halves[1 - self.gate] * functional.silu(halves[self.gate])
        return (result if self.shortcut is None else result + self.shortcut).to(self.epilogue.dtype)

    def pointers(self, stand_in: Tensor) -> list[Tensor]:
        """Returns a kernel's tensors, with `stand_in` for each that is absent."""
        return [stand_in if each is None else each for each in self._tensors]

    @property
    def constants(self) -> tuple[bool | int | float, ...]:
        """A kernel's arguments from `has_scale` to `gate`."""
        epsilon, gate = -1.0 if self.epsilon is None else self.epsilon, -1 if self.gate is None else self.gate
        activation = list(ACTIVATIONS).index(self.epilogue.activation)
        return *(each is not None for each in self._tensors), epsilon, self.is_centred, activation, gate

    @property
    def _tensors(self) -> tuple[Tensor | None, ...]:
        return self.scale, self.shift, self.epilogue.bias, self.shortcut


def _quick_gelu(x: Tensor) -> Tensor:
    """Computes the tanh form of GELU with one exponential."""
    return x * torch.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


Kernel: TypeAlias = Callable[[], tuple[Tensor, Epilogue]]
"""A function that computes a layer, and returns the result with the steps of the epilogue that remain."""


def run_fastest(
    scope: Scope, layer: object, kernels: dict[str, Kernel], family: str, facts: Sequence[object]
) -> Tensor:
    best = scope.choices.pick(layer, kernels, family, lambda: described(*facts), _trial)
    scope.choices.note_time(layer, lambda: described(*facts), lambda: _trial(best)[0])
    sums, rest = best()
    return rest.applied(sums)


def _trial(kernel: Kernel) -> tuple[Callable[[], object], Tensor]:
    def call() -> object:
        """Runs the kernel, and one pass over memory in place of the remaining epilogue, which compiles to one."""
        sums, rest = kernel()
        if rest.is_gated:
            return torch.mul(*sums.view(2, -1)) if sums.is_contiguous() else torch.mul(*sums.chunk(2, -1))
        if rest.outline == rest.done().outline and rest.shortcut is None:
            return sums
        return sums.neg() if rest.residual is None or rest.residual.dtype != sums.dtype else sums + rest.residual

    sums, rest = kernel()
    return call, rest.applied(sums)
