"""Tiny checkpoints that generate and transcribe: tuned, loaded and served, and held against transformers."""

import io
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openai
import pytest
import soundfile
import torch
import transformers

import enginetune
from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.errors import InvalidEngineError, InvalidInputsError, InvalidModelError
from enginetune.api.spec import DeviceKind, TuningJobSpec
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.catalog.ownership import job_folders
from enginetune.device.discover import describe
from enginetune.model.decoding import tensors
from enginetune.model.decoding.batch import RunningBatch
from enginetune.model.decoding.generation import Generation
from enginetune.model.examine import examine_model
from enginetune.model.prepared import Purpose
from enginetune.pipelines.decoding import Options
from enginetune.store.objects import Store
from enginetune.tuning.measure import messages
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.generations import GenerationCheck
from enginetune.tuning.measure.supervisor import Supervisor
from tests.builders import candidate, eventually
from tests.engines import enginetune as command
from tests.generators import FAMILIES, save_generator
from tests.serving import serving

PROMPTS = ["a", "Once upon a time", "Grüße 🙂 " * 5, "The plot is long. " * 4]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "{{ 1 + 1 }} is?"}]
FIXED_CACHE = {"exact": True, "options": {"onnxruntime": {"fixed_cache": ["1"]}}}
BRIEF = {
    "target": "cpu",
    "backends": "onnxruntime",
    "precisions": "fp32",
    "trials": 2,
    "time": "60s",
    "progress": False,
}


@dataclass(frozen=True)
class Tuned:
    model: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerFast
    output: Path
    uri: str

    def greedy(self, prompt, most=24):
        encode = self.tokenizer if isinstance(prompt, str) else self.tokenizer.apply_chat_template
        ids = encode(prompt, return_tensors="pt", **{} if isinstance(prompt, str) else {"add_generation_prompt": True})[
            "input_ids"
        ]
        tokens = self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most)[0]
        return self.tokenizer.decode(tokens[0 if self.model.config.is_encoder_decoder else ids.shape[1] :], True)


def tuned(family, folder, generation=(), **settings):
    model, tokenizer = save_generator(family, folder / family, **dict(generation))
    status = enginetune.tune(str(folder / family), output=folder / "out", **BRIEF | settings)
    return Tuned(model, tokenizer, folder / "out", status.best.uri)


def client_of(server):
    web = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.web.base_url}/v1", api_key="none", http_client=web, max_retries=0)


def prepared(folder, **fields):
    (scratch := folder.with_name("scratch")).mkdir()
    spec = TuningJobSpec.model_validate({"model": {"uri": str(folder)}} | fields)
    model = examine_model(spec, folder.with_name("prepared"), scratch)
    return model, Builder(TuningContext(model, spec, describe(DeviceKind.CPU), scratch))


def test_a_decoder_generates_streams_chats_and_is_served(tmp_path, monkeypatch):
    """One test, since tuning is most of its time."""
    rules = {"repetition_penalty": 1.3, "suppress_tokens": list(range(256, 262))}
    llama = tuned("llama", tmp_path, rules, samples=PROMPTS, batch_sizes=[3], **FIXED_CACHE)
    expected = [llama.greedy(prompt) for prompt in (*PROMPTS, CHAT)]
    with enginetune.load(llama.uri) as engine:
        assert (engine.record.format_version, engine.record.accuracy.task.metric) == (2, "agreement")
        check_in_python(engine, llama, expected)
        check_the_running_batch(engine)
        check_rows_that_outgrow_their_room(engine, monkeypatch)
    with serving(llama.uri) as server, client_of(server) as client:
        check_the_server(server, client, expected)
    assert "has no decoding loop" in command("export", "triton", llama.uri, tmp_path / "triton").err


