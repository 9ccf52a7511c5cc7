"""Keeps a plan's weights refittable, saves their first values beside it, and replaces them in the loaded plan."""

import math
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
import safetensors
import safetensors.numpy

from enginetune.api.errors import CandidateError
from enginetune.api.messages import spec_field
from enginetune.backends.tensorrt import ORIGINALS_FILE
from enginetune.backends.tensorrt.library import trt
from enginetune.backends.tensorrt.log import LOG, failure
from enginetune.backends.tensorrt.plan import NUMPY_TYPES, Plan
from enginetune.device.tensor import DeviceTensor
from enginetune.graph.ir.edit import Editor, operands, typed
from enginetune.graph.recipe import MODEL_FILE
from enginetune.graph.stages import save
from enginetune.model.prepared import Array


def save_originals(graph: Path, names: Collection[str], folder: Path) -> None:
    """Saves the first values of the refittable weights. TensorRT needs them again to refit merged weights."""
    found = {
        str(name): value.const_value
        for part in ir.load(graph).graphs()
        for name, value in part.initializers.items()
        if name in names and value.const_value is not None
    }
    if missing := sorted(set(names) - set(found)):
        raise CandidateError(f"{missing[0]} cannot be refitted: it is not an initializer of the graph")
    # As bytes, since the format's NumPy side lacks bf16 and fp8. The plan knows the types.
    arrays = {name: np.frombuffer(tensor.tobytes(), np.uint8) for name, tensor in found.items()}
    safetensors.numpy.save_file(arrays, folder / ORIGINALS_FILE)


def is_refittable(folder: Path) -> bool:
    return (folder / ORIGINALS_FILE).exists()


class Originals:
    """The bytes of the weights that a plan was built with. They are mapped, so they outlast the folder."""

    def __init__(self, folder: Path) -> None:
        self._file = safetensors.safe_open(folder / ORIGINALS_FILE, "numpy")
        self.names = frozenset(self._file.keys())

    def read(self, name: str) -> Array:
        array: Array = self._file.get_tensor(name)
        return array


class Refitter:
    """Replaces the weights of one loaded plan."""

    def __init__(self, plan: Plan, originals: Originals, stream: int) -> None:
        # One for all refits: it keeps its work space, so only the first of them allocates.
        self._refitter = trt.Refitter(plan.engine, LOG)
        self._plan, self._originals, self._stream = plan, originals, stream
        # TensorRT holds only addresses, and reads them again whenever a weight that it merged with them changes.
        self._given: dict[str, Array | DeviceTensor] = {}

    def refit(self, weights: Mapping[str, Array | DeviceTensor]) -> None:
        for name, values in weights.items():
            self._check(name, values)
        for name, values in weights.items():
            self._set(name, values if isinstance(values, DeviceTensor) else np.array(values, order="C"))
        supplied = set(weights)
        while missing := self._refitter.get_missing_weights():
            if lacking := [name for name in missing if name in supplied or name not in self._originals.names]:
                raise CandidateError(
                    f"TensorRT merged these weights with {lacking[0]!r}, and needs that to refit them. "
                    "Add it to " + spec_field("refit") + " and tune again."
                )
            for name in missing:
                self._set(name, self._given[name] if name in self._given else self._originals.read(name))
            supplied.update(missing)
        if not self._refitter.refit_cuda_engine_async(self._stream):
            raise failure("refit the engine, which may now hold a part of the new weights")

    def _check(self, name: str, values: Array | DeviceTensor) -> None:
        """Checks a weight against the plan, whose type may differ from the graph's since the parser converts some."""
        held = self._refitter.get_weights_prototype(name) if name in self._originals.names else None
        if held is None or held.size < 0:
            raise CandidateError(f"this TensorRT plan has no refittable weights named {name!r}")
        if (NUMPY_TYPES.get(held.dtype), held.size) != (values.dtype, math.prod(values.shape)):
            raise CandidateError(
                f"TensorRT holds {name!r} as {held.size} values of {NUMPY_TYPES.get(held.dtype, held.dtype.name)}, "
                f"not {math.prod(values.shape)} of {values.dtype}"
            )

    def _set(self, name: str, values: Array | DeviceTensor) -> None:
        if isinstance(values, DeviceTensor):
            address, location = values.pointer, trt.TensorLocation.DEVICE
        else:
            address, location = values.ctypes.data, trt.TensorLocation.HOST
        held = self._refitter.get_weights_prototype(name)
        if not self._refitter.set_named_weights(name, trt.Weights(held.dtype, address, held.size), location):
            raise failure(f"take new weights for {name!r}")
        self._given[name] = values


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
