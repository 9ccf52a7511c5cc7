"""The declaration of a back end: its options, passes, precisions and files, and how it builds and loads a model."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from enginetune.api.engine import EngineDescription
from enginetune.api.errors import BackendUnavailableError, BadInputError
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import BackendName, DeviceKind
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.option import Option
from enginetune.backends.sessions import DeviceSession, HostSession
from enginetune.backends.triton import USE_PYTHON, Translation
from enginetune.graph.recipe import GRAPH_FILES, Graph

if TYPE_CHECKING:
    from enginetune.backends.rewriting.declarations import Rewrites


class Backend(ABC):
    """A runtime that can run a model. Buffers, copies, streams, graph capture and timing are not its business.

    The class is imported to validate jobs and to load engines, also where the runtime is not installed. So it imports
    the runtime, and its passes, only in the methods that need them.
    """

    name: BackendName
    title: str
    """Its name in a sentence."""
    devices: frozenset[DeviceKind]
    opt_in_devices: frozenset[DeviceKind] = frozenset()
    """Those of its devices on which it is searched only if a job names it."""
    packages: tuple[str, ...] = ()
    """The distributions whose versions a report lists."""
    files: tuple[str, ...] = GRAPH_FILES
    """The files that a build may hold, the model first. Loading refuses any of these that was not tested."""
    runtime_options: tuple[Option, ...] = ()
    """Its options beyond those of its rewrites."""
    refits: bool = False
    """Whether it builds engines that take new weights."""
    fixes_batch: bool = False
    """Whether its builds take only the batch size that they were built for, unless with DYNAMIC_BATCH."""
    slow_builds: bool = False
    """Whether a build takes so long that the search first tries all that reuses one."""
    fuses: bool = False
    """Whether it generates fused kernels, so that the other back ends' workarounds are searched only if named."""
    drafts: bool = False
    """Whether it can run a graph without building it, for a candidate that is a draft."""
    build_seconds: float = 180
    """How long a build may take before it counts as hung."""

    @property
    @abstractmethod
    def rewrites(self) -> "Rewrites":
        """Its passes and its precisions."""

    @property
    def options(self) -> dict[str, Option]:
        """Every option that a job may name, by name, whether or not it is searched by default."""
        return {option.name: option for option in (*self.rewrites.options, *self.runtime_options)}

    @abstractmethod
    def version(self, device: DeviceInfo) -> str:
        """The installed version. Raises BackendUnavailableError, with the reason, if it cannot use the device.

        That is a BackendMissingError if it is not installed, and an UnsupportedGpuError if it has no code for the GPU.
        """

    def toolchain(self, device: DeviceInfo) -> dict[str, str]:
        """What it builds and runs with besides its library, for `enginetune doctor`. It may raise like `version`."""
        return {}

    def check(self, context: TuningContext) -> None:  # noqa: B027
        """Raise BackendUnavailableError if it cannot take the model or the job. This comes before any build."""

    def build(
        self, context: TuningContext, graph: Graph, candidate: Candidate, refittable: Collection[str] = ()
    ) -> Path:
        """A folder that holds all that loading needs, and nothing else. `refittable` names weights of the graph."""
        return graph.path.parent

    def load_host(self, folder: Path, candidate: Candidate) -> HostSession:
        raise BackendUnavailableError(f"{self.title} does not run on a CPU.")

    def load_device(self, folder: Path, candidate: Candidate, stream: int) -> DeviceSession:
        raise BackendUnavailableError(f"{self.title} does not run on a GPU.")

    def runs(self, engine: EngineDescription, installed_version: str) -> bool:
        """Whether the installed version counts as the one that the engine was tuned with."""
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

    def caveat(self, engine: EngineDescription, device: DeviceInfo) -> str | None:
        """A warning for loading the engine on a device that `why_not_on` accepts. It follows the engine's name."""
        return None

    def for_triton(self, engine: EngineDescription) -> Translation:
        """The engine's settings in the words of Triton's back end of the same name."""
        raise BadInputError(f"Triton has no back end for {self.title}. {USE_PYTHON}")

    def output_shapes_in_triton(self, folder: Path, engine: EngineDescription) -> dict[str, list[int | None]]:
        """The shapes that Triton's back end insists on, if not those in the file. None is an axis of any size."""
        return {}
