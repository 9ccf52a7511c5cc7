"""Checkpoints and torch.export archives are exported, and tuned on samples as people have them."""

import hashlib
import io
import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
import transformers
from PIL import Image

import enginetune
from enginetune.api.errors import InvalidModelError
from enginetune.api.spec import DimRange, TuningJobSpec
from enginetune.model.examine import examine_model
from enginetune.model.loading.checkpoint import from_checkpoint
from enginetune.model.loading.export import export, from_archive
from enginetune.model.loading.export_check import Exportable
from enginetune.model.prepared import Purpose
from tests import checkpoints
from tests.builders import original
from tests.models import mlp
from tests.preparing import Preparer

BRIEF = {"target": "cpu", "backends": "onnxruntime", "progress": False}


def test_a_checkpoint_and_a_csv_give_an_engine_and_its_accuracy(tmp_path):
    folder = checkpoints.text_classifier(tmp_path / "reviews")
    tokenize, model = (
        kind.from_pretrained(folder)
        for kind in (transformers.AutoTokenizer, transformers.AutoModelForSequenceClassification)
    )
    # Each text is there under both labels, so that no model is always right or always wrong.
    rows = (f"{text},{label}\n" for text in checkpoints.TEXTS for label in ("negative", "POSITIVE"))
    (tmp_path / "reviews.csv").write_text("text,label\n" + "".join(rows), encoding="utf-8")
    command = ["tune", folder, "--samples", tmp_path / "reviews.csv", "--output", tmp_path, "--target", "cpu", "--json"]
    ended = subprocess.run(
        [sys.executable, "-m", "enginetune", *command, "--trials", "2"], stdout=subprocess.PIPE, check=True
    )
    status = json.loads(ended.stdout)
    best = status["targets"][0]["best"]
    task = best["accuracy"]["task"]
    assert (status["model"]["name"], task["metric"], task["drop"]) == ("reviews", "accuracy", 0)
    assert 0.2 < task["value"] < 0.8
    with enginetune.load(best["uri"]) as engine:
        # It is shorter than any sample.
        got = engine.run(dict(tokenize("good", return_tensors="np", return_token_type_ids=True)))["logits"]
    np.testing.assert_allclose(got, model(**tokenize("good", return_tensors="pt")).logits.detach(), atol=1e-4)


def test_a_checkpoint_of_images_is_scored_by_their_folders_and_exports_to_the_same_bytes(tmp_path):
    first, second = (checkpoints.image_classifier(tmp_path / name) for name in ("first", "second"))
    samples, prepare = checkpoints.pictures(tmp_path / "images"), Preparer(tmp_path)
    info = prepare(str(first), samples=samples).info
    assert (info.task.output, info.signature.batch_dim, info.signature.dims["height"].max) == (
        "logits",
        "batch_size",
        32,
    )
    unknown = prepare(str(second), samples=checkpoints.pictures(tmp_path / "other", ("n01", "n02"))).info
    assert (unknown.digest, unknown.task) == (info.digest, None)
    assert "labels are not used. The label 'n0" in " ".join(unknown.notes)


def test_no_code_of_a_repository_is_run(tmp_path):
    folder = checkpoints.text_classifier(tmp_path / "custom")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(InvalidModelError, match="no code of a repository is run"):
        Preparer(tmp_path)(str(folder))
    assert not (tmp_path / "ran").exists()


def test_a_package_that_a_family_cannot_import_is_named(tmp_path, monkeypatch):
    transformers.CvtConfig(architectures=["CvtModel"]).save_pretrained(tmp_path / "cvt")
    (tmp_path / "cvt" / "model.safetensors").write_bytes(safetensors.torch.save({}))
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "modeling_cvt.py").write_text("import its_missing_helper")
    family = sys.modules["transformers.models.cvt"]
    monkeypatch.setattr(family, "__path__", [str(tmp_path / "broken"), *family.__path__])
    with pytest.raises(InvalidModelError, match="No module named 'its_missing_helper'"):
        Preparer(tmp_path)(str(tmp_path / "cvt"))


