"""A checkpoint decides its pipeline, whose answers are those of transformers on each text or image alone."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

import enginetune
from enginetune.api.errors import InvalidModelError
from enginetune.api.signature import TensorSpec
from enginetune.model.encoding.images import ImageEncoder
from enginetune.model.loading.fetch import as_onnx, fetch_model
from enginetune.model.pipeline.head import POOLINGS, HeadBuilder, Normalize, Pooling
from enginetune.model.pipeline.image_settings import image_settings
from enginetune.model.prepared import Purpose
from enginetune.model.sample_formats.preprocessor import Preprocessor
from enginetune.model.sources import open_source
from enginetune.pipelines.pipeline import open_pipeline
from enginetune.tuning.prepare import prepare as prepare_stage
from enginetune.tuning.prepared_store import fetch_prepared, prepared_identity
from enginetune.tuning.run import Run
from tests import checkpoints
from tests.builders import job
from tests.engines import enginetune as command
from tests.pipelines import tiny_model
from tests.preparing import Preparer

BRIEF = {"target": "cpu", "backends": "onnxruntime", "trials": 1, "time": "5s", "progress": False}
TEXTS = ["", "Good", "a very GOOD film , not bad", "the plot " * 40]
OWN = "sentence_transformers.models."


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            safetensors.torch.save_file(content, folder / name)
        else:
            (folder / name).write_text(json.dumps(content))
    return folder


def modules(*names):
    kinds = [name if "." in name else OWN + name for name in ("Transformer", *names)]
    return [{"path": f"{n}_{kind.rpartition('.')[2]}" if n else "", "type": kind} for n, kind in enumerate(kinds)]


def pooled(states, mode, skipped=0):
    """Pools the tokens of one text, which has no padding."""
    kept, places = states[skipped:], torch.arange(1, len(states) + 1.0)[skipped:, None]
    return {
        "cls": kept[0],
        "max": kept.amax(0),
        "mean": kept.mean(0),
        "mean_sqrt_len_tokens": kept.sum(0) / len(kept) ** 0.5,
        "weightedmean": (kept * places).sum(0) / places.sum(),
        "lasttoken": kept[-1],
    }[mode]


def answers(prepared, items, **prompt):
    pipeline, session = open_pipeline(prepared.folder), onnxruntime.InferenceSession(prepared.path)
    calls = [items] if not pipeline.rows else [[item] for item in items]
    outputs = (session.run([pipeline.output], pipeline.encode(call, **prompt).inputs)[0] for call in calls)
    return np.concatenate([pipeline.answers({pipeline.output: output}) for output in outputs])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """A checkpoint that brings its ONNX file, which has a pooler_output too."""
    folder = checkpoints.text_classifier(tmp_path_factory.mktemp("bert") / "bert")
    transformers.BertModel.from_pretrained(folder).save_pretrained(folder)
    write(folder, {"tokenizer_config.json": {"do_lower_case": False, "padding_side": "left"}})
    scratch = tmp_path_factory.mktemp("scratch")
    file = as_onnx(fetch_model(open_source(str(folder), "MODEL", scratch), None), scratch, {})
    shutil.copytree(file.local.parent, folder / "onnx")
    return folder


@pytest.fixture
def checkpoint(bert, tmp_path):
    files = {"modules.json": modules("Pooling", "Normalize"), "1_Pooling/config.json": {"pooling_mode": "mean"}}
    return write(shutil.copytree(bert, tmp_path / "embedder"), files)


def states_of(folder, texts, longest=32):
    tokenize, model = (kind.from_pretrained(folder) for kind in (transformers.AutoTokenizer, transformers.AutoModel))
    calls = (tokenize(text, truncation=True, max_length=longest, return_tensors="pt") for text in texts)
    return [model(**call).last_hidden_state[0].detach() for call in calls]


def normalised_means(folder, texts):
    return torch.nn.functional.normalize(torch.stack([states.mean(0) for states in states_of(folder, texts)]))


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("mode", POOLINGS)
def test_pooling_ignores_padding_on_either_side_and_the_prompt(mode, opset):
    builder = HeadBuilder(TensorSpec(name="states", dtype="float32", shape=["rows", "length", 4]), 4, opset)
    builder.pool_tokens(Pooling([mode], False), TensorSpec(name="mask", dtype="int32", shape=["rows", "length"]))
    builder.add(Normalize())
    states = torch.randn(4, 6, 4, generator=torch.Generator().manual_seed(0))
    mask = np.array([[1] * 6, [1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [0] * 6], np.int32)
    call = {"states": states.numpy(), "mask": mask, "prompt_tokens": np.array([0, 2, 1, 0])}
    [got] = onnxruntime.InferenceSession(builder.model("out").SerializeToString()).run(None, call)
    rows = [pooled(states[0], mode), pooled(states[1, :4], mode, 2), pooled(states[2, 2:], mode, 1), torch.zeros(4)]
    np.testing.assert_allclose(got, torch.nn.functional.normalize(torch.stack(rows)), atol=1e-6)


def test_the_checkpoint_decides_pooling_layers_prompts_case_and_length(checkpoint, tmp_path):
    torch.manual_seed(1)
    dense, norm = torch.nn.Linear(64, 12), torch.nn.LayerNorm(12)
    torch.nn.init.normal_(norm.weight)
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True, "include_prompt": False}
    prompts = {"prompts": {"query": "the film ; ", "plain": ""}, "default_prompt_name": "query", "truncate_dim": 10}
    files = {
        "modules.json": modules("Pooling", "Dense", "Dropout", "LayerNorm", "Normalize"),
        "1_Pooling/config.json": flags,
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.GELU"},
        "2_Dense/model.safetensors": dense.state_dict(prefix="linear."),
        "4_LayerNorm/model.safetensors": norm.state_dict(prefix="norm."),
        "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
        "config_sentence_transformers.json": prompts,
    }
    prepared = Preparer(tmp_path)(str(write(checkpoint, files)))
    assert [spec.form for spec in prepared.info.signature.outputs] == ["float32[batch_size, 10]"]
    assert (prepared.pipeline.texts.padding_side, list(prepared.calls.rules.padding)) == ("right", ["sequence_length"])
    for name, prompt, skipped in ((None, "the film ; ", 4), ("plain", "", 0)):
        every = states_of(checkpoint, [prompt + text.lower() for text in TEXTS], longest=20)
        vectors = torch.stack([torch.cat([pooled(each, mode, skipped) for mode in ("max", "mean")]) for each in every])
        expected = torch.nn.functional.normalize(norm(torch.nn.functional.gelu(dense(vectors))))[:, :10]
        np.testing.assert_allclose(answers(prepared, TEXTS, prompt_name=name), expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"modules.json": modules("Pooling", "CNN")}, r"the module sentence_transformers\.models\.CNN"),
        ({"modules.json": modules("Pooling", "pylate.models.Dense")}, r"the module pylate\.models\.Dense"),
        ({"modules.json": modules()}, "not one Pooling"),
        ({"1_Pooling/config.json": {"pooling_mode": "median"}}, "the pooling mode median"),
        ({"sentence_bert_config.json": {"processing_kwargs": {"text": {}}}}, "the setting processing_kwargs"),
        ({"modules.json": modules("Pooling", "Dense"), "2_Dense/config.json": {}}, "2_Dense has no model.safetensors"),
        ({"modules.json": [*modules(), {"path": "../other", "type": OWN + "Pooling"}]}, "outside the checkpoint"),
        ({"modules.json": {"cut": "off"}}, "damaged or incomplete"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(checkpoint, tmp_path, files, words):
    with pytest.raises(InvalidModelError, match=rf"{words}.* set spec\.model\.pipeline to none"):
        Preparer(tmp_path)(str(write(checkpoint, files)))


def test_an_onnx_file_gets_a_pipeline_only_when_asked_and_none_gives_the_tensors(bert, checkpoint, tmp_path):
    prepare, dims = Preparer(tmp_path), {"sequence_length": {"min": 4, "opt": 8, "max": 32}}
    for prepared in (
        prepare(str(checkpoint / "onnx/model.onnx"), dims=dims),
        prepare(str(checkpoint), dims=dims, pipeline="none"),
    ):
        assert [spec.name for spec in prepared.info.signature.outputs] == ["last_hidden_state", "pooler_output"]
        assert prepared.pipeline is None
    asked = prepare(str(bert / "onnx/model.onnx"), dims=dims, pipeline="embedding")
    assert "No modules.json says how to pool" in " ".join(asked.info.notes)
    assert "Tanh" not in asked.info.facts.operators
    np.testing.assert_allclose(answers(asked, TEXTS), normalised_means(bert, TEXTS), atol=1e-5)
    with pytest.raises(InvalidModelError, match="needs a head"):
        prepare(str(bert / "onnx/model.onnx"), pipeline="reranking", dims=dims)


def test_a_pipeline_outlasts_a_resume_an_import_and_a_refit_and_a_new_prompt_is_a_new_job(checkpoint, tmp_path):
    settings = BRIEF | {"output": tmp_path / "out", "samples": checkpoints.TEXTS, "refit": "*", "metric": "cosine"}
    first = enginetune.tune(checkpoint, **settings).best
    assert (first.pipeline, first.accuracy.task.output) == ("embedding", "embeddings")
    assert enginetune.tune(checkpoint, **settings).best.digest == first.digest
    assert command("catalog", "import", first.uri, "--store", tmp_path / "other").status == 0
    with enginetune.Catalog(tmp_path / "other").load("embedder") as engine:
        np.testing.assert_allclose(engine.embed(TEXTS), expected := normalised_means(checkpoint, TEXTS), atol=1e-5)

    model = onnx.load(checkpoint / "onnx/model.onnx")
    [words] = (tensor for tensor in model.graph.initializer if "word_embeddings" in tensor.name)
    table = onnx.numpy_helper.to_array(words).copy()
    table[[5, 6]] = table[[6, 5]]  # Good and bad.
    words.CopyFrom(onnx.numpy_helper.from_array(table, words.name))
    onnx.save(model, tmp_path / "swapped.onnx")
    refitted = command("refit", first.uri, tmp_path / "swapped.onnx", "--output", tmp_path / "refitted")
    assert refitted.status == 0, refitted.err
    with enginetune.load(next((tmp_path / "refitted").iterdir())) as engine:
        assert engine.record.accuracy.relative_error < 1e-4
        np.testing.assert_allclose(engine.embed(["good film"]), normalised_means(checkpoint, ["bad film"]), atol=1e-5)

    write(checkpoint, {"config_sentence_transformers.json": {"prompts": {"query": "a very "}}})
    second = enginetune.tune(checkpoint, **settings).targets[0]
    assert (second.comparison.against, second.comparison.problems) == (first.engine, [])
    with enginetune.load(second.best.uri) as engine:
        np.testing.assert_allclose(engine.embed("GOOD film , not bad", prompt_name="query"), expected[2], atol=1e-5)


def test_a_worker_gets_the_pipeline_from_the_bucket_that_the_prepare_stage_filled(checkpoint, bucket, tmp_path):
    prepare_stage(Run(job(checkpoint), bucket, tmp_path / "prepare"))
    worker = Run(job(checkpoint), bucket, tmp_path / "worker")
    prepared = fetch_prepared(worker, prepared_identity(worker))
    np.testing.assert_allclose(answers(prepared, TEXTS), normalised_means(checkpoint, TEXTS), atol=1e-5)


def test_a_decoder_is_pooled_at_its_last_token_without_its_head(bert, tmp_path):
    folder = checkpoints.tiny(tmp_path, "GPT2LMHeadModel", max_position_embeddings=32)
    for name in ("vocab.txt", "tokenizer_config.json"):
        shutil.copy(bert / name, folder)
    write(folder, {"tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "padding_side": "left"}})
    prepared = Preparer(tmp_path)(str(folder), pipeline="embedding")
    tokenize, model = transformers.AutoTokenizer.from_pretrained(folder), transformers.AutoModel.from_pretrained(folder)
    ids = (tokenize(text, truncation=True, max_length=32, return_tensors="pt")["input_ids"] for text in TEXTS)
    expected = torch.stack([model(each).last_hidden_state[0, -1].detach() for each in ids])
    assert (prepared.pipeline.texts.padding_side, prepared.pipeline.rows) == ("right", None)
    np.testing.assert_allclose(answers(prepared, TEXTS), expected, atol=1e-4)


@pytest.fixture
def with_head(bert, tmp_path):
    """Makes a classifier's checkpoint around a small ONNX file."""

    def make(model, **config):
        folder = shutil.copytree(bert, tmp_path / "head", ignore=shutil.ignore_patterns("onnx"))
        own = json.loads((folder / "config.json").read_text()) | {"architectures": ["BertForSequenceClassification"]}
        onnx.save(model, folder / "model.onnx")
        return str(write(folder, {"config.json": own | config}))

    return make


