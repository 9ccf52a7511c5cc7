"""Runs matched layers: it fetches their tensors, and hands them to the kernels of their kind."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from enginetune.backends.inductor.choices import described
from enginetune.backends.inductor.fused.convolution import LAST, convolution
from enginetune.backends.inductor.fused.epilogue import Epilogue
from enginetune.backends.inductor.fused.layers import Groups, Layer, Piece
from enginetune.backends.inductor.fused.linear import linear
from enginetune.backends.inductor.fused.rounding import is_rounded_apart
from enginetune.backends.inductor.operators.windows import Window
from enginetune.backends.inductor.scope import NodeCall, Scope
from enginetune.backends.inductor.tensors import torch_type


def packing_key(layer: Layer) -> object:
    """Returns a key that is equal for the layers that can be computed as one MatMul."""
    if layer.is_convolution or layer.activation or layer.residual or layer.result_scale:
        return layer.result
    return (
        layer.source,
        layer.row_scales,
        layer.order,
        layer.dtype,
        layer.scales is None,
        layer.groups and (layer.groups.bits, layer.groups.size),
    )


class LayerStep:
    """One layer, or several MatMuls of one source that are computed as one."""

    def __init__(self, layers: Sequence[Layer], opset: int) -> None:
        self.layers, self._opset, first = layers, opset, layers[0]
        self.node = first.nodes[0]
        self.reads = [value for value in (first.source, first.row_scales, first.residual) if value]
        self.reads += [piece.whole for piece in (*first.pieces, first.shortcut) if piece]
        self.writes = [layer.result for layer in layers]
        needs_bias = any(layer.bias or layer.activation for layer in layers)
        self._biases = [layer.bias or _zeros(layer) for layer in layers if needs_bias]
        self._scales, self._one_scale, self._is_rounded_apart = None, False, is_rounded_apart(first.source)
        if first.scales is not None:
            channels = np.concatenate([layer.scales for layer in layers if layer.scales is not None])
            scales = np.append(channels, [first.residual_scale, 1 / (first.result_scale or 1)]).astype(np.float32)
            self._scales = ir.Value(name=f"{self.node.name}/scales", const_value=ir.tensor(scales))
            self._one_scale = bool(np.all(channels == channels[0]))

    def run(self, scope: Scope) -> list[Tensor]:
        first, x = self.layers[0], scope.tensor(self.layers[0].source)
        if first.is_convolution:
            return [self._convolve(scope, x, self.epilogue(scope, x))]
        epilogue, weight = self.epilogue(scope, x), self.weight(scope)
        if groups := self.groups(scope):
            weight = _dequantized(weight, groups)
        x = functional.pad(x, (0, padding)) if (padding := weight.shape[1] - first.depth) else x
        result = linear(scope, self, x, weight, epilogue, one_scale=self._one_scale)
        if self._is_rounded_apart:  # A copy moves two of the three bytes that rounding does.
            scope.choices.note_time(self, lambda: described("copy", x), lambda: x.clone, adds=True)
        return list(result.split([layer.width for layer in self.layers], -1)) if self.writes[1:] else [result]

    def epilogue(self, scope: Scope, x: Tensor) -> Epilogue:
        first = self.layers[0]
        return Epilogue(
            torch_type(np.dtype(first.dtype.numpy())),
            scales=scope.tensor(self._scales) if self._scales else None,
            row_scales=scope.tensor(first.row_scales) if first.row_scales else None,
            is_scaled=self._scales is None,
            bias=scope.arranged(self._biases, (0,)) if self._biases else None,
            residual=scope.tensor(first.residual) if first.residual else None,
            activation=first.activation,
            levels=x.dtype if first.result_scale else None,
            is_gated=first.is_gated,
        )

    def weight(self, scope: Scope) -> Tensor:
        """Returns the weights of the MatMuls, with a line for each output channel."""
        first = self.layers[0]
        # Tensor cores read eight numbers at a time. The zeros cost nothing in the kernel that makes the source.
        is_padded = scope.device.type == "cuda" and first.weight.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
        return scope.arranged([layer.weight for layer in self.layers], first.order, -first.depth % 8 * is_padded)

    def groups(self, scope: Scope) -> Groups[Tensor] | None:
        if not (own := [layer.groups for layer in self.layers if layer.groups]):
            return None
        scales, zeros = [each.scales for each in own], [each.zeros for each in own]
        return Groups(scope.arranged(scales, (0, 1)), scope.arranged(zeros, (0, 1)), own[0].bits, own[0].size)

    def _convolve(self, scope: Scope, x: Tensor, epilogue: Epilogue) -> Tensor:
        """Computes a convolution. One over a single axis is run as one over an image of one row."""
        call, value = NodeCall(scope, self.node, self._opset), self.layers[0].weight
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
        if shortcut := self.layers[0].shortcut:
            epilogue = replace(epilogue, shortcut=_fetched(scope, shortcut))
        groups, pieces = call.attribute("group", 1), [_fetched(scope, piece) for piece in self.layers[0].pieces]
        result = convolution(
            scope,
            self,
            x,
            weight,
            self.layers[0].width,
            window,
            groups,
            epilogue,
            one_scale=self._one_scale,
            pieces=pieces,
        )
        return result.squeeze(2) if is_flat else result


def _dequantized(packed: Tensor, groups: Groups[Tensor]) -> Tensor:
    """Returns a weight of few bits as [outputs, inputs]. Only a decoder's step reads the few bits directly."""

    def unpacked(levels: Tensor) -> Tensor:
        return (levels if groups.bits == 8 else torch.stack([levels % 16, levels // 16], -1).flatten(-2)).float()

    zeros = unpacked(groups.zeros)[:, : packed.shape[1], None]
    return ((unpacked(packed) - zeros) * groups.scales[..., None]).flatten(1).to(groups.scales.dtype)


def _fetched(scope: Scope, piece: Piece[ir.Value]) -> Piece[Tensor]:
    return Piece(scope.tensor(piece.whole).permute(LAST), piece.start, piece.count)


def _zeros(layer: Layer) -> ir.Value:
    """Returns a bias of zeros, for a layer that lacks one where packing or a fused kernel needs it."""
    zeros = np.zeros(layer.width, layer.dtype.numpy())
    return ir.Value(name=f"{layer.nodes[0].name}/bias", const_value=ir.tensor(zeros))
