"""Samples in each format, and what is said when they do not fit."""

import io
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
import safetensors.numpy

from enginetune.api.errors import InvalidSamplesError, SourceNotFoundError
from enginetune.api.signature import TensorSpec
from enginetune.model import limits
from enginetune.model.inputs.samples import MOST_SAMPLES, SampleMatcher
from enginetune.model.prepared import ExampleKind, Purpose, ShapePoint
from enginetune.model.sample_formats.arrays import read_sample_files
from enginetune.model.sources import open_source
from tests.models import cnn, mlp

ROWS = np.random.default_rng(0).integers(-99, 99, (12, 64)).astype("float32") / 64


def rows_of(prepared, *purposes, name="x"):
    examples = [example for purpose in purposes or Purpose for example in prepared.examples(purpose)]
    return sorted(row.tolist() for example in examples for row in example.inputs[name])


def tokens(count, length):
    ids = np.random.default_rng(length).integers(0, 100, (count, length), "int32")
    return {"input_ids": ids, "token_type_ids": ids % 2, "attention_mask": np.ones_like(ids, bool)}


def write_test_data(folder, calls, named=False):
    for number, call in enumerate(calls):
        (folder / f"test_data_set_{number}").mkdir(parents=True)
        for place, (name, array) in enumerate(call.items()):
            tensor = onnx.numpy_helper.from_array(array, name if named else None)
            onnx.save_tensor(tensor, folder / f"test_data_set_{number}" / f"input_{place}.pb")
    return folder


def npy(array, **options):
    np.save(content := io.BytesIO(), array, **options)
    return content.getvalue()


WRITERS = {
    "float64.npz": lambda path: np.savez_compressed(path, x=ROWS.astype("float64"), labels=np.arange(12)),
    "unnamed.npz": lambda path: np.savez(path, ROWS),
    "calls.npz": lambda path: np.savez(path, x=ROWS.reshape(4, 3, 64)),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(ROWS.astype(">f4"))),
    "plain.safetensors": lambda path: safetensors.numpy.save_file({"x": ROWS}, path),
    "bf16.safetensors": lambda path: safetensors.numpy.save_file({"x": ROWS.astype(ml_dtypes.bfloat16)}, path),
    "folder": lambda path: write_test_data(path, [{"x": ROWS[:5]}, {"x": ROWS[5:]}]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_rows_each_for_one_purpose(prepare, name):
    WRITERS[name](path := prepare.folder() / name)
    prepared = prepare(mlp("samples"), samples=path)
    assert (prepared.info.data, prepared.info.notes) == ("samples", [])
    assert rows_of(prepared) == sorted(ROWS.tolist())


def write_parts(path, rows):
    path.mkdir()
    for number, part in enumerate(np.array_split(rows, 8)):
        np.savez(path / f"{number}.npz", x=part)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("large.npy", np.save),
        ("large.npz", lambda path, rows: np.savez_compressed(path, x=rows)),
        ("large.safetensors", lambda path, rows: safetensors.numpy.save_file({"x": rows}, path)),
        ("folder", write_parts),
    ],
)
def test_large_arrays_take_the_memory_of_the_rows_that_are_used(tmp_path, name, write):
    rows = np.arange(2.0**17)[:, None].repeat(64, 1)
    write(tmp_path / name, rows)
    matcher = SampleMatcher([TensorSpec(name="x", dtype="float32", shape=["batch", 64])], "batch", {}, ())
    mapped = psutil.Process().memory_info().shared
    tracemalloc.start()
    found = read_sample_files(open_source(str(tmp_path / name), "SAMPLES", tmp_path), ["x"])
    used = matcher.rows(found)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + psutil.Process().memory_info().shared - mapped < 0.6 * rows.nbytes
    used = np.concatenate([row["x"] for row in used])
    assert len(used) == MOST_SAMPLES
    np.testing.assert_array_equal(used, rows[used[:, 0].astype(int)])
    assert abs(used.mean() / rows.mean() - 1) < 0.05


def test_many_samples_give_more_examples(prepare):
    prepared = prepare(mlp("samples"), samples={"x": np.random.default_rng(0).normal(size=(5000, 64))})
    assert len(prepared.examples(Purpose.SEARCH)) == 64


def test_one_sample_still_gives_different_examples(prepare):
    prepared = prepare(mlp("samples"), samples={"x": ROWS[:1].repeat(9, 0)})
    assert len({tuple(row) for row in rows_of(prepared, Purpose.SEARCH, Purpose.HOLDOUT)}) == 6
    assert "With only 1 distinct" in prepared.info.notes[0]


def test_ranges_are_read_from_samples_of_several_lengths(prepare):
    folder = write_test_data(prepare.folder(), [tokens(4, length) for length in (5, 9, 30)], named=True)
    prepared = prepare("token_ids", samples=folder)
    assert prepared.info.signature.dims["seq"].to_wire() == {"min": 1, "opt": 9, "max": 30}
    own = [
        *prepared.examples_of(Purpose.SEARCH, ExampleKind.OWN_SIZES),
        *prepared.examples_of(Purpose.HOLDOUT, ExampleKind.OWN_SIZES),
    ]
    assert {example.inputs["input_ids"].shape[1] for example in own} == {5, 30}
    assert prepared.examples(Purpose.SEARCH, ShapePoint.MAX)[0].inputs["input_ids"].dtype == "int64"


