import numpy as np
import onnx
import pytest

from tests.unit.graph.networks import CPU, error, operators, recipe, rewrite, run

PARTS = {
    "scores": "scores = Softmax(routes)",
    "weights": "weights = Mul(best, gain)",
    "numbers": "is_chosen = Equal(picks, numbers)",
    "gate": "curve = Sigmoid(first)  silu = Mul(first, curve)  inner = Mul(silu, second)",
    "y": "y = Gemm<transB = 1>(flat, down)",
}
MIXTURES = {
    "plain": {},
    "with weights that add up to 1": {"weights": "sum = ReduceSum(best, one)  weights = Div(best, sum)"},
    "with a sigmoid for each expert": {"scores": "scores = Sigmoid(routes)"},
    "with tokens that have no expert": {"scores": "steep = Mul(routes, huge)  scores = Sigmoid(steep)"},
}
LOOKALIKES = {
    "negative scores": {"scores": "scores = Tanh(routes)"},
    "a negative gain": {"weights": "loss = Neg(gain)  weights = Mul(best, loss)"},
    "a weight for two experts": {"numbers": "is_chosen = Equal(picks, pairs)"},
    "the other half as the gate": {
        "gate": "curve = Sigmoid(second)  silu = Mul(second, curve)  inner = Mul(silu, first)"
    },
    "another activation": {"gate": "curve = Sigmoid(first)  inner = Mul(curve, second)"},
    "a scaled sum": {"y": "y = Gemm<transB = 1, alpha = 2.0>(flat, down)"},
    "a bias": {"y": "y = Gemm<transB = 1>(flat, down, gain)"},
}


def mixture(changes):
    parts = PARTS | changes
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        mixture (float[batch, 8] x) => (float[batch, 8] y)
            <int64[1] one = {{1}}, int64[1] two = {{2}}, float zero = {{0}}, float gain = {{2.5}}, float huge = {{1e4}},
             int64[4, 1] numbers = {{0, 1, 2, 3}}, int64[4, 1] pairs = {{0, 0, 1, 1}},
             int64[3] by_expert = {{-1, 4, 12}}, int64[2] side_by_side = {{-1, 24}}> {{
            routes = Gemm<transB = 1>(x, router)
            {parts["scores"]}
            best, chosen = TopK(scores, two)
            {parts["weights"]}
            picks = Unsqueeze(chosen, one)  offered = Unsqueeze(weights, one)
            {parts["numbers"]}
            dealt = Where(is_chosen, offered, zero)
            shares = ReduceSum(dealt, two)
            wide = Gemm<transB = 1>(x, up)
            each = Reshape(wide, by_expert)
            first, second = Split<axis = 2, num_outputs = 2>(each)
            {parts["gate"]}
            is_idle = Equal(shares, zero)  weighted = Mul(inner, shares)  kept = Where(is_idle, zero, weighted)
            flat = Reshape(kept, side_by_side)
            {parts["y"]}
        }}""")
    for name, shape in {"router": (4, 8), "up": (48, 8), "down": (8, 24)}.items():
        array = np.random.default_rng(shape).normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


@pytest.mark.parametrize("case", MIXTURES | LOOKALIKES)
def test_experts_are_routed_and_nothing_that_only_looks_like_them(prepare, cache, case):
    model = prepare(mixture((MIXTURES | LOOKALIKES)[case]))
    path = rewrite(model, recipe(device=CPU, route_experts=1), cache).path

    assert operators(path)["MoE"] == (case in MIXTURES)
    for rows in (7, 200):
        inputs = {"x": np.random.default_rng(rows).normal(size=(rows, 8)).astype(np.float32)}
        assert error(run(path, inputs), run(model.path, inputs)) < 1e-5
