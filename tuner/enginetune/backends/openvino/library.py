"""The installed OpenVINO. Importing this raises BackendUnavailableError if there is none."""

import functools
import sys

from enginetune.api.errors import BackendMissingError, BackendUnavailableError, is_absent
from enginetune.api.spec import Precision

# Importing OpenVINO reports the import to Intel, unless this package cannot be found. It then uses a silent stub.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
try:
    import openvino as ov
except ImportError as error:
    kind = BackendMissingError if is_absent(error, "openvino") else BackendUnavailableError
    raise kind(f"OpenVINO cannot be imported ({error}). Install enginetune[openvino].") from None

__all__ = ["ov"]

DEVICE = "CPU"
VERSION = str(ov.get_version()).partition("-")[0]
TYPES = {Precision.FP32: ov.Type.f32, Precision.BF16: ov.Type.bf16, Precision.FP16: ov.Type.f16}


@functools.cache
def core() -> ov.Core:
    return ov.Core()


def has_instructions_for(precision: Precision) -> bool:
    """Returns whether the CPU computes in this precision. If not, OpenVINO would emulate or ignore it."""
    return precision.upper() in core().get_property(DEVICE, "OPTIMIZATION_CAPABILITIES")
