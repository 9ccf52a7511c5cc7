"""Samples as people have them give the arrays that the model's own preprocessor makes."""

import csv
import json
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest
import tokenizers
import transformers
from PIL import Image

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DimRange
from enginetune.model.inputs.samples import LABEL, MOST_SAMPLES
from enginetune.model.sample_formats.preprocessor import Preprocessor
from enginetune.model.sample_formats.reading import SampleReader
from enginetune.model.sample_formats.records import read_records
from enginetune.model.sources import open_source
from tests import checkpoints
from tests.models import Net, tensor
from tests.preparing import Preparer

TOKENS = [
    TensorSpec(name=name, dtype="int64", shape=["batch", "tokens"]) for name in ("ids", "input_mask", "segment_ids")
]
PIXELS = [TensorSpec(name="x", dtype="float32", shape=["batch", 3, 32, 32])]
CSV = 'text,label\n"a good, long film",positive\nbad café,NEGATIVE\n"the ""plot""",1\n'
IDS = [[2, 8, 5, 15, 14, 7, 3], [2, 6, 11, 3], [2, 9, 16, 13, 16, 3]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        "text": checkpoints.text_classifier(tmp_path_factory.mktemp("text")),
        "image": checkpoints.image_classifier(tmp_path_factory.mktemp("image")),
    }


@pytest.fixture
def read(folders, tmp_path):
    def read(name, content=None, inputs=None, dims=None, folder=None, **more):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        beside = open_source(str(folder or folders["image" if content is None else "text"]), "MODEL", tmp_path)
        inputs = inputs or (PIXELS if content is None else TOKENS)
        preprocessor = Preprocessor(beside, [beside.path], tmp_path / "scratch")
        reader = SampleReader(inputs, dims or {}, preprocessor, lambda call: call["ids"].shape[1] <= 32, **more)
        return reader.read(open_source(str(tmp_path / name), "SAMPLES", tmp_path)).found

    return read


def column(calls, name):
    return [call[name][0].tolist() for call in calls]


ROWS = [("a good, long film", "positive"), ("bad café", 0), ('the "plot"', 1)]
JSONL = "".join(json.dumps({"id": "r7", "sentence": text, "label": label}) + "\n" for text, label in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", "\n" + CSV.replace("\n", "\n\n,\n")),
        ("a.csv", 'Label; Review;\r1; a good, long film;\r0; bad café;\r1;"the ""plot""";'),
        ("a.tsv", 'idx\tbody\tclass\n0\ta good, long film\t1.0\n1\tbad café\t0\n2\tthe "plot"\t1\n'),
        ("a.csv", "sep=,\nReviews of March,\n" + CSV),
        ("a.csv", CSV.replace("bad caf", "text,label\nbad caf")),
        ("a.tsv", CSV.replace(",label", "\tlabel").replace('",', '"\t').replace("é,", "é\t")),
        ("a.csv", f"```csv\n{CSV}```\n".replace("positive", "Positive.").replace("NEG", "\uff2eEG")),
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
    ],
)
def test_every_spelling_of_a_file_gives_the_same_tokens_and_labels(read, name, content):
    calls = read(name, content)
    assert (column(calls, "ids"), column(calls, LABEL)) == (IDS, [1, 0, 1])


def test_a_label_that_is_not_finite_is_no_number(read):
    assert column(read("a.jsonl", '{"text": "good", "label": NaN}\n{"text": "bad", "label": "inf"}'), LABEL) == [
        "nan",
        "inf",
    ]


def test_a_text_file_has_a_sample_on_each_line(read):
    assert column(read("a.txt", '\ufeffa good, long film\r\n\r\n bad café \r\nthe "plot"'), "ids") == IDS


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.txt", "good\tbad film\n", ()),
        ("a.csv", "passage,query\nbad film,good\n", ()),
        ("a.jsonl", '{"b": "bad film", "a": "good"}', ("a", "b")),
    ],
)
def test_pairs_get_their_segments(read, name, content, columns):
    calls = read(name, content, columns=columns)
    assert (column(calls, "ids"), column(calls, "segment_ids")) == ([[2, 5, 3, 6, 7, 3]], [[0, 0, 0, 1, 1, 1]])


def test_texts_are_padded_and_cut_only_as_far_as_the_sizes_need(read):
    calls = read("a.csv", CSV, dims={"tokens": DimRange(min=5, opt=5, max=6)})
    assert column(calls, "ids") == [[2, 8, 5, 15, 14, 3], [2, 6, 11, 3, 0], IDS[2]]
    assert column(calls, "input_mask")[1] == [1, 1, 1, 1, 0]
    assert len(column(read("a.txt", "good " * 100), "ids")[0]) == 32


