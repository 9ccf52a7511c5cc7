"""The declaration of a back end, the requests that it is given, and the interfaces of the models that it loads."""

import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from enginetune.api.engine import EngineDescription
from enginetune.api.errors import BackendUnavailableError, BadInputError
from enginetune.api.figures import DeviceInfo, LayerTime
from enginetune.api.spec import BackendName, DeviceKind
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.option import Option
from enginetune.device.tensor import DeviceTensor
from enginetune.graph.recipe import GRAPH_FILES, Graph
from enginetune.model.prepared import Array, Arrays, PreparedModel

USE_PYTHON = "With --backend python, Triton runs the engine itself, with every tuned setting."
_MOST_INPUTS_SHOWN = 3
if TYPE_CHECKING:
    from enginetune.backends.rewriting.declarations import Rewrites


class Span(NamedTuple):
    """The sizes that a program takes for one axis."""

    low: int
    high: int
    multiple: int = 1

    def __str__(self) -> str:
        steps = f" by {self.multiple}" * (self.multiple > 1)
        return str(self.low) if self.low == self.high else f"{self.low} to {self.high}{steps}"


def sizes_in_words(spans: Mapping[str, Sequence[Span]]) -> str:
    """Puts the sizes of some inputs into words, as in "image [1, 3, 64 to 1920 by 8, 64 to 1920 by 8]"."""
    shown = [f"{name} [{', '.join(map(str, axes))}]" for name, axes in spans.items()]
    return ", ".join(shown[:_MOST_INPUTS_SHOWN] + ["..."] * (len(shown) > _MOST_INPUTS_SHOWN))


def fits(shape: Sequence[int], spans: Sequence[Span]) -> bool:
    pairs = zip(shape, spans, strict=False)
    return len(shape) == len(spans) and all(low <= n <= high and not n % multiple for n, (low, high, multiple) in pairs)


class HostSession(Protocol):
    """A loaded model on the CPU. Safe to call from several threads."""

    input_types: Mapping[str, np.dtype[Any]]

    def run(self, inputs: Arrays) -> Arrays: ...


@runtime_checkable
class KeepsState(Protocol):
    """A host session that appends to caches in place. It returns those as read-only views."""

    def keep(self, inputs: Arrays) -> Arrays:
        """Returns copies of some inputs, with room to append to the caches among them."""


