"""TensorRT as a back end. Whatever needs the library is imported on first use."""

import json
from dataclasses import replace
from pathlib import Path

from enginetune.api.engine import EngineDescription
from enginetune.api.errors import BackendUnavailableError, BadInputError, InvalidSpecError, UnsupportedGpuError
from enginetune.api.figures import DeviceInfo
from enginetune.api.messages import spec_field
from enginetune.api.spec import BackendName, DeviceKind
from enginetune.backends.base import Backend, BuildRequest, Coverage, DeviceSession, LoadRequest, Translation
from enginetune.backends.context import TuningContext
from enginetune.backends.tensorrt import ORIGINALS_FILE, PLAN_FILE, PROFILES_FILE, options

# A build stops itself before it would count as hung, which keeps the process and what it has timed.
_SHARE_FOR_BUILDING = 0.9


class TensorRt(Backend):
    """TensorRT 11, 10 or RTX, whichever is installed."""

    name = BackendName.TENSORRT
    title = "TensorRT"
    devices = frozenset({DeviceKind.CUDA})
    packages = ("tensorrt-cu13-libs",)
    files = (PLAN_FILE, ORIGINALS_FILE, PROFILES_FILE)
    runtime_options = options.ALL
    rewrites_at = "enginetune.backends.tensorrt.rewrites:REWRITES"
    refits = True
    build_seconds = 1800.0

    def version(self, device: DeviceInfo) -> str:
        if device.kind is not DeviceKind.CUDA:
            raise BackendUnavailableError("TensorRT runs only on an NVIDIA GPU.")
        from enginetune.backends.tensorrt.library import VERSION, why_unsupported

        if reason := why_unsupported(device):
            raise UnsupportedGpuError(reason)
        return VERSION

    def check(self, context: TuningContext) -> None:
        """Refuses a model that can be neither parsed nor cut, and options that the installed release lacks."""
        from enginetune.backends.tensorrt.library import TITLE
        from enginetune.backends.tensorrt.survey import problem_with, survey_of

        named, where = context.spec.search.options.get(self.name, {}), spec_field("search.options", self.name)
        for option in options.ALL:
            is_set = any(option.takes.parse(value) != option.default for value in named.get(option.name, []))
            if is_set and option.name in options.unsupported():
                raise BackendUnavailableError(f"{TITLE} does not support {option.name}. Leave it out of " + where + ".")
        survey = survey_of(context)
        if survey.lacking and context.spec.refit:
            raise BackendUnavailableError(
                f"{survey.lacking.rstrip('.')}. The graph is not cut there, since "
                + spec_field("refit")
                + " has to reach every weight."
            )
        for route in named.get(options.BUILD_ROUTE.name, []):
            if problem := problem_with(route, survey.knobs):
                raise InvalidSpecError(
                    spec_field("search.options", self.name, options.BUILD_ROUTE.name) + f": {problem}"
                )

    def build(self, request: BuildRequest) -> Path:
        from enginetune.backends.tensorrt.builder import build

        return build(replace(request, seconds=min(_SHARE_FOR_BUILDING * self.build_seconds, request.seconds)))

    def coverage(self, folder: Path) -> Coverage:
        file = folder / PROFILES_FILE
        return Coverage(json.loads(file.read_bytes()) if file.exists() else ())

    def load_device(self, request: LoadRequest, stream: int) -> DeviceSession:
        from enginetune.backends.tensorrt.session import open_session

        return open_session(request, stream)

    def runs(self, engine: EngineDescription, installed_version: str) -> bool:
        """Accepts only the release that built the plan, or any later one if the plan is version-compatible."""
        if installed_version == engine.runtime_version:
            return True
        built, installed = _numbers(engine.runtime_version), _numbers(installed_version)
        return options.VERSION_COMPATIBLE.is_set_in(engine.options) and () < built <= installed

    def why_not_on(self, engine: EngineDescription, device: DeviceInfo) -> str | None:
        if options.HARDWARE_COMPATIBILITY.value_in(engine.options) != "ampere_plus":
            return super().why_not_on(engine, device)
        if device.capability >= (8, 0):
            return None
        return (
            f"was built for compute capability 8.0 and later, but the GPU here is {device.name} "
            f"({device.compute_capability}). Tune the model for this GPU."
        )

    def caveat(self, engine: EngineDescription, device: DeviceInfo) -> str | None:
        """Warns of another model of GPU. RTX is exempt, as it compiles its kernels on the GPU that it runs on."""
        is_portable = options.HARDWARE_COMPATIBILITY.is_set_in(engine.options) or not _numbers(engine.runtime_version)
        if is_portable or device.name == engine.device.name:
            return None
        return (
            f"was built on {engine.device.name}, and TensorRT does not support its plan on {device.name}: it may be "
            f"slower or fail. Tune on this GPU, or with {options.HARDWARE_COMPATIBILITY.name}=same_compute_capability."
        )

    def for_triton(self, engine: EngineDescription) -> Translation:
        """Translates the settings for running the plan. The builder's options have already acted on it."""
        if not _numbers(engine.runtime_version):
            raise BadInputError(f"Triton has no back end for {engine.runtime_version}. Tune with TensorRT itself.")
        result = Translation(cuda_graphs=options.CUDA_GRAPH.is_set_in(engine.options))
        if options.VERSION_COMPATIBLE.is_set_in(engine.options):
            result.server_flags.append("--backend-config=tensorrt,version-compatible=true")
        if options.PROFILES.is_set_in(engine.options):
            result.cannot(options.PROFILES.name, options.PROFILES.value_in(engine.options), "It uses the first alone")
        return result


def _numbers(version: str) -> tuple[int, ...]:
    """Returns the parts of a version, or none for RTX, whose plans never run on another release."""
    return tuple(int(part) for part in version.split(".") if part.isdecimal()) if version[:1].isdecimal() else ()
