"""Every kernel among which a layer chooses, on shapes that fit no tile, against the same layer in fp32."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from enginetune.backends.inductor.choices import Choices
from enginetune.backends.inductor.fused.convolution import FIRST, LAST, convolution
from enginetune.backends.inductor.fused.epilogue import ACTIVATIONS, Epilogue, Surroundings
from enginetune.backends.inductor.fused.layers import Groups, Piece
from enginetune.backends.inductor.fused.linear import linear
from enginetune.backends.inductor.operators.attention import attend, row_states
from enginetune.backends.inductor.operators.windows import Window
from enginetune.backends.inductor.scope import Scope
from tests.doubles import host_inductor

HALF, INT8, FP8 = torch.float16, torch.int8, torch.float8_e4m3fn


class EveryKernel(Choices):
    """Keeps each kernel's result."""

    def pick(self, layer, kernels, family, describe, trial):
        self.results = {name: trial(kernel)[1] for name, kernel in kernels.items()}
        return next(iter(kernels.values()))


@pytest.fixture
def scope():
    torch.manual_seed(0)
    return Scope(torch.device("cuda"), None, EveryKernel(), {})


def random(*shape, dtype=HALF, scale=1):
    return (torch.randn(shape, device="cuda") * (30 if dtype.itemsize == 1 else scale)).clamp(-127, 127).to(dtype)


def assert_all_close(scope, expected, tolerance, *families):
    results = scope.choices.results
    assert {name.partition(":")[0] for name in results} >= set(families)
    errors = {name: float((got.float() - expected).norm() / expected.norm()) for name, got in results.items()}
    assert max(errors.values()) < tolerance, errors


def epilogue_for(sums, dtype, activation, has_residual):
    """An epilogue for sums with their channels last, and its result in fp32."""
    width, is_narrow = sums.shape[-1], dtype.itemsize == 1
    bias, residual = random(width), random(*sums.shape, dtype=dtype) if has_residual else None
    scale, residual_scale, result_scale = (1 / float(sums.std()), 0.03, 20) if is_narrow else (1, 1, 1)
    scales = torch.tensor([scale] * width + [residual_scale if has_residual else 1, result_scale], device="cuda")
    result = ACTIVATIONS[activation](sums * scale + bias + (residual.float() * residual_scale if has_residual else 0))
    if not is_narrow:
        return Epilogue(HALF, bias=bias, residual=residual, activation=activation), result
    result = (result * result_scale).round().clamp(-128, 127) if dtype == INT8 else result * result_scale
    return Epilogue(HALF, scales, False, bias, residual, activation, dtype), result.to(dtype).float()


@pytest.mark.parametrize(("activation", "has_residual"), [("gelu", False), ("relu", True), ("", False)])
@pytest.mark.parametrize("dtype", [HALF, INT8, FP8], ids=str)
def test_matmuls(scope, dtype, activation, has_residual):
    x, weight = random(3, 67, 176, dtype=dtype), random(80, 176, dtype=dtype, scale=0.1)
    epilogue, expected = epilogue_for(x.float() @ weight.float().T, dtype, activation, has_residual)
    linear(scope, None, x, weight, epilogue, one_scale=True)
    assert_all_close(scope, expected.flatten(0, 1), 0.02 if dtype == FP8 else 0.005, "triton")


@pytest.mark.parametrize("dtype", [INT8, FP8], ids=str)
def test_matmuls_with_a_scale_for_each_row(scope, dtype):
    x, weight, peaks = random(3, 67, 192, dtype=dtype), random(80, 192, dtype=dtype), random(3, 67, 1).exp()
    scales, bias = (torch.rand(80 + 2, device="cuda") + 0.5) / 9000, random(80)
    expected = functional.gelu(x.float() @ weight.float().T * peaks * scales[:-2] + bias)
    linear(scope, None, x, weight, Epilogue(HALF, scales, False, bias, None, "gelu", row_scales=peaks), one_scale=False)
    assert_all_close(scope, expected.flatten(0, 1), 0.005, "triton", "cublaslt" if dtype == FP8 else "cublas")


