"""The kernels of a convolution with weights, over one or two axes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from enginetune.backends.inductor.choices import REFERENCE
from enginetune.backends.inductor.fused.epilogue import Epilogue, Kernel, run_fastest
from enginetune.backends.inductor.fused.layers import Piece
from enginetune.backends.inductor.fused.linear import product_kernels
from enginetune.backends.inductor.operators.windows import Window
from enginetune.backends.inductor.options import CONVOLUTION_KERNEL, LAYOUT
from enginetune.backends.inductor.scope import Scope
from enginetune.backends.inductor.tensors import HALVES, sliced

Arranger = Callable[[tuple[int, ...], int], Tensor]
"""A function that returns the weight with its axes in a given order, and the last axis padded with zeros."""

FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)
"""The orders that bring the channels to the front and to the end."""
# Tensor cores read this many channels at a time. For fewer, cuDNN pads with kernels of its own.
_CHANNELS = 8
# With more, cuDNN's arithmetic is faster than a pass over the result is worth.
_MOST_TRITON_CHANNELS = 256


def convolution(
    scope: Scope,
    layer: object,
    x: Tensor,
    weight: Arranger,
    width: int,
    window: Window,
    groups: int,
    epilogue: Epilogue,
    *,
    one_scale: bool,
    pieces: Sequence[Piece[Tensor]] = (),
) -> Tensor:
    """Computes a convolution to `width` channels. Channels are the second axis, wherever they lie in memory."""
    if not window.is_even:
        x, window, pieces = window.pad(x.to(epilogue.dtype)).to(x.dtype), window.unpadded(), ()
    if LAYOUT.is_set_in(scope.options) and epilogue.scales is None:
        sums, rest = _library(x.contiguous(), weight((0, 1, 2, 3), 0), window, groups, epilogue)
        return rest.applied(sums).permute(FIRST)

    pixels, is_fast = x.permute(LAST), x.is_cuda and epilogue.dtype in HALVES
    padding = -x.shape[1] % _CHANNELS if is_fast and groups == 1 else 0

    def operands() -> tuple[Tensor, Tensor]:
        padded = functional.pad(pixels, (0, padding)) if padding else pixels
        return padded.contiguous().permute(FIRST), weight(LAST, padding).permute(FIRST)

    plain = "cudnn" if epilogue.scales is None else REFERENCE
    kernels: dict[str, Kernel] = {plain: lambda: _library(*operands(), window, groups, epilogue)}
    if is_fast and epilogue.scales is None and epilogue.activation == "relu" and epilogue.bias is not None:
        kernels["cudnn_fused"] = lambda: _with_relu(*operands(), window, groups, epilogue)
    if is_fast and groups == 1:
        kernels |= _as_product(pixels, weight, window, epilogue, one_scale)
    if is_fast and (epilogue.scales is not None or groups == width == x.shape[1] > 1):
        from enginetune.backends.inductor.fused import triton_depthwise, triton_products

        if groups == 1 and (*window.kernel, *window.strides, *window.before) != (1, 1, 1, 1, 0, 0):
            kernels |= triton_products.tiled_convolutions(
                Piece(pixels, 0, x.shape[1]), weight(LAST, 0), window, epilogue
            )
        elif groups > 1:
            kernels |= triton_depthwise.depthwise_kernels(pixels, weight, window, epilogue)
    if is_fast and epilogue.scales is None and groups == 1:
        kernels = _with_triton(kernels, pixels, pieces, weight, window, epilogue)
    facts = ("convolution", pixels, width, window, groups, epilogue.outline, *(piece.count for piece in pieces))
    return run_fastest(scope, layer, kernels, CONVOLUTION_KERNEL.value_in(scope.options), facts).permute(FIRST)


def _with_triton(
    kernels: dict[str, Kernel],
    pixels: Tensor,
    pieces: Sequence[Piece[Tensor]],
    weight: Arranger,
    window: Window,
    epilogue: Epilogue,
) -> dict[str, Kernel]:
    """Adds the 16-bit kernels that save a pass over memory: they include the activation, or read pieces in place."""
    from enginetune.backends.inductor.fused import triton_products

    is_pointwise = (*window.kernel, *window.strides, *window.before) == (1, 1, 1, 1, 0, 0)
    if len(pieces) > 1 and is_pointwise:

        def after_joining(kernel: Kernel) -> tuple[Tensor, Epilogue]:
            # This only makes the timing fair. A compiled program drops it, and joins the pieces once.
            torch.cat([piece.whole.narrow(3, piece.start, piece.count) for piece in pieces], 3)
            return kernel()

        others = {name: functools.partial(after_joining, k) for name, k in kernels.items() if "triton" not in name}
        return others | triton_products.joined_products(pieces, weight(LAST, 0).flatten(1), epilogue)
    channels = pixels.shape[3]
    if len(pieces) == 1 and (is_pointwise or channels <= _MOST_TRITON_CHANNELS):
        return kernels | triton_products.tiled_convolutions(pieces[0], weight(LAST, 0), window, epilogue)
    if is_pointwise or epilogue.activation in ("", "relu") or channels > _MOST_TRITON_CHANNELS:
        return kernels
    padding = -channels % (2 * _CHANNELS)
    padded = Piece(functional.pad(pixels, (0, padding)) if padding else pixels, 0, channels + padding)
    return kernels | triton_products.tiled_convolutions(padded, weight(LAST, padding), window, epilogue)


def _library(x: Tensor, weight: Tensor, window: Window, groups: int, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
    if epilogue.scales is not None:
        x, weight = x.float(), weight.float()
    sums = torch.convolution(x, weight, None, window.strides, window.before, window.dilations, False, (0, 0), groups)
    return sums.permute(LAST), epilogue


def _with_relu(x: Tensor, weight: Tensor, window: Window, groups: int, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
    settings = epilogue.bias, window.strides, window.before, window.dilations, groups
    if epilogue.residual is None:
        result = torch.cudnn_convolution_relu(x, weight, *settings)
    else:
        result = torch.cudnn_convolution_add_relu(
            x, weight, epilogue.residual.contiguous().permute(FIRST), 1, *settings
        )
    return result.permute(LAST), epilogue.done()


def _as_product(
    pixels: Tensor, weight: Arranger, window: Window, epilogue: Epilogue, one_scale: bool
) -> dict[str, Kernel]:
    """Returns kernels that compute a convolution as a MatMul with a row for each window, if no windows overlap."""
    (high, wide), (down, across) = window.kernel, window.strides
    if any(window.before) or window.dilations != (1, 1) or window.kernel not in ((1, 1), window.strides):
        return {}
    batch, (height, width) = pixels.shape[0], window.output_sizes(pixels.shape[1:3])

    def rows() -> Tensor:
        if window.kernel == (1, 1):
            return pixels[:, ::down, ::across].reshape(-1, pixels.shape[3]).contiguous()
        whole = sliced(sliced(pixels, 1, 0, height * high), 2, 0, width * wide)
        patches = whole.reshape(batch, height, high, width, wide, pixels.shape[3])
        return patches.transpose(2, 3).reshape(batch * height * width, -1).contiguous()

    def kernels() -> dict[str, Kernel]:
        residual = None if epilogue.residual is None else epilogue.residual.flatten(0, 2)
        return product_kernels(
            rows(), weight(LAST, 0).flatten(1), replace(epilogue, residual=residual), one_scale=one_scale
        )

    def run(name: str) -> tuple[Tensor, Epilogue]:
        sums, rest = kernels()[name]()  # Anew, so that gathering the rows is timed too.
        residual = None if rest.residual is None else epilogue.residual
        return sums.reshape(batch, height, width, sums.shape[-1]), replace(rest, residual=residual)

    return {
        name.replace("cublaslt", "cublas:lt"): functools.partial(run, name) for name in kernels() if name != REFERENCE
    }


def _result_of(x: Tensor, weight: Tensor, strides: list[int], pads: list[int], dilations: list[int]) -> Tensor:
    window = Window(tuple(weight.shape[2:]), tuple(strides), tuple(dilations), tuple(pads), tuple(pads))
    return x.new_empty(x.shape[0], *window.output_sizes(x.shape[2:]), len(weight)).permute(FIRST)


# PyTorch does not know the shapes of cuDNN's fused convolutions without running them.
torch.library.register_fake("aten::cudnn_convolution_relu")(
    lambda x, weight, bias, strides, pads, dilations, groups: _result_of(x, weight, strides, pads, dilations)
)
torch.library.register_fake("aten::cudnn_convolution_add_relu")(
    lambda x, weight, z, alpha, bias, strides, pads, dilations, groups: _result_of(x, weight, strides, pads, dilations)
)