def check_in_python(engine, llama, expected):
    assert engine.generate([*PROMPTS, CHAT], 24) == expected
    assert engine.generate(CHAT, 24) == "".join(engine.stream(CHAT, 24)) == expected[-1]
    assert engine.generate("x" * 300, None) == llama.greedy("x" * 300, 21)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda prompt: engine.generate(prompt, 24), PROMPTS * 2)) == expected[:4] * 2
    stop = next(letter for letter in expected[1][5:] if letter.isascii())
    assert engine.generate(PROMPTS[1], 24, stop=stop) == expected[1].partition(stop)[0]
    drawn = engine.generate(PROMPTS, 24, temperature=1.5, seed=7)
    assert drawn[2] == engine.generate(PROMPTS[2], 24, temperature=1.5, seed=7) != expected[2]
    assert engine.generate(PROMPTS, 24, temperature=0) == engine.generate(PROMPTS, 24, top_k=1) == expected[:4]
    for arguments, message in (
        ({"prompts": ["a", "x" * 321]}, "Prompt 1 has 321 tokens, and this model takes 320"),
        ({"prompts": "x" * 10**7}, "has over 320 tokens"),
        ({"prompts": [{"role": "tool", "content": ""}]}, "refuses these messages: It has no tools"),
        ({"prompts": [3]}, "neither a string nor a list of messages"),
        ({"prompts": "a", "top_p": 2}, "top_p is 2"),
        ({"prompts": "a", "max_new_tokens": 0}, "max_new_tokens is 0"),
    ):
        with pytest.raises(InvalidInputsError, match=message):
            engine.generate(**arguments)
    with pytest.raises(InvalidInputsError, match=r"is for generation\. Call generate"):
        engine.transcribe(np.zeros(9))


def check_the_running_batch(engine):
    """A row that comes late joins those that run, unless their caches would take too much memory."""
    for most_bytes, order in ((10**6, ["short", "long"]), (10**4, ["long", "short"])):
        batch, ended = RunningBatch(engine.loop._decoder, most_bytes), []
        for name, most in (("long", 40), ("short", 5)):
            request, _ = engine.pipeline.request(name, Options(most))
            batch.add(
                Generation(
                    request, engine.pipeline.settings, lambda e, n=name, to=ended: e == "length" and to.append(n)
                )
            )
            batch.step()
        batch.finish([])
        assert ended == order


def check_rows_that_outgrow_their_room(engine, monkeypatch):
    """Rows start together although their longest caches would not fit, and later make way without another text."""
    monkeypatch.setattr("enginetune.model.decoding.batch._HEADROOM", 8)
    decoder, sizes = engine.loop._decoder, []
    step_inputs, token_bytes = tensors.step_inputs, tensors.bytes_per_token(decoder.inputs, tensors.PAST)

    def noting(tokens, lengths, **others):
        sizes.append((len(tokens), max(lengths) + len(tokens[0])))
        return step_inputs(tokens, lengths, **others)

    def answers(most_tokens):
        events, sizes[:] = ([], [], []), []
        requests = (engine.pipeline.request(prompt, Options(60, seed=1))[0] for prompt in ("a", "Once", "The end"))
        rows = (Generation(r, engine.pipeline.settings, own.append) for r, own in zip(requests, events, strict=True))
        RunningBatch(decoder, most_tokens * token_bytes).finish(rows)
        return events

    monkeypatch.setattr(tensors, "step_inputs", noting)
    assert answers(1000) == answers(90)
    assert {rows for rows, _ in sizes} == {1, 2, 3}
    assert max(rows * length for rows, length in sizes) <= 90