@pytest.fixture
def archive(tmp_path):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 3)).eval()
    program = torch.export.export(module, (torch.zeros(2, 8),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, tmp_path / "scorer.pt2")
    return module, tmp_path / "scorer.pt2"


def test_an_archive_is_tuned(archive, tmp_path):
    module, path = archive
    with enginetune.load(enginetune.tune(path, output=tmp_path, trials=1, **BRIEF).best.uri) as engine:
        (got,) = engine.run({engine.signature.inputs[0].name: np.ones((5, 8), np.float32)}).values()
    np.testing.assert_allclose(got, module(torch.ones(5, 8)).detach(), atol=1e-5)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_in_an_archive_runs_nothing(archive, tmp_path):
    torch.save(Touch(tmp_path / "ran"), pickled := io.BytesIO())
    with zipfile.ZipFile(archive[1]) as source, zipfile.ZipFile(tmp_path / "other.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, pickled.getvalue() if "sample_inputs" in name else source.read(name))
    with pytest.raises(InvalidModelError, match=r"Cannot load .*other\.pt2"):
        enginetune.validate(tmp_path / "other.pt2")
    assert not (tmp_path / "ran").exists()


def export_against(run, tmp_path, dims):
    """Exports a module that doubles its input, and checks the file against another function."""
    module, x = Doubles().eval(), torch.ones(2, 16)
    arguments = {"args": (x,), "dynamic_shapes": ({1: "width"},)}
    export(Exportable(module, run, [x], lambda shapes: [torch.randn(shapes[0])], arguments), tmp_path / "m", "it", dims)


class Doubles(torch.nn.Module):
    def forward(self, x):
        return 2 * x


class Branches(torch.nn.Module):
    def forward(self, x):
        return 2 * x if x.shape[1] <= 5000 else 3 * x


def between(low, usual, high, axis="width"):
    return {axis: DimRange(min=low, opt=usual, max=high)}


@pytest.mark.parametrize(
    ("is_off", "dims", "words"),
    [
        (lambda width: True, {}, r"for inputs of the shapes \[\[2, 16\]\]"),
        (lambda width: width % 2 and width > 100, between(16, 64, 512), "at width=1..,"),
        (lambda width: width % 64 == 1 and width > 1, between(16, 64, 512), "right from 16 to 64"),
        (lambda width: not 4 < width < 700, {}, "right from 5 to 699"),
    ],
)
def test_an_export_that_differs_from_pytorch_at_some_sizes_is_refused(tmp_path, is_off, dims, words):
    with pytest.raises(InvalidModelError, match=f"does not give PyTorch's .*{words}"):
        export_against(lambda x: x * (2.04 if is_off(x.shape[1]) else 2), tmp_path, dims)


def test_an_archive_is_not_taken_beyond_the_sizes_that_it_holds_a_path_for(tmp_path):
    program = torch.export.export(Branches(), (torch.ones(2, 16),), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    torch.export.save(program, tmp_path / "short.pt2")
    [(axis, longest)] = export(from_archive(tmp_path / "short.pt2", "it"), tmp_path / "m", "it", {}).items()
    assert longest == 5000
    with pytest.raises(InvalidModelError, match=f"holds up to {axis}=5000, and the job's calls reach 6000"):
        Preparer(tmp_path)(str(tmp_path / "short.pt2"), samples={"x": np.ones((4, 2, 6000), np.float32)})
    with pytest.raises(InvalidModelError, match="right from 8 to 5000"):
        export(from_archive(tmp_path / "short.pt2", "it"), tmp_path / "m", "it", between(8, 16, 6000, axis))


def test_a_model_that_is_sparse_only_when_long_is_refused_with_the_sizes_at_which_it_is_right(tmp_path):
    folder = checkpoints.tiny(tmp_path, "BigBirdModel", block_size=8, num_random_blocks=2, sep_token_id=3)
    with pytest.raises(InvalidModelError, match=r"right from 8 to 72\. .*inputs\.dims\.sequence_length"):
        Preparer(tmp_path)(str(folder), dims={"sequence_length": {"min": 8, "opt": 128, "max": 256}})


def test_a_classifier_without_a_pad_token_takes_one_row_and_is_found_in_shards_of_any_name(tmp_path):
    folder = checkpoints.tiny(tmp_path, "GPT2ForSequenceClassification", pad_token_id=None, max_position_embeddings=24)
    pin = hashlib.sha256(b"".join(file.read_bytes() for file in checkpoints.sharded(folder))).hexdigest()
    info = Preparer(tmp_path)(str(folder), dims={"sequence_length": 12}, sha256=pin).info
    assert info.signature.inputs[0].shape == [1, "sequence_length"]
    assert "It takes one row at a time, as its config.json has no pad_token_id." in info.notes


def test_a_pin_covers_every_shard(tmp_path):
    files, prepare = checkpoints.sharded(folder := checkpoints.tiny(tmp_path, "BertModel")), Preparer(tmp_path)
    pin = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    with pytest.raises(InvalidModelError, match=f"alone, which holds no weights.* set it to sha256:{pin}"):
        prepare(str(folder), sha256=hashlib.sha256(files[0].read_bytes()).hexdigest())
    files[-1].write_bytes(files[-1].read_bytes()[:-1] + b"x")
    with pytest.raises(InvalidModelError, match="with its shards has the digest"):
        prepare(str(folder), sha256=pin)
    files[-1].unlink()
    with pytest.raises(InvalidModelError, match=f"names the shard {re.escape(files[-1].name)}, which is missing"):
        prepare(str(folder))
    files[0].write_text(json.dumps({"weight_map": {"w": "../other.safetensors"}}))
    with pytest.raises(InvalidModelError, match=r"is no \.safetensors file beside it"):
        prepare(str(folder))


def edited(folder, without=None, **settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    kept = {name: weight for name, weight in weights.items() if not (without and without in name)}
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("kind", "changes", "chosen", "outputs"),
    [
        ("BertForSequenceClassification", {"architectures": None}, "BertForSequenceClassification", ["logits"]),
        ("BertForTokenClassification", {"architectures": None}, "BertForTokenClassification", ["logits"]),
        ("BertForPreTraining", {"architectures": ["BertForMaskedLM"]}, "BertForMaskedLM", ["logits"]),
        ("BertModel", {"without": "pooler"}, "BertModel", ["last_hidden_state"]),
    ],
)
def test_a_checkpoint_gets_the_class_that_its_weights_fit(tmp_path, kind, changes, chosen, outputs):
    exportable = from_checkpoint(edited(checkpoints.tiny(tmp_path, kind), **changes), "it")
    assert (type(exportable.model.model).__name__, exportable.arguments["output_names"]) == (chosen, outputs)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["BertModel"]}, "does not use, such as classifier.* to BertForSequenceClassification"),
        ({"num_hidden_layers": 0}, r"does not use, such as .*layer\.0"),
        ({"without": "classifier"}, "no weights for classifier"),
        ({"without": "pooler"}, r"no weights for bert\.pooler"),
    ],
)
def test_weights_that_are_left_over_or_lacking_never_give_another_model(tmp_path, changes, words):
    with pytest.raises(InvalidModelError, match=words):
        from_checkpoint(edited(checkpoints.tiny(tmp_path, "BertForSequenceClassification"), **changes), "it")


