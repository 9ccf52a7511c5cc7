"""Builds the nodes that turn a model's hidden states into one vector for each row, and joins them to its graph.

Tokens are weighed by the mask, so padding on either side changes nothing. A row without tokens gives finite values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from enginetune.api.signature import TensorSpec
from enginetune.model.loading.tidy import nested, standard_opset
from enginetune.model.pipeline.parts import NoPipelineError
from enginetune.model.prepared import Array

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")
PROMPT_TOKENS = "prompt_tokens"

_LOWEST_HALF = -65504.0
_NORM_EPSILON = 1e-5
# The opset from which an operator takes its axes as an input.
_AXES_AS_INPUT = {"Unsqueeze": 13, "ReduceSum": 13, "ReduceMax": 18, "ReduceMean": 18, "ReduceL2": 18}


@dataclass(frozen=True)
class Pooling:
    """The ways to pool a text's tokens, whose vectors are joined."""

    modes: Sequence[str]
    include_prompt: bool = True


@dataclass(frozen=True)
class Dense:
    """A linear layer with its activation. Weights are [outputs, inputs], as PyTorch has them."""

    weight: Array
    bias: Array | None
    activation: str
    residual: Array | None = None


@dataclass(frozen=True)
class LayerNorm:
    """A layer normalisation."""

    weight: Array
    bias: Array


@dataclass(frozen=True)
class Normalize:
    """Scales a vector to the length 1."""


@dataclass(frozen=True)
class Truncate:
    """Keeps the first values of a vector."""

    width: int


Layer: TypeAlias = Dense | LayerNorm | Normalize | Truncate


