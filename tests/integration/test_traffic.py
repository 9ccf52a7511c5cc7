"""Engines under calls of mixed sizes: on the CPU for real, and on the stand-ins for a GPU."""

import numpy as np
import onnx
import pytest

import enginetune
from enginetune.api.errors import InvalidInputsError
from enginetune.api.signature import Size
from enginetune.api.spec import Io
from enginetune.device.cuda import Stream
from enginetune.model.prepared import Purpose, ShapePoint
from enginetune.runtime.cuda import runner
from enginetune.runtime.inspector import Inspector
from enginetune.runtime.sequence import Steps
from enginetune.tuning import local
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.sweep import SweepCheck
from enginetune.tuning.measure.variants import Use
from enginetune.tuning.measure.workloads import workload
from enginetune.tuning.report.page import command
from tests import traps
from tests.builders import assert_close, candidate, context_for, job, original, quick_job, tuning_context
from tests.doubles.pipeline import stand_in_pipeline
from tests.gpu_contract import to_gpu, to_host
from tests.models import write_model
from tests.tensorrt_releases import H100

RNG = np.random.default_rng(0)
TRAFFIC = [{"rows": 1, "dims": {"seq": 8}, "share": 0.8}, {"rows": 8, "dims": {"seq": 40}, "share": 0.2}]
INPUTS = {"dims": {"seq": {"min": 1, "opt": 16, "max": 64}}, "traffic": TRAFFIC}


def text(rows, length):
    mask = np.arange(length) < RNG.integers(1, length + 1, (rows, 1))
    ids, types = RNG.integers(0, 100, (rows, length)), RNG.integers(0, 2, (rows, length))
    return {"input_ids": ids, "token_type_ids": types, "attention_mask": mask.astype(int)}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    path = write_model("token_ids", folder)
    search = {"backends": ["onnxruntime"], "precisions": ["fp32"]}
    tuning = quick_job(path, 2, inputs=INPUTS, search=search)
    return tuning, folder / "store", enginetune.tune(tuning, output=folder / "store").targets[0]


def test_the_record_and_the_report_have_each_size_of_the_traffic(on_cpu):
    tuning, store, target = on_cpu
    with enginetune.load(target.best.uri) as engine:
        sizes = {str(each.size): each.share for each in engine.record.traffic}
    unused = dict.fromkeys(["8 rows of seq=16", "1 row of seq=1", "1 row of seq=64"], 0)
    assert sizes == pytest.approx({"1 row of seq=8": 0.8, "8 rows of seq=40": 0.2, **unused})
    page = (store / "engines/default" / target.best.engine / "report.html").read_text()
    assert all(size in page for size in sizes)
    assert "--traffic rows=1,seq=8,share=0.8" in command(tuning.spec, "cpu", 0, candidate())


def test_the_regression_check_times_the_traffic(on_cpu):
    tuning, store, _ = on_cpu
    again = enginetune.tune(tuning, output=store, rerun=1, trials=1).targets[0]
    assert [change.shape for change in again.comparison.shapes] == ["min", "opt", "max", "traffic"]


@pytest.mark.parametrize("wrong", [100, -101])
def test_a_token_beyond_the_vocabulary_is_bad_input(on_cpu, wrong):
    call = text(2, 5)
    call["input_ids"][1, 3] = wrong
    with enginetune.load(on_cpu[2].best.uri) as engine:
        with pytest.raises(InvalidInputsError, match=f"'input_ids' holds {wrong}, .* 100 rows"):
            engine.run(call)
        with pytest.raises(InvalidInputsError, match=r"inputs\.state"), engine.sequence():
            pass


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    traps.cache_axis_plus_one(path := folder / "decoder.onnx")
    dims = {"past_sequence_length": (0, 8, 24), "sequence_length": (1, 1, 6)}
    status = enginetune.tune(quick_job(path, 1), output=folder / "store", dims=dims, state={"past_*": "present_*"})
    with enginetune.load(status.best.uri) as engine:
        yield path, engine


def test_sequences_give_the_answers_of_a_loop_that_carries_the_cache_itself(decoder):
    path, engine = decoder
    with engine.sequence() as steps, engine.sequence() as other:
        cache = {name: np.zeros((2, 4, 0, 16), np.float32) for name in ("past_key", "past_value")}
        tokens = RNG.integers(0, 100, (2, 4))
        for length in range(4, 12):
            call = {"input_ids": tokens, "attention_mask": np.ones((2, length), int)}
            expected = original(path, call | cache)
            with pytest.raises(InvalidInputsError):
                steps.run(call | {"input_ids": tokens + 100})
            assert_close(steps.run(call), {"logits": expected["logits"]})
            other.run({"input_ids": [[7]], "attention_mask": np.ones((1, length - 3), int)})
            cache = {"past_key": expected["present_key"], "past_value": expected["present_value"]}
            tokens = expected["logits"][:, -1:].argmax(-1)