def check_the_server(server, client, expected):
    answer = client.completions.create(model="llama", prompt=PROMPTS, max_tokens=24)
    assert [(choice.text, choice.finish_reason) for choice in answer.choices] == [
        (text, "length") for text in expected[:4]
    ]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len("".join(PROMPTS).encode()), 96)
    chat = {
        "model": "llama",
        "messages": [CHAT[0], {"role": "user", "content": [{"type": "text", "text": CHAT[1]["content"]}]}],
    }
    assert client.chat.completions.create(**chat, max_completion_tokens=24).choices[0].message.content == expected[-1]
    with client.chat.completions.stream(**chat, max_tokens=24, stream_options={"include_usage": True}) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
    assert ("".join(pieces), len(pieces) > 5) == (expected[-1], True)
    assert stream.current_completion_snapshot.usage.completion_tokens == 24

    def complete(prompt, **others):
        try:
            chunks = client.completions.create(model="llama", prompt=prompt, stream=True, **{"max_tokens": 24} | others)
            return "".join(chunk.choices[0].text for chunk in chunks)
        except openai.BadRequestError as error:
            return error.body["message"]

    with ThreadPoolExecutor(10) as threads:
        refusal = "The prompt has 400 tokens, and this model takes 320. Shorten it."
        assert list(threads.map(complete, [*PROMPTS, "x" * 400] * 2)) == [*expected[:4], refusal] * 2
    assert complete("a", n=2).startswith("n: this server does not offer that")
    assert "/v1/completions" in server.web.post("/v1/embeddings", json={"input": "a"}).text

    runner, many = server.child("runner"), {"model": "llama", "prompt": ["a"] * 2000, "max_tokens": 300, "stream": True}
    with client.completions.create(**many) as abandoned:
        next(abandoned)
    eventually(lambda: server.metric("requests_total", outcome="cancelled"))
    with client.completions.create(**many) as chunks:
        next(chunks)
        runner.send_signal(signal.SIGKILL)
        with pytest.raises(openai.APIError, match="Send it again"):
            list(chunks)
    assert complete(PROMPTS[1]) == expected[1]


def sound(seconds, seed):
    draw, times = np.random.default_rng(seed), np.arange(int(16000 * seconds)) / 16000
    return sum(np.sin(draw.uniform(500, 20000) * times) * np.sin(draw.uniform(1, 9) * times) for _ in range(5)) / 8


def test_whisper_transcribes_with_both_engines_as_one_and_is_served(tmp_path):
    (samples := tmp_path / "speech").mkdir()
    for number in range(4):
        soundfile.write(samples / f"{number}.{'flac' if number % 2 else 'WAV'}", sound(2, number), 16000)
        (samples / f"{number}.txt").write_text("Some words.\r\n", "utf-16")
    whisper = tuned("whisper", tmp_path, samples=str(samples), metric="wer")
    extractor, long = transformers.WhisperFeatureExtractor(chunk_length=3), sound(11, 9)

    def theirs(parts, **others):
        features = extractor(parts, sampling_rate=16000, return_tensors="pt")["input_features"]
        return "".join(whisper.tokenizer.batch_decode(whisper.model.generate(features, **others), True)).strip()

    with enginetune.load(whisper.uri) as engine:
        task, file = engine.record.accuracy.task, samples / "1.flac"
        assert (task.metric, task.samples, task.drop) == ("wer", 2, 0)
        assert task.original >= 1
        parts = list(engine.pipeline.audio.parts(long, "It"))
        expected = [theirs(soundfile.read(file)[0]), theirs(parts), ""]
        assert len(parts) > 3
        assert engine.transcribe([file, long, np.zeros(100)]) == expected
        by_language = [engine.transcribe(str(file), language=code) for code in ("en", "de")]
        assert by_language == [theirs(soundfile.read(file)[0], language=code) for code in ("en", "de")]
        assert len(set(by_language)) == 2
        with pytest.raises(InvalidInputsError, match="knows no language of the code 'xx'"):
            engine.transcribe(file, language="xx")
    soundfile.write(content := io.BytesIO(), long, 16000, "FLOAT", format="WAV")
    with serving(whisper.uri) as server, client_of(server) as client:
        assert client.audio.transcriptions.create(model="whisper", file=content.getvalue()).text == expected[1]
        with pytest.raises(openai.BadRequestError, match="The recording cannot be read"):
            client.audio.transcriptions.create(model="whisper", file=b"no sound")
        assert "is no whole form" in server.web.post("/v1/audio/transcriptions", json={}).text
        text = client.audio.transcriptions.create(model="whisper", file=file, language="de", response_format="text")
        assert text == f"{by_language[1]}\n"

    shapes = json.loads(command("compare", whisper.uri, whisper.uri, "--json", "--time", "1s").out)["shapes"]
    assert [each["shape"] for each in shapes if "opt" in each["shape"]] == ["opt", "encoder opt"]
    store = Store(str(whisper.output))
    assert {file.key for files in job_folders(store, None).values() for file in files} == store.sizes("jobs").keys()
    (Path(whisper.uri.removeprefix("file://")) / "encoder/model.onnx").write_bytes(b"")
    with pytest.raises(InvalidEngineError, match=r"encoder/model\.onnx in .* does not have the digest"):
        enginetune.load(whisper.uri)


