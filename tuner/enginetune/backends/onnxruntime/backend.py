"""ONNX Runtime as a back end."""

from pathlib import Path

import onnxruntime

from enginetune.api.engine import EngineDescription
from enginetune.api.errors import BackendUnavailableError
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import BackendName, DeviceKind
from enginetune.backends.base import Backend, BuildRequest, DeviceSession, HostSession, LoadRequest, Translation
from enginetune.backends.onnxruntime import options
from enginetune.backends.onnxruntime.sessions import CUDA, CpuSession, CudaSession
from enginetune.backends.onnxruntime.triton import output_shapes, translate
from enginetune.device.architectures import architectures_in, check_code_for
from enginetune.graph.recipe import MODEL_FILE

# ONNX Runtime has no call that tells which GPUs it was compiled for. On any other, each kernel fails at its launch.
_CUDA_PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"


class OnnxRuntime(Backend):
    """ONNX Runtime, on its CPU and CUDA providers."""

    name = BackendName.ONNXRUNTIME
    title = "ONNX Runtime"
    devices = frozenset(DeviceKind)
    packages = ("onnxruntime", "onnxruntime-gpu", "nvidia-cuda-runtime", "nvidia-cudnn-cu13")
    runtime_options = options.ALL
    rewrites_at = "enginetune.backends.onnxruntime.rewrites:REWRITES"
    refits = True

    def version(self, device: DeviceInfo) -> str:
        if device.kind is DeviceKind.CUDA and CUDA not in onnxruntime.get_available_providers():
            raise BackendUnavailableError(
                "The installed ONNX Runtime has no CUDA provider. "
                "Uninstall onnxruntime and onnxruntime-gpu, then install enginetune[gpu]."
            )
        if device.kind is DeviceKind.CUDA:
            check_code_for(device, architectures_in(_CUDA_PROVIDER), f"{self.title} {onnxruntime.__version__}")
        return str(onnxruntime.__version__)

    def toolchain(self, device: DeviceInfo) -> dict[str, str]:
        known = architectures_in(_CUDA_PROVIDER) if device.kind is DeviceKind.CUDA else ()
        return {"architectures": ", ".join(known)} if known else {}

    def build(self, request: BuildRequest) -> Path:
        from enginetune.backends.onnxruntime.refit import with_overridable

        # Its optimizer runs on load. A graph saved after that would be tied to this very CPU or GPU.
        return with_overridable(request) if request.refittable else super().build(request)

    def load_host(self, request: LoadRequest) -> HostSession:
        return CpuSession(request)

    def load_device(self, request: LoadRequest, stream: int) -> DeviceSession:
        return CudaSession(request, stream)

    def for_triton(self, engine: EngineDescription) -> Translation:
        return translate(engine)

    def output_shapes_in_triton(self, folder: Path, engine: EngineDescription) -> dict[str, list[int | None]]:
        return output_shapes(folder / MODEL_FILE, engine)
