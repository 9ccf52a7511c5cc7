"""Reads the time of each node out of ONNX Runtime's trace."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

from enginetune.api.figures import LayerTime

_SUFFIX = "_kernel_time"


def read_trace(path: Path) -> list[LayerTime]:
    """The median over the runs. On a GPU a node's own event only times the launch, so its kernels count instead."""
    operators: dict[str, str] = {}
    launches: dict[str, list[float]] = defaultdict(list)
    kernels: dict[str, list[float]] = defaultdict(list)
    for event in json.loads(path.read_text()):
        arguments = event.get("args", {})
        if event.get("cat") == "Node" and event["name"].endswith(_SUFFIX):
            name = event["name"].removesuffix(_SUFFIX)
            operators[name] = arguments.get("op_name", "")
            launches[name].append(event["dur"])
            kernels[name].append(0)
        elif event.get("cat") == "Kernel" and (
            runs := kernels.get(arguments.get("parent_name", "").removesuffix(_SUFFIX))
        ):
            runs[-1] += event["dur"]
    times = kernels if any(map(any, kernels.values())) else launches
    return [
        LayerTime(name=name, operator=operators[name], ms=statistics.median(us) / 1000) for name, us in times.items()
    ]
