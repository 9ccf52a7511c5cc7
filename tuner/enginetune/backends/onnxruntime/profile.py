"""Reads the time of each node out of ONNX Runtime's trace."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

from enginetune.api.figures import LayerTime

_SUFFIX = "_kernel_time"


def read_trace(path: Path) -> list[LayerTime]:
    """The median over the runs. On a GPU that is only the time to launch a node, unless CUDA_LAUNCH_BLOCKING is set."""
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event in json.loads(path.read_text()):
        if event.get("cat") == "Node" and event["name"].endswith(_SUFFIX):
            times[event["name"].removesuffix(_SUFFIX), event["args"].get("op_name", "")].append(event["dur"])
    return [LayerTime(name=name, operator=kind, ms=statistics.median(us) / 1000) for (name, kind), us in times.items()]