def with_logits(width):
    return tiny_model("logits = MatMul(pooled, head)", f"float[batch, {width}] logits", head_shape=(8, width), words=32)


IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.mark.parametrize(
    ("width", "config", "asked", "kind", "activation"),
    [
        (3, {}, None, "classification", lambda logits: logits.softmax(1)),
        (3, {"problem_type": "multi_label_classification"}, None, "classification", torch.sigmoid),
        (1, {"problem_type": "regression"}, None, "classification", lambda logits: logits),
        (1, {}, "classification", "classification", torch.sigmoid),
        (1, {}, None, "reranking", lambda logits: logits.sigmoid()[:, 0]),
        (1, {"sbert_ce_default_activation_function": IDENTITY}, None, "reranking", lambda logits: logits[:, 0]),
        (1, {"sentence_transformers": {"activation_fn": IDENTITY}}, None, "reranking", lambda logits: logits[:, 0]),
    ],
)
def test_the_head_decides_the_kind_and_the_activation(with_head, tmp_path, width, config, asked, kind, activation):
    prepared = Preparer(tmp_path)(folder := with_head(with_logits(width), **config), pipeline=asked)
    pairs = [("good film", text) for text in TEXTS]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        pairs, padding=True, truncation=True, max_length=32, return_tensors="np"
    )
    [logits] = onnxruntime.InferenceSession(prepared.path).run(None, dict(tokens))
    assert prepared.pipeline.kind == kind
    np.testing.assert_allclose(answers(prepared, pairs), activation(torch.tensor(logits)), atol=1e-5)


