"""Chooses the optimization profiles of a plan. Each holds shapes that it serves, and those that its kernels suit."""

from collections.abc import Sequence

import numpy as np

from enginetune.api.signature import Signature, Size, TensorSpec
from enginetune.backends.base import BuildRequest, Span, sizes_in_words
from enginetune.backends.tensorrt.library import trt
from enginetune.backends.tensorrt.network import Network, name_in_model
from enginetune.backends.tensorrt.options import PROFILES, SHAPE_HEADROOM
from enginetune.model.inputs.calls import usual_size
from enginetune.model.prepared import PreparedModel, Purpose

Range = tuple[list[int], list[int], list[int]]
_LARGEST_VALUE = 2**31 - 1


def optimization_profiles(network: Network, request: BuildRequest) -> list[trt.IOptimizationProfile]:
    """Returns a profile that takes every call, and one for each frequent size that the candidate has room for."""
    return [_profile(network, request, points) for points in _points(network, request)]


def profiles_in_words(network: Network, request: BuildRequest) -> list[str]:
    """Describes each profile, as in "x [1 to 4, 8], best at x [2, 8]". The one that takes every call comes last."""
    signature, described = request.model.info.signature, []
    for points in _points(network, request):
        spans, suited = {}, {}
        for tensor, spec in _inputs(network, signature):
            low, usual, high = (_shape(tensor, spec, signature, point) for point in points)
            spans[spec.name], suited[spec.name] = list(map(Span, low, high)), list(map(Span, usual, usual))
        described.append(sizes_in_words(spans) + f", best at {sizes_in_words(suited)}" * (suited != spans))
    return [*described[1:], described[0]]


def _points(network: Network, request: BuildRequest) -> list[tuple[Size, Size, Size]]:
    """Returns the least, the best suited and the largest size of each profile."""
    model, candidate = request.model, request.candidate
    signature, rows = model.info.signature, candidate.rows_per_run
    least = Size(rows=1, dims={axis: dim.min for axis, dim in signature.dims.items()})
    most = Size(rows=rows, dims={axis: dim.max for axis, dim in signature.dims.items()})
    sizes = [_size_of_example(model) if request.is_part else usual_size(signature, rows)]
    for call in sorted(model.calls.traffic, key=lambda call: -call.share):
        # Several streams take equal parts of a full batch.
        sizes.append(Size(rows=rows if candidate.streams > 1 else min(call.rows or rows, rows), dims=call.dims))
    distinct: dict[object, Size] = {}
    for size in sizes:
        distinct.setdefault(tuple(_shape(*pair, signature, size) for pair in _inputs(network, signature)), size)
    further = [*distinct.values()][1 : int(PROFILES.value_in(candidate.options))]
    return [(least, sizes[0], most), *((least, size, size) for size in further)]


def _size_of_example(part: PreparedModel) -> Size:
    """A part's axes follow from each other in unknown ways, so only those of a real call are sure to fit together."""
    arrays = part.examples(Purpose.SEARCH)[0].inputs
    pairs = (
        pair for spec in part.info.signature.inputs for pair in zip(spec.shape, arrays[spec.name].shape, strict=True)
    )
    return Size(rows=1, dims={axis: size for axis, size in pairs if isinstance(axis, str)})


def _profile(network: Network, request: BuildRequest, points: Sequence[Size]) -> trt.IOptimizationProfile:
    profile, model, candidate = network.builder.create_optimization_profile(), request.model, request.candidate
    signature, headroom = model.info.signature, int(SHAPE_HEADROOM.value_in(candidate.options))
    for tensor, spec in _inputs(network, signature):
        if -1 in tuple(tensor.shape):
            low, usual, high = (trt.Dims([*_shape(tensor, spec, signature, point)]) for point in points)
            profile.set_shape(tensor.name, low, usual, high)
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *_values(model, spec, candidate.rows_per_run, headroom))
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