def test_records_may_hold_the_inputs_themselves(read):
    inputs = [TensorSpec(name="x", dtype="float32", shape=["batch", 2])]
    assert column(read("a.jsonl", '{"x": [1, 2]}\n{"x": [[3, 4]]}', inputs), "x") == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "text,label\ngood,1\n\na good, long film,1\n", r"Line 4 of .*a\.csv has more fields"),
        ("a.csv", "text,label\ngood,1\n,1\n", "Line 3 of .* has no text"),
        ("a.csv", "text,label\ngood,1\nbad\n", "Line 3 of .* has no label"),
        ("a.csv", 'text,label\n"good,1\nbad,0\n', "Line 2 of .* is not valid CSV"),
        ("a.csv", 'text,label\ngood,1\n"bad,0\nplot,1\nfilm",0\n', "Line 3 of .* takes in whole rows"),
        ("a.csv", "text,text\ngood,bad\n", "Line 1 of .* has 'text' twice"),
        ("a.csv", ("text\n" + "good\n" * 9000 + "café").encode("cp1252"), "line 9002 is not UTF-8"),
        ("a.csv", "one,two\ngood,bad\n", "not clear where .* 'one', 'two'"),
        ("a.csv", "text,label\n", "holds no samples"),
        ("a.txt", "good\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.jsonl", '{"text": "good"}\n{"text": \n', "Line 2 of .* is not JSON"),
    ],
)
def test_a_broken_item_is_named(read, name, content, words):
    with pytest.raises(InvalidSamplesError, match=words):
        read(name, content)


@pytest.mark.parametrize("marks", [{40: '"{}'}, {40: '"{}', 90: '{}"'}, {40: '"{}', 41: '"{}'}, {199: '"good" {}'}])
@pytest.mark.parametrize("columns", [("label", "text"), ("text", "label")])
def test_a_quotation_mark_in_a_tsv_file_that_quotes_nothing_is_text(tmp_path, marks, columns):
    rows = [{"label": str(n % 3), "text": marks.get(n, "{}").format(checkpoints.TEXTS[n % 36])} for n in range(200)]
    lines = ["\t".join(columns), *("\t".join(row[name] for name in columns) for row in rows)]
    (tmp_path / "open.tsv").write_text("\n".join(lines), encoding="utf-8")
    assert list(read_records(tmp_path / "open.tsv", ".tsv", "open.tsv").rows.values()) == rows


@pytest.mark.parametrize(("suffix", "separator"), [(".csv", ","), (".tsv", "\t")])
def test_quoted_texts_are_read_as_they_were_written(tmp_path, suffix, separator):
    texts = ["NA", "null", "None", 'the "cup",\nis fine', "good, long\nfilm", '"', "a\tb", "good " * 40_000 + "film"]
    with (tmp_path / "quoted").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *((text, 1) for text in texts)])
    assert read_records(tmp_path / "quoted", suffix, "quoted").column("text") == texts


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_single_column_may_hold_commas(read, name):
    assert column(read(name, 'text\na good, long film\nbad café\nthe "plot"\n'), "ids") == IDS


def test_a_class_with_the_name_of_a_column_is_no_header(read):
    assert len(read("a.csv", "body,kind\ngood,other\nbad,question\nfilm,other\n", columns=["body"])) == 3


@pytest.mark.parametrize(
    ("suffix", "form"), [(".txt", "{0} {1}"), (".csv", "{0},{1}"), (".jsonl", '{{"text": "{0}", "label": {1}}}')]
)
def test_a_large_file_takes_the_memory_of_the_rows_that_are_used(tmp_path, suffix, form):
    count = 16 * MOST_SAMPLES
    lines = "".join(form.format("good " * 60, number % 2) + "\n" for number in range(count))
    (tmp_path / "large").write_text("text,label\n" * (suffix == ".csv") + lines)
    tracemalloc.start()
    rows = read_records(tmp_path / "large", suffix, "large").rows
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(lines) / 3
    assert len(rows) == MOST_SAMPLES
    assert abs(np.mean(list(rows)) / count - 0.5) < 0.05
    assert abs(np.mean([line % 2 for line in rows]) - 0.5) < 0.05