@pytest.mark.parametrize("dtype", [HALF, INT8, FP8], ids=str)
def test_matmuls_whose_second_half_gates_the_first(scope, dtype):
    x, weight = random(3, 67, 176, dtype=dtype), random(160, 176, dtype=dtype, scale=0.1)
    sums, bias, scales = x.float() @ weight.float().T, random(160), (torch.rand(162, device=x.device) + 0.5) / 12000
    scales[-1], is_narrow = 10, dtype != HALF
    gated, gates = (sums * (scales[:-2] if is_narrow else 1) + bias).flatten(0, 1).chunk(2, -1)
    expected = gated * functional.gelu(gates)
    epilogue = Epilogue(HALF, bias=bias, activation="gelu", is_gated=True)
    if is_narrow:
        epilogue = dataclasses.replace(epilogue, scales=scales, is_scaled=False, levels=dtype)
        expected = ((10 * expected).round().clamp(-128, 127) if dtype == INT8 else 10 * expected).to(dtype).float()
    assert linear(scope, None, x, weight, epilogue, one_scale=False).shape == (3, 67, 80)
    assert_all_close(scope, expected, 0.02 if is_narrow else 0.005, "triton")


@pytest.mark.parametrize("dtype", [INT8, FP8], ids=str)
def test_tiles_of_two_parts(scope, dtype):
    x, weight = random(2, 9, 11, 48, dtype=dtype).permute(FIRST), random(480, 48, 3, 3, dtype=dtype)
    sums = functional.conv2d(x.float(), weight.float(), None, 1, 1).permute(LAST)
    epilogue, expected = epilogue_for(sums, dtype, "relu", has_residual=True)
    window, arranged = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)), weight.permute(LAST).contiguous()
    convolution(scope, None, x, lambda *_: arranged, 480, window, 1, epilogue, one_scale=True)
    assert any("x160" in name for name in scope.choices.results)
    assert_all_close(scope, expected, 0.02 if dtype == FP8 else 0.005, "triton")


@pytest.mark.parametrize(("depth", "activation"), [(320, ""), (3072, "gelu"), (5136, "relu"), (1280, "silu")])
@pytest.mark.parametrize("dtype", [INT8, FP8], ids=str)
def test_rows_are_rounded_by_their_own_peaks(dtype, depth, activation):
    from enginetune.backends.inductor.fused.triton_rounding import rounded_rows

    x, factors, top = random(3, 11, depth) * random(3, 11, 1).exp(), random(depth), 127 if dtype == INT8 else 448
    x[0, 0], x[0, 1, 5] = 0, torch.nan
    x, gated = torch.cat([x, random(*x.shape)], -1).chunk(2, -1) if activation == "silu" else (x, None)
    levels, peaks = rounded_rows(x, activation, gated, factors, 2**-24, 1 / top, dtype)
    got, expected = levels.float() * peaks / top, ACTIVATIONS[activation](x.float()) * factors
    expected *= 1 if gated is None else gated
    assert not got[0, 0].any()
    assert got[0, 1].isnan().all()
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten()[2:].max() < 0.05


