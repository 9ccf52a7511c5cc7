"""`enginetune catalog`, on a folder and on a real S3 server."""

import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import enginetune
from enginetune.api.errors import InvalidEngineError
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.importing import Import
from enginetune.catalog.pull import pull
from enginetune.catalog.rules.regression import by_records
from enginetune.runtime.stored import Origin, fetch
from enginetune.store.objects import Store
from tests import engines
from tests.catalogs import catalog, names
from tests.engines import admit, assert_original_outputs, publish, record, write_engine
from tests.s3 import upload_folder

pytestmark = pytest.mark.usefixtures("store")


def test_the_table_shows_each_state(history):
    heading, *rows = (line.split() for line in catalog("list").out.splitlines())
    assert heading[:2] == ["NAME", "STATE"]
    assert {row[0]: row[1] for row in rows} == {"first": "-", "second": "current", "slow": "held-back"}
    assert "held-back" in catalog("show", "slow").out


def test_lists_can_be_narrowed(store, history):
    publish(store, "theirs", namespace="other", model={"name": "[bold]Other", "digest": "sha256:abc"})
    assert names("--current") == {"second", "theirs"}
    assert names("[bold]other") == names("sha256:ab") == names("-n", "other") == {"theirs"}
    assert "[bold]Other" in catalog("list").out


def test_stale_shows_what_an_upgrade_leaves_unloadable(store):
    publish(store, "old", runtimeVersion="1.13.1")
    publish(store, "new")
    assert names("--stale") == {"old"}
    assert names("--stale", "--runtime", "onnxruntime=1.13.2") == {"new"}


def test_a_pin_outlasts_faster_engines_until_it_is_lifted(store, history):
    assert catalog("promote", "slow").status == 0
    publish(store, "fastest", ms=0.1)
    assert catalog("resolve", "token_ids").out == "slow\n"
    for _ in range(2):
        catalog("promote", "token_ids", "--rollback")
        assert names("--current") == {"second"}
    catalog("promote", "token_ids", "--unpin")
    publish(store, "later", ms=0.1)
    assert names("--current") == {"later"}


def test_every_command_takes_a_models_name_though_a_folder_has_it_too(store, history, tmp_path):
    (tmp_path / "token_ids").mkdir()
    publish(store, "waiting", ms=1, promote=False, model=record().model.replace(version="2026-52"))
    assert catalog("show", "TOKEN_IDS", "--json").json["name"] == enginetune.load("token_ids").record.name == "second"
    assert enginetune.load("token_ids@2026-52").record.name == "waiting"
    assert engines.enginetune("compare", "token_ids", "token_ids@2026-52", "--recorded").status == 0
    assert engines.enginetune("export", "triton", "token_ids", "models").status == 0
    assert engines.enginetune("report", "token_ids").out.startswith("second.html")
    assert "Its versions: 2026-52" in catalog("show", "token_ids@1").err
    with pytest.raises(InvalidEngineError, match=r"no folder token-id\..*Did you mean token_ids"):
        enginetune.load("token-id")


def test_a_pull_into_a_folder_with_the_models_name_follows_the_catalog(store):
    for name in ("first", "second"):
        publish(store, name)
        assert catalog("pull", "token_ids", "token_ids", "--json").json["name"] == name
    publish(store, "third")
    assert catalog("show", "token_ids", "--store", store, "--json").json["name"] == "third"
    assert catalog("show", "./token_ids", "--store", store, "--json").json["name"] == "second"


def test_a_roll_back_goes_to_the_engine_that_is_named(store, history):
    publish(store, "third", ms=0.1)
    assert "not among those to roll back to" in catalog("promote", "slow", "--rollback").err
    for _ in range(2):
        catalog("promote", "first", "--rollback")
        assert names("--current") == {"first"}


