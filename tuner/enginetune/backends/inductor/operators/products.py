"""Matrix products of any operands. Those with weights are usually lowered as layers, in `fused`."""

import torch
from torch import Tensor

from enginetune.backends.inductor.operators.table import lowers
from enginetune.backends.inductor.scope import NodeCall


@lowers("MatMul")
def matmul(call: NodeCall) -> Tensor:
    first, second = call[0], call[1]
    return first @ second if first.is_floating_point() else _exactly(first, second).to(first.dtype)


@lowers("MatMulInteger")
def matmul_of_levels(call: NodeCall) -> Tensor:
    first, second, first_zero, second_zero = call[0].int(), call[1].int(), call.optional(2), call.optional(3)
    if first_zero is not None:
        first = first - (first_zero[:, None] if first_zero.ndim == 1 else first_zero)
    return _exactly(first, second if second_zero is None else second - second_zero).int()


def _exactly(first: Tensor, second: Tensor) -> Tensor:
    """Multiplies integers in fp64, which is exact up to 2**53, since a GPU has no general product of integers."""
    return (first.double() @ second.double()).long()


@lowers("Gemm")
def gemm(call: NodeCall) -> Tensor:
    first = call[0].mT if call.attribute("transA", 0) and call[0].ndim > 1 else call[0]
    second = call[1].mT if call.attribute("transB", 0) else call[1]
    alpha, beta, bias = call.attribute("alpha", 1.0), call.attribute("beta", 1.0), call.optional(2)
    product = torch.mul(first @ second, alpha)
    return product if bias is None else torch.add(product, bias, alpha=beta)


@lowers("Einsum")
def einsum(call: NodeCall) -> Tensor:
    return torch.einsum(call.attribute("equation"), *call.every())