def test_a_checkpoint_of_timm_keeps_its_classifier_and_its_settings_for_images(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models._hub.save_for_hf(model, tmp_path / "timm", safe_serialization=True)
    prepared = Preparer(tmp_path)(str(tmp_path / "timm"), samples=checkpoints.pictures(tmp_path / "images"))
    example = prepared.examples(Purpose.SEARCH)[0]
    expected = model(torch.tensor(example.inputs["pixel_values"])).detach()
    np.testing.assert_allclose(example.outputs["logits"], expected, atol=1e-4)


def test_dicts_and_a_callable_from_python_admit_an_engine_that_the_default_limit_rejects(tmp_path):
    path = Preparer(tmp_path).spec(mlp("task")).model.uri
    x = np.random.default_rng(0).standard_normal((240, 64), np.float32)
    samples = [
        {"x": row, "label": label} for row, label in zip(x, original(path, {"x": x})["y"].argmax(1), strict=True)
    ]

    def hits(outputs, labels):
        return np.mean(outputs.argmax(1) == labels)

    status = enginetune.tune(
        path, output=tmp_path, samples=iter(samples), metric=hits, max_drop=0.1, precisions="int8", trials=2, **BRIEF
    )
    _, narrow = map(json.loads, next(tmp_path.rglob("trials.jsonl")).read_text().splitlines())
    assert narrow["outcome"] == "completed"
    assert narrow["evaluation"]["accuracy"]["outputs"][0]["relativeError"] > 0.01
    assert (status.best.accuracy.task.metric, status.best.accuracy.task.original) == ("hits", 1)


@pytest.mark.parametrize(("dims", "side"), [({}, 40), ({"height": 33, "width": 33}, 33)])
def test_a_checkpoint_whose_path_depends_on_the_image_is_exported_for_the_size_that_it_gets(tmp_path, dims, side):
    torch.manual_seed(0)
    config = transformers.FocalNetConfig(embed_dim=8, depths=[1], hidden_sizes=[8], focal_levels=[1], focal_windows=[3])
    (model := transformers.FocalNetForImageClassification(config).eval()).save_pretrained(folder := tmp_path / "focal")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 40, "width": 40}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    prepared = (prepare := Preparer(tmp_path))(str(folder), dims=dims)
    assert prepared.info.signature.inputs[0].shape == ["batch_size", 3, side, side]
    got = original(prepared.path, {"pixel_values": (pixels := torch.randn(3, 3, side, side)).numpy()})["logits"]
    np.testing.assert_allclose(got, model(pixels).logits.detach(), atol=1e-5)
    if not dims:
        with pytest.raises(InvalidModelError, match="holds only the path"):
            prepare(str(folder), dims={"height": {"min": 32, "opt": 40, "max": 48}, "width": 40})


