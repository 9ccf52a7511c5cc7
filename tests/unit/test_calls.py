"""What preparing a model finds out about its calls."""

import numpy as np
import pytest

from enginetune.api.errors import InvalidSpecError
from enginetune.api.signature import Size
from enginetune.api.spec import DimRange
from enginetune.model.examine import examine_model
from enginetune.model.prepared import Purpose
from enginetune.tuning.measure.workloads import inputs_at, mix_for
from tests import traps
from tests.builders import spec
from tests.models import tensor, write_model

SEQ = {"seq": {"min": 2, "opt": 16, "max": 64}}
DECODER = {"past_sequence_length": {"min": 0, "opt": 8, "max": 24}, "sequence_length": {"min": 1, "opt": 1, "max": 6}}


@pytest.fixture
def prepare(tmp_path):
    def prepare(model, **inputs):
        path = write_model(model, tmp_path) if isinstance(model, str) else tmp_path / "model.onnx"
        if callable(model):
            model(path)
        return examine_model(spec(path, inputs=inputs), tmp_path / "prepared", tmp_path)

    return prepare


def size(rows, seq):
    return Size(rows=rows, dims={"seq": seq})


def test_traffic_alone_settles_the_range_and_the_mix(prepare):
    calls = [{"rows": 1, "dims": {"seq": 8}, "share": 8}, {"rows": 4, "dims": {"seq": 40}, "share": 2}]
    model = prepare("token_ids", traffic=calls)
    assert model.info.signature.dims == {"seq": DimRange(min=1, opt=8, max=40)}
    mix = mix_for(model, 4, [4])
    assert mix == pytest.approx({size(4, 8): 0, size(1, 8): 0.8, size(4, 40): 0.2, size(1, 1): 0, size(1, 40): 0})
    assert all(inputs_at(model, Purpose.SEARCH, s)["input_ids"].shape == (s.rows, s.dims["seq"]) for s in mix)


def test_without_traffic_the_samples_own_sizes_are_the_mix(prepare, tmp_path):
    (tmp_path / "calls").mkdir()
    for number, length in enumerate([5] * 6 + [12] * 9 + [30] * 4 + [60]):
        ids = np.arange(length)[None] + number
        np.savez(tmp_path / f"calls/{number}.npz", input_ids=ids, token_type_ids=0 * ids, attention_mask=0 * ids + 1)
    mix = mix_for(prepare("token_ids", samples={"uri": str(tmp_path / "calls")}), 1, [1])
    assert mix == pytest.approx(
        {size(1, 12): 0.3, size(1, 5): 0.35, size(1, 30): 0.33, size(1, 60): 0.02, size(1, 1): 0}
    )


def test_without_either_the_mix_reaches_the_ends_of_the_ranges_and_the_smaller_batches(prepare):
    model = prepare("token_ids", dims=SEQ)
    assert set(mix_for(model, 32, [1, 8, 32])) == {size(32, 16), size(8, 16), size(1, 16), size(1, 2), size(1, 64)}
    assert set(mix_for(model, 32, [32])) == {size(32, 16), size(16, 16), size(1, 16), size(32, 2), size(32, 64)}


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ("token_ids", {"dims": SEQ, "traffic": [{"dims": {"seq": 65}}]}, r"traffic\[0\]: seq is 65, .* 2 to 64"),
        ("token_ids", {"traffic": [{"dims": {"sek": 8}}]}, r"traffic\[0\].dims.sek: .*mean seq"),
        ("token_ids", {"dims": SEQ, "traffic": [{"dims": {"batch": 2}}]}, "Give it as rows"),
        ("fixed_batch", {"traffic": [{"rows": 77}]}, r"traffic\[0\].rows: the model takes"),
        (traps.empty_kv_cache, {"dims": DECODER, "state": {"cache_*": "present_*"}}, "no such input"),
        (traps.empty_kv_cache, {"dims": DECODER, "state": {"past_*": "presnt_*"}}, "no output presnt_key.*present_key"),
        (traps.empty_kv_cache, {"dims": DECODER, "state": {"past_key": "logits"}}, "cannot feed"),
    ],
)
def test_traffic_or_state_that_does_not_fit_the_model_is_refused(prepare, model, inputs, message):
    with pytest.raises(InvalidSpecError, match=message):
        prepare(model, **inputs)


def test_a_prefill_and_a_step_get_the_length_of_their_mask(prepare):
    calls = [{"dims": {"past_sequence_length": 0, "sequence_length": 5}}, {"dims": {"past_sequence_length": 9}}]
    facts = prepare(traps.cache_axis_plus_one, dims=DECODER, traffic=calls).calls
    assert [call.dims["past_sequence_length + sequence_length"] for call in facts.traffic] == [5, 10]
    assert not facts.rules.padding


def reading(end):
    def write(path):
        net = traps.Chain()
        hidden = net.Tanh(net.dense("x", 4, 4))
        shape = ["batch", 4] if end in ("mean", "max", "last") else ["batch", "seq", 4]
        if end == "mean":
            net.ReduceMean(hidden, axes=[1], keepdims=0, out="y")
        elif end == "max":
            net.ReduceMax(hidden, axes=[1], keepdims=0, out="y")
        elif end == "max everywhere":
            net.Add(hidden, net.ReduceMax(hidden, axes=[1]), out="y")
        elif end == "last":
            net.Gather(hidden, -1, axis=1, out="y")
        else:
            net.CumSum(hidden, 1, reverse=int(end == "backwards"), out="y")
        net.save(path, [tensor("x", ["batch", "seq", 4])], [tensor("y", shape)])

    return write


@pytest.mark.parametrize("end", ["causal", "backwards", "mean", "max", "max everywhere", "last"])
def test_an_axis_may_be_padded_only_if_that_changes_no_answer(prepare, end):
    padding = prepare(reading(end), dims={"seq": {"min": 1, "opt": 64, "max": 128}}).calls.rules.padding
    assert padding == ({"seq": {"x": 0}} if end == "causal" else {})


def test_an_axis_that_an_input_points_into_is_never_padded_and_ones_are_probed_at_its_shortest(prepare):
    def write(path):
        net = traps.Chain()
        hidden = net.Tanh(net.dense("x", 4, 4))
        net.Add(hidden, net.Gather(hidden, "pick", axis=1), out="y")
        net.save(path, [tensor("x", [1, "seq", 4]), tensor("pick", [1], 7)], [tensor("y", [1, "seq", 4])])

    facts = prepare(write, dims={"seq": {"min": 1, "opt": 16, "max": 64}}).calls
    assert (facts.rules.padding, facts.takes_ones) == ({}, False)


def test_only_a_table_that_gets_every_value_as_it_is_limits_an_input(prepare):
    def write(path):
        net = traps.Chain()
        rows = [
            net.Gather(net.noise(50, 4), net.Identity("ids")),
            net.Gather(net.noise(10, 4), net.Clip("clipped", 0, 9)),
            net.Gather(net.noise(100, 4), net.Where(net.Equal("marked", -200), 0, "marked")),
            *(net.Gather(net.noise(n, 4), net.Gather("columns", [i], axis=1)) for i, n in enumerate((10, 1000))),
        ]
        net.Sum(*rows, out="y")
        inputs = [tensor(name, ["batch", 3], 7) for name in ("ids", "clipped", "marked", "columns")]
        net.save(path, inputs, [tensor("y", ["batch", 3, 4])])

    assert prepare(write).calls.rules.index_limits == {"ids": 50}
