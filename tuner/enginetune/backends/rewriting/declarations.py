"""The declarations of passes and precisions, with which a back end says what graphs it wants."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from enginetune.api.spec import DeviceKind, Precision
from enginetune.backends.options.conditions import Condition
from enginetune.backends.options.option import Option
from enginetune.graph.precision.lowering import Lowering
from enginetune.graph.stages import PassInput

USUAL_OPSET = 17
"""The first operator set that has LayerNormalization."""


class Phase(IntEnum):
    """A group of passes. The graph is cached after each, so what varies most among trials comes last."""

    STRUCTURE = 1
    """Fusions, on the graph in its own precision."""
    CALIBRATED = 2
    """Rewrites that measure the graph of the first phase."""
    PRECISION = 3
    """Rewrites of the graph that has been lowered to the recipe's precision."""
    SHAPES = 4
    """The only phase that knows the batch size."""


@dataclass(frozen=True)
class Pass:
    """One rewrite of a graph."""

    run: Callable[[ir.Model, PassInput], int]
    """Changes the graph in place, and returns the number of changes. A pass that only prepares for others returns 0."""
    phase: Phase
    options: tuple[Option, ...] = ()
    """The pass runs if any of these options is set, or always if there are none. Its changes count for them."""
    needs: tuple[Option, ...] = ()
    """The pass runs only if all of these options are set too. Its changes count for them as well."""
    device: DeviceKind | None = None
    precision: Precision | None = None

    @property
    def name(self) -> str:
        return f"{self.run.__module__}.{self.run.__qualname__}"


@dataclass(frozen=True)
class PrecisionSupport:
    """A precision that a back end runs, when it does, and how a graph is brought to it."""

    precision: Precision
    requires: tuple[Condition, ...] = ()
    lowering: Callable[[PassInput], Lowering] | None = None
    """Converts a graph to the precision. Without it the graph stays in fp32, and the runtime has a switch."""
    options: tuple[Option, ...] = ()
    """The options that the lowering reads."""
    opset: int = USUAL_OPSET
    enforced: bool = False
    """Whether the runtime computes in this precision even where the model's own types are 16 bits wide."""


@dataclass(frozen=True)
class Rewrites:
    """A back end's passes, in order within each phase, and its precisions."""

    passes: tuple[Pass, ...]
    precisions: tuple[PrecisionSupport, ...]

    @property
    def options(self) -> tuple[Option, ...]:
        """The options of the passes and of the lowerings. An option comes after those that its pass needs."""
        of_passes = [option for each in self.passes for option in (*each.needs, *each.options)]
        return tuple(dict.fromkeys([*of_passes, *(option for each in self.precisions for option in each.options)]))

    def support(self, precision: Precision) -> PrecisionSupport | None:
        return next((support for support in self.precisions if support.precision is precision), None)
