"""A seeded sample of ONNX's own node tests, through prepare and the rewrites. Refusing one is no failure."""

import os
import random
import warnings
from collections import Counter

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases

from enginetune.api.errors import BadInputError, CandidateError
from enginetune.api.spec import DeviceKind
from enginetune.backends.context import TuningContext
from enginetune.device.discover import describe
from enginetune.tuning.measure.builder import Builder
from tests.builders import candidate
from tests.integration.test_inductor_operators import as_array
from tests.preparing import Preparer

COUNT = int(os.environ.get("ONNX_CASES", 150))
REWRITTEN = candidate(pin_dimensions="1", fuse_transformer="1")


def outcome(case, folder):
    """Either how far it came, or what was wrong. What ONNX Runtime itself makes of the case is the reference."""
    if not all(port.type.HasField("tensor_type") for port in (*case.model.graph.input, *case.model.graph.output)):
        return "refused"
    prepare = Preparer(folder)
    inputs = {
        port.name: as_array(value) for port, value in zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    }
    if any(array.dtype.kind not in "biuf" or array.dtype.isbuiltin != 1 for array in inputs.values()):
        return "refused"
    # A second sample would be a shifted copy, which is no valid shape or axis. So all but floats are fixed.
    samples = {name: array[None] for name, array in inputs.items()}
    values = {name: a.tolist() for name, a in inputs.items() if a.dtype.kind != "f" and a.ndim <= 1 and a.size}
    try:
        model = prepare(case.model, samples=samples if samples.keys() - values.keys() else None, values=values)
    except BadInputError as error:
        return "does not fit" if "does not fit" in str(error) else "refused"
    if model.info.facts.unrepeatable_outputs:
        return "refused"
    builder = Builder(TuningContext(model, prepare.spec("m"), describe(DeviceKind.CPU), folder))
    try:
        with builder.open(builder.build(candidate())) as plain, builder.open(builder.build(REWRITTEN)) as rewritten:
            expected, got = plain.run(inputs), rewritten.run(inputs)
    except CandidateError:
        return "not rewritten"
    for name, array in expected.items():
        is_same = (got[name].dtype, got[name].shape) == (array.dtype, array.shape)
        if not (is_same and np.allclose(got[name], array, 2e-3, 1e-5, equal_nan=True)):
            return f"wrong {name}"
    return "right"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_case_gets_a_wrong_result(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(collect_testcases(), key=lambda case: case.name)
    empty = [c for c in cases if any(0 in getattr(value, "shape", ()) for value in c.data_sets[0][0])]
    chosen = random.Random(0).sample(cases, min(COUNT, len(cases))) + empty[::4]
    outcomes = {}
    for number, case in enumerate(chosen):
        (folder := tmp_path / str(number)).mkdir()
        outcomes[case.name] = outcome(case, folder)
    counts = Counter(outcomes.values())
    print(counts)
    assert {name: text for name, text in outcomes.items() if text not in ("right", "refused", "not rewritten")} == {}
    assert counts["right"] > len(outcomes) / 2
