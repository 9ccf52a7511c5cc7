"""The model that the doctor runs: a convolution and a MatMul, so that it needs both cuDNN and cuBLAS."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

_TEXT = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[batch, 8, 4, 4] images) => (float[batch, 16] scores) {
    convolved = Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (images, filters)
    rectified = Relu(convolved)
    features = Flatten(rectified)
    scores = MatMul(features, projection)
}
"""
_WEIGHTS = {"filters": (8, 8, 3, 3), "projection": (128, 16)}


def write_tiny_model(path: Path) -> None:
    model, random = onnx.parser.parse_model(_TEXT), np.random.default_rng(0)
    for name, shape in _WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.1, shape).astype("f4"), name))
    onnx.save(model, path)
