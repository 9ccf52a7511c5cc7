"""The installed PyTorch. Importing this raises BackendUnavailableError if there is none."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from enginetune.api.errors import BackendMissingError, BackendUnavailableError, is_absent
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import DeviceKind, Precision
from enginetune.device.architectures import check_code_for

try:
    import torch
except (ImportError, OSError) as error:
    kind = BackendMissingError if is_absent(error, "torch") else BackendUnavailableError
    raise kind(f"PyTorch cannot be imported ({error}). Install enginetune[inductor].") from None

_OLDEST = "2.11"
_settings = threading.RLock()


def version(device: DeviceInfo) -> str:
    if torch.__version__ < _OLDEST:  # It compares as a version.
        raise BackendUnavailableError(f"PyTorch {torch.__version__} is too old. Install enginetune[inductor].")
    if device.kind is DeviceKind.CUDA:
        if not torch.version.cuda:
            raise BackendMissingError(f"PyTorch {torch.__version__} is built without CUDA. Install its CUDA 13 build.")
        check_code_for(device, torch.cuda.get_arch_list(), f"PyTorch {torch.__version__}")
    return str(torch.__version__).partition("+")[0]


def toolchain(device: DeviceKind) -> dict[str, str]:
    """Returns the tools that a build needs and loading does not. Raises BackendUnavailableError if one is missing."""
    if not (compiler := shutil.which(wanted := os.environ.get("CXX", "g++"))):
        raise BackendUnavailableError(f"Inductor needs the C++ compiler {wanted}. Install it, or set CXX.")
    if device is not DeviceKind.CUDA:
        return {"compiler": compiler}
    from torch.utils.cpp_extension import CUDA_HOME

    if not CUDA_HOME or not Path(CUDA_HOME, "include", "cuda_runtime.h").is_file():
        raise BackendUnavailableError("Inductor needs CUDA's headers. Install the toolkit, or set CUDA_HOME.")
    return {"architectures": ", ".join(torch.cuda.get_arch_list()), "compiler": compiler, "CUDA headers": CUDA_HOME}


def can_overlap(device: torch.device) -> bool:
    """Returns whether a kernel can start there while the one before it ends."""
    return device.type == "cuda" and torch.cuda.get_device_capability() >= (9, 0)


@contextlib.contextmanager
def gpu_settings(precision: Precision, *, fixed_shapes: bool) -> Iterator[None]:
    """Sets PyTorch's switches for cuBLAS and cuDNN. They apply to the whole process, so they are put back."""
    arithmetic = "ieee" if precision is Precision.FP32 else "tf32"
    wanted = [
        (torch.backends.cuda.matmul, "fp32_precision", arithmetic),
        (torch.backends.cudnn.conv, "fp32_precision", arithmetic),  # type: ignore[attr-defined]
        # Timing cuDNN's kernels takes seconds for each new shape.
        (torch.backends.cudnn, "benchmark", fixed_shapes),
    ]
    with _settings, contextlib.ExitStack() as undo:
        for owner, name, value in wanted:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
