"""Decoders whose caches stay where they are on a GPU. Here a stand-in runs them, and tests/gpu runs the same."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from benchmarks.transformer import Form, export
from enginetune.api.errors import CandidateError, InvalidInputsError
from enginetune.api.spec import TuningJobSpec
from enginetune.backends.caches import CacheGroup
from enginetune.backends.context import TuningContext
from enginetune.backends.registry import backend
from enginetune.model.decoding.batch import RunningBatch
from enginetune.model.decoding.generation import Generation, Request
from enginetune.model.examine import examine_model
from enginetune.model.generator import sizes
from enginetune.model.prepared import Purpose
from enginetune.pipelines.loop import decoder_of
from enginetune.runtime.cuda import caches, exchange, runner
from enginetune.runtime.engine import Engine
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.generations import GenerationCheck
from enginetune.tuning.measure.messages import Confirm
from enginetune.tuning.measure.variants import Use
from tests import generators, traps
from tests.builders import candidate, context_for, original
from tests.doubles import host_cuda, host_inductor
from tests.doubles.host_session import HostSession
from tests.gpu_contract import to_gpu, to_host
from tests.tensorrt_releases import H100

FIXED = {"fixed_cache": "1", "enable_cuda_graph": "1"}
FORMS = {
    "plain": Form(),
    "grouped, in a window": Form(shared=2, is_modern=True, window=9, is_masked=True),
    "stacked": Form(layout="stacked", shared=1, heads=2, is_masked=True),
    "pairs of odd heads": Form(layout="pairs", width=60, heads=3, shared=3, inner=100),
    "flat, with a source": Form(layout="flat", shared=2, is_modern=True, has_source=True),
}
RNG = np.random.default_rng(0)


def error(got, expected):
    return np.linalg.norm(np.asarray(got) - expected) / np.linalg.norm(expected)


def run_the_original_on_the_host(monkeypatch):
    monkeypatch.setattr(type(backend("onnxruntime")), "load_device", lambda _, *given: HostSession(*given))
    monkeypatch.setattr(type(backend("onnxruntime")), "version", lambda *_: "1")
    monkeypatch.setattr(exchange, "baseline_runs_on_gpu", bool)


def decoder_context(form, folder, device, **fields):
    export(form, path := folder / "decoder.onnx")
    dims = {"tokens": {"min": 1, "opt": 1, "max": 70}, "past": {"min": 0, "opt": 20, "max": 600}}
    dims |= {"source": {"min": 1, "opt": 6, "max": 30}} if form.has_source else {}
    return context_for(onnx.load(path), folder, device, dims=dims, state={"past.*": "present.*"}, **fields)


class Follower:
    """Makes each step on an engine and on the original model, and holds the two against each other."""

    def __init__(self, form, path, rows, limit):
        self.form, self.path, self.rows, self.limit, self.length = form, path, rows, limit, 0
        shapes = form.inputs(rows, 0, 0, 6)
        self.state = {n: RNG.normal(size=shape).astype("f4") for n, shape in shapes.items() if len(shape) > 2}

    def call(self, tokens):
        call = {"ids": RNG.integers(0, self.form.vocabulary, (self.rows, tokens))}
        mask = np.arange(self.length + tokens) >= 2 * np.arange(self.rows)[:, None]
        return call | ({"mask": mask.astype(int)} if self.form.is_masked else {})

    def step(self, steps, tokens=1):
        expected = original(self.path, self.state | (call := self.call(tokens)))
        assert error(steps.run(call)["logits"], expected.pop("logits")) < self.limit, self.length
        self.state = self.state | {name.replace("present", "past"): array for name, array in expected.items()}
        self.length += tokens


class FixedCacheContract:
    options = FIXED
    cases = [
        ("grouped, in a window", "fp32", 1e-4),
        ("flat, with a source", "fp16", 0.004),
        ("plain", "bf16", 0.03),
        ("pairs of odd heads", "int8-weights", 0.015),
        ("grouped, in a window", "int4-weights", 0.25),
    ]
    families = ["mistral", "gemma2", "mixtral", "t5", "whisper"]

    def pytest_generate_tests(self, metafunc):
        if "limit" in metafunc.fixturenames:
            metafunc.parametrize(("name", "precision", "limit"), self.cases)
        if "family" in metafunc.fixturenames:
            metafunc.parametrize("family", self.families)

    @contextmanager
    def opened(self, form, folder, device, precision="fp32", rows=3, **fields):
        builder = Builder(context := decoder_context(form, folder, device, **fields))
        build = builder.build(candidate(precision, rows, 1, "inductor", **self.options))
        assert (build.candidate.precision, build.candidate.options) == (precision, self.options)
        with builder.open(build, Use.SERVICE) as engine:
            yield engine, context.model

    def test_every_step_gives_the_originals_answer_from_one_graph(
        self, tmp_path, device, monkeypatch, name, precision, limit
    ):
        with self.opened(form := FORMS[name], tmp_path, device, precision) as (engine, model):
            report = AccuracyCheck(model, Purpose.HOLDOUT).check((engine.run, 3))
            assert max(output.relative_error for output in report.outputs) < limit
            for rows in (1, 3):
                follower = Follower(form, model.path, rows, limit)
                with engine.sequence(follower.state) as steps, monkeypatch.context() as patch:
                    patch.setattr(Engine, "_run", lambda *_: pytest.fail("a step went the general way"))
                    for tokens in (7, 1, *[70] * 8, 2):
                        follower.step(steps, tokens)
                    patch.setattr(runner.CudaRunner, "place", lambda *_, **__: pytest.fail("a step had no graph"))
                    for _ in range(12):
                        follower.step(steps)
                    assert max(error(steps.state[n], array) for n, array in follower.state.items()) < limit
            assert not engine.original_calls

    def test_a_state_stays_what_it_was_whatever_the_sequence_does_next(self, tmp_path, device, monkeypatch):
        monkeypatch.setattr(caches, "_RESERVED_BYTES", 8 * 1024)  # Eight tokens, so that the cache has to move.
        with (
            self.opened(form := FORMS["plain"], tmp_path, device, rows=2) as (engine, model),
            engine.sequence() as steps,
        ):
            follower = Follower(form, model.path, 1, 1e-4)
            follower.step(steps, 5)
            trunk = steps.state, follower.state, follower.length
            for _ in range(14):
                follower.step(steps)
            branch = steps.state, follower.state, follower.length
            for steps.state, follower.state, follower.length in (trunk, branch, trunk):
                follower.step(steps, 3)
                follower.step(steps)

            with pytest.raises(InvalidInputsError, match="'ids' holds 100"):
                steps.run({"ids": [[100]]})
            with pytest.raises(InvalidInputsError, match=r"past is 9 in input 'past\.0\.key' but 2 in 'past\.1\.key'"):
                steps.run({"ids": [[1]], "past.1.key": np.zeros((1, 4, 2, 16))})
            follower.step(steps)
            steps.state["past.1.value"] = follower.state["past.1.value"] = -follower.state["past.1.value"]
            follower.step(steps)
            expected = original(model.path, follower.state | (call := follower.call(1)))
            assert error(engine.run(steps.state | call)["present.1.value"], expected["present.1.value"]) < 1e-4
            assert error(steps.run(call, "present.0.key")["present.0.key"], expected["present.0.key"]) < 1e-4

            crowd = Follower(form, model.path, 5, 1e-4)
            with engine.sequence() as others:
                for tokens in (4, 1, 1):
                    crowd.step(others, tokens)

    def test_rows_that_join_and_leave_get_the_tokens_that_they_get_alone(self, tmp_path, device, monkeypatch, family):
        monkeypatch.setitem(generators.FAMILIES["mistral"][1], "vocab_size", 9000)  # Enough for a shortlist.
        generators.save_generator(family, folder := tmp_path / family, repetition_penalty=1.2)
        (scratch := tmp_path / "scratch").mkdir()
        spec = TuningJobSpec.model_validate({"model": {"uri": str(folder)}})
        model = examine_model(spec, tmp_path / "prepared", scratch)
        builder, check = Builder(TuningContext(model, spec, device, scratch)), GenerationCheck(model, Purpose.HOLDOUT)
        build = builder.build(candidate("fp32", 4, 1, "inductor", **self.options))
        assert build.candidate.options == self.options
        with builder.open(build, Use.SERVICE) as engine:
            single = AccuracyCheck(model, Purpose.HOLDOUT).check((engine.run, 4))
            monkeypatch.setattr(Engine, "_run", lambda *_: pytest.fail("a step went the general way"))
            monkeypatch.setattr(caches.Caches, "read", lambda *_: pytest.fail("a cache was copied"))
            assert check.added_to(single, engine).outputs[0].relative_error < 2e-4
            decoder = decoder_of(engine, model.decoder, check._encode if model.encoder else None)
            sources = [trace.source for trace in check._traces]
            prompts = [model.decoder.start or RNG.integers(0, 256, 3 + 4 * n).tolist() for n in range(6)]
            requests = [Request(prompt, 4 + 3 * n, sources[n % len(sources)]) for n, prompt in enumerate(prompts)]
            together, alone = ([[] for _ in requests] for _ in "ab")
            rows = (Generation(each, model.decoder, own.append) for each, own in zip(requests, together, strict=True))
            RunningBatch(decoder).finish(rows)
            monkeypatch.setattr(engine._stepper, "has_shortlist", False)
            for each, own in zip(requests, alone, strict=True):
                RunningBatch(decoder).finish([Generation(each, model.decoder, own.append)])
        assert together == alone
        assert {events[-1] for events in together} <= {"stop", "length"}

    def test_a_refit_reaches_every_step_and_leaves_it_its_graph(self, tmp_path, device, monkeypatch):
        with self.opened(form := FORMS["grouped, in a window"], tmp_path, device, refit={}) as (engine, model):
            graph = onnx.load(model.path)
            for tensor in (each for each in graph.graph.initializer if len(each.dims) == 2 and each.data_type == 1):
                changed = onnx.numpy_helper.to_array(tensor) * RNG.uniform(0.5, 1.5, tensor.dims).astype("f4")
                tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
            onnx.save(graph, trained := tmp_path / "trained.onnx")
            engine.refit(trained)
            monkeypatch.setattr(Engine, "_run", lambda *_: pytest.fail("a step went the general way"))
            for rows in (1, 3):
                follower = Follower(form, trained, rows, 1e-4)
                with engine.sequence(follower.state) as steps, monkeypatch.context() as patch:
                    follower.step(steps, 7)
                    patch.setattr(runner.CudaRunner, "place", lambda *_, **__: pytest.fail("a step had no graph"))
                    for _ in range(4):
                        follower.step(steps)


class TestOnAStandIn(FixedCacheContract):
    cases = [*((name, "fp32", 1e-4) for name in FORMS), *FixedCacheContract.cases[1:]]
    families = ["gpt2", *FixedCacheContract.families]

    @pytest.fixture
    def device(self, monkeypatch):
        host_cuda.install(monkeypatch.setattr, host_cuda.HostCuda())
        host_inductor.install(monkeypatch)
        return H100

    def test_a_step_is_not_set_against_a_call_that_moves_whole_caches(self, tmp_path, device, monkeypatch):
        monkeypatch.setattr(type(backend("inductor")), "version", lambda *_: "2.11")
        export(Form(), path := tmp_path / "decoder.onnx")
        dims = {"tokens": {"min": 1, "opt": 1, "max": 8}, "past": {"min": 0, "opt": 20, "max": 40}}
        context = context_for(onnx.load(path), tmp_path, device, dims=dims, state={"past.*": "present.*"})
        build = Builder(context).build(candidate(backend="inductor", **FIXED))
        figures = Evaluator(context).confirm(Confirm(built=build.candidate, folder=build.folder, seconds=0.1))
        assert figures.host_latency_ms
        assert figures.device_latency_ms is None

    def test_a_mask_whose_name_misleads_is_known_by_its_sizes(self, tmp_path, device):
        traps.cache_axis_plus_one(path := tmp_path / "decoder.onnx")
        dims = {
            "past_sequence_length": {"min": 0, "opt": 8, "max": 14},
            "sequence_length": {"min": 1, "opt": 1, "max": 6},
        }
        builder = Builder(
            context := context_for(onnx.load(path), tmp_path, device, dims=dims, state={"past_*": "present_*"})
        )
        build = builder.build(candidate(backend="inductor", **FIXED))
        assert build.candidate.options == FIXED
        with builder.open(build) as engine:
            report = AccuracyCheck(context.model, Purpose.HOLDOUT).check((engine.run, 1))
        assert max(output.relative_error for output in report.outputs) < 1e-4

    @pytest.mark.parametrize("change", ["Neg", "Slice"])
    def test_a_graph_that_does_more_to_a_cache_than_append_keeps_its_tensors(self, tmp_path, device, change):
        export(Form(), path := tmp_path / "decoder.onnx")
        graph = onnx.load(path)
        for node in graph.graph.node:
            for names in (node.input, node.output):
                names[:] = ["whole" if name == "present.1.key" else name for name in names]
        bounds = {"from": [-30], "to": [1000], "axes": [2]} if change == "Slice" else {}
        graph.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(n), name) for name, n in bounds.items())
        graph.graph.node.append(onnx.helper.make_node(change, ["whole", *bounds], ["present.1.key"]))
        dims = {"tokens": {"min": 1, "opt": 1, "max": 4}, "past": {"min": 0, "opt": 20, "max": 60}}
        builder = Builder(context_for(graph, tmp_path, device, dims=dims, state={"past.*": "present.*"}))
        assert builder.rewrite(candidate(backend="inductor", **FIXED)).ineffective == ("fixed_cache",)

    def test_an_integer_that_only_some_lengths_change_is_worked_out_in_every_step(self, tmp_path, device):
        export(form := Form(), path := tmp_path / "decoder.onnx")
        graph = onnx.load(path)
        for node in graph.graph.node:
            node.output[:] = ["plain" if name == "logits" else name for name in node.output]
        arrays = {"two": 2, "period": 16, "last": 15, "shifts": RNG.normal(size=(2, form.vocabulary)).astype("f4")}
        graph.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(a), n) for n, a in arrays.items())
        nodes = """
            sizes = Shape("past.0.key") length = Gather(sizes, two) place = Mod(length, period)
            ends = Equal(place, last) index = Cast<to=7>(ends) shift = Gather(shifts, index)
            logits = Add(plain, shift)"""
        graph.graph.node.extend(onnx.parser.parse_graph(f"g () => () {{{nodes}}}").node)
        dims = {"tokens": {"min": 1, "opt": 1, "max": 8}, "past": {"min": 0, "opt": 20, "max": 200}}
        builder = Builder(context := context_for(graph, tmp_path, device, dims=dims, state={"past.*": "present.*"}))
        build = builder.build(candidate(backend="inductor", **FIXED))
        follower = Follower(form, context.model.path, 1, 1e-4)
        assert build.candidate.options == FIXED
        with builder.open(build, Use.SERVICE) as engine, engine.sequence() as steps:
            for _ in range(18):
                follower.step(steps)

    def test_layers_share_their_position_bias_and_rows_shed_the_padding_of_a_call_to_the_original(
        self, tmp_path, device, monkeypatch
    ):
        generators.save_generator("bloom", folder := tmp_path / "bloom", suppress_tokens=[generators.END])
        (scratch := tmp_path / "scratch").mkdir()
        monkeypatch.setattr(sizes, "_LONGEST_TUNED", 32)
        spec = TuningJobSpec.model_validate({"model": {"uri": str(folder)}})
        model = examine_model(spec, tmp_path / "prepared", scratch)
        run_the_original_on_the_host(monkeypatch)
        builder = Builder(TuningContext(model, spec, device, scratch))
        with builder.open(builder.build(candidate("fp32", 4, 1, "inductor", **FIXED)), Use.SERVICE) as engine:
            assert len(engine._lanes[0]._plan.biases) == 1
            shapes = [(30, 6), *((3 + n % 5, 8 + n % 4) for n in range(12))]
            requests = [Request(RNG.integers(0, 256, length).tolist(), new) for length, new in shapes]
            together, alone = ([[] for _ in requests] for _ in "ab")
            batch = RunningBatch(decoder := decoder_of(engine, model.decoder, None))
            for each, own, other in zip(requests, together, alone, strict=True):
                RunningBatch(decoder).finish([Generation(each, model.decoder, other.append)])
                batch.add(Generation(each, model.decoder, own.append))
            before = engine.original_calls
            for _ in range(7):
                batch.step()
            assert engine.original_calls > before
            monkeypatch.setattr(caches.Caches, "read", lambda *_: pytest.fail("a cache was copied"))
            batch.finish([])
        assert together == alone

    @pytest.mark.parametrize(
        ("kind", "weights", "refused"),
        [("gpt2", "*", None), ("gemma2", "*", None), ("bloom", "*", "has the host compute")],
    )
    def test_a_checkpoint_takes_new_weights_unless_the_host_needs_them(self, tmp_path, device, kind, weights, refused):
        generators.save_generator(kind, folder := tmp_path / kind)
        (scratch := tmp_path / "scratch").mkdir()
        spec = TuningJobSpec.model_validate({"model": {"uri": str(folder)}, "refit": {"weights": [weights]}})
        builder = Builder(TuningContext(examine_model(spec, tmp_path / "prepared", scratch), spec, device, scratch))
        with pytest.raises(CandidateError, match=refused) if refused else nullcontext():
            build = builder.build(candidate("fp16", 2, 1, "inductor", **FIXED))
            assert build.candidate.options == FIXED
            with builder.open(build) as engine:
                report, _ = builder.refit.prove(engine, Purpose.HOLDOUT, lambda check: check.check((engine.run, 2)))
            assert 0 < report.outputs[0].relative_error < 0.01

    def test_a_block_that_grows_uses_all_the_memory_that_it_takes(self, device, monkeypatch):
        monkeypatch.setattr(caches, "_RESERVED_BYTES", 1 << 16)
        layout = caches.Layout(CacheGroup(slots=[], width=56), None, np.dtype("f4"), {}, 5000)
        assert [layout.block(count).capacity for count in (1, 292, 293, 586)] == [292, 292, 585, 1170]

    def test_an_old_merged_decoder_has_the_original_read_its_prompt_and_then_takes_usual_steps(
        self, tmp_path, device, monkeypatch
    ):
        graph = onnx.load(hf_hub_download("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"))
        heard = {"encoder_hidden_states": RNG.normal(size=(1, 1500, 384)).astype("f4")}
        prompt = {"input_ids": [[50258, 50259, 50359, 50363]], "use_cache_branch": [False]}
        [branches] = [node for node in graph.graph.node if node.op_type == "If"]
        kept = [number for number, output in enumerate(graph.graph.output) if "attentions" not in output.name]
        for outputs in (graph.graph.output, branches.output, *(each.g.output for each in branches.attribute)):
            del outputs[len(kept) :]
        dims = {
            "decoder_sequence_length": {"min": 1, "opt": 1, "max": 4},
            "past_decoder_sequence_length": {"min": 0, "opt": 10, "max": 24},
            "encoder_sequence_length / 2": 1500,
            "encoder_sequence_length_out": 1500,
        }
        fields = {"dims": dims, "values": {"use_cache_branch": True}, "state": {"past_key_values.*": "present.*"}}
        builder = Builder(context_for(graph, tmp_path, device, **fields))
        run_the_original_on_the_host(monkeypatch)

        def scores(engine):
            with engine.sequence(heard) as steps:
                found = [steps.run(prompt)["logits"][:, -1:]]
                with monkeypatch.context() as patch:
                    if engine._stepper:
                        patch.setattr(Engine, "_run", lambda *_: pytest.fail("a step went the general way"))
                    return np.array(found + [steps.run({"input_ids": [[300 * n]]})["logits"] for n in range(6)])

        fixed, plain = (
            builder.open(builder.build(each)) for each in (candidate(backend="inductor", **FIXED), candidate())
        )
        assert error(scores(fixed), scores(plain)) < 1e-4
        assert fixed._stepper
        assert fixed.original_calls == 1

    def test_a_resident_batch_takes_and_gives_whole_caches(self, tmp_path, device):
        with self.opened(form := FORMS["plain"], tmp_path, device) as (engine, model):
            call = {name: RNG.normal(size=shape).astype("f4") for name, shape in form.inputs(2, 1, 9, 0).items()}
            with engine.resident(call := call | {"ids": np.array([[3], [4]])}) as batch:
                batch.run()
                answer = batch.read()
            assert max(error(answer[name], array) for name, array in original(model.path, call).items()) < 1e-4

    def test_steps_take_and_give_tensors_on_the_gpu_without_a_copy_of_the_cache(self, tmp_path, device, monkeypatch):
        form = FORMS["grouped, in a window"]
        with self.opened(form, tmp_path, device) as (engine, model), engine.sequence() as steps:
            monkeypatch.setattr(Engine, "_run", lambda *_: pytest.fail("a step went the general way"))
            follower = Follower(form, model.path, 2, 1e-4)
            for tokens in (40, 1, 1):
                follower.step(SimpleNamespace(run=lambda call: to_host(steps.run(to_gpu(call)))), tokens)