@pytest.mark.parametrize(("tokens", "message"), [([[1, 2, 3]], "that sum is 3"), ([[1], [2, 3]], "cannot be read")])
def test_a_first_step_that_does_not_fit_is_bad_input(decoder, tokens, message):
    with decoder[1].sequence() as steps, pytest.raises(InvalidInputsError, match=message):
        steps.run({"input_ids": tokens, "attention_mask": np.ones((1, 2), int)})


def test_a_sequence_holds_the_inputs_that_never_change(decoder):
    path, engine = decoder
    cache = {name: np.zeros((2, 4, 0, 16), np.float32) for name in ("past_key", "past_value")}
    held, other = {"input_ids": np.array([[5], [6]])}, {"input_ids": np.array([[7], [8]])}
    with engine.sequence(held) as steps:
        for length, instead in enumerate([{}, other, {}], 1):
            call = {"attention_mask": np.ones((2, length), int)} | instead
            expected = original(path, held | call | cache)
            assert_close(steps.run(call), {"logits": expected["logits"]})
            cache = {"past_key": expected["present_key"], "past_value": expected["present_value"]}
    with pytest.raises(InvalidInputsError, match=r"'ids' is unknown\. The model takes"), engine.sequence({"ids": [1]}):
        pass


def test_a_call_returns_the_outputs_that_it_names(decoder):
    path, engine = decoder
    cache = {name: np.ones((3, 4, 2, 16), np.float32) for name in ("past_key", "past_value")}
    call = {"input_ids": np.ones((3, 1), int), "attention_mask": np.ones((3, 3), int)} | cache
    expected = original(path, call)
    names = ["present_value", "logits"]
    assert_close(engine.run(call, outputs=names), {name: expected[name] for name in names})
    with pytest.raises(InvalidInputsError, match=r"no output 'logit'\. The model gives logits"):
        engine.run(call, outputs=["logit"])


@pytest.fixture
def captures(monkeypatch):
    """Grows with each CUDA graph that is captured."""
    made, capture = [], runner.capture
    monkeypatch.setattr(runner, "capture", lambda *given, **named: made.append(1) or capture(*given, **named))
    with stand_in_pipeline():
        yield made


@pytest.mark.parametrize("pinned", [0, 1])
def test_on_a_gpu_all_graphs_are_captured_at_load_and_any_size_gets_the_right_answer(tmp_path, captures, pinned):
    options = {"*": ["default"], "enable_cuda_graph": [1], "pin_dimensions": [pinned]}
    search = {"backends": ["tensorrt"], "precisions": ["fp32"], "options": {"tensorrt": options}}
    tuning = job(path := write_model("token_ids", tmp_path), inputs=INPUTS, search=search, targets=[{"name": "gpu"}])
    uri = local.tune(tuning, output=tmp_path / "store").best.uri
    captures.clear()
    with enginetune.load(uri) as engine:
        assert len(captures) == len(engine.rules.variants) > 3
        assert Inspector(engine).shaper.dispatcher.dispatch(Size(rows=1, dims={"seq": 20})) == Size(
            rows=8**pinned, dims={"seq": 24}
        )
        for rows, length in [(8, 64), (1, 1), *RNG.integers(1, (12, 65), (40, 2))]:
            assert_close(engine.run(call := text(rows, length)), expected := original(path, call))
            assert_close(to_host(engine.run(to_gpu(call))), expected)
        assert len(captures) == len(engine.rules.variants)


def test_a_row_without_content_at_its_start_is_not_padded(tmp_path, captures):
    context = tuning_context("token_ids", tmp_path, H100)
    builder, call = Builder(context), text(1, 20)
    with builder.open(builder.build(candidate(backend="tensorrt", enable_cuda_graph="1")), Use.SERVICE) as engine:
        assert Inspector(engine).as_run(call)[0]["input_ids"].shape == (1, 24)
        call["attention_mask"][0, 0] = 0
        assert Inspector(engine).as_run(call)[0]["input_ids"].shape == (1, 20)


def test_one_wrong_variant_fails_the_final_check(tmp_path, captures, monkeypatch):
    context = tuning_context("token_ids", tmp_path, H100)
    builder, check = Builder(context), AccuracyCheck(context.model, Purpose.HOLDOUT)
    bind = runner.CudaRunner._bind

    def idle_at_48(self, inputs):
        binding = bind(self, inputs)
        return runner.Binding(binding.inputs, binding.outputs, bool) if inputs["input_ids"].shape[1] == 48 else binding

    monkeypatch.setattr(runner.CudaRunner, "_bind", idle_at_48)
    monkeypatch.setattr(SweepCheck, "within", lambda *_: ())  # A sweep may meet that size too, but need not.
    with builder.open(builder.build(candidate(backend="tensorrt", enable_cuda_graph="1")), Use.SERVICE) as engine:
        errors = [check.check((engine.run, 1), variants_of=each).outputs[0].relative_error for each in (None, engine)]
    assert errors[0] < 1e-5 < 0.01 < errors[1]


