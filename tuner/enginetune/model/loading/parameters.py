"""The names that a model's weights had in PyTorch. Exporters rename most of them, and transpose many."""

import itertools
import json
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from enginetune.api.signature import Parameter
from enginetune.model.prepared import Array

_KEY = "enginetune.parameters"
"""The entry of an export's metadata that has each weight's names in PyTorch, and whether it has been transposed."""


def note_parameters(model: ir.Model, parameters: Mapping[str, Array]) -> None:
    """Finds an export's weights among the parameters by their values. One that equals several gets no name."""
    alike = defaultdict(list)
    for name, array in parameters.items():
        alike[_corners(array)].append(name)
    found = {}
    for name, value in model.graph.initializers.items():
        own = value.const_value.numpy() if value.const_value is not None else np.zeros(0)
        equal = {
            other: not is_same
            for other in alike[_corners(own)]
            if (is_same := np.array_equal(own, parameters[other]))
            or (own.ndim == 2 and np.array_equal(own.T, parameters[other]))
        }
        if len({parameters[other].ctypes.data for other in equal}) == 1:  # Tied weights share their memory.
            found[name] = equal
    model.metadata_props[_KEY] = json.dumps(found)


def _corners(array: Array) -> tuple[object, ...]:
    """Returns a key that a transposition leaves alone."""
    return (array.size, array.flat[0].item(), array.flat[-1].item()) if array.size else ()


def parameters_of(model: onnx.ModelProto) -> list[Parameter]:
    """Returns what an export has noted, or else what the names of the weights and of the nodes tell."""
    readers = defaultdict(list)
    for node in model.graph.node:
        for place, name in enumerate(node.input):
            readers[name].append((node, place))

    def layers(name: str) -> set[tuple[bool, bool | None]]:
        """Returns for each reader whether it is a table, and whether it reads a row for each input."""
        found: set[tuple[bool, bool | None]] = set()
        for node, place in readers[name]:
            if node.op_type == "Transpose":
                found |= {
                    (is_table, None if first is None else not first) for is_table, first in layers(node.output[0])
                }
            else:
                is_flipped = any(each.name == "transB" and each.i for each in node.attribute)
                known = {("MatMul", 1): True, ("Gemm", 1): not is_flipped, ("Conv", 1): False, ("Gather", 0): True}
                found.add((node.op_type == "Gather", known.get((node.op_type, place))))
        return found

    noted = next((json.loads(entry.value) for entry in model.metadata_props if entry.key == _KEY), None)
    parameters = []
    for tensor in model.graph.initializer:
        kinds = layers(tensor.name)
        first = kinds.pop()[1] if len(kinds) == 1 else None
        names = _guessed(tensor.name, readers) if noted is None else noted.get(tensor.name, {})
        parameters += [
            Parameter(name=name, weight=tensor.name, is_transposed=is_transposed, has_inputs_first=first)
            for name, is_transposed in names.items()
        ]
    return parameters


def _guessed(name: str, readers: Mapping[str, list[tuple[onnx.NodeProto, int]]]) -> dict[str, bool]:
    """Knows both of PyTorch's exporters. They drop the name of a linear layer's weight, but not its bias's."""
    if name.endswith((".weight", ".bias")):
        return {name: False}
    found = {}
    for node in (node for node, place in readers[name] if (node.op_type, place) == ("MatMul", 1)):
        added = [each for reader, _ in readers[node.output[0]] if reader.op_type == "Add" for each in reader.input]
        scopes = next((each.value for each in node.metadata_props if each.key == "pkg.torch.onnx.name_scopes"), "")
        # A node is named /block/layers/layers.0/MatMul where the layer is block.layers.0.
        parts = itertools.pairwise([*node.name.split("/")[1:-1], ""])
        paths = [
            *(each.removesuffix(".bias") for each in added if each.endswith(".bias")),
            *scopes.split("'")[-4:-3],
            ".".join(part for part, inner in parts if not inner.startswith(f"{part}.")),
        ]
        if path := next(filter(None, paths), None):
            found[f"{path}.weight"] = True
    return found
