"""A recipe, which says how to rewrite a graph, and the graph that comes of it."""

from dataclasses import dataclass
from pathlib import Path

from enginetune.api.base import Record
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import Precision

MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "model.onnx_data"
GRAPH_FILES = (MODEL_FILE, WEIGHTS_FILE, "weights.bin")
"""The files of a graph. The last holds the weights of one that was prepared and not rewritten."""


class Recipe(Record):
    """The settings that decide a rewritten graph, besides the model and the back end's passes."""

    device: DeviceInfo
    precision: Precision
    batch_size: int | None
    """The rows of one run of the graph, or None if it has to take any number."""
    options: dict[str, str] = {}
    """The options that are set. The others have their default, and those that no pass declares are ignored."""
    keep: tuple[str, ...] = ()
    """The nodes to keep in higher precision."""
    refittable: tuple[str, ...] = ()
    """The weights that have to stay apart, so that a refit can replace each."""


@dataclass(frozen=True)
class Graph:
    """A rewritten model. Its inputs and outputs have the original's names, order and ranks."""

    path: Path
    """An ONNX file named MODEL_FILE. Its external weights, if any, are the other files in its folder."""
    precision: Precision
    """The precision that was really built, which is fp32 if a conversion found nothing to convert."""
    assumes_values: bool = False
    """Whether the graph is right only for the values that the job has fixed for some inputs."""
    ineffective: tuple[str, ...] = ()
    """The recipe's options that changed nothing. The graph is that of the recipe without them."""
