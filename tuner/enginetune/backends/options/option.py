"""The declaration of an option, the values that it takes, and the kinds of layer that it can act on."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeAlias, TypeVar

from enginetune.api.spec import Precision
from enginetune.api.units import to_bytes
from enginetune.backends.context import TuningContext
from enginetune.backends.options.conditions import Requirement

DEFAULT = "default"
"""The value that leaves a choice to the runtime."""
T = TypeVar("T")
Varying: TypeAlias = T | Callable[[TuningContext], T]
"""A value, or a function that gives it for a model, a device and a job."""


@dataclass(frozen=True)
class Values:
    """A set of values. All are text, as they are in a stored engine."""

    description: str
    """The set in words, which continue "it takes"."""
    parse: Callable[[str], str | None]
    """Gives the one spelling of a value, or None for one outside the set."""
    listed: tuple[str, ...] = ()
    """All the values, where they are few."""

    def or_default(self) -> "Values":
        return Values(
            f"{DEFAULT} or {self.description}",
            lambda text: DEFAULT if text.lower() == DEFAULT else self.parse(text),
            (DEFAULT, *self.listed) if self.listed else (),
        )


def one_of(*words: str) -> Values:
    """Returns a set of a few words, which are accepted in upper or lower case and searched in this order."""
    spellings = {word.lower(): word for word in words}
    return Values(f"one of {', '.join(sorted(words))}", lambda text: spellings.get(text.lower()), words)


def whole_number(low: int, high: int) -> Values:
    def parse(text: str) -> str | None:
        return str(int(text)) if re.fullmatch("[0-9]{1,20}", text) and low <= int(text) <= high else None

    return Values(f"a number from {low} to {high}", parse)


def matching(pattern: str, description: str) -> Values:
    return Values(description, lambda text: text if re.fullmatch(pattern, text) else None)


def _parse_size(text: str) -> str | None:
    try:
        return text if to_bytes(text) < 2**63 else None
    except (ValueError, OverflowError):
        return None


SWITCH = Values("0 or 1", lambda text: {"0": "0", "false": "0", "1": "1", "true": "1"}.get(text.lower()), ("0", "1"))
SIZE = Values("a size, such as 512Mi or 4Gi", _parse_size)


class LayerKind(StrEnum):
    """A kind of layer that does much arithmetic."""

    ATTENTION = "attention"
    CONVOLUTION = "convolution"
    MATMUL = "MatMul"


# Each runtime has its own names, and adds words such as Fused or Nhwc to them.
_NAMES = {
    LayerKind.ATTENTION: re.compile("attention|softmax|mha", re.IGNORECASE),
    LayerKind.CONVOLUTION: re.compile("conv(?!ert)", re.IGNORECASE),
    LayerKind.MATMUL: re.compile("matmul|gemm|fullyconnected|matrixmultiply", re.IGNORECASE),
}


def layer_kind(operator: str) -> LayerKind | None:
    return next((kind for kind, names in _NAMES.items() if names.search(operator)), None)


class OptionStage(StrEnum):
    """The stage at which an option acts. A change of it redoes that stage and the later ones."""

    GRAPH = "graph"
    """The option acts while the ONNX graph is rewritten."""
    BUILD = "build"
    """The option acts while the back end compiles the graph."""
    SESSION = "session"
    """The option acts when the back end loads what it built."""
    LANE = "lane"
    """The option acts in the engine's own streams and CUDA graphs, around the session."""


@dataclass(frozen=True, eq=False)
class Option:
    """One setting of a back end or of its rewrites, which a job may name and the search may vary."""

    name: str
    stage: OptionStage
    summary: str
    """What the option does, for the report and the manual."""
    takes: Values = SWITCH
    default: str = "0"
    requires: tuple[Requirement, ...] = ()
    """The conditions without which the option has no effect. It is then ignored, even if a job names it."""
    searched_with: tuple[Requirement, ...] | None = ()
    """The further conditions under which it is searched by default. With None, a job has to name it."""
    searched_values: Varying[tuple[str, ...]] = ()
    """The values that are searched, if not all that are listed."""
    first_guess: Varying[str | None] = None
    """The value that an expert would try first, if that is not the default."""
    precisions: frozenset[Precision] | None = None
    """The precisions at which the option has an effect, if not all."""
    needs: Varying[Mapping["Option", str]] = field(default_factory=dict)
    """The values that options listed earlier must have for this one to have an effect."""
    divides_batch: bool = False
    """Whether the value is a number that must divide the batch size."""
    for_parallel_calls: Callable[[tuple[str, ...], int], str] | None = None
    """Picks among the searched values for a number of calls in flight, which have to share the cores."""
    fragile: bool = False
    """Whether models often fail with the option, so that a first guess that fails is tried again without it."""
    buys_accuracy: bool = False
    """Whether its first guess costs time to lower the error, so that a trial far within its limits goes without it."""
    touches: LayerKind | None = None
    """The kind of layer whose kernels it changes. It is tried early if a profile shows that those are slow."""
    slows_builds: Mapping[str, float] = field(default_factory=dict)
    """An estimate of how many times longer a build takes with some values. Quicker builds are tried first."""
    extends_build: bool = False
    """Whether a build with the option reuses the build without it. Its first guess then comes right after that one."""
    computes_weights: bool = False
    """Whether the option derives new weights from the model's, which a refit could not follow."""
    skips_weights: bool = False
    """Whether a call then reads only some weights, so that neither its arithmetic nor its memory is the model's."""
    mends_quantized_models: bool = False
    """Whether the option can correct the answers of a model that comes quantized, in any precision."""
    as_written: str | None = None
    """The value with which the runtime leaves the graph as it is, if the default lets it rewrite the graph."""
    limited_by: Requirement | None = None
    """The condition without which `searched_values` leaves some values out. A job cannot name those either."""

    def value_in(self, options: Mapping[str, str]) -> str:
        return options.get(self.name, self.default)

    def is_set_in(self, options: Mapping[str, str]) -> bool:
        """Returns whether the option differs from its default. A switch counts only in its parsed spelling."""
        value = self.value_in(options)
        return value != self.default and (self.takes is not SWITCH or value in SWITCH.listed)


def resolve(value: Varying[T], context: TuningContext) -> T:
    return value(context) if callable(value) else value