def test_samples_are_cropped_and_repeated_to_the_jobs_range(prepare):
    samples = tokens(12, 6)
    prepared = prepare("token_ids", samples=samples, dims={"seq": {"min": 2, "opt": 4, "max": 12}})
    assert rows_of(prepared, name="input_ids") == sorted(samples["input_ids"][:, :4].tolist())
    [longest] = prepared.examples(Purpose.SEARCH, ShapePoint.MAX)[0].inputs["input_ids"].tolist()
    assert longest in np.tile(samples["input_ids"], 2).tolist()
    assert prepared.examples_of(Purpose.SEARCH, ExampleKind.OWN_SIZES)[0].inputs["input_ids"].shape == (1, 6)
    assert (prepared.info.notes, prepared.info.resized) == ([], None)


def test_samples_outside_the_jobs_range_are_not_passed_off_as_checked(prepare):
    info = prepare("token_ids", samples=tokens(12, 6), dims={"seq": 4}).info
    assert info.resized
    assert "12 of the 12 samples are outside" in info.notes[0]


def test_a_folder_of_calls_may_have_any_sizes(prepare):
    folder = prepare.folder()
    for length in (3, 7, 11):
        np.savez(folder / f"{length}.npz", **tokens(length // 3, length))
    assert prepare("token_ids", samples=folder).info.signature.dims["seq"].max == 11


def test_samples_are_grouped_for_a_fixed_batch(prepare):
    images = np.random.default_rng(0).normal(size=(48, 3, 32, 32)).astype("float32")
    assert rows_of(prepare(cnn("four", 4, [4, 2048]), samples={"x": images})) == sorted(images.tolist())


def test_samples_may_hold_the_settings(prepare):
    prepared = prepare("scalar_inputs", samples={"x": ROWS, "k": 4, "temperature": np.full(12, 0.5)})
    inputs = prepared.examples(Purpose.SEARCH)[0].inputs
    assert (inputs["k"].tolist(), inputs["temperature"].tolist()) == (4, 0.5)


def test_an_input_without_a_shape_takes_that_of_its_samples(prepare):
    model = mlp("unranked")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    signature = prepare(model, samples={"x": ROWS}).info.signature
    assert (signature.batch_dim, signature.dims["x_dim1"].opt) == ("x_dim0", 64)


def test_samples_whose_reference_is_nan_are_passed_over_or_refused(prepare):
    samples = tokens(24, 6)
    samples["attention_mask"][::4] = False
    examples = prepare("token_ids", samples=samples).examples(Purpose.SEARCH)
    assert all(example.inputs["attention_mask"].all() for example in examples)
    samples["attention_mask"][:] = False
    with pytest.raises(InvalidSamplesError, match="output y holds NaN"):
        prepare("token_ids", samples=samples)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": None, "inputIds": np.ones((4, 6))}, "no array for input_ids.* did you mean input_ids"),
        ({"input_ids": np.ones((3, 6), int)}, "input_ids has 3, token_type_ids has 4"),
        ({"input_ids": np.ones((4, 7), int)}, r"token_type_ids has the shape \[1, 6\]"),
        ({"input_ids": np.ones(4, int)}, "wrong number of axes"),
        ({"input_ids": np.full((4, 6), 0.5)}, "float64 samples for input_ids have values that int64 cannot hold"),
        ({"input_ids": np.full((4, 6), "word")}, "values that int64 cannot hold"),
        (tokens(0, 6), "at least one"),
    ],
)
def test_samples_that_do_not_fit_are_shown_beside_what_the_model_expects(prepare, changes, message):
    samples = {name: array for name, array in (tokens(4, 6) | changes).items() if array is not None}
    with pytest.raises(InvalidSamplesError, match=rf"{message}.*\nThe model expects input_ids int64\[batch, seq\]"):
        prepare("token_ids", samples=samples)


def test_ids_beyond_the_table_blame_the_samples(prepare):
    with pytest.raises(InvalidSamplesError, match=r"fails on the samples .* Gather node word"):
        prepare("token_ids", samples=tokens(4, 6) | {"input_ids": np.full((4, 6), 100)})


def test_channels_last_is_pointed_out(prepare):
    with pytest.raises(InvalidSamplesError, match="channels last"):
        prepare("control_cnn", samples={"x": np.ones((4, 32, 32, 3))})


def test_floats_that_would_overflow_are_refused(prepare):
    with pytest.raises(InvalidSamplesError, match="float32 cannot hold"):
        prepare(mlp("samples"), samples={"x": np.full((4, 64), 1e300)})


BAD_FILES = {
    "pickled data, which can run code": npy(np.array([{}, []], object), allow_pickle=True),
    "holds pickled": b"\x80\x04}q\x00.",
    "cut off or damaged": npy(ROWS)[:-4],
    "cannot fit in": npy(ROWS).replace(b"(12, 64), }       ", b"(123456789, 64), }"),
    "not a zip file": b"PK\x03\x04" + bytes(40),
    "Save or copy them again": safetensors.numpy.save({"x": ROWS})[:-4],
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "a text file.* Samples are a .txt": b"1,2,3\n",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_samples_file_is_explained(prepare, message):
    (path := prepare.folder() / "samples.npz").write_bytes(BAD_FILES[message])
    with pytest.raises(InvalidSamplesError, match=message):
        prepare(mlp("samples"), samples=path)


def test_missing_samples_name_their_field(prepare):
    with pytest.raises(SourceNotFoundError, match=r"Check spec\.inputs\.samples\.uri"):
        prepare(mlp("samples"), samples=prepare.folder() / "samples.npz")


def test_an_archive_that_unpacks_past_the_limit_is_refused_unread(prepare, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SAMPLE_BYTES", 2**20)
    with zipfile.ZipFile(path := prepare.folder() / "samples.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(2**21))
    with pytest.raises(InvalidSamplesError, match=r"unpack to 2\.0 MiB, and the limit is 1\.0 MiB"):
        prepare(mlp("samples"), samples=path)
