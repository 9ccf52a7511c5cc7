"""The table from an ONNX operator to the function that computes it with ATen."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from enginetune.backends.inductor.scope import NodeCall, Result

Lowering: TypeAlias = Callable[[NodeCall], Result | Sequence[Result]]
F = TypeVar("F", bound=Lowering)

OPERATORS: dict[str, Lowering] = {}


def lowers(*operators: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(operators, function))
        return function

    return register
