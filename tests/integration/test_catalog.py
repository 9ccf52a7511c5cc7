"""`enginetune catalog`, on a folder and on a real S3 server."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

import enginetune
from enginetune.catalog.prune import Pruning
from enginetune.catalog.pull import pull
from enginetune.catalog.stored import StoreCatalog
from enginetune.runtime.stored import Origin, fetch
from enginetune.store.objects import Store
from tests import engines
from tests.engines import assert_original_outputs, publish, write_engine


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """The default output folder, on a machine that knows no cluster."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "enginetune-output"


@pytest.fixture
def history(store):
    for name, ms in (("first", 2), ("second", 1), ("slow", 3)):
        publish(store, name, ms=ms)


def catalog(*arguments):
    return engines.enginetune("catalog", *arguments)


def names(*arguments):
    return {entry["name"] for entry in catalog("list", "--json", *arguments).json}


def leave(store, key, *, hours):
    (store / key).parent.mkdir(parents=True, exist_ok=True)
    (store / key).write_bytes(b"left")
    os.utime(store / key, (time.time() - 3600 * hours,) * 2)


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


def test_a_damaged_record_does_not_hide_the_others(store, history):
    (store / "engines/default/first/engine.json").write_text("{")
    assert names() == {"second", "slow"}
    assert "is damaged" in catalog("list").err


def test_a_pin_outlasts_faster_engines_until_it_is_lifted(store, history):
    assert catalog("promote", "slow").status == 0
    publish(store, "fastest", ms=0.1)
    assert catalog("resolve", "token_ids").out == "slow\n"
    catalog("promote", "token_ids", "--rollback")
    assert names("--current") == {"fastest"}
    catalog("promote", "token_ids", "--unpin")
    publish(store, "later", ms=0.1)
    assert names("--current") == {"later"}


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


def test_prune_never_follows_a_uri_to_the_files_of_another_engine(store, history):
    theirs = publish(store, "theirs", namespace="other")

    class Misled(StoreCatalog):
        def entries(self, namespace=None):
            found = super().entries(namespace)
            return [e.replace(spec=e.spec.replace(uri=theirs.as_uri())) if e.name == "slow" else e for e in found]

    removals, problems = Pruning(Misled(Store(str(store)))).run()
    assert [removal.name for removal in removals] == ["first"]
    assert "slow is kept" in problems[0]
    assert fetch(str(theirs)).record.name == "theirs"


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    return Store(f"{s3.uri}/{tmp_path.name}")


@pytest.mark.parametrize("leftover", ["right", "wrong"])
def test_a_pull_from_s3_continues_where_it_stopped(bucket, tmp_path, leftover):
    weights, key = os.urandom(3 * 2**20), "engines/default/first/weights"
    bucket.upload_folder(write_engine(tmp_path / "source", files={"weights": weights}), key[:-8], last="engine.json")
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
    bucket.upload_folder(write_engine(tmp_path / "source", files={"weights": b"0"}), "engine", last="engine.json")
    bucket.put("engine/weights", b"1")
    uri = bucket.uri_of("engine")
    assert f"weights in {uri} does not have the digest" in catalog("pull", uri, "served").err
    assert fetch("served").record.name == "earlier"
    with pytest.raises(enginetune.EnginetuneError, match="does not have the digest"):
        enginetune.load(uri)


def test_prune_leaves_the_engines_and_studies_of_a_cluster_to_that_cluster(bucket, tmp_path):
    for name in ("first", "second"):
        bucket.upload_folder(write_engine(tmp_path / name, name), f"engines/default/{name}", last="engine.json")
    bucket.put("jobs/default/job/0a1b/studies/0.json", b"{}")
    assert catalog("prune", "--idle", "0s", "--store", bucket.uri, "--json").json["removed"] == []
    assert names("--store", bucket.uri) == {"first", "second"}


def test_prune_keeps_what_is_in_use(store, history):
    publish(store, "pinned", namespace="other")
    catalog("promote", "pinned")
    publish(store, "newer", namespace="other")
    for job, hours in (("abandoned", 25), ("recent", 1), ("running", 25)):
        leave(store, f"jobs/default/{job}/local/studies/0.json", hours=hours)
    leave(store, "engines/default/cut-short/model.onnx", hours=25)
    leave(store, "engines/default/publishing/model.onnx", hours=0)

    def files():
        return {key for key in Store(str(store)).sizes() if not key.startswith("scratch")}

    with filelock.FileLock(store / "scratch/default.running.lock"):
        before, planned = files(), catalog("prune", "--dry-run", "--json").json["removed"]
        assert files() == before
        assert catalog("prune", "--json").json["removed"] == planned
    gone = {"first", "slow", "newer", "cut-short", "abandoned"}
    assert {removal["name"].removeprefix("default/") for removal in planned} == gone
    assert before - files() == {key for key in before if key.split("/")[2].removesuffix(".json") in gone}
    assert names() == {"second", "pinned"}


def test_prune_can_keep_an_engine_to_roll_back_to(history):
    catalog("prune", "--keep", "1")
    assert names() == {"first", "second"}
    assert catalog("promote", "token_ids", "--rollback", "--json").json["name"] == "first"
    catalog("prune")
    assert "no earlier engine" in catalog("promote", "token_ids", "--rollback").err