def test_texts_are_cut_where_the_model_ends_whatever_its_config_says(folders, tmp_path):
    net, folder = Net("positions"), shutil.copytree(folders["text"], tmp_path / "model")
    places = net.op("CumSum", [net.op("Cast", ["mask"], "ones", to=onnx.TensorProto.INT64), net.ints("axis", 1)], "at")
    words = net.op("Gather", [net.weight("words", (18, 4), 1), "ids"], "meant")
    net.op("Add", [words, net.op("Gather", [net.weight("positions", (31, 4), 1), places], "placed")], "y")
    inputs = [tensor(name, ["batch", "tokens"], onnx.TensorProto.INT32) for name in ("ids", "mask")]
    onnx.save(net.build(inputs, [tensor("y", ["batch", "tokens", 4])]), folder / "model.onnx")
    (tmp_path / "texts.txt").write_text("\n".join([*checkpoints.TEXTS, "good film " * 20_000]), encoding="utf-8")
    info = Preparer(tmp_path)(str(folder / "model.onnx"), samples=tmp_path / "texts.txt").info
    assert info.signature.dims["tokens"].max == 30
    assert "1 of the 37 texts were cut to 30 tokens." in info.notes


def test_a_missing_tokenizer_is_asked_for(read, tmp_path):
    with pytest.raises(InvalidSamplesError, match=r"has no tokenizer\.json.*spec\.inputs\.preprocessor"):
        read("a.txt", "good", folder=tmp_path)


def test_folders_label_their_images_and_hidden_files_are_passed_over(read, tmp_path):
    (checkpoints.pictures(tmp_path / "images") / "tabby_cat" / "._0.jpg").write_bytes(b"resource fork")
    calls = read("images")
    assert (column(calls, LABEL), calls[0]["x"].shape) == ([1] * 12 + [0] * 12, (1, 3, 32, 32))


def test_folders_are_counted_in_order_only_if_the_model_names_no_classes_and_has_as_many(read, tmp_path):
    checkpoints.pictures(tmp_path / "images", ("weeds", "crops"))
    unnamed = {"0": "LABEL_0", "1": "LABEL_1"}
    assert column(read("images", class_names=unnamed, widths=[2]), LABEL) == [0] * 12 + [1] * 12
    assert column(read("images", class_names=unnamed, widths=[5]), LABEL)[0] == "crops"
    assert column(read("images", widths=[2]), LABEL)[0] == "crops"


def test_a_tokenizer_file_alone_is_enough(read, tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "good": 1, "film": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert column(read("a.txt", "good long film", folder=tmp_path), "ids") == [[1, 0, 2]]


def test_an_image_is_turned_as_its_exif_says_and_any_mode_becomes_rgb(read, tmp_path):
    (folder := tmp_path / "images").mkdir()
    picture, exif = checkpoints.picture(0), Image.Exif()
    exif[0x0112] = 6
    picture.save(folder / "a.png")
    picture.transpose(Image.Transpose.ROTATE_90).save(folder / "b.PNG", exif=exif)
    picture.convert("RGBA").save(folder / "c.png")
    upright, *others = read("images")
    assert LABEL not in upright
    np.testing.assert_array_equal([call["x"] for call in others], [upright["x"]] * 2)


def test_grey_images_of_more_bits_are_scaled_and_not_clipped(read, tmp_path):
    (folder := tmp_path / "images").mkdir()
    grey = np.asarray(checkpoints.picture(0).convert("L"))
    deep = grey.astype(np.uint16) * 257
    forms = {"a.png": grey, "b.png": deep, "c.tif": deep.astype(">u2"), "d.pgm": deep, "e.tif": grey / np.float32(255)}
    for name, values in forms.items():
        Image.fromarray(values).save(folder / name)
    plain, *others = read("images")
    np.testing.assert_array_equal([call["x"] for call in others], [plain["x"]] * 4)


@pytest.mark.parametrize(
    ("dtype", "peak", "words"),
    [(np.uint16, 4095, "use only 6.2% of their range"), (np.float32, 900, "0 to 900"), (np.int32, -900, "-900 to 0")],
)
def test_an_image_whose_white_is_unknown_is_refused(read, tmp_path, dtype, peak, words):
    (folder := tmp_path / "images").mkdir()
    Image.fromarray((np.eye(40) * peak).astype(dtype)).save(folder / "scan.tif")
    with pytest.raises(InvalidSamplesError, match=f"{words}.* give them as arrays"):
        read("images")


def test_settings_for_images_are_found_as_a_whole_processor_saves_them(read, folders, tmp_path):
    checkpoints.pictures(tmp_path / "images")
    images = transformers.ViTImageProcessorPil(size={"height": 20, "width": 24})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["text"])
    transformers.VisionTextDualEncoderProcessor(images, tokenizer).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved" / "preprocessor_config.json").exists()
    assert read("images", folder=tmp_path / "saved")[0]["x"].shape == (1, 3, 20, 24)


def test_a_broken_image_is_named(read, tmp_path):
    broken = checkpoints.pictures(tmp_path / "images") / "tabby_cat" / "4.jpg"
    broken.write_bytes(broken.read_bytes()[:700])
    with pytest.raises(InvalidSamplesError, match=r"Cannot read .*tabby_cat/4\.jpg"):
        read("images")