def test_an_engine_that_waits_for_a_pin_outlasts_a_prune_and_is_promoted_by_its_model(store, history):
    catalog("promote", "second")
    publish(store, "waiting", ms=0.1, created="2030-01-01T00:00:00Z")
    publish(store, "worse", ms=50, created="2030-01-02T00:00:00Z")
    catalog("prune")
    assert names() == {"first", "second", "waiting"}
    assert catalog("promote", "token_ids", "--json").json["name"] == "waiting"


def test_two_spellings_are_two_models(store):
    for name in ("Fraud", "fraud"):
        publish(store, f"of-{name.istitle()}".lower(), model={"name": name, "digest": f"sha256:0123abcd{name}"})
    assert (catalog("resolve", "Fraud").out, catalog("resolve", "fraud").out) == ("of-true\n", "of-false\n")
    assert "stands for engines of the models Fraud, fraud" in catalog("delete", "sha256:0123abcd", "--force").err


def test_delete_spares_the_current_engine_unless_forced(store, history):
    assert "second is current" in catalog("delete", "token_ids").err
    assert catalog("delete", "slow").status == catalog("delete", "second", "--force").status == 0
    assert names() == names("--current") == {path.name for path in (store / "engines/default").iterdir()} == {"first"}


def test_import_is_safe_to_repeat_and_can_rename(store, tmp_path):
    folder = write_engine(tmp_path / "elsewhere", "theirs-0123abcd")
    for _ in range(2):
        assert catalog("import", folder, "--json").json["current"]
    assert fetch(str(store / "engines/default/theirs-0123abcd")).digest == fetch(str(folder)).digest
    assert "Another engine is named" in catalog("import", write_engine(tmp_path / "b", "theirs-0123abcd", ms=2)).err
    assert "--model-name: give" in catalog("import", folder, "--model-name", "a/b").err
    flags = ["--model-name", "ranker", "--model-version", "7", "-n", "team", "--no-promote", "--json"]
    assert catalog("import", folder, *flags).json["held"] == "manual"
    catalog("promote", "ranker")
    assert_original_outputs(enginetune.load("ranker@7"))
    assert len(names("--current")) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "secnd"], "Did you mean second?"),
        (["resolve", "token-id"], "Did you mean token_ids?"),
        (["resolve", "token_ids", "--runtime", "1.30"], "--runtime 1.30: give"),
        (["resolve", "token_ids", "--device", "h100"], "--device h100: give"),
        (["resolve", "token_ids", "--device", "9.0"], "The device here is cuda"),
        (["promote", "token_ids"], "is a model"),
        (["prune", "--idle", "soon"], "is not a duration"),
        (["prune", "--namespace", "../x"], "namespace: give a short name"),
        (["delete", "sha256:", "--force"], "at least 8 of its digits"),
        (["show", "token_ids@"], "no engine of version ''"),
        (["list", "--store", "nowhere"], "There is no folder"),
        (["list", "--store", ".", "--cluster"], "Name one catalog"),
        (["list", "--cluster"], "There is no kubeconfig"),
        (["list", "--kubeconfig", "nowhere"], "Cannot use the kubeconfig nowhere"),
        (["pull", "second", "."], "holds files that are not an engine's"),
    ],
)
def test_bad_input_names_the_fix(history, arguments, message):
    answer = catalog(*arguments)
    assert answer.status == 2
    assert message in answer.err


def test_a_broken_kubeconfig_is_not_quoted(tmp_path, monkeypatch):
    (tmp_path / "config").write_text("users: [{user: {token: very-private}\n")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    answer = catalog("list")
    assert "not a valid kubeconfig" in answer.err
    assert "very-private" not in answer.err


def test_pull_replaces_an_engine_only_with_a_whole_one(store, tmp_path):
    publish(store, "first", files={"only-in-first": b"1"})
    assert catalog("pull", "token_ids", "served").status == 0
    weights = publish(store, "second", files={"weights": b"2" * 100}) / "weights"
    weights.write_bytes(b"3" * 100)
    assert "does not have the digest" in catalog("pull", "token_ids", "served").err
    assert fetch("served").record.name == "first"
    weights.write_bytes(b"2" * 100)
    assert catalog("pull", "token_ids", "served", "--json").json["name"] == "second"
    assert {path.name for path in (tmp_path / "served").iterdir()} == {"engine.json", *fetch("served").record.files}
    assert_original_outputs(enginetune.load("served"))