def test_a_model_with_an_encoder_of_texts_generates_in_one_batch_as_transformers_does_alone(tmp_path):
    t5 = tuned("t5", tmp_path, dims={"past": (0, 20, 60), "source": (1, 20, 80)}, **FIXED_CACHE)
    with enginetune.load(t5.uri) as engine:
        assert engine.generate(PROMPTS, 24) == list(map(t5.greedy, PROMPTS))
        with pytest.raises(InvalidInputsError, match="has 91 tokens, and this model takes 80"):
            engine.generate("x" * 90)


def test_a_fixed_cache_keeps_a_window_and_every_earlier_state_and_the_check_sees_a_fault_in_a_long_cache(tmp_path):
    save_generator("mistral", tmp_path / "mistral")
    model, builder = prepared(tmp_path / "mistral")
    checks = AccuracyCheck(model, Purpose.HOLDOUT), GenerationCheck(model, Purpose.HOLDOUT)

    def opened(precision, **options):
        build = builder.build(Candidate(backend="onnxruntime", precision=precision, batch_size=4, options=options))
        assert (build.candidate.precision, build.candidate.options) == (precision, options)
        return builder.open(build)

    def report(engine):
        return checks[1].added_to(checks[0].check((engine.run, 4)), engine)

    plain, fixed = opened("fp32"), opened("fp32", fixed_cache="1", fuse_transformer="1")
    assert report(fixed).outputs[0].relative_error < 1e-4
    eight, four = (report(opened(f"int{bits}-weights", fixed_cache="1")) for bits in (8, 4))
    assert 1 > eight.task.value > 0.9 > four.task.value > 0.3

    def call(start, stop, seed):
        ids, mask = np.random.default_rng(seed).integers(0, 256, (3, stop - start)), np.arange(stop) >= [[0], [2], [4]]
        return {"input_ids": ids, "attention_mask": mask, "position_ids": np.tile(np.arange(start, stop), (3, 1))}

    def branching(engine):
        with engine.sequence() as steps:
            steps.run(call(0, 20, 0))
            trunk, _ = steps.state, steps.run(call(20, 25, 1))
            branch, steps.state = steps.state, trunk
            other = steps.run(call(20, 21, 2))["logits"]
            steps.state = branch
            last = engine.run(steps.state | call(25, 26, 3))
            last["present.0.key"][:] = 0
            return np.array([other, last["logits"], steps.run(call(25, 270, 3))["logits"]])

    np.testing.assert_allclose(branching(fixed), branching(plain), atol=1e-3)

    step = fixed._step

    def forgetting(inputs, outputs, state, kept):
        is_long = state["past.0.key"].shape[2] > 300
        return step(inputs, outputs, {name: array * (not is_long) for name, array in state.items()}, kept)

    fixed._step = forgetting
    assert "far above its usual" in report(fixed).worst(AccuracyLimits())[1]


def test_rows_share_a_step_only_at_equal_lengths_where_padding_would_move_their_positions(tmp_path):
    save_generator("bart", tmp_path / "bart", num_beams=4)
    model, _ = prepared(tmp_path / "bart")
    assert not model.decoder.joins
    assert "without the checkpoint's num_beams" in " ".join(model.info.notes)


def test_a_checkpoint_without_a_tokenizer_keeps_its_tensors_unless_generation_is_asked_for(tmp_path):
    for name in ("asked", "unasked"):
        save_generator("gpt2", tmp_path / name / "gpt2")
        for file in (tmp_path / name / "gpt2").glob("tokenizer*"):
            file.unlink()
    with pytest.raises(InvalidModelError, match=r"has no tokenizer\.json.*to none"):
        prepared(folder := tmp_path / "asked/gpt2", model={"uri": str(folder), "pipeline": "generation"})
    model, _ = prepared(tmp_path / "unasked/gpt2", inputs={"dims": {"sequence_length": 8}})
    assert (model.pipeline, model.calls.rules.state) == (None, {})
    assert "The engine takes tensors only" in " ".join(model.info.notes)


