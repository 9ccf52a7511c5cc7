"""Whatever a mask holds, regrouping and packing hand on every row's own content, once."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from enginetune.api.domain import ServedSizes
from enginetune.api.signature import CallRules, Ragged, Signature, TensorSpec
from enginetune.api.spec import DimRange
from enginetune.model.inputs.ragged import PLACES, SPANS, TOKENS, RaggedRows
from enginetune.runtime.packer import Packer, packed_variants
from enginetune.runtime.regroup import PaddedRun, Regrouper

SPECS = [TensorSpec(name=name, dtype="int64", shape=["rows", "length"], batch_axis=0) for name in ("ids", "mask")]
RAGGED = Ragged(axis="length", mask="mask")
MASKS = st.lists(st.lists(st.sampled_from([1, 1, 0, 0, 2]), min_size=4, max_size=4), min_size=1, max_size=9)


def call_for(mask):
    return {"ids": np.arange(mask.size).reshape(mask.shape), "mask": mask}


@given(MASKS, st.integers(0, 1))
def test_a_row_has_a_length_only_if_it_is_content_and_then_padding(rows, empty):
    def length(row):
        count = row.count(1 - empty)
        return count if row == [1 - empty] * count + [empty] * (4 - count) else 0

    assert RaggedRows(RAGGED, SPECS, empty).lengths(call_for(np.array(rows))).tolist() == list(map(length, rows))


@given(MASKS, st.integers(1, 4), st.integers(1, 12), st.integers(0, 3))
def test_regrouping_drops_only_padding_and_keeps_to_its_limits(rows, batch, tokens, most_padding):
    sizes, call = ServedSizes(min=1, tuned_min=2, tuned_max=3), call_for(np.array(rows))
    regrouper = Regrouper(RaggedRows(RAGGED, SPECS, 0), sizes, batch, PaddedRun(batch, tokens, most_padding).count)
    runs, order = regrouper.split(call)
    kept = [row.tolist() for run in runs for row in run["mask"]]
    assert [[*row, 0, 0][:4] for row in kept] == (rows if order is None else [rows[place] for place in order])
    assert order is None or sorted(order) == list(range(len(rows)))
    for count, width in (run["mask"].shape for run in runs):
        assert count <= batch
        assert width == 4 or count == 1 or count * width <= tokens


class Recorder:
    def run(self, inputs, *_):
        return inputs


@given(st.lists(st.integers(1, 300), min_size=1, max_size=400), st.sampled_from([300, 1024, 8192]))
def test_every_packed_run_fits_a_variant_and_names_each_token(lengths, budget):
    variants = packed_variants("length", 1, 300, budget)
    signature = Signature(inputs=SPECS, outputs=[], batch_dim="rows", dims={"length": DimRange(min=1, opt=9, max=300)})
    rules = CallRules(variants=variants, padding={"length": {"ids": 0, "mask": 0}}, blanks={"mask": 0}, ragged=RAGGED)
    packer, sizes = Packer(signature, rules, budget), ServedSizes(min=1, tuned_min=1, tuned_max=300)
    call = call_for((np.arange(300) < np.array(lengths)[:, None]).astype(np.int64))
    ready = {(each.rows, each.dims["length"], each.dims[TOKENS]) for each in variants}
    for run in Regrouper(RaggedRows(RAGGED, SPECS, 0), sizes, 1, packer.count).split(call)[0]:
        inputs = packer.run(Recorder(), run, (), ())
        assert (*inputs["ids"].shape, len(inputs[PLACES])) in ready
        tokens = inputs["ids"][*inputs[PLACES].T]
        for ids, mask, (start, length) in zip(run["ids"], run["mask"], inputs[SPANS], strict=False):
            assert np.array_equal(tokens[start : start + length], ids[mask == 1])
