"""Runs matched layers: it fetches their tensors, and hands them to the kernels of their kind."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from torch import Tensor
from torch.nn import functional

from enginetune.backends.inductor.fused.convolution import LAST, convolution
from enginetune.backends.inductor.fused.epilogue import Epilogue
from enginetune.backends.inductor.fused.layers import Layer, Piece
from enginetune.backends.inductor.fused.linear import linear
from enginetune.backends.inductor.operators.windows import Window
from enginetune.backends.inductor.scope import NodeCall, Scope
from enginetune.backends.inductor.tensors import HALVES, torch_type


def packing_key(layer: Layer) -> object:
    """Returns a key that is equal for the layers that can be computed as one MatMul."""
    if layer.is_convolution or layer.activation or layer.residual or layer.result_scale:
        return layer.result
    return layer.source, layer.order, layer.dtype, layer.scales is None


class LayerStep:
    """One layer, or several MatMuls of one source that are computed as one."""

    def __init__(self, layers: Sequence[Layer], opset: int) -> None:
        self._layers, self._opset, first = layers, opset, layers[0]
        self.node = first.nodes[0]
        self.reads = [value for value in (first.source, first.residual) if value]
        self.reads += [piece.whole for piece in (*first.pieces, first.shortcut) if piece]
        self.writes = [layer.result for layer in layers]
        needs_bias = any(layer.bias or layer.activation for layer in layers)
        self._biases = [layer.bias or _zeros(layer) for layer in layers if needs_bias]
        self._scales, self._one_scale = None, False
        if first.scales is not None:
            channels = np.concatenate([layer.scales for layer in layers if layer.scales is not None])
            scales = np.append(channels, [first.residual_scale, 1 / (first.result_scale or 1)]).astype(np.float32)
            self._scales = ir.Value(name=f"{self.node.name}/scales", const_value=ir.tensor(scales))
            self._one_scale = bool(np.all(channels == channels[0]))

    def run(self, scope: Scope) -> list[Tensor]:
        first, x = self._layers[0], scope.tensor(self._layers[0].source)
        epilogue = Epilogue(
            torch_type(np.dtype(first.dtype.numpy())),
            scales=scope.tensor(self._scales) if self._scales else None,
            is_scaled=self._scales is None,
            bias=scope.arranged(self._biases, (0,)) if self._biases else None,
            residual=scope.tensor(first.residual) if first.residual else None,
            activation=first.activation,
            levels=x.dtype if first.result_scale else None,
            is_gated=first.is_gated,
        )
        if first.is_convolution:
            return [self._convolve(scope, x, epilogue)]
        # Tensor cores read eight numbers at a time. The zeros cost nothing in the kernel that makes `x`.
        padding = -first.depth % 8 if x.is_cuda and x.dtype in HALVES else 0
        x = functional.pad(x, (0, padding)) if padding else x
        weight = scope.arranged([layer.weight for layer in self._layers], first.order, padding)
        result = linear(scope, self, x, weight, epilogue, one_scale=self._one_scale)
        return list(result.split([layer.width for layer in self._layers], -1)) if self.writes[1:] else [result]

    def _convolve(self, scope: Scope, x: Tensor, epilogue: Epilogue) -> Tensor:
        """Computes a convolution. One over a single axis is run as one over an image of one row."""
        call, value = NodeCall(scope, self.node, self._opset), self._layers[0].weight
        assert value.const_value is not None
        window, is_flat = Window.over(call, x.shape[2:], value.const_value.shape.numpy()[2:]), x.ndim == 3

        def weight(order: tuple[int, ...], padding: int) -> Tensor:
            if not is_flat:
                return scope.arranged([value], order, padding)
            flat_order = tuple(min(axis, 2) for axis in order if axis != 2)
            return scope.arranged([value], flat_order, padding).unsqueeze(order.index(2))

        if is_flat:
            x = x.unsqueeze(2)
            window = Window(
                (1, *window.kernel),
                (1, *window.strides),
                (1, *window.dilations),
                (0, *window.before),
                (0, *window.after),
            )
        if (residual := epilogue.residual) is not None:
            epilogue = replace(epilogue, residual=(residual.unsqueeze(2) if is_flat else residual).permute(LAST))
        if shortcut := self._layers[0].shortcut:
            epilogue = replace(epilogue, shortcut=_fetched(scope, shortcut))
        groups, pieces = call.attribute("group", 1), [_fetched(scope, piece) for piece in self._layers[0].pieces]
        result = convolution(
            scope,
            self,
            x,
            weight,
            self._layers[0].width,
            window,
            groups,
            epilogue,
            one_scale=self._one_scale,
            pieces=pieces,
        )
        return result.squeeze(2) if is_flat else result


def _fetched(scope: Scope, piece: Piece[ir.Value]) -> Piece[Tensor]:
    return Piece(scope.tensor(piece.whole).permute(LAST), piece.start, piece.count)


def _zeros(layer: Layer) -> ir.Value:
    """Returns a bias of zeros, for a layer that lacks one where packing or a fused kernel needs it."""
    zeros = np.zeros(layer.width, layer.dtype.numpy())
    return ir.Value(name=f"{layer.nodes[0].name}/bias", const_value=ir.tensor(zeros))
