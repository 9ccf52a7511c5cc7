"""Fixes the sizes of dynamic axes, and folds what is then constant."""

import onnx_ir as ir

from enginetune.graph.ir.fold import pin
from enginetune.graph.stages import PassInput


def pin_dimensions(graph: ir.Model, given: PassInput) -> int:
    """Fixes each axis that has one size, and the batch in the phase that knows it. Returns the axes that it fixed."""
    signature = given.model.info.signature
    sizes = {name: dim.min for name, dim in signature.dims.items() if dim.is_fixed}
    if signature.batch_dim and given.batch_size:
        sizes[signature.batch_dim] = given.batch_size
    pin(graph, sizes, given.largest)
    return len(sizes)


def pin_image_size(graph: ir.Model, given: PassInput) -> int:
    """Prepares for passes that need to know the size of an image."""
    pin_dimensions(graph, given)
    return 0
