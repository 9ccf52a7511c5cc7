"""The kernels of a MatMul with weights."""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from enginetune.backends.inductor.choices import REFERENCE
from enginetune.backends.inductor.fused.epilogue import Epilogue, Kernel, run_fastest
from enginetune.backends.inductor.options import MATMUL_KERNEL, MEASURED
from enginetune.backends.inductor.scope import Scope
from enginetune.backends.inductor.tensors import HALVES

# Up to here a 16-bit product waits for memory. Beyond, cuBLAS's arithmetic is faster than any epilogue is worth.
_SHALLOW = 512
_FEWEST_INT8_ROWS = 17
_IN_CUBLASLT = ("relu", "gelu", "gelu_tanh")


def linear(scope: Scope, layer: object, x: Tensor, weight: Tensor, epilogue: Epilogue, *, one_scale: bool) -> Tensor:
    """Computes a MatMul and its epilogue, with a weight that has one row for each output channel."""
    rows, family = x.reshape(math.prod(x.shape[:-1]), weight.shape[1]), MATMUL_KERNEL.value_in(scope.options)
    if epilogue.residual is not None:
        epilogue = replace(epilogue, residual=epilogue.residual.reshape(-1, len(weight)))
    if epilogue.row_scales is not None:
        epilogue = replace(epilogue, row_scales=epilogue.row_scales.float().expand(*x.shape[:-1], 1).reshape(-1, 1))
    is_one_row = isinstance(rows.shape[0], int) and rows.shape[0] == 1
    if is_one_row and x.is_cuda and epilogue.scales is None and family == MEASURED:
        # As a reduction, the compiler fuses it with the steps before and after it.
        result = epilogue.applied((rows.float() * weight.float()).sum(1)[None]).to(epilogue.dtype)
    else:
        kernels = product_kernels(rows, weight, epilogue, one_scale=one_scale)
        result = run_fastest(scope, layer, kernels, family, ("matmul", rows, weight, epilogue.outline))
    return result.reshape(*x.shape[:-1], result.shape[-1])


def product_kernels(rows: Tensor, weight: Tensor, epilogue: Epilogue, *, one_scale: bool) -> dict[str, Kernel]:
    """Returns the kernels that suit a MatMul. `one_scale` says that all channels of an 8-bit layer share a scale."""
    kernels: dict[str, Kernel] = {}
    if epilogue.scales is None:
        kernels["cublas"] = functools.partial(_with_bias, rows, weight, epilogue)
    else:
        kernels[REFERENCE] = functools.partial(_widened, rows, weight, epilogue)
    if not rows.is_cuda or epilogue.dtype not in HALVES:
        return kernels
    if (
        epilogue.scales is None
        and epilogue.activation in _IN_CUBLASLT
        and epilogue.bias is not None
        and epilogue.residual is None
        and not epilogue.is_gated
    ):
        kernels["cublaslt"] = functools.partial(_with_activation, rows, weight, epilogue)
    if rows.dtype == torch.float8_e4m3fn and (one_scale or epilogue.row_scales is not None):
        kernels["cublaslt"] = functools.partial(_in_fp8, rows, weight, epilogue)
    if rows.dtype == torch.int8 and isinstance(rows.shape[0], int) and rows.shape[0] >= _FEWEST_INT8_ROWS:
        kernels["cublas"] = lambda: (torch._int_mm(rows.contiguous(), weight.T), epilogue)
    deepest = _SHALLOW * (1 + 2 * epilogue.is_gated)  # A gate saves two passes over a wide result.
    if epilogue.scales is not None or (weight.shape[1] <= deepest and weight.shape[1] % 8 == len(weight) % 8 == 0):
        from enginetune.backends.inductor.fused.triton_products import tiled_products

        kernels |= tiled_products(rows, weight, epilogue)
    return kernels


def _with_bias(rows: Tensor, weight: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
    sums = rows @ weight.T if epilogue.bias is None else torch.addmm(epilogue.bias, rows, weight.T)
    return sums, replace(epilogue, bias=None)


def _with_activation(rows: Tensor, weight: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
    assert epilogue.bias is not None
    result = torch._addmm_activation(epilogue.bias, rows, weight.T, use_gelu=epilogue.activation != "relu")
    return result, epilogue.done()


def _in_fp8(rows: Tensor, weight: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
    assert epilogue.scales is not None
    if epilogue.row_scales is not None:
        scales = epilogue.row_scales.contiguous(), epilogue.scales[None, :-2]
    else:
        # Both are read from the weights, so that no kernel has to make one. The residual's is 1 without a residual.
        scale = epilogue.scales[None, :1]
        scales = scale, epilogue.scales[None, -2:-1] if epilogue.residual is None else torch.ones_like(scale)
    sums = torch._scaled_mm(
        rows.contiguous(), weight.T, *scales, epilogue.bias, out_dtype=epilogue.dtype, use_fast_accum=True
    )
    return sums, replace(epilogue, is_scaled=True, bias=None)


def _widened(rows: Tensor, weight: Tensor, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
    return rows.float() @ weight.float().T, epilogue
