"""The optimization profiles: the shapes that a plan serves, and those that its kernels are chosen for."""

import numpy as np

from enginetune.api.signature import Signature, Size, TensorSpec
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.tensorrt.library import trt
from enginetune.backends.tensorrt.network import Network, name_in_model
from enginetune.backends.tensorrt.options import PROFILES, SHAPE_HEADROOM
from enginetune.model.inputs.calls import usual_size
from enginetune.model.prepared import PreparedModel, Purpose

Range = tuple[list[int], list[int], list[int]]
_LARGEST_VALUE = 2**31 - 1


def optimization_profiles(
    network: Network, model: PreparedModel, candidate: Candidate
) -> list[trt.IOptimizationProfile]:
    """Returns a profile that takes every call, and one for each frequent size that the candidate has room for."""
    signature, rows = model.info.signature, candidate.rows_per_run
    sizes = [usual_size(signature, rows)]
    for call in sorted(model.calls.traffic, key=lambda call: -call.share):
        # Several streams take equal parts of a full batch.
        sizes.append(Size(rows=rows if candidate.streams > 1 else min(call.rows or rows, rows), dims=call.dims))
    distinct: dict[object, Size] = {}
    for size in sizes:
        distinct.setdefault(tuple(_shape(*pair, signature, size) for pair in _inputs(network, signature)), size)
    further = [*distinct.values()][1 : int(PROFILES.value_in(candidate.options))]
    headroom = int(SHAPE_HEADROOM.value_in(candidate.options))
    return [optimization_profile(network, model, rows, headroom, size) for size in (None, *further)]


def optimization_profile(
    network: Network, model: PreparedModel, rows: int, headroom: int, size: Size | None = None
) -> trt.IOptimizationProfile:
    """Returns a profile that ends at `size` and suits it. By default it takes every call, and suits `opt`."""
    profile, signature = network.builder.create_optimization_profile(), model.info.signature
    least = Size(rows=1, dims={axis: dim.min for axis, dim in signature.dims.items()})
    most = Size(rows=rows, dims={axis: dim.max for axis, dim in signature.dims.items()})
    points = (least, size or usual_size(signature, rows), size or most)
    for tensor, spec in _inputs(network, signature):
        if -1 in tuple(tensor.shape):
            low, usual, high = (trt.Dims([*_shape(tensor, spec, signature, point)]) for point in points)
            profile.set_shape(tensor.name, low, usual, high)
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *_values(model, spec, rows, headroom))
    return profile


def _inputs(network: Network, signature: Signature) -> list[tuple[trt.ITensor, TensorSpec]]:
    specs, outputs = {spec.name: spec for spec in signature.inputs}, [spec.name for spec in signature.outputs]
    return [(tensor, specs.get(tensor.name) or specs[name_in_model(tensor.name, outputs)]) for tensor in network.inputs]


def _shape(tensor: trt.ITensor, spec: TensorSpec, signature: Signature, size: Size) -> tuple[int, ...]:
    """Returns an input's shape at a size. An axis that a rewrite has pinned keeps its pinned size."""
    named = size.dims | ({signature.batch_dim: size.rows} if signature.batch_dim else {})
    axes = zip(spec.shape, tuple(tensor.shape), strict=True)
    return tuple(parsed if parsed >= 0 else axis if isinstance(axis, int) else named[axis] for axis, parsed in axes)


def _values(model: PreparedModel, spec: TensorSpec, rows: int, headroom: int) -> Range:
    """Returns the range of an input whose values decide shapes: that of the examples, widened by a factor."""
    examples = model.examples(Purpose.SEARCH)
    for point in model.info.points:
        examples += model.examples(Purpose.SEARCH, point) + model.examples(Purpose.HOLDOUT, point)
    seen = np.stack([example.inputs[spec.name] for example in examples]).astype(np.int64)
    usual, least, most = seen[0], seen.min(axis=0), seen.max(axis=0)
    if model.info.signature.batch_dim and (axis := spec.batch_axis) is not None:
        # TensorRT wants a value for each row of the plan, and any row may come at any place.
        row = usual.take([0], axis), least.min(axis, keepdims=True), most.max(axis, keepdims=True)
        usual, least, most = (np.repeat(values, rows, axis) for values in row)
    # Zero and negative values mean something else than a size, as in Reshape, and so do huge ones, as in Slice.
    least = np.where((least > 0) & (least <= _LARGEST_VALUE), -(-least // headroom), least)
    most = np.where((most > 0) & (most <= _LARGEST_VALUE // headroom), most * headroom, most)
    return np.ravel(least).tolist(), np.ravel(usual).tolist(), np.ravel(most).tolist()
