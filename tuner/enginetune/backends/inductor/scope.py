"""The values of one run of a program, and an operator's view of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from enginetune.backends.inductor.choices import Choices
from enginetune.backends.inductor.tensors import UnsupportedError, torch_type
from enginetune.backends.inductor.weights import Arrangement, Weights
from enginetune.model.prepared import Array

Result: TypeAlias = Tensor | Array
"""A tensor, or an array that is known without the data: a constant, or sizes, which may be symbolic."""


@dataclass
class Scope:
    """The results that a program has computed so far, and the weights and options that it computes with."""

    device: torch.device
    weights: Weights
    choices: Choices
    options: Mapping[str, str]
    refittable: Collection[str] = ()
    results: dict[ir.Value, Result] = field(default_factory=dict)
    shared: dict[object, Any] = field(default_factory=dict)
    """Values that one step has computed and others need too, such as attention's mask."""

    def known(self, value: ir.Value) -> Array | None:
        if value.const_value is not None:
            return None if value.name in self.refittable else value.const_value.numpy()
        result = self.results[value]
        return None if isinstance(result, Tensor) else result

    def tensor(self, value: ir.Value) -> Tensor:
        if value.const_value is not None and (value.const_value.size > 1 or value.name in self.refittable):
            return self.arranged([value], tuple(range(len(value.const_value.shape))))
        if (array := self.known(value)) is None:
            result = self.results[value]
            assert isinstance(result, Tensor)
            return result
        dtype = torch_type(array.dtype if array.dtype != object else (value.dtype or ir.DataType.INT64).numpy())
        if array.size <= 1:
            return torch.full(array.shape, array.item() if array.size else 0, dtype=dtype, device=self.device)
        parts = [torch.full((), item, dtype=dtype, device=self.device) for item in array.ravel().tolist()]
        return torch.stack(parts).reshape(array.shape)

    def arranged(self, values: Sequence[ir.Value], order: tuple[int, ...], padding: int = 0) -> Tensor:
        """Permutes and joins tensors. Constants are arranged once, ahead of time, and anything else in each run."""
        arrangement = Arrangement(tuple(values), order, padding)
        if all(value.const_value is not None for value in values):
            return self.weights.get(arrangement)
        return arrangement.applied([self.tensor(value) for value in values])


class NodeCall:
    """A node as its operator's function sees it. It notes what is read, so that nothing is ignored in silence."""

    def __init__(self, scope: Scope, node: ir.Node, opset: int) -> None:
        self.scope, self.node, self.opset, self.device = scope, node, opset, scope.device
        self._unread: set[int | str] = {*node.attributes, *(i for i, v in enumerate(node.inputs) if v is not None)}

    def __getitem__(self, index: int) -> Tensor:
        value = self.value(index)
        assert value is not None
        return self.scope.tensor(value)

    def value(self, index: int) -> ir.Value | None:
        self._unread.discard(index)
        return self.node.inputs[index] if index < len(self.node.inputs) else None

    def optional(self, index: int) -> Tensor | None:
        return None if self.value(index) is None else self[index]

    def every(self) -> list[Tensor]:
        return [self[index] for index in range(len(self.node.inputs))]

    def numbers(self, index: int, default: Any = None) -> Any:
        """Returns an input as a flat list. Its values must not depend on the data."""
        if (value := self.value(index)) is None:
            return default
        if (array := self.scope.known(value)) is None:
            raise UnsupportedError(f"its input {value.name!r} depends on the data")
        return array.ravel().tolist()

    def attribute(self, name: str, default: Any = None) -> Any:
        self._unread.discard(name)
        return self.node.attributes[name].value if name in self.node.attributes else default

    def axes(self) -> list[int] | None:
        """Returns the node's axes, which are an attribute in older operator sets and an input in newer ones."""
        given = self.numbers(1, self.attribute("axes"))
        return None if given is None else list(given)

    def type_attribute(self, name: str, default: torch.dtype) -> torch.dtype:
        number = self.attribute(name)
        return torch_type(np.dtype(ir.DataType(number).numpy())) if number else default

    def ignore(self, *names: str) -> None:
        """Accepts attributes that cannot change the result."""
        self._unread.difference_update(names)

    def expect(self, **values: object) -> None:
        """Raises UnsupportedError unless these attributes have the given values, which are their defaults."""
        for name, value in values.items():
            if (given := self.attribute(name, value)) != value:
                raise UnsupportedError(f"{name}={given} is not supported")

    def finish(self) -> None:
        for item in sorted(map(str, self._unread)):
            raise UnsupportedError(f"its {'input' if item.isdigit() else 'attribute'} {item} is not supported")
