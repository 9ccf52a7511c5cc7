import math
import time

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from enginetune.backends.rewriting.repair import repair
from enginetune.model.prepared import Purpose
from enginetune.tuning.search.repairs import Repairs
from tests.builders import candidate, tuning_context
from tests.models import Net, tensor
from tests.unit.graph.networks import CPU, GPU, error, lopsided_network, recipe, rewrite, rewriter, run, vectors


class Judge:
    """Judges a recipe as the tuner does. ONNX's evaluator computes fp16 in fp16, which the CPU provider does not."""

    def __init__(self, model, cache, limit, purpose=Purpose.SEARCH, backend="onnxruntime"):
        self.backend = backend
        self.model, self.cache, self.limit, self.calls = model, cache, limit, 0
        self.examples = model.examples(purpose)[:4]

    def __call__(self, wanted):
        self.calls += 1
        path, errors = rewrite(self.model, wanted, self.cache, self.backend).path, []
        for example in self.examples:
            with np.errstate(all="ignore"):
                got = run(path, example.inputs) if wanted.device == CPU else self.evaluate(path, example.inputs)
                errors.append(error(got, example.outputs["y"]))
        return max(errors) / self.limit if np.isfinite(errors).all() else math.inf

    def evaluate(self, path, inputs):
        return ReferenceEvaluator(onnx.load(path)).run(None, inputs)[0]


def soon():
    return time.monotonic() + 60


def test_an_overflow_is_found_from_the_ranges_alone(prepare, cache):
    model = prepare("fp16_overflow_nan")
    judge = Judge(model, cache, 0.01)

    keep = repair(rewriter(model, cache), recipe("fp16"), judge, soon())

    assert keep == ("norm_ex2", "norm_mean2", "norm_square", "norm_std", "norm_var")
    assert judge.calls == 1
    unseen = Judge(model, cache, 0.01, Purpose.HOLDOUT)
    assert unseen(recipe("fp16")) == math.inf
    assert unseen(recipe("fp16", keep=keep)) < 1
    assert rewrite(model, recipe("fp16", keep=keep), cache).precision == "fp16"


def test_cancellation_within_range_is_found_from_the_error_of_each_node(prepare, cache):
    n = Net("cancelling")
    raised = n.op("Add", [n.dense(n.dense("x", 64, 64, "a"), 64, 64, "b"), n.const("offset", 3000)], "raised")
    n.dense(n.op("Tanh", [n.op("Sub", [raised, "offset"], "lowered")], "curve"), 64, 8, "y")
    model = prepare(n.build([tensor("x", ["batch", 64])], [tensor("y", ["batch", 8])]))
    judge = Judge(model, cache, 0.01)

    assert repair(rewriter(model, cache), recipe("fp16"), judge, soon()) == ("lowered", "raised")
    assert judge.calls == 2


@pytest.mark.parametrize(
    ("backend", "failed"),
    [
        ("onnxruntime", recipe("int8", device=CPU)),
        ("onnxruntime", recipe("int8", device=CPU, quantization="static")),
        ("tensorrt", recipe("int8")),
    ],
    ids=["dynamic", "static", "for a GPU"],
)
def test_int8_keeps_the_one_fragile_matmul(prepare, cache, backend, failed):
    model = prepare(lopsided_network(), samples=vectors(96))
    judge = Judge(model, cache, 0.2, backend=backend)
    assert judge(failed) > 1

    assert repair(rewriter(model, cache, backend), failed, judge, soon()) == ("fragile",)
    assert judge.calls == 2


def test_measurement_finds_a_fault_that_only_the_device_has(prepare, cache):
    model = prepare(lopsided_network())

    for culprit in ("a", "b", "c", "d", "fragile"):
        keep = repair(
            rewriter(model, cache), recipe("fp16"), lambda tried, name=culprit: 0.5 if name in tried.keep else 9, soon()
        )
        assert keep == (culprit,)


def test_keeping_everything_is_no_repair(prepare, cache):
    model = prepare(lopsided_network())

    assert repair(rewriter(model, cache), recipe("int8", device=CPU), Judge(model, cache, 1e-5), soon()) is None


def test_a_repair_with_a_margin_beats_a_smaller_one_without(prepare, cache):
    model, failed = prepare(lopsided_network()), recipe("int8", device=CPU)

    assert len(repair(rewriter(model, cache), failed, lambda tried: 0.99 if len(tried.keep) < 3 else 0.5, soon())) == 3
    assert len(repair(rewriter(model, cache), failed, lambda _: 0.99, soon())) == 1


def test_nothing_is_measured_after_the_deadline(prepare, cache):
    model = prepare("fp16_overflow_nan")
    judge = Judge(model, cache, 0.01)

    assert repair(rewriter(model, cache), recipe("fp16"), judge, time.monotonic()) is None
    assert judge.calls == 0


def test_a_family_spans_batch_sizes_but_not_fusions_or_precisions(tmp_path):
    family = Repairs(tuning_context("control_cnn", tmp_path, GPU)).family

    assert family(candidate("fp16", 32, pin_dimensions="1", narrow_io="1", prefer_nhwc="1")) == family(
        candidate("fp16")
    )
    assert family(candidate("fp16")) not in map(family, (candidate("bf16"), candidate("fp16", fuse_transformer="1")))
