"""PyTorch's Inductor as a back end. Whatever needs PyTorch is imported on first use."""

import os
from pathlib import Path

from enginetune.api.engine import EngineDescription
from enginetune.api.errors import BackendUnavailableError
from enginetune.api.figures import DeviceInfo
from enginetune.api.messages import spec_field
from enginetune.api.spec import BackendName, DeviceKind
from enginetune.backends.base import (
    Backend,
    BuildRequest,
    Coverage,
    DeviceSession,
    HostSession,
    LoadRequest,
    TimedLayers,
)
from enginetune.backends.context import TuningContext
from enginetune.backends.inductor import options
from enginetune.backends.inductor.manifest import FILES, MANIFEST_FILE, Manifest
from enginetune.device import host

# In less, a build would use up the time in which the other back ends could have been searched.
_SHORTEST_BUDGET_SECONDS = 90


class Inductor(Backend):
    """PyTorch's Inductor, which compiles a graph ahead of time. An engine holds native code and its weights."""

    name = BackendName("inductor")
    title = "Inductor"
    devices = frozenset(DeviceKind)
    opt_in_devices = frozenset({DeviceKind.CPU})
    packages = ("torch", "triton")
    files = FILES
    runtime_options = options.ALL
    rewrites_at = "enginetune.backends.inductor.rewrites:REWRITES"
    refits = True
    fixes_batch = True
    has_static_shapes = True
    builds_wide = True
    slow_builds = True
    drafts = True
    build_seconds = 1200

    def version(self, device: DeviceInfo) -> str:
        from enginetune.backends.inductor.library import version

        return version(device)

    def toolchain(self, device: DeviceInfo) -> dict[str, str]:
        from enginetune.backends.inductor.library import toolchain

        return toolchain(device.kind)

    def check(self, context: TuningContext) -> None:
        if context.spec.budget.seconds < _SHORTEST_BUDGET_SECONDS and not context.spec.search.backends:
            raise BackendUnavailableError(
                "Compiling needs a " + spec_field("budget.time") + f" of {_SHORTEST_BUDGET_SECONDS}s. "
                "Give more, or name it in " + spec_field("search.backends") + "."
            )
        self.toolchain(context.device)

    def build(self, request: BuildRequest) -> Path:
        _keep_cache_in(request.folder)
        from enginetune.backends.inductor.build import build

        return build(request)

    def time_layers(self, request: BuildRequest) -> list[TimedLayers]:
        _keep_cache_in(request.folder)
        from enginetune.backends.inductor.build import time_layers

        return time_layers(request)

    def coverage(self, folder: Path) -> Coverage:
        if not (folder / MANIFEST_FILE).exists():
            return Coverage()  # A draft takes every call.
        manifest = Manifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())
        return Coverage([manifest.sizes_of(each) for each in manifest.programs], manifest.is_complete, manifest.notes)

    def load_host(self, request: LoadRequest) -> HostSession:
        from enginetune.backends.inductor.sessions import InductorCpuSession

        return InductorCpuSession(request)

    def load_device(self, request: LoadRequest, stream: int) -> DeviceSession:
        from enginetune.backends.inductor.sessions import InductorCudaSession

        return InductorCudaSession(request, stream)

    def cpu_flags(self, device: DeviceInfo) -> list[str] | None:
        """Returns all flags of the CPU, as a program may use every instruction set of the CPU that compiled it."""
        return host.cpu_flags() if device.kind is DeviceKind.CPU else None

    def why_not_on(self, engine: EngineDescription, device: DeviceInfo) -> str | None:
        if device.kind is not DeviceKind.CPU:
            return super().why_not_on(engine, device)
        advice = "Tune the model on this CPU."
        if missing := sorted(set(engine.cpu_flags or ()) - set(host.cpu_flags())):
            return f"was compiled for a CPU with {', '.join(missing)}, which {device.name} here lacks. {advice}"
        # A record of release 0.2.0 has no flags, and tells only the name of its CPU.
        if not engine.cpu_flags and device.name != engine.device.name:
            return f"was compiled for {engine.device.name}, and may not run on {device.name} here. {advice}"
        return None


def _keep_cache_in(folder: Path) -> None:
    """Comes before the compiler is imported, which would choose a folder that outlives the job."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
