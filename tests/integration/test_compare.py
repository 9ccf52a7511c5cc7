"""`enginetune compare`."""

import numpy as np
import onnx
import pytest

from enginetune.tuning.regression.compare import layer_changes
from tests.engines import FORMAT_1, H100, enginetune, record, write_engine
from tests.models import Net


def burdened_model():
    """The fixture's model, with an output more that takes hundreds of times as long."""
    model, net = onnx.load(FORMAT_1 / "engine/model.onnx"), Net("burden")
    wide = net.op("Expand", [net.op("ReduceMean", ["y"], "seed"), net.ints("size", [1500, 1500])], "wide")
    burden = net.op("ReduceMean", [net.op("Sin", [wide], "waves")], "burden")
    model.graph.node.extend(net.nodes)
    model.graph.initializer.extend(net.inits)
    model.graph.node.append(onnx.helper.make_node("Add", ["y", burden], ["z"]))
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [{"y": "light", "z": "y"}.get(name, name) for name in names]
    return model.SerializeToString()


@pytest.fixture
def fast(tmp_path):
    return write_engine(tmp_path / "fast", "fast", options={"intra_op_num_threads": "1"})


def layers(**times):
    return [{"name": name, "operator": name.rstrip("0123456789"), "ms": ms} for name, ms in times.items()]


def test_side_by_side_finds_a_slowdown_that_the_records_do_not_show(tmp_path, fast):
    slow = write_engine(tmp_path / "slow", "slow", files={"model.onnx": burdened_model()}, ms=0.5)
    answer = enginetune("compare", fast, slow, "--time", "0.1s", "--json")
    assert (answer.status, answer.json["method"]) == (4, "side-by-side")
    assert [change["shape"] for change in answer.json["shapes"]] == ["min", "opt", "max"]
    assert all(change["low"] <= change["speedup"] <= change["high"] < 0.9 for change in answer.json["shapes"])
    assert {"name": "intra_op_num_threads", "before": "1", "after": "default"} in answer.json["differences"]

    ids = np.ones((1, 9), np.int64)
    np.savez(samples := tmp_path / "samples.npz", input_ids=ids, token_type_ids=ids, attention_mask=ids)
    answer = enginetune("compare", slow, fast, "--time", "0.1s", "--samples", samples)
    assert answer.status == 0
    assert "No regression" in answer.out
    assert "\nsample " in answer.out


def test_an_engine_that_does_not_run_is_judged_by_its_record(tmp_path, fast):
    broken = write_engine(tmp_path / "broken", "broken", files={"model.onnx": b"not a model"}, ms=0.5)
    answer = enginetune("compare", broken, fast, "--json")
    assert (answer.status, answer.json["method"]) == (4, "recorded")
    assert "running both failed" in answer.json["why"]


@pytest.mark.parametrize(("flags", "status"), [([], 4), (["--tolerance", "10"], 0), (["--tolerance", "-1"], 2)])
def test_engines_of_two_runtime_versions_are_compared_by_their_records(tmp_path, flags, status):
    old = write_engine(tmp_path / "old", "old", runtimeVersion="1.13.1", layers=layers(Conv1=1, Relu1=1))
    new = write_engine(tmp_path / "new", "new", ms=1.07, layers=layers(Conv1=1.5, Relu1=1))
    answer = enginetune("compare", old, new, *flags)
    assert answer.status == status
    if status != 2:
        assert "by recorded figures, as onnxruntime 1.13.1 is not installed here" in answer.out + answer.err
        assert ["Conv1", "Conv", "1", "1.5", "+0.5"] in [line.split() for line in answer.out.splitlines()]


def test_what_cannot_be_compared_does_not_pass(tmp_path, fast):
    answer = enginetune("compare", write_engine(tmp_path / "gpu", device=H100, runtimeVersion="1.1.0"), fast)
    assert answer.status == 2
    assert "its figures are from another device" in answer.err


def test_renamed_layers_are_compared_by_operator():
    before, after = record(layers=layers(Conv1=1, Conv2=1, Relu1=1)), record(layers=layers(Conv3=5, Gemm1=0.5))
    assert [(c.operator, c.change_ms) for c in layer_changes(before, after)] == [
        ("Conv", 3),
        ("Relu", -1),
        ("Gemm", 0.5),
    ]
