"""ONNX's own node tests, through the Inductor back end's lowering, eagerly on the CPU."""

import warnings
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases

from enginetune.api.errors import LackingNodesError
from enginetune.backends.inductor.operators import OPERATORS
from enginetune.backends.inductor.program import Draft
from enginetune.backends.inductor.tensors import UnsupportedError, from_array, to_array
from enginetune.graph.ir import neutral
from enginetune.graph.passes.normalize import lift_constants


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def answer(case, inputs, variables):
    """The outputs when so many of the first inputs are given at run time, and the others are constants."""
    model = ir.serde.deserialize_model(case.model)
    while len(model.graph.inputs) > variables:
        value = model.graph.inputs.pop()
        value.const_value = ir.tensor(inputs[len(model.graph.inputs)], name=value.name)
        model.graph.register_initializer(value)
    lift_constants(model)
    tensors = [from_array(array) for array in inputs[:variables]]
    return [to_array(tensor) for tensor in Draft(model, {}, torch.device("cpu")).run(tensors)]


def difference(case, got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"{ours.dtype}{ours.shape} for {theirs.dtype}{theirs.shape}"
        if ours.dtype.kind in "biu":
            agrees = np.array_equal(ours, theirs)
        else:
            # The reference rounds to 16 bits after each step of an operator, and we do once.
            rounding = {"float16": 2e-3, "bfloat16": 2e-2}.get(ours.dtype.name, 1e-6)
            ours, theirs = ours.astype(float), theirs.astype(float)
            agrees = np.allclose(ours, theirs, case.rtol + rounding, case.atol + rounding, equal_nan=True)
        if not agrees:
            return f"{ours.ravel()[:8]} for {theirs.ravel()[:8]}"
    return None


@pytest.fixture(scope="module")
def outcomes():
    """For each case: its operators, whether some form of it was supported, and what went wrong."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    found = {}
    for case in cases:
        operators = {node.op_type for node in case.model.graph.node} - {"Constant"}
        ports = (*case.model.graph.input, *case.model.graph.output)
        if not operators <= OPERATORS.keys() or not all(port.type.HasField("tensor_type") for port in ports):
            continue
        inputs, expected = ([as_array(value) for value in side] for side in case.data_sets[0])
        ran, problems = False, []
        for variables in {len(inputs), min(1, len(inputs)), 0}:
            try:
                problems.append(difference(case, answer(case, inputs, variables), expected))
                ran = True
            except (LackingNodesError, UnsupportedError):
                continue
            except Exception as error:
                problems.append(f"{type(error).__name__}: {error}"[:200])
        found[case.name] = operators, ran, list(filter(None, problems))
    return found


def test_no_case_is_answered_wrongly_and_every_operator_is_shown_by_some(outcomes):
    assert {name: problems[0] for name, (_, _, problems) in outcomes.items() if problems} == {}
    shown = Counter(next(iter(operators)) for operators, ran, _ in outcomes.values() if ran and len(operators) == 1)
    assert set(shown) == {name for name in OPERATORS if not name.startswith(neutral.DOMAIN)}
    assert len(shown) >= 120
    print(f"{len(shown)} operators; {sum(ran for _, ran, _ in outcomes.values())} of {len(outcomes)} cases supported")