def test_pulls_into_one_folder_take_turns(tmp_path):
    origin = Origin.at(str(write_engine(tmp_path / "source", files={"weights": os.urandom(2**22)})))
    with ThreadPoolExecutor(4) as pool:
        pulled = list(pool.map(lambda _: pull(origin, None, tmp_path / "shared"), range(4)))
    assert {engine.digest for engine in pulled} == {fetch(str(tmp_path / "shared")).digest}


@pytest.mark.parametrize("leftover", ["right", "wrong"])
def test_a_pull_from_s3_continues_where_it_stopped(bucket, tmp_path, leftover):
    weights, key = os.urandom(3 * 2**20), "engines/default/first/weights"
    upload_folder(bucket, write_engine(tmp_path / "source", files={"weights": weights}), key[:-8])
    admit(bucket, "default", "first")
    bucket.delete(key)
    command = ["pull", "token_ids", "served", "--store", bucket.uri]
    assert "lacks its file weights" in catalog(*command).err
    assert not (tmp_path / "served").exists()

    # One side has zeros at the start, so the pull succeeds only if it takes that part from the other.
    zeroed = bytes(1000) + weights[1000:]
    (tmp_path / ".served.enginetune-pull/weights").write_bytes((weights if leftover == "right" else zeroed)[:1000])
    bucket.put(key, zeroed if leftover == "right" else weights)
    assert catalog(*command).status == 0
    assert (tmp_path / "served/weights").read_bytes() == weights
    assert not (tmp_path / ".served.enginetune-pull").exists()


def test_a_flipped_byte_in_s3_leaves_the_served_engine_in_place(bucket, tmp_path):
    write_engine(tmp_path / "served", "earlier")
    upload_folder(bucket, write_engine(tmp_path / "source", files={"weights": b"0"}), "engine")
    bucket.put("engine/weights", b"1")
    uri = bucket.uri_of("engine")
    assert f"weights in {uri} does not have the digest" in catalog("pull", uri, "served").err
    assert fetch("served").record.name == "earlier"
    with pytest.raises(enginetune.EnginetuneError, match="does not have the digest"):
        enginetune.load(uri)


def test_a_pull_that_waited_for_another_downloads_nothing(bucket, tmp_path, monkeypatch):
    upload_folder(bucket, write_engine(tmp_path / "source"), "engine")
    (tmp_path / "shared").mkdir()
    origin, downloads, resume = Origin.at(bucket.uri_of("engine")), [], Store.resume
    waiting = threading.Barrier(3)

    def lock(descriptor, operation, flock=fcntl.flock):
        if not downloads:
            waiting.wait()
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", lock)
    monkeypatch.setattr(Store, "resume", lambda self, key, path: downloads.append(key) or resume(self, key, path))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: pull(origin, None, tmp_path / "shared"), range(3)))
    assert sorted(downloads) == sorted(fetch(str(tmp_path / "shared")).record.files)
    assert not (tmp_path / "shared/.enginetune-pull").exists()


def test_an_import_keeps_what_was_decided_during_its_check(store, history, tmp_path):
    engine, opened = (
        fetch(str(write_engine(tmp_path / "elsewhere", "theirs-0123abcd"))),
        StoreCatalog(Store(str(store))),
    )

    def by_their_records(before, after):
        return by_records(before.record.name, before.record, after.record, "nothing is timed here")

    def while_another_imports_and_pins_it(before, after):
        Import(opened, by_their_records).run(engine, "")
        assert catalog("promote", "theirs-0123abcd").status == 0
        return by_their_records(before, after)

    assert Import(opened, while_another_imports_and_pins_it).run(engine, "").state.pinned
    assert [(e.name, e.state.pinned) for e in enginetune.Catalog(store).list(current=True)] == [
        ("theirs-0123abcd", True)
    ]