class HeadBuilder:
    """Writes a head for one output of a model. Its inputs have the names of tensors in that model."""

    def __init__(self, source: TensorSpec, width: int, opset: int) -> None:
        self._graph, self._opset, self._rows, self.width = onnx.GraphProto(name="head"), opset, source.shape[0], width
        self._vector = self._input(source)
        if source.dtype != "float32":
            self._vector = self._node("Cast", self._vector, to=TensorProto.FLOAT)

    def pool_tokens(self, pooling: Pooling, mask: TensorSpec) -> None:
        node, states = self._node, self._vector
        kept = whole = node("Cast", self._input(mask), to=TensorProto.INT64)
        if not pooling.include_prompt:
            prompt = self._input(TensorSpec(name=PROMPT_TOKENS, dtype="int64", shape=[self._rows]))
            is_after = node("Greater", self._places(whole), self._along("Unsqueeze", prompt, 1))
            kept = node("Mul", whole, node("Cast", is_after, to=TensorProto.INT64))
        vectors = [self._pooled(mode, states, whole, kept) for mode in pooling.modes]
        self._vector = node("Concat", *vectors, axis=1) if len(vectors) > 1 else vectors[0]
        self.width *= len(vectors)

    def pool_image(self, rank: int) -> None:
        """Takes the class token of a transformer, or the mean over the feature map of a convolutional network."""
        if rank == 3:
            self._vector = self._node("Gather", self._vector, np.array(0, np.int64), axis=1)
        elif rank == 4:
            self._vector = self._along("ReduceMean", self._vector, 2, 3, keepdims=0)

    def add(self, layer: Layer) -> None:
        node, vector = self._node, self._vector
        if isinstance(layer, Dense | LayerNorm) and layer.weight.shape[-1] != self.width:
            raise NoPipelineError(
                f"The checkpoint's {type(layer).__name__} module takes {layer.weight.shape[-1]} values, and gets "
                f"{self.width}. Download or save the checkpoint again."
            )
        match layer:
            case Dense():
                linear = node("MatMul", vector, layer.weight.T)
                result = self._activated(linear if layer.bias is None else node("Add", linear, layer.bias), layer)
                if layer.residual is not None:
                    result = node("Add", result, node("MatMul", vector, layer.residual.T))
                self.width = len(layer.weight)
            case LayerNorm():
                centred = node("Sub", vector, self._along("ReduceMean", vector, -1))
                variance = self._along("ReduceMean", node("Pow", centred, 2.0), -1)
                normed = node("Div", centred, node("Sqrt", node("Add", variance, _NORM_EPSILON)))
                result = node("Add", node("Mul", normed, layer.weight), layer.bias)
            case Normalize():
                # A small number in place of a length of 0 would be 0 again in fp16.
                length = self._along("ReduceL2", vector, 1)
                result = node("Div", vector, node("Where", node("Greater", length, 0.0), length, 1.0))
            case Truncate():
                self.width = min(self.width, layer.width)
                result = node("Slice", vector, *(np.array([each], np.int64) for each in (0, self.width, 1)))
        self._vector = result

    def model(self, output: str) -> onnx.ModelProto:
        if not self._graph.node:
            self._node("Identity", self._vector)
        self._graph.node[-1].output[0] = output
        self._graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, [self._rows, self.width]))
        return onnx.ModelProto(graph=self._graph, opset_import=[helper.make_opsetid("", self._opset)], ir_version=7)

    def _pooled(self, mode: str, states: str, whole: str, kept: str) -> str:
        node = self._node
        if mode == "max":
            is_kept = self._along("Unsqueeze", node("Cast", kept, to=TensorProto.BOOL), 2)
            peaks = self._along("ReduceMax", node("Where", is_kept, states, _LOWEST_HALF), 1, keepdims=0)
            return node("Mul", peaks, node("Min", self._total(self._floats(kept)), 1.0))
        weights = kept
        if mode == "weightedmean":
            weights = node("Mul", kept, self._places(whole))
        elif mode in ("cls", "lasttoken"):
            is_end = node("Equal", self._places(kept), np.array(1, np.int64) if mode == "cls" else self._total(kept))
            weights = node("Mul", kept, node("Cast", is_end, to=TensorProto.INT64))
        # The weights are divided and not the sum, which could overflow in fp16.
        shares = self._floats(weights)
        if mode == "weightedmean":
            shares = node("Div", shares, node("Max", self._along("ReduceMax", shares, 1), 1.0))
        if mode not in ("cls", "lasttoken"):
            total = node("Max", self._total(shares), 1.0)
            shares = node("Div", shares, node("Sqrt", total) if mode == "mean_sqrt_len_tokens" else total)
        return self._along("ReduceSum", node("Mul", states, self._along("Unsqueeze", shares, 2)), 1, keepdims=0)

    def _activated(self, vector: str, layer: Dense) -> str:
        node = self._node
        match layer.activation:
            case "Identity":
                return vector
            case "SiLU":
                return node("Mul", vector, node("Sigmoid", vector))
            case "GELU":
                gate = node("Add", node("Erf", node("Div", vector, math.sqrt(2))), 1.0)
                return node("Mul", node("Mul", vector, gate), 0.5)
        return node(layer.activation.capitalize(), vector)

    def _places(self, mask: str) -> str:
        """Numbers the tokens of a mask from 1."""
        return self._node("CumSum", mask, np.array(1, np.int64))

    def _total(self, values: str) -> str:
        return self._along("ReduceSum", values, 1)

    def _floats(self, values: str) -> str:
        return self._node("Cast", values, to=TensorProto.FLOAT)

    def _along(self, operator: str, values: str, *axes: int, **attributes: Any) -> str:
        if self._opset >= _AXES_AS_INPUT[operator]:
            return self._node(operator, values, np.array(axes, np.int64), **attributes)
        return self._node(operator, values, axes=axes, **attributes)

    def _node(self, operator: str, *inputs: str | float | Array, **attributes: Any) -> str:
        name, names = f"pipeline/{operator}_{len(self._graph.node)}", []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}/input_{index}")
            if not isinstance(value, str):
                array = np.array(value, np.float32) if isinstance(value, float) else value
                self._graph.initializer.append(numpy_helper.from_array(array, names[-1]))
        self._graph.node.append(helper.make_node(operator, names, [f"{name}/output"], name, **attributes))
        return f"{name}/output"

    def _input(self, spec: TensorSpec) -> str:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
        self._graph.input.append(helper.make_tensor_value_info(spec.name, element, spec.shape))
        return spec.name


def graft(model: onnx.ModelProto, head: onnx.ModelProto) -> None:
    """Appends a head to a model, whose only output is then the head's. What only the others needed is removed."""
    graph = model.graph
    known = {value.name for value in (*graph.input, *graph.output)}
    if lacking := [value.name for value in head.graph.input if value.name not in (*known, PROMPT_TOKENS)]:
        raise NoPipelineError(f"The pipeline reads the tensor {lacking[0]}, which this model does not have.")
    if (opset := standard_opset(model)) != standard_opset(head):
        raise NoPipelineError(f"The pipeline has opset {standard_opset(head)}, and this model {opset}. Use the same.")
    graph.input.extend(value for value in head.graph.input if value.name not in known)
    graph.node.extend(head.graph.node)
    graph.initializer.extend(head.graph.initializer)
    graph.value_info.extend(graph.output)
    graph.ClearField("output")
    graph.output.extend(head.graph.output)
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(name for node in nested([graph.node[index]]) for name in node.input if name)
    for values in (graph.initializer, graph.value_info):
        for index in (index for index in reversed(range(len(values))) if values[index].name not in needed):
            del values[index]
