"""Padding costs nothing: rows are trimmed and regrouped, or their tokens packed, and every answer stays the same."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from enginetune.api.signature import Ragged
from enginetune.api.spec import BackendName, DeviceKind, Precision
from enginetune.backends.registry import backend
from enginetune.device.discover import describe
from enginetune.model.prepared import Purpose
from enginetune.runtime.inspector import Inspector
from enginetune.runtime.joining import Joiner
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.variants import Use
from enginetune.tuning.measure.workloads import inputs_at, mix_for
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.space_builder import BranchBuilder
from tests.builders import assert_close, candidate, context_for, original
from tests.encoders import LONGEST, padded_call, write_encoder, write_samples
from tests.unit.graph.networks import GPU

LENGTHS = [3, 70, 5, 1, 33, 4, LONGEST, 9, 2, 64, 65, 6]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    @functools.cache
    def prepared(family, pooling, device=DeviceKind.CPU):
        folder = tmp_path_factory.mktemp(family)
        path = write_encoder(folder / "encoder.onnx", family, pooling, dynamo=family == "qwen3")
        samples, dims = write_samples(folder / "samples", LENGTHS * 2), {"tokens": {"min": 1, "opt": 9, "max": LONGEST}}
        return context_for(path, folder, describe(device), samples=samples, dims=dims, objective={"goal": "throughput"})

    return prepared


@contextmanager
def opened(context, *settings, draft=False, **options):
    builder = Builder(context)
    with builder.open(builder.build(candidate(*settings, **options), draft=draft), Use.SERVICE) as engine:
        yield engine


def assert_rows_close(engine, context, call, tolerance=1e-4):
    got, expected = engine.run(call)["y"], original(context.model.path, call)["y"]
    assert (np.linalg.norm(got - expected, axis=1) <= tolerance * np.linalg.norm(expected, axis=1)).all()


def shapes_run(engine, call):
    batches, _ = Inspector(engine).shaper.split(call, len(call["input_ids"]))
    return [batch["input_ids"].shape for batch in batches]


@pytest.mark.parametrize(
    ("family", "pooling", "may_shift"),
    [("bert", "mean", False), ("qwen3", "last", True), ("bert", "unmasked", None), ("bert", "none", None)],
)
def test_padding_is_dropped_only_if_no_output_shows_it(prepared, family, pooling, may_shift):
    expected = None if may_shift is None else Ragged(axis="tokens", mask="attention_mask", may_shift=may_shift)
    assert prepared(family, pooling).model.calls.rules.ragged == expected


@pytest.mark.parametrize(("backend", "concurrency"), [("onnxruntime", 1), ("onnxruntime", 2), ("openvino", 1)])
def test_rows_run_with_others_of_like_length_within_a_budget(prepared, backend, concurrency):
    context, call = prepared("bert", "mean"), padded_call(LENGTHS)
    with opened(context, "fp32", 8, concurrency, backend, token_budget="160") as engine:
        assert shapes_run(engine, call) == [(2, 80), (2, 65), (2, 33), (6, 6)]
        assert shapes_run(engine, padded_call([4, 5], 50)) == [(2, 5)]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda seed: assert_rows_close(engine, context, padded_call(LENGTHS, seed=seed)), range(6)))


def test_the_baseline_runs_a_batch_as_it_comes_and_regroups_only_what_it_has_to_split(prepared):
    with opened(prepared("bert", "mean"), "fp32", 2) as engine:
        assert shapes_run(engine, padded_call([4, 5], 50)) == [(2, 50)]
        assert shapes_run(engine, padded_call([4, 40, 5, 41], 50)) == [(2, 41), (2, 5)]


def odd_call():
    """Rows that are plain, empty, padded on the left, and broken by a gap."""
    call = padded_call([7, 0, 20, 20, 12], 20)
    call["attention_mask"][2, :8] = call["attention_mask"][3, 4:6] = 0
    return call


def test_rows_that_are_not_padded_on_the_right_stay_as_they_came(prepared):
    with opened(context := prepared("bert", "mean"), "fp32", 8, token_budget="1024") as engine:
        assert shapes_run(engine, odd_call()) == [(2, 12), (3, 20)]
        assert_rows_close(engine, context, odd_call())


def test_padding_on_the_left_is_dropped_where_positions_are_relative(prepared):
    with opened(context := prepared("qwen3", "last"), "fp32", 8, token_budget="1024") as engine:
        call = padded_call([4, 70, 5], left=True)
        assert shapes_run(engine, call) == [(1, 70), (2, 5)]
        assert_rows_close(engine, context, call)


def test_batches_are_timed_with_the_lengths_of_the_samples(prepared):
    model = prepared("bert", "mean").model
    size = max((mix := mix_for(model, 12, (1, 12))), key=mix.get)
    assert sorted(inputs_at(model, Purpose.SEARCH, size)["attention_mask"].sum(1)) == sorted(LENGTHS)


def test_the_accuracy_check_finds_padding_that_was_wrongly_dropped(prepared):
    context = prepared("bert", "mean")
    with opened(context, "fp32", 8, token_budget="1024") as engine:

        def deaf_to_masks(call):
            return engine.run(call | {"attention_mask": call["attention_mask"] | (len(call["input_ids"]) > 8)})

        errors = [
            AccuracyCheck(context.model, Purpose.SEARCH).check((run, 8), any_rows=run).outputs[0].relative_error
            for run in (engine.run, deaf_to_masks)
        ]
    assert errors[0] < 1e-4 < 0.01 < errors[1]


@pytest.mark.parametrize(("pooling", "keys"), [("mean", 1), ("none", 1), ("unmasked", len(LENGTHS))])
def test_calls_of_any_lengths_share_a_run_and_get_their_own_answers(prepared, pooling, keys):
    calls = [padded_call([length] * (1 + length % 2), seed=length) for length in LENGTHS]
    with opened(context := prepared("bert", pooling), "fp32", 32, token_budget="1024") as engine:
        joiner = Joiner(engine)
        assert len(set(map(joiner.key, calls))) == keys
        assert joiner.key(padded_call([3], 5, left=True)) != joiner.key(padded_call([3], 6, left=True))
        for call, answer in zip(calls, joiner.run(calls) if keys == 1 else [], strict=False):
            assert_close(answer, original(context.model.path, call))


class TestPacking:
    device, precision, tolerance, options = DeviceKind.CPU, "fp32", 1e-4, {}
    compiled = ()

    @pytest.mark.parametrize(("family", "pooling"), [("bert", "mean"), ("qwen3", "last"), ("mpnet", "max")])
    def test_packed_rows_get_the_originals_answers(self, prepared, family, pooling):
        context = prepared(family, pooling, self.device)
        options = self.options | {"pack_tokens": "1", "token_budget": "256", "draft": family not in self.compiled}
        with opened(context, self.precision, 1, 1, "inductor", **options) as engine:
            assert shapes_run(engine, padded_call(LENGTHS)) == [(3, 80), (9, 64)]
            for lengths in (LENGTHS, [1], [LONGEST], [2] * 300, LENGTHS[::-1] * 5):
                assert_rows_close(engine, context, padded_call(lengths), self.tolerance)
            assert not engine.original_calls
            assert Joiner(engine).capacity == 256
            if family == "bert":
                assert_rows_close(engine, context, odd_call(), self.tolerance)
                assert engine.original_calls == 3
            self.check_on_device(engine, context)

    def check_on_device(self, engine, context):
        """A CPU has no further way to be called."""


def test_a_gpus_first_guess_packs_and_leaves_out_what_has_no_effect_then(prepared):
    context = replace(prepared("bert", "mean"), device=GPU)
    axes = BranchBuilder(context, backend("inductor")).branch()
    space = Space({"inductor": axes}, context.batch_sizes, context.concurrency, Precision.TF32)
    guess = space.first_guess(BackendName("inductor"), Precision.FP16, 32, 1)
    assert guess.options.keys() & {"pack_tokens", "dynamic_batch", "fixed_programs"} == {"pack_tokens"}
    assert "dynamic_batch" in space.changed(guess, {"pack_tokens": "0", "dynamic_batch": "1"}).options