class DeviceSession(Protocol):
    """A loaded model that queues its work on one CUDA stream. One thread uses it at a time."""

    input_types: Mapping[str, np.dtype[Any]]
    notes: list[str]
    """What a user should know of how the model runs, such as operators that are left on the CPU."""

    def run(self, inputs: Mapping[str, DeviceTensor]) -> dict[str, DeviceTensor]:
        """Queue one run into outputs of the session's own, which last until its next run."""

    def bind(self, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        """Returns a call that queues one run on these tensors. With CUDA_GRAPH on, it must not wait for the stream.

        The engine keeps the call for as long as any graph that was captured from it.
        """


@runtime_checkable
class Overlapping(Protocol):
    """An optional capability of a session on a GPU, which OVERLAP needs."""

    waiting_kernels: Collection[str]
    """The names of the kernels that write nothing, and read no other kernel's result, before `griddepcontrol.wait`."""


@runtime_checkable
class Preparing(Protocol):
    """An optional capability of a session on a GPU that captures CUDA graphs of its own."""

    def prepare(self, inputs: Mapping[str, DeviceTensor]) -> None:
        """Makes whatever later runs of these shapes can reuse."""
        ...


@runtime_checkable
class Profiling(Protocol):
    """An optional capability of a session whose request asked for a profile."""

    def layer_times(self) -> list[LayerTime]:
        """The typical time of each layer in the runs so far."""


@runtime_checkable
class Refitting(Protocol):
    """An optional capability of a session that was built from a graph with refittable weights."""

    def refit(self, weights: Mapping[str, Array | DeviceTensor]) -> None:
        """Replace some of those weights, named, shaped and typed as in that graph. The caller has checked all that.

        A session on a GPU gets DeviceTensors, which stay valid and unchanged until the next refit of the same name,
        and queues the work on its stream. Calls are bound and captured again afterwards,
        unless the session's `reads_weights_in_place` is true and no address is new.
        """


@dataclass
class Translation:
    """An engine's tuned settings in Triton's words, and a warning for each that it has no words for."""

    parameters: dict[str, str] = field(default_factory=dict)
    provider: dict[str, str] = field(default_factory=dict)
    """The parameters of the execution accelerator `cuda`."""
    level: int | None = None
    """The level of graph optimization."""
    cuda_graphs: bool = False
    model_filename: str | None = None
    """The name of the model's file, if Triton would look for another."""
    weights_in_folder: bool = False
    """Whether a model with external weights is a folder that has the model's name."""
    takes_scalars: bool = False
    """Whether the back end lets one value stand for a tensor without axes, which Triton's protocol lacks."""
    server_flags: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def cannot(self, name: str, value: str, consequence: str | None = None) -> None:
        consequence = consequence or "It runs with the default, so the speed may differ"
        self.warnings.append(f"Triton cannot express {name}={value}. {consequence}.")


def other_answers_in_triton(why: str) -> BadInputError:
    """Returns the error for an engine whose answers Triton's own back end could change."""
    return BadInputError("Triton's own back end could give other answers than this engine: " + why + f". {USE_PYTHON}")


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    """All that a back end is given to build one candidate."""

    model: PreparedModel
    device: DeviceInfo
    graph: Graph
    """The model after the candidate's rewrites."""
    candidate: Candidate
    folder: Path
    """A folder for builds, which lasts as long as the search."""
    shared: Path
    """A folder for `shared_cache`, whose files reach all workers and later jobs."""
    refittable: Collection[str] = ()
    """The names of the graph's weights that a refit may replace."""
    frequent: Sequence[Arrays] = ()
    """A batch of inputs at each size that is worth a program of its own."""
    is_part: bool = False
    """Whether the graph is a part of one that was cut. Its inputs' shapes then have to decide those of its outputs."""
    draft: bool = False
    """Whether the build only has to give the right answers, and need not be compiled."""
    seconds: float = math.inf
    """The time that the budget leaves. A back end that can stop a build raises OutOfTimeError after it."""
    report: Callable[[str], None] = lambda _: None
    """Shows how far a long build is."""


class TimedLayers(NamedTuple):
    """Layers that one kernel computes, by the names of their nodes, and the time of the best such kernel."""

    nodes: tuple[str, ...]
    microseconds: float
    is_quantized: bool


@dataclass(frozen=True)
class LoadRequest:
    """All that a back end is given to load a build."""

    folder: Path
    candidate: Candidate
    draft: bool = False
    """Whether the folder was built as a draft."""
    profile: bool = False
    """Whether the session is to record the time of each layer."""


@dataclass(frozen=True)
class Coverage:
    """The calls that a build takes."""

    sizes: Sequence[str] = ()
    """The sizes of each of its programs, in words. It is empty for a build that is just one, for every size."""
    is_complete: bool = True
    """Whether it takes every call. For any other, its session raises OutsideDomainError."""
    notes: Sequence[str] = ()


class Backend(ABC):
    """A runtime that can run a model. Buffers, copies, streams, graph capture and timing are not its business.

    The class is imported to validate jobs and to load engines, also where the runtime is not installed. So it imports
    the runtime, and its passes, only in the methods that need them.
    """

    name: BackendName
    title: str
    """The back end's name as a sentence spells it."""
    devices: frozenset[DeviceKind]
    opt_in_devices: frozenset[DeviceKind] = frozenset()
    """The devices on which the back end is searched only if a job names it."""
    packages: tuple[str, ...] = ()
    """The distributions whose versions a report lists."""
    files: tuple[str, ...] = GRAPH_FILES
    """The files that a build may hold, the model first. Loading refuses any of these that was not tested."""
    runtime_options: tuple[Option, ...] = ()
    """The back end's options, apart from those of its rewrites."""
    rewrites_at: str
    """The place of the back end's `Rewrites`, as MODULE:NAME. Loading an engine does not import it."""
    refits: bool = False
    """Whether the back end builds engines that take new weights."""
    fixes_batch: bool = False
    """Whether a build takes only the batch size that it was built for, unless DYNAMIC_BATCH is set."""
    has_static_shapes: bool = False
    """Whether the shapes of a build's inputs always decide those of its outputs."""
    builds_wide: bool = False
    """Whether a build takes all of `PreparedModel.ranges`, and not only the sizes of the signature."""
    slow_builds: bool = False
    """Whether builds are so slow that the search first tries every candidate that can reuse one."""
    drafts: bool = False
    """Whether the back end can run a graph without compiling it, where a request asks for a draft."""
    options_on_a_busy_cpu: tuple[Mapping[str, str], ...] = ()
    """Sets of options under which the untuned model suffers less from other processes than under its defaults."""
    survives_fork: bool = False
    """Whether an idle session on a CPU still runs in a forked process, without its threads."""
    build_seconds: float = 180
    """How long a build may take before it counts as hung."""

    @property
    def rewrites(self) -> "Rewrites":
        """The back end's passes and precisions."""
        found: Rewrites = pkgutil.resolve_name(self.rewrites_at)
        return found

    @property
    def options(self) -> dict[str, Option]:
        """Every option that a job may name, by name, whether or not it is searched by default."""
        return {option.name: option for option in (*self.rewrites.options, *self.runtime_options)}

    def skips_weights(self, candidate: Candidate) -> bool:
        return any(option.skips_weights and option.is_set_in(candidate.options) for option in self.options.values())

    @abstractmethod
    def version(self, device: DeviceInfo) -> str:
        """Returns the installed version, or raises BackendUnavailableError if the runtime cannot use the device.

        That is a BackendMissingError if it is not installed, and an UnsupportedGpuError if it has no code for the GPU.
        """

    def toolchain(self, device: DeviceInfo) -> dict[str, str]:
        """Returns the tools that the back end needs besides its library. It may raise as `version` does."""
        return {}

    def check(self, context: TuningContext) -> None:  # noqa: B027
        """Raises BackendUnavailableError if the back end cannot take the model or the job. This precedes any build."""

    def build(self, request: BuildRequest) -> Path:
        """Returns a folder that holds all that loading needs, and nothing else.

        After a LackingNodesError, the graph is cut at those nodes, and each part that it can take is built.
        """
        return request.graph.path.parent

    def time_layers(self, request: BuildRequest) -> list[TimedLayers]:
        """Times the MatMuls and convolutions with weights. Only a back end with EIGHT_BIT_LAYERS is asked."""
        raise NotImplementedError

    def coverage(self, folder: Path) -> Coverage:
        """Returns which calls the build in a folder takes. By default it is one program, for every size."""
        return Coverage()

    def load_host(self, request: LoadRequest) -> HostSession:
        raise BackendUnavailableError(f"{self.title} does not run on a CPU.")

    def load_device(self, request: LoadRequest, stream: int) -> DeviceSession:
        raise BackendUnavailableError(f"{self.title} does not run on a GPU.")

    def runs(self, engine: EngineDescription, installed_version: str) -> bool:
        """Returns whether the installed version counts as the one that the engine was tuned with."""
        return engine.runtime_version.split(".")[:2] == installed_version.split(".")[:2]

    def cpu_flags(self, device: DeviceInfo) -> list[str] | None:
        """Returns the flags that a CPU needs to run what is built on this device, or None if a build needs none."""
        return None

    def why_not_on(self, engine: EngineDescription, device: DeviceInfo) -> str | None:
        """Returns why the engine cannot run on a device of its kind, and what to do, or None if it can run there.

        The reason follows the engine's name in a sentence.
        """
        if device.compute_capability == engine.device.compute_capability:
            return None
        return (
            f"was tuned on {engine.device.name} (compute capability {engine.device.compute_capability}), but the GPU "
            f"here is {device.name} ({device.compute_capability}). Tune the model for this GPU."
        )

    def adapted(self, candidate: Candidate, engine: EngineDescription) -> Candidate:
        """Returns the candidate with any option that it needs to give the same answers on this machine."""
        return candidate

    def caveat(self, engine: EngineDescription, device: DeviceInfo) -> str | None:
        """Returns a warning about a device that `why_not_on` accepts. It follows the engine's name in a sentence."""
        return None

    def for_triton(self, engine: EngineDescription) -> Translation:
        """Translates the engine's settings for Triton's back end of the same name."""
        raise BadInputError(f"Triton has no back end for {self.title}. {USE_PYTHON}")

    def check_graph_for_triton(self, folder: Path) -> None:
        """Raises `other_answers_in_triton` for a graph that is right only as this back end's own session loads it."""
        return

    def output_shapes_in_triton(self, folder: Path, engine: EngineDescription) -> dict[str, list[int | None]]:
        """Returns the shapes that Triton insists on, if not those in the file. None is an axis of any size."""
        return {}
