"""The declaration of an option."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeAlias, TypeVar

from enginetune.api.spec import Precision
from enginetune.backends.context import TuningContext
from enginetune.backends.options.conditions import Condition
from enginetune.backends.options.layers import LayerKind
from enginetune.backends.options.values import SWITCH, Values

T = TypeVar("T")
Varying: TypeAlias = T | Callable[[TuningContext], T]
"""A value, or a function that gives it for a model, a device and a job."""


class Stage(StrEnum):
    """The stage at which an option acts. A change of it redoes that stage and the later ones."""

    GRAPH = "graph"
    """While the ONNX graph is rewritten."""
    BUILD = "build"
    """While the back end compiles the graph."""
    SESSION = "session"
    """When the back end loads what it built."""
    LANE = "lane"
    """In the engine's own streams and CUDA graphs, around the session."""


@dataclass(frozen=True, eq=False)
class Option:
    """One setting of a back end or of its rewrites, which a job may name and the search may vary."""

    name: str
    stage: Stage
    summary: str
    """What it does, for the report and the manual."""
    takes: Values = SWITCH
    default: str = "0"
    requires: tuple[Condition, ...] = ()
    """Where these do not hold it can have no effect, and is ignored even if a job names it."""
    searched_with: tuple[Condition, ...] | None = ()
    """Where these hold too, it is searched without being named. None: it is tried only if a job names it."""
    searched_values: Varying[tuple[str, ...]] = ()
    """What is searched, if not every listed value."""
    first_guess: Varying[str | None] = None
    """The value that an expert would try first, if that is not the default."""
    precisions: frozenset[Precision] | None = None
    """The precisions at which it has an effect, if not all."""
    needs: Varying[Mapping["Option", str]] = field(default_factory=dict)
    """Values of options that the back end lists earlier, without which it has no effect."""
    divides_batch: bool = False
    """Whether its value is a number that must divide the batch size."""
    for_parallel_calls: Callable[[tuple[str, ...], int], str] | None = None
    """Picks among the searched values for a number of calls in flight, which have to share the cores."""
    fragile: bool = False
    """Whether models often fail with it, so that a first guess that fails is tried again without it."""
    touches: LayerKind | None = None
    """The kind of layer whose kernels it changes. It is tried early if a profile shows that those are slow."""
    slows_builds: Mapping[str, float] = field(default_factory=dict)
    """For some values, about how many times longer a build takes, until trials tell. Those wait for the quick ones."""
    computes_weights: bool = False
    """Whether it derives new weights from the model's, which a refit could not follow."""
    mends_quantized_models: bool = False
    """Whether it can make a model that comes quantized give the right answers, whichever precision is asked for."""
    is_workaround: bool = False
    """Whether it makes up for a fused kernel that the runtime lacks. Beside a back end that fuses, it has never won."""
    limited_by: Condition | None = None
    """Where this does not hold, `searched_values` leaves some out, and a job cannot name those either."""

    def value_in(self, options: Mapping[str, str]) -> str:
        return options.get(self.name, self.default)

    def is_set_in(self, options: Mapping[str, str]) -> bool:
        """Whether it differs from its default. A switch counts only in its parsed spelling."""
        value = self.value_in(options)
        return value != self.default and (self.takes is not SWITCH or value in SWITCH.listed)


def resolve(value: Varying[T], context: TuningContext) -> T:
    return value(context) if callable(value) else value
