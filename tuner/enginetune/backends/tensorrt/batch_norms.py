"""Keeps the weights of a BatchNormalization refittable."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from enginetune.graph.ir.edit import Editor, operands, typed
from enginetune.graph.recipe import MODEL_FILE
from enginetune.graph.stages import save


@contextmanager
def with_named_statistics(graph: Path, refittable: Collection[str], scratch: Path) -> Iterator[Path]:
    """Yields the graph, or a copy in which refittable weights reach each BatchNormalization through a Cast.

    Given four constants, the parser merges them into a scale and a bias under names of its own. Given tensors, it
    computes the same with layers, and each constant keeps its name.
    """
    model = ir.load(graph) if refittable else None
    if model is None or not _cast_statistics(model, refittable):
        yield graph
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        save(model, Path(folder))
        yield Path(folder, MODEL_FILE)


def _cast_statistics(model: ir.Model, refittable: Collection[str]) -> int:
    editor, count = Editor(model), 0
    for node in editor.nodes("BatchNormalization"):
        for index, value in enumerate(operands(node)):
            if index and value.name in refittable:
                node.replace_input_with(index, typed(editor.add(node, "Cast", value, to=value.dtype), value))
                count += 1
    return count
