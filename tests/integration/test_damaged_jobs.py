"""Any one damaged file of a job is made again, or named with its repair. None changes a result."""

import json
import random
import shutil

import onnx
import pytest

import enginetune
from enginetune.api.errors import DamagedStateError, LimitsNotMetError
from enginetune.catalog.locate import Place
from enginetune.runtime.stored import Origin, fetch
from enginetune.store import layout
from enginetune.store.objects import Store, file_digest
from enginetune.tuning.prepare import prepare
from enginetune.tuning.prepared_store import fetch_prepared, find_prepared, prepared_identity
from enginetune.tuning.report.find import find_reports
from enginetune.tuning.run import Run
from enginetune.tuning.search.export import export_studies
from tests.builders import quick_job
from tests.damage import DAMAGES
from tests.engines import FORMAT_1

RELEASE = FORMAT_1 / "0.2.0"
SEARCH = {"backends": ["onnxruntime"], "precisions": ["fp32"]}
FLIPS = 25
STRICT = quick_job(RELEASE / "churn.onnx", 1, search=SEARCH, objective={"maxLatency": "0.00001ms"})


def copy_of(folder, tmp_path):
    return Store(str(shutil.copytree(folder, tmp_path / "store")))


def exported(store, job, tmp_path):
    runs = export_studies(Place(store=str(store.folder)).open(), job, None, tmp_path / "study.log")
    return [trial for run in runs for trial in run.trials]


def weights(path):
    return [onnx.numpy_helper.to_array(tensor).tobytes() for tensor in onnx.load(path).graph.initializer]


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """The output folder of a job that missed its limit: a model, examples, a study and the report of its failure."""
    with pytest.raises(LimitsNotMetError):
        enginetune.tune(STRICT, output=(folder := tmp_path_factory.mktemp("failed")))
    shutil.rmtree(folder / "scratch")
    return folder


@pytest.mark.parametrize("damage", DAMAGES)
def test_each_file_of_a_job_is_made_again_or_named(failed, tmp_path, damage):
    store = copy_of(failed, tmp_path)
    run, intact = Run(STRICT, store, tmp_path / "scratch"), {key: store.get(key) for key in store.sizes()}
    entries = sorted(filter(layout.JOURNAL_ENTRY.parse, intact))
    (report,) = filter(layout.TARGET_FAILURE.parse, intact)
    for key, content in intact.items():
        DAMAGES[damage](store, key)
        prepare(run)
        fetch_prepared(run, prepared_identity(run))
        if key not in (*entries, report):
            assert {each: store.get(each) for each in store.sizes()} == intact
        elif damage == "missing" and key in (entries[-1], report):
            pass  # That is the same as a kill before the write, as in the next test.
        elif key in entries:
            with pytest.raises(DamagedStateError, match=f"{key} is .* spec.rerun"):
                exported(store, "test", tmp_path)
        else:
            with pytest.raises(DamagedStateError, match=f"{key}, is damaged"):
                find_reports("test", Place(store=str(store.folder)), None, None)
        store.put(key, content)
    assert len(exported(store, "test", tmp_path)) == 1
    assert find_reports("test", Place(store=str(store.folder)), None, None)[0].content.startswith(b"<!doctype")


def test_a_study_without_its_last_entry_goes_on(failed, tmp_path):
    store = copy_of(failed, tmp_path)
    store.delete(max(filter(layout.JOURNAL_ENTRY.parse, store.sizes())))
    lenient = quick_job(RELEASE / "churn.onnx", 1, search=SEARCH)
    assert enginetune.tune(lenient, output=store.folder).best.engine


def test_a_new_job_publishes_the_sources_weights_and_not_a_damaged_copy_of_0_2_0(tmp_path):
    store = copy_of(RELEASE / "store", tmp_path)
    (links,) = store.folder.glob("jobs/default/churn/local/runs/*.links.json")
    copy = store.folder / "models/default" / json.loads(links.read_text())["model"] / "model.onnx"
    intact = file_digest(copy)
    original = weights(copy)[0]
    copy.write_bytes(copy.read_bytes().replace(original, bytes([original[0] ^ 1]) + original[1:]))
    assert file_digest(copy) != intact
    status = enginetune.tune(quick_job(RELEASE / "churn.onnx", 1, search=SEARCH), output=store.folder)
    assert file_digest(copy) == intact
    published = store.folder / "engines/default" / status.best.engine / "model.onnx"
    assert weights(published) == weights(RELEASE / "churn.onnx") != []


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("folder", "job"), [("store", "tiny"), ("0.2.0/store", "spam")])
def test_engines_are_not_compared_on_damaged_examples(tmp_path, folder, job, damage):
    store = copy_of(FORMAT_1 / folder, tmp_path)
    (engine,) = store.folder.glob(f"engines/default/{job}-*")
    record = fetch(Origin.at(str(engine)), None).record
    prefix = find_prepared(store, record).folder.relative_to(store.folder).as_posix()
    for key in store.sizes(prefix):
        content = store.get(key)
        DAMAGES[damage](store, key)
        with pytest.raises(DamagedStateError, match=prefix):
            find_prepared(store, record)
        store.put(key, content)


def test_a_flipped_bit_in_a_journal_without_checksums_gives_no_traceback(tmp_path):
    store, draw, named = copy_of(RELEASE / "store", tmp_path), random.Random(0), 0
    for file in sorted(store.folder.glob("jobs/default/churn/local/studies/*/*")):
        content = file.read_bytes()
        for place in draw.sample(range(len(content)), FLIPS):
            file.write_bytes(content[:place] + bytes([content[place] ^ 1 << draw.randrange(3)]) + content[place + 1 :])
            try:
                exported(store, "churn", tmp_path)
            except DamagedStateError as error:
                assert file.name in str(error)  # noqa: PT017
                named += 1
        file.write_bytes(content)
    assert named > FLIPS
