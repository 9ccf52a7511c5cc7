"""Calls that are wrong, arrays that their caller changes, and engines that a forked process inherits."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from enginetune.api.errors import CallFailedError, EngineClosedError, InvalidInputsError, InvalidSpecError
from enginetune.api.signature import CallRules, Signature
from enginetune.api.spec import DeviceKind
from enginetune.backends.base import LoadRequest
from enginetune.runtime.engine import Engine
from tests.builders import candidate
from tests.engines import write_engine
from tests.models import Net, tensor
from tests.preparing import Preparer

ONES = {"x": np.ones(2, np.float32), "divisor": np.ones(2, np.int64)}


@pytest.fixture
def engine(tmp_path):
    """Adds `x` to a sum that it keeps, and divides 6 by `divisor`."""
    net, integer = Net("sum"), onnx.TensorProto.INT64
    net.op("Add", ["x", "sum"], "next")
    net.op("Div", [net.ints("six", 6), "divisor"], "quotient")
    inputs = [tensor("x", [2]), tensor("sum", [2]), tensor("divisor", [2], integer)]
    onnx.save(net.build(inputs, [tensor("next", [2]), tensor("quotient", [2], integer)]), tmp_path / "model.onnx")
    types = {"x": "float32", "sum": "float32", "divisor": "int64", "next": "float32", "quotient": "int64"}
    specs = [{"name": name, "dtype": dtype, "shape": [2]} for name, dtype in types.items()]
    signature, rules = Signature(inputs=specs[:3], outputs=specs[3:]), CallRules(state={"sum": "next"})
    with Engine(LoadRequest(tmp_path, candidate()), signature, DeviceKind.CPU, rules=rules) as opened:
        yield opened


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": None}, "holds None"),
        ({"x": [1.0, None]}, "holds None"),
        ({"x": ["1", "2"]}, "holds '1'"),
        ({"x": np.array([1, 1j])}, r"holds \(1\+0j\)"),
        ({"x": [1, 1e300]}, "do not fit the model's float32, such as 1e"),
        ({"x": [[1], [1, 2]]}, "cannot be read"),
        ({"x": np.ma.array([1, 2], mask=[0, 1])}, "masked"),
        ({"divisor": [1, np.nan]}, "such as nan"),
        ({"divisor": [1, 2**70]}, "over 64 bits"),
    ],
)
def test_a_value_that_the_models_type_cannot_hold_is_refused(engine, change, words):
    with pytest.raises(InvalidInputsError, match=words):
        engine.run(ONES | {"sum": [0, 0]} | change)


def test_any_numbers_that_fit_are_taken(engine):
    answer = engine.run({"x": np.array([0.1, True], object), "sum": (0, np.inf), "divisor": [2.0, 3.0]})
    assert (answer["next"].tolist(), answer["quotient"].tolist()) == ([np.float32(0.1), np.inf], [3, 2])


@pytest.mark.parametrize("inputs", [[ONES["x"]], ONES["x"], "text"])
def test_inputs_without_names_are_refused(engine, inputs):
    with engine.sequence() as steps:
        for call in (engine.run, engine.warm_up, steps.run, lambda state: engine.sequence(state).__enter__()):
            with pytest.raises(InvalidInputsError, match=r"must be a dict.*x, sum, divisor"):
                call(inputs)


def test_a_failed_call_and_a_closed_engine_raise_our_errors(engine):
    call = ONES | {"sum": [0, 0]}
    with pytest.raises(InvalidInputsError, match="a list of names"):
        engine.run(call, 0)
    with pytest.raises(CallFailedError, match="division by zero"):
        engine.run(call | {"divisor": [1, 0]})
    assert engine.run(call)["quotient"].tolist() == [6, 6]
    engine.close()
    for method in (engine.run, engine.warm_up):
        with pytest.raises(EngineClosedError, match="Load it again"):
            method(call)


def test_a_sequence_shares_no_array_with_its_caller(engine):
    start = np.zeros(2, np.float32)
    with engine.sequence({"sum": start}) as steps:
        start += 100
        steps.run(ONES, "next")["next"][:] = 100
        assert steps.run(ONES, "next")["next"].tolist() == [2, 2]


FORKING = """
import os, sys
import enginetune
from enginetune.api.errors import EngineClosedError
from tests.engines import assert_original_outputs

engine = enginetune.load(sys.argv[1], any_version=True)
assert_original_outputs(engine)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
try:
    assert_original_outputs(engine)
    print("ran")
except EngineClosedError:
    print("refused")
engine.close()
"""


@pytest.mark.parametrize(
    ("fields", "in_child"), [({"options": {"intra_op_num_threads": "2"}}, "ran"), ({"backend": "openvino"}, "refused")]
)
def test_a_forked_child_gets_the_answer_or_an_error_and_exits(tmp_path, fields, in_child):
    command = [sys.executable, "-c", FORKING, write_engine(tmp_path / "engine", **fields)]
    assert subprocess.check_output(command, text=True, timeout=120).split() == [in_child, "ran"]


@pytest.mark.parametrize("shape", [["batch", "n", 2**28], ["batch", "n", "many"]])
def test_an_output_of_a_terabyte_is_refused_before_it_is_computed(tmp_path, shape):
    net = Net("huge")
    net.op("Tile", ["x", net.ints("repeats", [1, 1, 2**28])], "y")
    model = net.build([tensor("x", ["batch", "n", 1])], [tensor("y", shape)])
    with pytest.raises(InvalidSpecError, match=r"output y would take .* \[1, 1024, 268435456\]"):
        Preparer(tmp_path)(model, dims={"n": 1024})
