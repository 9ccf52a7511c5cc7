import numpy as np
import onnx
import pytest

from tests.unit.graph.networks import CPU, error, operators, recipe, rewrite, run

PARTS = {
    "angles": "angles = Concat<axis = -1>(turns, turns)",
    "cos": "cos = Cos(rows)",
    "first": "first = Slice(x, zero, half, last)",
    "second": "second = Slice(x, half, end, last, one)",
    "swapped": "negated = Neg(second)  swapped = Concat<axis = -1>(negated, first)",
    "rows": "rows = Unsqueeze(angles, one)",
    "y": "straight = Mul(x, cos)  turned = Mul(swapped, sin)  y = Add(straight, turned)",
}
ROTATIONS = {
    "plain": {},
    "in another order": {"y": "straight = Mul(cos, x)  turned = Mul(sin, swapped)  y = Add(turned, straight)"},
    "one row of positions": {"rows": "rows = Gather(angles, row)"},
    "scaled": {"cos": "unscaled = Cos(rows)  cos = Mul(unscaled, gain)"},
    "from a table": {"angles": "whole = Cast<to = 7>(places)  angles = Gather(repeating, whole)"},
    "counted from the end": {"second": "back = Neg(half)  second = Slice(x, back, end, last)"},
}
LOOKALIKES = {
    "halves that differ": {"angles": "others = Mul(turns, gain)  angles = Concat<axis = -1>(turns, others)"},
    "a table whose halves differ": {"angles": "whole = Cast<to = 7>(places)  angles = Gather(uneven, whole)"},
    "shuffled channels": {"cos": "ordered = Cos(rows)  cos = Gather<axis = -1>(ordered, shuffle)"},
    "a gain for each channel": {"cos": "unscaled = Cos(rows)  cos = Mul(unscaled, gains)"},
    "the other direction": {"swapped": "negated = Neg(first)  swapped = Concat<axis = -1>(second, negated)"},
    "no swap": {"swapped": "negated = Neg(first)  swapped = Concat<axis = -1>(negated, second)"},
    "every second channel": {"first": "two = Add(one, one)  first = Slice(x, zero, end, last, two)"},
    "angles for each head": {"rows": "row4 = Unsqueeze(angles, one)  rows = Mul(row4, by_head)"},
}


def rotation(changes):
    parts = PARTS | changes
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        rotation (float[batch, 3, tokens, 8] x) => (float[batch, 3, tokens, 8] y)
            <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] half = {{4}}, int64[1] end = {{99}},
             int64[1] last = {{-1}}, int64[2] over = {{1, 3}}, int64 row = {{0}}, float gain = {{1.5}},
             int64[8] shuffle = {{1, 0, 2, 3, 4, 5, 6, 7}}, float[4] rates = {{1, 0.5, 0.2, 0.1}}> {{
            squashed = Sigmoid(x)
            places = ReduceSum<keepdims = 0>(squashed, over)
            column = Unsqueeze(places, last)
            turns = Mul(column, rates)
            {parts["angles"]}  {parts["rows"]}  {parts["cos"]}  sin = Sin(rows)
            {parts["first"]}  {parts["second"]}  {parts["swapped"]}  {parts["y"]}
        }}""")
    table = np.random.default_rng(0).normal(size=(25, 8)).astype(np.float32)
    arrays = {"repeating": np.tile(table[:, :4], 2), "uneven": table, "gains": table[0]}
    for name, array in (arrays | {"by_head": table[:3, :1, None]}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


@pytest.mark.parametrize("case", ROTATIONS | LOOKALIKES)
def test_rotary_positions_are_fused_and_nothing_that_only_looks_like_them(prepare, cache, case):
    model = prepare(rotation((ROTATIONS | LOOKALIKES)[case]), dims={"tokens": {"min": 1, "opt": 4, "max": 9}})
    path = rewrite(model, recipe(device=CPU, fuse_transformer=1), cache).path

    assert operators(path)["RotaryEmbedding"] == (case in ROTATIONS)
    for rows, tokens in ((1, 1), (3, 1), (1, 9), (3, 3), (2, 5)):
        inputs = {"x": np.random.default_rng(rows).normal(size=(rows, 3, tokens, 8)).astype(np.float32)}
        assert error(run(path, inputs), run(model.path, inputs)) < 1e-5