def of_few_bits(weight, bits, size):
    """Returns random levels and groups for a weight of this shape and type."""
    lines, count = len(weight), -(-weight.shape[1] // size)
    levels = torch.randint(256, (lines, count, size * bits // 8), dtype=torch.uint8, device="cuda")
    zeros = torch.randint(256, (lines, -(-count * bits // 8)), dtype=torch.uint8, device="cuda")
    return levels, Groups(random(lines, count, dtype=weight.dtype, scale=0.2 / 2**bits), zeros, bits, size)


@pytest.mark.parametrize(("bits", "size"), [(0, 0), (8, 128), (4, 32), (4, 256)])
@pytest.mark.parametrize(
    ("depth", "width", "gate", "norm", "dtype"),
    [
        (200, 72, None, "centred", HALF),
        (896, 1152, None, "plain", torch.float32),
        (200, 3100, 1, "plain", HALF),
        (328, 3100, None, None, HALF),
        (2100, 72, 0, "centred", torch.float32),
        (4864, 72, None, None, HALF),
        (4864, 72, None, None, torch.float32),
        (100, 20000, 1, "plain", torch.float32),
    ],
    ids=str,
)
def test_a_steps_products_with_one_row_or_a_few(depth, width, gate, norm, dtype, bits, size):
    from enginetune.backends.inductor.fused.triton_rows import row_products
    from enginetune.backends.inductor.fused.triton_vectors import vector_product

    x, lines = random(19, 1, depth, dtype=dtype) + 1, width * (1 if gate is None else 2)
    weight, epilogue = random(lines, depth, dtype=dtype, scale=0.05), Epilogue(dtype, bias=random(lines, dtype=dtype))
    weight, groups = of_few_bits(weight, bits, size) if bits else (weight, None)
    scale, shift = (random(depth, dtype=dtype) if is_given else None for is_given in (norm, norm == "centred"))
    shortcut = random(19, 1, width, dtype=dtype) if gate is None else None
    around = Surroundings(epilogue, scale, shift, 1e-5 if norm else None, norm == "centred", gate, shortcut)
    expected = host_inductor.vector_product(x, weight, groups, around).float()
    results = {name: kernel() for name, kernel in row_products(x, weight, groups, around).items()}
    for name, got in (results | {"one row": vector_product(x[:1], weight, groups, around)}).items():
        wanted = expected[:1] if name == "one row" else expected
        assert (got - wanted).norm() < (2e-3 if dtype == HALF else 1e-5) * wanted.norm(), name


@pytest.mark.parametrize(
    ("dtype", "kernel", "stride", "pad", "groups", "activation", "families"),
    [
        (HALF, 3, 1, 1, 1, "relu", ["cudnn", "cudnn_fused"]),
        (HALF, 1, 2, 0, 1, "relu", ["cudnn_fused", "cublas", "triton"]),
        (HALF, 4, 4, 0, 1, "", ["cublas"]),
        (HALF, 5, 1, 2, 48, "relu6", ["triton"]),
        (HALF, 3, 1, 0, 48, "silu", ["triton"]),
        (INT8, 3, 2, 1, 1, "relu", ["triton"]),
        (INT8, 1, 2, 0, 1, "relu", ["cublas", "triton"]),
        (INT8, 1, 1, 1, 1, "", ["triton"]),
        (FP8, 3, 1, 1, 1, "relu", ["triton"]),
    ],
    ids=str,
)
def test_convolutions(scope, dtype, kernel, stride, pad, groups, activation, families):
    x = random(3, 19, 22, 48, dtype=dtype).permute(FIRST)
    weight = random(48, 48 // groups, kernel, kernel, dtype=dtype, scale=0.1)
    sums = functional.conv2d(x.float(), weight.float(), None, stride, pad, 1, groups).permute(LAST)
    epilogue, expected = epilogue_for(sums, dtype, activation, has_residual=activation == "relu")
    window = Window((kernel,) * 2, (stride,) * 2, (1, 1), (pad,) * 2, (pad,) * 2)
    convolution(
        scope,
        None,
        x,
        lambda order, _: weight.permute(order).contiguous(),
        48,
        window,
        groups,
        epilogue,
        one_scale=True,
    )
    assert_all_close(scope, expected, 0.02 if dtype == FP8 else 0.005, *families)


@pytest.mark.parametrize(
    ("queries", "keys", "shared_heads", "size", "hidden"),
    [
        (70, 77, 4, 40, None),
        (128, 128, 2, 64, -torch.inf),
        (33, 136, 4, 32, torch.finfo(torch.float32).min),
        (65, 72, 2, 88, torch.finfo(torch.float32).min),
    ],
)
def test_attention_with_holes_and_a_fully_masked_row(scope, queries, keys, shared_heads, size, hidden):
    query = random(2, queries, 4, size).transpose(1, 2)
    key, value = (random(2, keys, shared_heads, size).transpose(1, 2) for _ in range(2))
    bias, mask = torch.zeros(2, 1, queries, keys, device="cuda"), None
    if hidden:
        bias[torch.rand_like(bias) < 0.4] = bias[1, 0, 5] = hidden
        mask = row_states(bias, HALF, guarded=True)
    all_keys, all_values = (x.float().repeat_interleave(4 // shared_heads, 1) for x in (key, value))
    expected = torch.softmax(query.float() @ all_keys.mT * 0.2 + bias, -1).nan_to_num() @ all_values
    attend(scope, None, query, key, value, mask, 0.2)
    assert_all_close(scope, expected, 0.003, "cudnn", "efficient", "triton")


@pytest.mark.parametrize("keys", [1, 32, 75])
def test_attention_of_one_query(scope, keys):
    query, key, value = (random(2, 4, tokens, 32) for tokens in (1, keys, keys))
    expected = functional.scaled_dot_product_attention(query.float(), key.float(), value.float())
    assert (attend(scope, None, query, key, value, None, None) - expected).norm() < 0.002 * expected.norm()


@pytest.mark.parametrize(("kernel", "groups"), [(1, 1), (3, 48)])
def test_gated_convolutions(scope, kernel, groups):
    x, weight, bias = (
        random(3, 19, 22, 48).permute(FIRST),
        random(48, 48 // groups, kernel, kernel, scale=0.1),
        random(48),
    )
    sums = functional.conv2d(x.float(), weight.float(), bias.float(), 1, kernel // 2, 1, groups).permute(LAST)
    window = Window((kernel,) * 2, (1, 1), (1, 1), (kernel // 2,) * 2, (kernel // 2,) * 2)
    epilogue = Epilogue(HALF, bias=bias, is_gated=True)
    convolution(
        scope,
        None,
        x,
        lambda order, _: weight.permute(order).contiguous(),
        48,
        window,
        groups,
        epilogue,
        one_scale=True,
    )
    assert_all_close(scope, sums[..., :24] * sums[..., 24:], 0.005, "cudnn", "triton")


@pytest.mark.parametrize(("kernel", "places"), [(3, [(16, 48)]), (1, [(16, 48)]), (1, [(0, 32), (48, 16), (16, 64)])])
def test_convolutions_of_pieces(scope, kernel, places):
    pieces = [Piece(random(3, 19, 22, 80), *place) for place in places]
    x = torch.cat([piece.whole.narrow(3, piece.start, piece.count) for piece in pieces], 3).permute(FIRST)
    weight = random(40, x.shape[1], kernel, kernel, scale=0.1)
    sums = functional.conv2d(x.float(), weight.float(), None, 1, kernel // 2).permute(LAST)
    epilogue, expected = epilogue_for(sums, HALF, "silu", has_residual=False)
    epilogue = dataclasses.replace(epilogue, shortcut=Piece(pieces[0].whole, 32, 40))
    expected = expected + pieces[0].whole[..., 32:72]
    window = Window((kernel,) * 2, (1, 1), (1, 1), (kernel // 2,) * 2, (kernel // 2,) * 2)
    convolution(
        scope,
        None,
        x,
        lambda order, _: weight.permute(order).contiguous(),
        40,
        window,
        1,
        epilogue,
        one_scale=True,
        pieces=pieces,
    )
    assert_all_close(scope, expected, 0.005, "cudnn", "triton")


@pytest.mark.parametrize("for_transposing", [False, True])
def test_a_gather_whose_matrices_share_their_indices(for_transposing):
    from enginetune.backends.inductor.operators.triton_gather import gathered

    x, indices = random(2, 3, 70, 50), torch.randint(-60, 60, (70, 133), device="cuda")
    expected = x.gather(-1, (indices % 50).expand(2, 3, -1, -1)) * ((indices >= -50) & (indices < 50))
    assert torch.equal(gathered(x, indices, for_transposing=for_transposing), expected)
