"""A pipeline takes texts and images as callers have them, and each answer is that of its item alone."""

import io
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

import enginetune
from enginetune.api.errors import InvalidEngineError, InvalidInputsError
from enginetune.api.pipeline import SETTINGS_FILE, TOKENIZER_FILE
from enginetune.pipelines.pipeline import open_pipeline
from tests.engines import FORMAT_2, write_engine
from tests.pipelines import LABELS, LONGEST, VOCABULARY, WIDTH, write_pipeline

TEXTS = [" ".join(np.random.default_rng(seed).choice(VOCABULARY[4:], seed % 70)) for seed in range(1100)]
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((64, 48))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with enginetune.load(write_pipeline(tmp_path_factory.mktemp("embedder") / "engine")) as engine:
        yield engine


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = write_pipeline(tmp_path_factory.mktemp("classifier") / "engine", "classification", images=True)
    with enginetune.load(folder) as engine:
        yield engine


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_each_text_gets_its_own_answer_in_the_order_given(embedder):
    together = embedder.embed(text for text in TEXTS)
    assert (together.dtype, together.shape) == (np.float32, (len(TEXTS), WIDTH))
    np.testing.assert_allclose(together[::13], [embedder.embed(text) for text in TEXTS[::13]], atol=1e-6)
    assert embedder.embed([]).shape == (0, WIDTH)


@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        ("good film " * 500_000, "good film " * (LONGEST // 2 - 1)),
        (" " * 100_000 + "good", "good"),
        ("good \ud83d film", "good \ufffd film"),
        ("", " "),
    ],
    ids=["a book", "blank pages", "half an emoji", "empty"],
)
def test_an_odd_text_gives_the_answer_of_what_the_model_sees(embedder, odd, plain):
    np.testing.assert_array_equal(embedder.embed([odd]), embedder.embed([plain]))