@pytest.mark.parametrize("family", ["gemma2", "neo"])
def test_capped_scores_and_a_mask_that_is_sliced_from_a_table_get_a_fixed_cache(tmp_path, family):
    save_generator(family, tmp_path / family)
    model, builder = prepared(tmp_path / family)
    build = builder.build(
        Candidate(backend="onnxruntime", precision="fp32", batch_size=4, options={"fixed_cache": "1"})
    )
    assert build.candidate.options == {"fixed_cache": "1"}
    assert error_of_generations(model, builder, build) < 2e-4


@pytest.mark.parametrize(("family", "is_routed"), [("mixtral", True), ("oss", False)])
def test_a_mixture_of_experts_is_exported_and_routed_unless_it_has_a_gate_of_its_own(tmp_path, family, is_routed):
    save_generator(family, tmp_path / family)
    model, builder = prepared(tmp_path / family)
    options = {"route_experts": "1", "fixed_cache": "1"}
    build = builder.build(Candidate(backend="onnxruntime", precision="fp32", batch_size=4, options=options))
    assert ("route_experts" in build.candidate.options) == is_routed
    assert error_of_generations(model, builder, build) < 2e-4


def test_the_memory_of_an_engine_includes_the_experts_that_its_samples_did_not_choose(tmp_path, monkeypatch):
    name, config = FAMILIES["mixtral"]
    monkeypatch.setitem(FAMILIES, "mixtral", (name, config | {"num_local_experts": 64, "intermediate_size": 1024}))
    save_generator("mixtral", tmp_path / "mixtral")
    model, builder = prepared(tmp_path / "mixtral", inputs={"dims": {"past": {"min": 0, "opt": 4, "max": 20}}})
    with Supervisor(builder._context) as child:
        request = messages.Evaluate(candidate=candidate(route_experts="1"), seconds=0.1)
        assert child.ask(request, messages.Evaluation, 300).memory_bytes > 0.99 * model.info.facts.weight_bytes


@pytest.mark.parametrize(("family", "longest"), [("phi3", 60), ("dynamic", 320)])
def test_rotary_positions_that_change_with_the_length_are_served_as_long_as_they_stay(tmp_path, family, longest):
    model = tuned(family, tmp_path, trials=1)
    with enginetune.load(model.uri) as engine:
        prompts = ["a", "x" * (longest - 9)]
        assert engine.generate(prompts, 24) == [model.greedy(prompts[0]), model.greedy(prompts[1], 10)]
        with pytest.raises(InvalidInputsError, match=f"has {longest + 1} tokens, and this model takes {longest}"):
            engine.generate("x" * (longest + 1))


def test_a_decoder_with_recurrent_layers_is_refused_with_that_reason(tmp_path):
    save_generator("lfm2", folder := tmp_path / "lfm2")
    with pytest.raises(InvalidModelError, match=r"has conv layers, which keep a recurrent state.* to none"):
        prepared(folder, model={"uri": str(folder), "pipeline": "generation"})


def test_inductor_compiles_a_refittable_decoder_for_every_length(tmp_path):
    save_generator("gpt2", tmp_path / "gpt2")
    model, builder = prepared(tmp_path / "gpt2", refit={"weights": ["*.c_attn.weight"]})
    build = builder.build(Candidate(backend="inductor", precision="fp32", batch_size=1))
    assert error_of_generations(model, builder, build) < 2e-4


def error_of_generations(model, builder, build):
    with builder.open(build) as engine:
        single = AccuracyCheck(model, Purpose.HOLDOUT).check((engine.run, engine.batch_size))
        [logits, *_] = GenerationCheck(model, Purpose.HOLDOUT).added_to(single, engine).outputs
        assert (engine.original_calls, logits.problem) == (0, None)
    return logits.relative_error