def examined(tmp_path, folder, **inputs):
    spec = TuningJobSpec.model_validate({"model": {"uri": str(folder)}, "inputs": inputs})
    (scratch := tmp_path / "scratch").mkdir()
    return examine_model(spec, tmp_path / "prepared", scratch)


def test_a_checkpoint_whose_settings_make_smaller_images_than_its_config_names_takes_them(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 70, "patch_size": 7}
    (dino := transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).eval()).save_pretrained(tmp_path / "dino")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 28, "width": 28}}
    (tmp_path / "dino/preprocessor_config.json").write_text(json.dumps(settings))
    (photos := tmp_path / "photos").mkdir()
    for shade in range(4):
        Image.new("RGB", (40, 30), (60 * shade, 20, 200)).save(photos / f"{shade}.png")
    model = examined(tmp_path, tmp_path / "dino", samples={"uri": str(photos)})
    for side in (28, 70):
        want = dino(pixels := torch.randn(1, 3, side, side)).last_hidden_state.detach().numpy()
        got = original(model.path, {"pixel_values": pixels.numpy()})["last_hidden_state"]
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_recordings_of_any_rate_are_samples_for_a_model_of_waveforms(tmp_path):
    layers = {"conv_dim": (16, 16), "conv_kernel": (40, 20), "conv_stride": (20, 16), "num_conv_pos_embeddings": 16}
    config = transformers.Wav2Vec2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, **layers)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path / "listener")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "listener")
    (talks := tmp_path / "talks").mkdir()
    for name, rate, seconds, channels in (("a.wav", 44100, 0.5, 2), ("b.FLAC", 8000, 1, 1), ("c.wav", 16000, 5, 1)):
        soundfile.write(talks / name, np.random.default_rng(0).normal(0, 0.1, (int(rate * seconds), channels)), rate)
    dims = {"samples": {"min": 4000, "opt": 16000, "max": 32000}}
    model = examined(tmp_path, tmp_path / "listener", samples={"uri": str(talks)}, dims=dims)
    assert model.info.data == "samples"
    assert "1 of the recordings were cut to 2 s." in model.info.notes


def test_a_reranker_that_finds_a_texts_end_by_its_ids_can_drop_its_padding(tmp_path):
    sizes = {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 64}
    folder = checkpoints.tiny(tmp_path, "Qwen3ForSequenceClassification", **sizes, num_labels=1)
    transformers.AutoTokenizer.from_pretrained(checkpoints.text_classifier(tmp_path / "bert")).save_pretrained(folder)
    prepared = Preparer(tmp_path)(str(folder), dims={"sequence_length": {"min": 1, "opt": 12, "max": 40}})
    assert prepared.calls.rules.ragged
    assert prepared.calls.rules.index_limits == {"input_ids": 64}
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([[5, 9, 7]]))
    padded = {"input_ids": np.array([[5, 9, 7, 0, 3]]), "attention_mask": np.array([[1, 1, 1, 0, 0]])}
    np.testing.assert_allclose(original(prepared.path, padded)["logits"], expected.logits.detach(), 1e-4)
