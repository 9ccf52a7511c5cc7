"""The inputs and outputs of an engine's file, which its rewrites can have made differ from the original's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from enginetune.api.engine import StoredEngine
from enginetune.api.errors import BackendUnavailableError, BadInputError
from enginetune.api.signature import TensorSpec
from enginetune.backends.options.shared import NARROW_IO, PIN_DIMENSIONS
from enginetune.backends.registry import backend
from enginetune.catalog.export.pbtxt import Message, Word
from enginetune.catalog.rules.regression import sizes_at
from enginetune.graph.recipe import MODEL_FILE
from enginetune.runtime.loading import candidate_of
from enginetune.runtime.stored import LocalEngine
from enginetune.serve.batch_queue import can_batch

ANY_SIZE = -1
_TYPES = {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_TYPES |= {"bool": "bool", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}


@dataclass(frozen=True)
class TritonTensor:
    """An input or an output, as Triton sees it."""

    spec: TensorSpec
    dtype: str | None
    """The type, or None where only the plan knows it, from which Triton then reads it."""
    dims: tuple[int, ...]

    def message(self, batched: bool) -> Message:
        if self.dtype and self.dtype not in _TYPES:
            raise BadInputError(f"Triton has no type for {self.spec.name}, which is {self.dtype}.")
        dims = list(self.dims[batched:])
        return {
            "name": self.spec.name,
            "data_type": self.dtype and Word(f"TYPE_{_TYPES[self.dtype].upper()}"),
            # Triton has no tensor without axes. It takes one value, and can reshape only a batch of those.
            "dims": dims or [1],
            "reshape": {} if batched and not dims else None,
        }


@dataclass(frozen=True)
class Interface:
    """The inputs and outputs of an exported model."""

    inputs: list[TritonTensor]
    outputs: list[TritonTensor]
    rows_are_independent: bool = True
    warnings: list[str] = field(default_factory=list)

    @property
    def tensors(self) -> list[TritonTensor]:
        return self.inputs + self.outputs

    @property
    def batched(self) -> bool:
        """True if Triton can join requests, which takes a first axis of any size in every tensor."""
        return self.rows_are_independent and all(
            tensor.spec.batch_axis == 0 and tensor.dims[:1] == (ANY_SIZE,) for tensor in self.tensors
        )


def is_compiled(record: StoredEngine) -> bool:
    """True if the engine's model is a file that only its back end can read, which is then for one kind of GPU."""
    return backend(record.backend).files[0] != MODEL_FILE


def interface_of(engine: LocalEngine) -> Interface:
    record = engine.record
    sides, independent = (record.signature.inputs, record.signature.outputs), can_batch(record.signature)
    if is_compiled(record):
        inputs, outputs = ([_of_plan(spec, record) for spec in side] for side in sides)
        return Interface(inputs, outputs, independent)
    graph = onnx.load(engine.folder / MODEL_FILE, load_external_data=False).graph
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}
    inputs, outputs = ([_of_graph(spec, types[spec.name]) for spec in side if spec.name in types] for side in sides)
    try:
        shapes = backend(record.backend).output_shapes_in_triton(engine.folder, record)
    except BackendUnavailableError as error:
        advice = "If Triton says that the model expects another shape, put that into config.pbtxt"
        return Interface(inputs, outputs, independent, [f"The outputs' shapes are not checked. {advice}. {error}"])
    dims = {name: tuple(ANY_SIZE if size is None else size for size in shape) for name, shape in shapes.items()}
    return Interface(inputs, [replace(t, dims=dims.get(t.spec.name, t.dims)) for t in outputs], independent)


def shape_of(spec: TensorSpec, record: StoredEngine, shape: str) -> list[int]:
    """Returns a tensor's shape at min, opt or max."""
    return full_shape(spec, record, sizes_at(record, shape))


def full_shape(spec: TensorSpec, record: StoredEngine, dims: Mapping[str, int]) -> list[int]:
    """Returns a tensor's shape in a full batch. An axis whose size only the data decides has ANY_SIZE."""
    sizes = dict(dims) | {record.signature.batch_dim or "": candidate_of(record).rows_per_run}
    return [axis if isinstance(axis, int) else sizes.get(axis, ANY_SIZE) for axis in spec.shape]


def largest_bytes(tensor: TritonTensor, record: StoredEngine) -> int:
    count = math.prod(abs(size) for size in shape_of(tensor.spec, record, "max"))
    return count * np.dtype(tensor.dtype or tensor.spec.dtype).itemsize


def _of_graph(spec: TensorSpec, declared: onnx.TypeProto.Tensor) -> TritonTensor:
    dims = tuple(dim.dim_value if dim.HasField("dim_value") else ANY_SIZE for dim in declared.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type).name
    return TritonTensor(spec, dtype, dims if declared.HasField("shape") else (ANY_SIZE,) * len(spec.shape))


def _of_plan(spec: TensorSpec, record: StoredEngine) -> TritonTensor:
    smallest = shape_of(spec, record, "min")
    if spec.batch_axis is not None and not PIN_DIMENSIONS.is_set_in(record.options):
        smallest[spec.batch_axis] = 1
    sizes = zip(smallest, shape_of(spec, record, "max"), strict=True)
    may_be_narrow = spec.dtype == "float32" and NARROW_IO.is_set_in(record.options)
    dims = tuple(least if least == most else ANY_SIZE for least, most in sizes)
    # A plan has no float64. Its parser makes that float32.
    return TritonTensor(spec, None if may_be_narrow else {"float64": "float32"}.get(spec.dtype, spec.dtype), dims)