def test_probabilities_are_not_activated_twice_and_labels_stay_apart(with_head, tmp_path):
    model = tiny_model("x = MatMul(pooled, head) y = Softmax(x)", "float[batch, 3] y", head_shape=(8, 3), words=32)
    settings = Preparer(tmp_path)(with_head(model, id2label={0: "crane", 1: "heron", 2: "crane"})).pipeline
    assert (settings.activation, settings.labels) == ("none", ["crane (0)", "heron", "crane (2)"])


def test_a_model_that_padding_changes_gets_one_text_at_a_time(with_head, tmp_path):
    head = "all = ReduceSum<keepdims = 0>(states, axis) logits = MatMul(all, head)"
    prepared = Preparer(tmp_path)(with_head(tiny_model(head, "float[batch, 2] logits", head_shape=(8, 2), words=32)))
    assert prepared.pipeline.rows == 1
    assert "each text runs alone" in " ".join(prepared.info.notes)


def test_a_classifier_without_its_tokenizer_is_tuned_as_tensors(with_head, tmp_path):
    folder = with_head(with_logits(2))
    (tmp_path / "head" / "vocab.txt").unlink()
    prepared = Preparer(tmp_path)(folder, dims={"seq": 8})
    assert prepared.pipeline is None
    assert "takes tensors only. This job needs the model's tokenizer" in " ".join(prepared.info.notes)


