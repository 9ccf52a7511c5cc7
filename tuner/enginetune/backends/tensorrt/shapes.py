"""The optimization profile: the shapes that a plan serves, and the one that its kernels are chosen for."""

import numpy as np

from enginetune.api.signature import Signature
from enginetune.backends.tensorrt.library import trt
from enginetune.backends.tensorrt.network import Network
from enginetune.model.prepared import PreparedModel, Purpose

Range = tuple[list[int], list[int], list[int]]
_LARGEST_VALUE = 2**31 - 1


def optimization_profile(network: Network, model: PreparedModel, rows: int, headroom: int) -> trt.IOptimizationProfile:
    """An engine pads every call to `rows`. The batch starts at 1 for servers that cannot pad, such as Triton."""
    profile = network.builder.create_optimization_profile()
    for tensor in network.inputs:
        if -1 in tuple(tensor.shape):
            least, usual, most = map(trt.Dims, _sizes(model.info.signature, tensor, rows))
            profile.set_shape(tensor.name, least, usual, most)
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *_values(model, tensor.name, headroom))
    return profile


def _sizes(signature: Signature, tensor: trt.ITensor, rows: int) -> Range:
    axes = next(spec.shape for spec in signature.inputs if spec.name == tensor.name)
    sizes: Range = ([], [], [])
    for axis, parsed in zip(axes, tuple(tensor.shape), strict=True):
        if parsed >= 0 or isinstance(axis, int):
            points = (parsed if parsed >= 0 else int(axis),) * 3
        elif axis == signature.batch_dim:
            points = (1, rows, rows)
        else:
            points = (signature.dims[axis].min, signature.dims[axis].opt, signature.dims[axis].max)
        for shape, size in zip(sizes, points, strict=True):
            shape.append(size)
    return sizes


def _values(model: PreparedModel, name: str, headroom: int) -> Range:
    """An input whose values decide shapes needs a range too: that of the examples, widened by a factor."""
    examples = model.examples(Purpose.SEARCH)
    usual = examples[0].inputs[name].ravel()
    for point in model.info.points:
        examples += model.examples(Purpose.SEARCH, point) + model.examples(Purpose.HOLDOUT, point)
    seen = np.stack([example.inputs[name].ravel() for example in examples]).astype(np.int64)
    least, most = seen.min(axis=0), seen.max(axis=0)
    # Zero and negative values mean something else than a size, as in Reshape, and so do huge ones, as in Slice.
    least = np.where((least > 0) & (least <= _LARGEST_VALUE), -(-least // headroom), least)
    most = np.where((most > 0) & (most <= _LARGEST_VALUE // headroom), most * headroom, most)
    return least.tolist(), usual.astype(np.int64).tolist(), most.tolist()
