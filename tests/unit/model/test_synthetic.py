"""Made-up inputs are valid, or the job is asked for them."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

from enginetune.api.errors import InvalidSpecError
from enginetune.model.prepared import Purpose
from tests.models import Net, tensor
from tests.preparing import Preparer

DETOURS = {
    "cast": lambda n, ids, out: n.op("Cast", [ids], out, to=TensorProto.INT64),
    "identity": lambda n, ids, out: n.op("Identity", [ids], out),
    "reshape": lambda n, ids, out: n.op("Reshape", [ids, n.ints(f"{out}_shape", [0, -1])], out),
    "repeat": lambda n, ids, out: n.op("Concat", [ids, ids], out, axis=1),
}


def values_of(prepared, name):
    return np.concatenate([e.inputs[name] for purpose in Purpose for e in prepared.examples(purpose)])


@settings(max_examples=30)
@given(
    tables=st.lists(st.integers(1, 300), min_size=1, max_size=3),
    offset=st.integers(0, 3),
    detours=st.lists(st.sampled_from(list(DETOURS)), max_size=3),
    dtype=st.sampled_from([TensorProto.INT64, TensorProto.INT32, TensorProto.UINT8]),
    mask_type=st.sampled_from([TensorProto.INT64, TensorProto.BOOL, TensorProto.FLOAT]),
    lengths=st.lists(st.integers(1, 40), min_size=3, max_size=3).map(sorted),
    seed=st.integers(0, 2**31 - 1),
)
def test_any_lookup_model_gets_valid_inputs_at_every_shape(tables, offset, detours, dtype, mask_type, lengths, seed):
    n = Net("lookup")
    ids = n.op("Add", [n.op("Cast", ["ids"], "wide", to=TensorProto.INT64), n.ints("offset", offset)], "shifted")
    for number, detour in enumerate(detours):
        ids = DETOURS[detour](n, ids, f"detour{number}")
    rows = [n.op("Gather", [n.weight(f"t{i}", size + offset, 1), ids], f"row{i}") for i, size in enumerate(tables)]
    total = n.op("ReduceSum", [n.op("Sum", rows, "sum"), n.ints("axis", [1])], "total")
    count = n.op("ReduceSum", [n.op("Cast", ["mask"], "weights", to=TensorProto.FLOAT), "axis"], "count")
    n.op("Div", [total, count], "y")
    inputs = [tensor("ids", ["batch", "seq"], dtype), tensor("mask", ["batch", "seq"], mask_type)]
    seq = dict(zip(("min", "opt", "max"), lengths, strict=True))

    with tempfile.TemporaryDirectory() as folder:
        model = n.build(inputs, [tensor("y", ["batch", 1])])
        prepared = Preparer(Path(folder))(model, dims={"seq": seq}, search={"seed": seed})
        assert {seq[point] for point in prepared.info.points} == set(lengths)
        for point in prepared.info.points:
            for example in prepared.examples(Purpose.SEARCH, point) + prepared.examples(Purpose.HOLDOUT, point):
                assert example.inputs["ids"].shape == example.inputs["mask"].shape == (1, seq[point])
                assert 0 <= example.inputs["ids"].min() <= example.inputs["ids"].max() < min(tables)
                assert set(example.inputs["mask"].flat) in ({1}, {0, 1})
                assert np.isfinite(example.outputs["y"]).all()
        assert values_of(prepared, "ids").max() >= (min(*tables, 256) - 1) // 2


def test_ids_cover_their_tables_and_some_rows_are_padded(prepare):
    prepared = prepare("token_ids", dims={"seq": 32})
    assert set(values_of(prepared, "input_ids").flat) == set(range(100))
    assert set(values_of(prepared, "token_type_ids").flat) == {0, 1}
    lengths = values_of(prepared, "attention_mask").sum(1)
    assert 0 < lengths.min() < lengths.max() == 32


def test_the_seed_changes_the_data(prepare):
    first, second = (values_of(prepare("external_data", search={"seed": seed}), "x") for seed in (0, 1))
    assert not np.array_equal(first, second)


def test_a_one_hot_depth_bounds_its_input(prepare):
    n = Net("one_hot")
    n.op("OneHot", ["label", n.ints("depth", 5), n.const("off_on", [0, 1])], "y")
    prepared = prepare(n.build([tensor("label", ["batch"], TensorProto.INT64)], [tensor("y", ["batch", 5])]))
    assert set(values_of(prepared, "label")) == set(range(5))


def test_a_table_inside_a_branch_bounds_its_input(prepare):
    def branch(name, size):
        b = Net(name)
        return b.graph([], [tensor(b.op("Gather", [b.weight(f"{name}_table", size, 1), "ids"], name), ["batch", 4])])

    n = Net("branch")
    n.op("If", ["flag"], "y", then_branch=branch("taken", 7), else_branch=branch("other", 9))
    inputs = [tensor("ids", ["batch", 4], TensorProto.INT64), tensor("flag", [], TensorProto.BOOL)]
    assert values_of(prepare(n.build(inputs, [tensor("y", ["batch", 4])])), "ids").max() == 6


def test_lengths_positions_pixels_and_padding_masks_make_sense(prepare):
    kinds = {"position_ids": TensorProto.INT64, "pixels": TensorProto.UINT8, "key_padding_mask": TensorProto.BOOL}
    n = Net("kinds")
    n.op("Sum", [n.op("Cast", [name], f"{name}_float", to=TensorProto.FLOAT) for name in kinds], "y")
    inputs = [tensor(name, ["batch", "seq"], kind) for name, kind in kinds.items()]
    inputs.append(tensor("input_lengths", ["batch"], TensorProto.INT64))
    prepared = prepare(n.build(inputs, [tensor("y", ["batch", "seq"])]), dims={"seq": 20})
    assert set(values_of(prepared, "input_lengths")) == {20}
    assert (values_of(prepared, "position_ids") == np.arange(20)).all()
    assert values_of(prepared, "pixels").max() > 250
    assert not values_of(prepared, "key_padding_mask")[:, 0].any()


def test_scalars_are_never_batched_and_fixed_values_are_used(prepare):
    prepared = prepare("scalar_inputs", values={"k": 3, "temperature": 0.5})
    assert [spec.batch_axis for spec in prepared.info.signature.inputs] == [0, None, None, None]
    example = prepared.examples(Purpose.HOLDOUT)[1]
    assert [example.inputs[name].tolist() for name in ("temperature", "normalise", "k")] == [0.5, True, 3]
    assert example.outputs["values"].shape == (1, 3)
    assert prepared.info.notes == ["Tuned and checked with normalise set to 1. Give your own in spec.inputs.values."]


def test_a_fixed_value_fills_every_row_and_a_list_settles_its_axis(prepare):
    n = Net("fixed")
    n.op("Mul", [n.op("Add", ["x", "speaker"], "sum"), n.op("ReduceSum", ["gains"], "gain")], "y")
    inputs = [tensor("x", ["batch", 8]), tensor("speaker", ["batch", 1]), tensor("gains", ["count"])]
    prepared = prepare(n.build(inputs, [tensor("y", ["batch", 8])]), values={"speaker": 2, "gains": [1, 2, 3]})
    signature = prepared.info.signature
    assert (signature.batch_dim, signature.dims["count"].opt, signature.values) == ("batch", 3, {"gains": [1, 2, 3]})
    assert values_of(prepared, "speaker").tolist() == [[2]] * 48


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, r"decides a shape at the TopK node topk\. Set spec.inputs.values.k"),
        ({"k": 2.5}, r"spec.inputs.values.k: 2.5 does not fit the type"),
        ({"k": 10**30}, r"spec.inputs.values.k: 10+ does not fit the type"),
        ({"k": [1, 2]}, r"spec.inputs.values.k: 2 values do not fit"),
        ({"k": 11}, r"TopK node topk .* Check spec.inputs.values"),
        ({"k": 1, "temprature": 1}, r"spec.inputs.values.temprature: .* did you mean temperature"),
    ],
)
def test_a_missing_or_wrong_value_is_asked_for_by_field(prepare, values, message):
    with pytest.raises(InvalidSpecError, match=message):
        prepare("scalar_inputs", values=values)
