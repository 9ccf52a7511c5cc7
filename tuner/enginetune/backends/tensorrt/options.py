"""The options that a job may name, and the values that they take."""

import re
from collections.abc import Mapping

from enginetune.api.units import to_bytes
from enginetune.backends.base import CUDA_GRAPH

LEVEL = "builder_optimization_level"
WORKSPACE = "workspace"
TACTIC_SOURCES = "tactic_sources"
TILING = "tiling_optimization_level"
AUX_STREAMS = "max_aux_streams"
SPARSITY = "sparse_weights"
BUILD_ROUTE = "build_route"
VERSION_COMPATIBLE = "version_compatible"
HARDWARE_COMPATIBILITY = "hardware_compatibility_level"
SHAPE_HEADROOM = "shape_input_headroom"

DEFAULT = "default"
# The options that change a plan. All others act when it is loaded.
BUILD_DEFAULTS = {
    LEVEL: "3",
    WORKSPACE: DEFAULT,
    TACTIC_SOURCES: DEFAULT,
    TILING: "none",
    AUX_STREAMS: DEFAULT,
    SPARSITY: "0",
    BUILD_ROUTE: DEFAULT,
    VERSION_COMPATIBLE: "0",
    HARDWARE_COMPATIBILITY: "none",
    SHAPE_HEADROOM: "4",
}
NAMES = frozenset({*BUILD_DEFAULTS, CUDA_GRAPH})
CHOICES = {
    LEVEL: ("3", "5", "4", "2", "1", "0"),
    TACTIC_SOURCES: (DEFAULT, "none", "edge_mask_convolutions", "jit_convolutions"),
    TILING: ("none", "fast", "moderate", "full"),
    SPARSITY: ("0", "1"),
    VERSION_COMPATIBLE: ("0", "1"),
    HARDWARE_COMPATIBILITY: ("none", "same_compute_capability", "ampere_plus"),
    CUDA_GRAPH: ("0", "1"),
}
_PATTERNS = {
    AUX_STREAMS: (rf"{DEFAULT}|[0-9]{{1,2}}", f"{DEFAULT} or a number from 0 to 99"),
    SHAPE_HEADROOM: (r"[1-9][0-9]{0,3}", "a number from 1 to 9999"),
    BUILD_ROUTE: (rf"{DEFAULT}|-[\w:.-]+=[\w.-]+( -[\w:.-]+=[\w.-]+)*", f"{DEFAULT} or settings like -knob=value"),
}


def problem_with(name: str, value: str) -> str | None:
    """Why a value cannot be right, as far as that is known without TensorRT."""
    if name in CHOICES and value not in CHOICES[name]:
        return f"it takes one of {', '.join(sorted(CHOICES[name]))}"
    if name in _PATTERNS and not re.fullmatch(_PATTERNS[name][0], value):
        return f"it takes {_PATTERNS[name][1]}"
    if name == WORKSPACE and value != DEFAULT and not _is_size(value):
        return f"it takes {DEFAULT} or a size, such as 512Mi or 4Gi"
    return None


def for_build(options: Mapping[str, str]) -> dict[str, str]:
    """Those that make a plan differ from the default one."""
    return {name: value for name, value in options.items() if value != BUILD_DEFAULTS.get(name, value)}


def _is_size(value: str) -> bool:
    try:
        return to_bytes(value) < 2**63
    except (ValueError, OverflowError):
        return False
