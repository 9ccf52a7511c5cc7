"""A classifier with a rare class is not taken for one that has collapsed."""

import numpy as np

from enginetune.model.examine import examine_model
from enginetune.model.prepared import Purpose
from enginetune.tuning.regression.answers import degenerations
from enginetune.tuning.regression.inputs import probes_of
from tests.builders import spec
from tests.classifier import WIDTH, write_classifier


def test_a_split_of_55_to_9_passes_even_if_no_held_out_sample_is_among_the_9(tmp_path):
    np.savez(samples := tmp_path / "samples.npz", x=np.random.default_rng(0).normal(size=(64, WIDTH)).astype("f"))
    job = spec(str(write_classifier(tmp_path / "model.onnx", 0)), inputs={"samples": {"uri": str(samples)}})
    model = examine_model(job, tmp_path / "prepared", tmp_path)
    calls = probes_of(model).calls

    def problems(rare):
        def scores(x, sign):
            return {"logits": np.array([[1 + abs(x[0, 0]), 0]]) * sign}

        before = [scores(call["x"], np.sign(call["x"][0, 0])) for call in calls]
        after = [scores(call["x"], -1 if call["x"].tobytes() in rare else 1) for call in calls]
        return list(degenerations(calls, before, after, model.info.signature.outputs, real=True))

    assert problems({each.inputs["x"].tobytes() for each in model.examples(Purpose.SEARCH)[:9]}) == []
    assert problems(set()) == ["its output logits picks the same class for every sample"]