@pytest.fixture
def gpu_decoder(tmp_path, captures):
    traps.cache_axis_plus_one(path := tmp_path / "decoder.onnx")
    dims = {"past_sequence_length": {"min": 0, "opt": 8, "max": 14}, "sequence_length": {"min": 1, "opt": 1, "max": 6}}
    builder = Builder(context := context_for(onnx.load(path), tmp_path, H100, dims=dims, state={"past_*": "present_*"}))
    built = builder.build(candidate(backend="tensorrt", enable_cuda_graph="1"))
    return context, lambda: builder.open(built, Use.SERVICE)


def test_no_length_of_a_cache_gets_a_graph_that_the_other_steps_would_lack(gpu_decoder, captures):
    context, load = gpu_decoder
    with load() as engine:
        engine.warm_up(context.model.examples(Purpose.SEARCH, ShapePoint.OPT)[0].inputs)
    assert not captures


def test_every_step_from_an_empty_cache_gives_the_logits_of_the_original(gpu_decoder):
    context, load = gpu_decoder
    cache = {name: np.zeros((1, 4, 0, 16), np.float32) for name in ("past_key", "past_value")}
    with load() as engine, engine.sequence() as steps:
        for length in range(1, 16):
            call = {"input_ids": np.array([[length]]), "attention_mask": np.ones((1, length), int)}
            expected = original(context.model.path, call | cache)
            assert_close(steps.run(call), {"logits": expected["logits"]})
            cache = {"past_key": expected["present_key"], "past_value": expected["present_value"]}


def test_a_step_copies_its_cache_once_each_way_and_leaves_other_sequences_alone(gpu_decoder, monkeypatch):
    context, load = gpu_decoder
    copies, copy = [], Stream.copy
    monkeypatch.setattr(Stream, "copy", lambda *given: copies.append(given[-1]) or copy(*given))
    caches = [{n: RNG.normal(size=(1, 4, 3, 16)).astype("f4") for n in ("past_value", "past_key")} for _ in range(2)]
    with load() as engine, engine.sequence(caches[0]) as first, engine.sequence(caches[1]) as second:
        for length in range(4, 8):
            for steps, cache in zip((first, second), caches, strict=True):
                call = {"input_ids": RNG.integers(0, 50, (1, 1)), "attention_mask": np.ones((1, length), int)}
                expected, copies[:] = original(context.model.path, call | cache), []
                assert_close(steps.run(call), {"logits": expected["logits"]})
                assert len(copies) == len(call) + len(["past", "present", "logits"])
                cache |= {"past_key": expected["present_key"], "past_value": expected["present_value"]}


@pytest.mark.parametrize("replaced", ["on the host", "from another sequence", "by its neighbour"])
def test_a_cache_that_does_not_lie_as_one_step_left_it_is_read_tensor_by_tensor(gpu_decoder, replaced):
    context, load = gpu_decoder
    own, other = ({n: RNG.normal(size=(1, 4, 3, 16)).astype("f4") for n in ("past_key", "past_value")} for _ in "ab")
    call = {"input_ids": np.array([[7]]), "attention_mask": np.ones((1, 4), int)}
    with load() as engine, engine.sequence(own) as steps, engine.sequence(other) as others:
        given, values = {
            "on the host": (other["past_value"], other["past_value"]),
            "from another sequence": (others.state["past_value"], other["past_value"]),
            "by its neighbour": (steps.state["past_key"], own["past_key"]),
        }[replaced]
        expected = original(context.model.path, call | own | {"past_value": values})
        assert_close(steps.run(call | {"past_value": given}), {"logits": expected["logits"]})


def test_resident_batches_on_several_streams_outlast_the_limit_on_bound_shapes(tmp_path, captures, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_BOUND_SHAPES", 2)
    context = tuning_context("token_ids", tmp_path, H100)
    builder, chosen = Builder(context), candidate("fp32", 4, 1, "tensorrt", enable_cuda_graph="1", batch_streams="2")
    with builder.open(builder.build(chosen)) as engine:
        for length in (9, 8, 7, 6):
            with engine.resident(call := text(4, length)) as batch:
                batch.run()
                assert_close(batch.read(), original(context.model.path, call))


def test_a_decoder_is_timed_on_the_steps_that_lead_up_to_its_usual_length(gpu_decoder, monkeypatch):
    context, load = gpu_decoder
    masks, run = [], Steps.run
    with load() as engine:
        inputs = context.model.examples(Purpose.SEARCH, ShapePoint.OPT)[0].inputs
        with workload(engine, inputs, Io.HOST).calls() as [step]:
            monkeypatch.setattr(
                Steps, "run", lambda own, call: masks.append(call["attention_mask"].size) or run(own, call)
            )
            for _ in range(11):
                step()
    assert masks == [*range(1, 10), 1, 2]