def test_an_image_classifier_needs_no_samples_and_gives_the_answers_of_transformers(tmp_path):
    folder, images = (
        checkpoints.image_classifier(tmp_path / "animals"),
        [checkpoints.picture(seed) for seed in range(3)],
    )
    with enginetune.load(enginetune.tune(folder, output=tmp_path, **BRIEF).best.uri) as engine:
        got = engine.classify(images)
    expected = transformers.pipeline("image-classification", str(folder), device="cpu")(images)
    assert got == [pytest.approx({each["label"]: each["score"] for each in row}, abs=1e-5) for row in expected]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 40, "width": 56}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("DeiT", {}),
        ("Bit", {"size": {"shortest_edge": 64}, "crop_size": {"height": 55, "width": 55}}),
        ("MobileViT", {}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("EfficientNet", {"size": {"height": 60, "width": 60}, "rescale_offset": True}),
    ],
)
def test_the_settings_for_images_give_the_pixels_of_transformers(tmp_path, kind, settings):
    source = open_source(str(tmp_path), "MODEL", tmp_path)
    write(tmp_path, {"preprocessor_config.json": {"image_processor_type": f"{kind}ImageProcessor", **settings}})
    files = Preprocessor(source, [source.path], tmp_path / "scratch")
    encoder = ImageEncoder(image_settings(files, TensorSpec(name="x", dtype="float32", shape=["rows", 3, "h", "w"])))
    for size in ((123, 77), (250, 999)):
        image = checkpoints.picture(0).resize(size, Image.Resampling.NEAREST)
        expected = files.image_processor()(image, return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(encoder.encode([image])["x"], expected, atol=1e-4)


def test_samples_are_encoded_as_callers_texts_will_be(checkpoint, tmp_path):
    write(checkpoint, {"config_sentence_transformers.json": {"prompts": {"q": "café "}, "default_prompt_name": "q"}})
    (tmp_path / "texts.txt").write_text("good film\nbad plot\nnot long\n")
    prepared = Preparer(tmp_path)(str(checkpoint), samples=tmp_path / "texts.txt")
    sent = open_pipeline(prepared.folder).encode(["good film", "bad plot", "not long"]).inputs["input_ids"].tolist()
    assert prepared.examples(Purpose.SEARCH)[0].inputs["input_ids"][0].tolist() in sent