def test_a_prompt_goes_before_each_text(embedder):
    expected = embedder.embed(["query: good"])
    np.testing.assert_array_equal(embedder.embed(["good"], prompt_name="query"), expected)
    np.testing.assert_array_equal(embedder.embed(["good"], prompt="query: "), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.embed([*TEXTS[:700], None]), "Text 700 is of the type NoneType"),
        (lambda engine: engine.embed(None), "Give a list"),
        (lambda engine: engine.embed({"text": "good"}), "Give a list"),
        (lambda engine: engine.embed([b"good"]), "Text 0 is of the type bytes"),
        (lambda engine: engine.embed(["good"], prompt_name="qeury"), "no prompt named 'qeury'.*query"),
        (lambda engine: engine.classify(["good"]), "is for embedding. Call embed"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(embedder, call, message):
    with pytest.raises(InvalidInputsError, match=message):
        call(embedder)


def test_many_texts_take_little_more_memory_than_their_answers(embedder):
    texts = TEXTS[:100] * 300
    tracemalloc.start()
    embedder.embed(texts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(texts) * LONGEST * 8  # One of the three inputs, for all texts at once.


def test_a_passage_is_the_second_text_of_its_pair(tmp_path):
    with enginetune.load(write_pipeline(tmp_path / "engine", "reranking")) as engine:
        call = {"input_ids": [[2, 4, 3, 6, 3]], "attention_mask": [[1] * 5], "token_type_ids": [[0, 0, 0, 1, 1]]}
        scores = engine.rerank("good", ["film", "a very bad plot"])
        assert scores.shape == (2,)
        assert scores[0] == pytest.approx(engine.run(call)["scores"][0], abs=1e-6)


@pytest.mark.parametrize("words", [(70, 90), (90, 70), (20, 300), (300, 31), (900, 900)], ids=str)
def test_a_pair_of_long_texts_is_cut_as_the_tokenizer_cuts_it(tmp_path, words):
    folder = write_pipeline(tmp_path / "engine", "reranking")
    pair = tuple(" ".join(np.random.default_rng(count).choice(VOCABULARY[4:12], count)) for count in words)
    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
    tokenizer.enable_truncation(LONGEST)
    got = open_pipeline(folder).encode([pair]).inputs
    assert got["input_ids"].tolist() == [tokenizer.encode(*pair).ids]
    assert got["token_type_ids"].tolist() == [tokenizer.encode(*pair).type_ids]


def test_pairs_of_long_texts_take_little_memory(tmp_path):
    code = (
        "import pathlib, resource, sys; from enginetune.pipelines.pipeline import open_pipeline; "
        "pipeline = open_pipeline(pathlib.Path(sys.argv[1])); before = resource.getrusage(0).ru_maxrss; "
        "pipeline.encode([(':' * 5000,) * 2] * 100); print(resource.getrusage(0).ru_maxrss - before)"
    )
    kibibytes = subprocess.check_output([sys.executable, "-c", code, write_pipeline(tmp_path / "engine", "reranking")])
    assert int(kibibytes) < 100 * 1024


def test_every_form_of_an_image_gives_the_same_answer(classifier, tmp_path):
    PICTURE.save(path := tmp_path / "picture.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    array = np.asarray(PICTURE)
    forms = [path, str(path), saved(PICTURE), array, array.transpose(2, 0, 1), array / 255, PICTURE.convert("RGBA")]
    forms.append(saved(PICTURE.rotate(90, expand=True), exif=exif))
    expected = classifier.classify(PICTURE)
    assert sorted(expected) == LABELS
    assert list(expected.values()) == sorted(expected.values(), reverse=True)
    assert classifier.classify(forms * 5) == [pytest.approx(expected, abs=1e-6)] * 40
    grey = PICTURE.convert("L")
    deep = saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    assert classifier.classify([grey, deep]) == [pytest.approx(classifier.classify(grey.convert("RGB")), abs=1e-6)] * 2
    assert list(classifier.classify(array, top_k=1)) == list(expected)[:1]


def test_a_thin_strip_is_not_blown_up(classifier):
    strip, square = (Image.new("RGB", size, "teal") for size in ((3_000_000, 1), (20, 20)))
    assert classifier.classify(strip) == pytest.approx(classifier.classify(square))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"<html>", "it is no image"),
        (saved(PICTURE)[:300], "truncated"),
        ("absent.png", r"\(absent.png\): No such file"),
        (np.full((8, 8, 3), -2.0), "values from -2"),
        (None, "type NoneType"),
    ],
    ids=["a page", "cut off", "absent", "normalised", "none"],
)
def test_a_broken_image_is_named(classifier, image, message):
    with pytest.raises(InvalidInputsError, match=f"Cannot read image 1.*{message}"):
        classifier.classify([PICTURE, image])


def test_stored_pipelines_give_the_answers_that_they_gave_when_they_were_made():
    folder = FORMAT_2 / "pipelines"
    texts, images = (enginetune.load(folder / name, any_version=True) for name in ("texts", "images"))
    expected = json.loads((folder / "answers.json").read_text())
    assert texts.embed("A very good film", prompt_name="query") == pytest.approx(expected["texts"], abs=1e-5)
    assert images.classify(folder / "picture.png") == pytest.approx(expected["images"], abs=1e-5)


def test_an_engine_of_tensors_says_how_to_get_a_pipeline(tmp_path):
    with enginetune.load(write_engine(tmp_path / "engine")) as engine, pytest.raises(InvalidInputsError) as error:
        engine.embed(["good"])
    assert "takes tensors only" in str(error.value)


def test_settings_without_a_digest_are_refused(tmp_path):
    folder = write_engine(tmp_path / "engine")
    (write_pipeline(tmp_path / "other") / SETTINGS_FILE).parent.rename((folder / SETTINGS_FILE).parent)
    with pytest.raises(InvalidEngineError, match="has no digest"):
        enginetune.load(folder)


def test_a_pipeline_opens_without_any_runtime(tmp_path):
    code = (
        "import pathlib, sys; from enginetune.pipelines.pipeline import open_pipeline; "
        "print(open_pipeline(pathlib.Path(sys.argv[1])).encode(['good film']).tokens, "
        "{'onnx', 'onnxruntime', 'torch', 'transformers'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", code, write_pipeline(tmp_path / "engine")]
    assert subprocess.check_output(command, text=True) == "[4] set()\n"
