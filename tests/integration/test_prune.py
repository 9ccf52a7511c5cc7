"""`enginetune catalog prune` removes what is unused and ours, and nothing else."""

import os
import shutil
import time
from datetime import timedelta

import filelock
import pytest

import enginetune
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.prune import Pruning
from enginetune.catalog.rules.listing import Listing
from enginetune.runtime.stored import fetch
from enginetune.store.objects import Store
from enginetune.tuning.local import open_run
from enginetune.tuning.prepare import prepare
from enginetune.tuning.prepared_store import fetch_prepared, prepared_identity
from tests.builders import eventually, quick_job
from tests.catalogs import catalog, names
from tests.engines import FORMAT_1, publish, write_engine
from tests.s3 import upload_folder
from tests.serving import serving

pytestmark = pytest.mark.usefixtures("store")

RELEASED_JOB = FORMAT_1 / "store/jobs/default/tiny/local"
(RELEASED_ENGINE,) = (FORMAT_1 / "store/engines/default").iterdir()
UID = "0a1b2c3d-0000-4000-8000-123456789abc"
THEIRS = [
    "jobs/etl/daily/2026-01-01/part-0.parquet",
    f"jobs/etl/daily/{UID}/runs/0123456789abcdef.json",
    "jobs/etl/daily/local/studies/notes.json",
    "engines/search/prod/index.bin",
    "engines/resnet50/fp16/model.plan",
    "engines/default/resnet-20260101/model.onnx",
    "engines/default/resnet-20260101/trials.jsonl",
    "engines/default/first/notes.txt",
    f"engines/default/{RELEASED_ENGINE.name}/notes.txt",
    "models/default/0123456789abcdef/model.onnx",
    "jobs/default/tiny/local/notes.txt",
    "jobs/default/tiny/local/prepared/0123456789abcdef/model/mine.onnx",
]


def age(folder, hours):
    for file in folder.rglob("*"):
        os.utime(file, (time.time() - 3600 * hours,) * 2)


def keys(store):
    return {key for key in Store(str(store)).sizes() if not key.startswith("scratch")}


def pruned(*flags):
    return sorted((each["kind"], each["name"]) for each in catalog("prune", "--json", *flags).json["removed"])


def test_what_is_in_use_stays(store, history):
    publish(store, "pinned", namespace="other")
    catalog("promote", "pinned")
    publish(store, "newer", namespace="other")
    for job, hours in (("abandoned", 25), ("recent", 1), ("running", 25)):
        age(shutil.copytree(RELEASED_JOB, store / f"jobs/default/{job}/local"), hours)
    for name, hours in (("cut-short-0123abcd", 25), ("publishing-0123abcd", 0)):
        folder = store / "engines/default" / name
        age(shutil.copytree(RELEASED_ENGINE, folder, ignore=shutil.ignore_patterns("engine.json")), hours)

    with filelock.FileLock(store / "scratch/default.running.lock"):
        before, planned = keys(store), pruned("--dry-run")
        assert keys(store) == before
        assert pruned() == planned
    gone = {"slow", "cut-short-0123abcd", "abandoned"}
    assert {name.removeprefix("default/") for _, name in planned} == gone
    assert before - keys(store) == {
        key for key in before if gone & {part.removesuffix(".json") for part in key.split("/")}
    }
    assert names() == {"first", "second", "pinned", "newer"}


def test_an_engine_stays_to_roll_back_to_unless_none_is_asked_for(history):
    catalog("prune")
    assert names() == {"first", "second"}
    catalog("prune", "--keep", "0")
    assert "no earlier engine" in catalog("promote", "token_ids", "--rollback").err


def test_a_users_files_stay_wherever_they_lie_in_a_store_of_format_1(store, history):
    shutil.copytree(FORMAT_1 / "store/jobs", store / "jobs")
    # A publish that got as far as its first file. Only the study shows whose folder this is.
    (unfinished := store / "engines/default" / RELEASED_ENGINE.name).mkdir()
    shutil.copy(RELEASED_ENGINE / "model.onnx", unfinished)
    for key in THEIRS:
        Store(str(store)).put(key, b'{"theirs": 1}')
    age(store, hours=72)

    assert pruned("--keep", "0") == [
        ("engine", "first"),
        ("engine", "slow"),
        ("study", "default/tiny"),
        ("unfinished", unfinished.name),
    ]
    assert {key for key in keys(store) if "second" not in key} == set(THEIRS)


def test_jobs_share_one_copy_of_their_model_until_the_last_has_gone(store, tmp_path):
    jobs = [quick_job(RELEASED_ENGINE / "model.onnx", name=name, search={"seed": len(name)}) for name in ("a", "bb")]
    for job in jobs:
        with open_run(job, store) as run:
            prepare(run)
    assert [key.split("/")[0] for key in keys(store) if key.endswith(".onnx")] == ["models"]
    with open_run(jobs[1], store) as run:
        assert pruned("--idle", "0s", "--store", store) == [("study", "default/a")]
        assert fetch_prepared(run, prepared_identity(run)).path.stat().st_size
    enginetune.tune(jobs[0], trials=1)
    assert [kind for kind, _ in pruned("--idle", "0s")] == ["model", "study", "study"]
    assert {key.split("/")[0] for key in keys(store)} == {"catalog", "engines", "hints"}


def test_a_cache_goes_after_a_month(store, history):
    ours, theirs = "caches/tensorrt-0123456789abcdef", "caches/redis-0123456789abcdef/dump"
    for key in (f"{ours}/old", theirs):
        Store(str(store)).put(key, b"1")
    age(store / "caches", hours=31 * 24)
    Store(str(store)).put(f"{ours}/new", b"1")
    catalog("prune", "--idle", "0s")
    assert {key for key in keys(store) if key.startswith("caches")} == {f"{ours}/new", theirs}


def test_a_history_of_format_1_lists_pulls_promotes_and_prunes(store):
    shutil.copytree(FORMAT_1 / "history", store)
    assert (len(names()), names("--current")) == (6, {"retrained", "pinned"})
    assert catalog("pull", "v1", "served", "--json").json["name"] == "retrained"
    assert pruned() == [("engine", "newer"), ("engine", "oldest"), ("engine", "slow")]
    assert names("--current") == {"retrained", "pinned"}
    assert catalog("promote", "v1", "--rollback", "--json").json["name"] == "earlier"
    assert fetch(str(store / "engines/released/earlier")).record.name == "earlier"


def test_a_uri_is_never_followed_to_the_files_of_another_engine(store, history):
    theirs = publish(store, "theirs", namespace="other")

    class Misled(StoreCatalog):
        def read(self, namespace=None):
            found = super().read(namespace).entries
            return Listing(
                [e.replace(spec=e.spec.replace(uri=theirs.as_uri())) if e.name == "slow" else e for e in found]
            )

    removals, problems = Pruning(Misled(Store(str(store))), keep=0).run()
    assert [removal.name for removal in removals] == ["first"]
    assert "slow is kept" in problems[0]
    assert fetch(str(theirs)).record.name == "theirs"


def test_a_tenants_bucket_is_swept_only_when_it_is_named(store, history, bucket):
    upload_folder(bucket, RELEASED_JOB, f"jobs/default/tiny/{UID}")
    for name in ("first", "second", "slow"):
        upload_folder(bucket, store / "engines/default" / name, f"engines/default/{name}")

    class OfCluster(StoreCatalog):
        def read(self, namespace=None):
            found = super().read(namespace).entries
            return Listing(
                [e.replace(spec=e.spec.replace(uri=bucket.uri_of(f"engines/default/{e.name}"))) for e in found]
            )

        def is_running(self, namespace, job, uid):
            return False

    def kinds(**named):
        return [
            each.kind
            for each in Pruning(OfCluster(Store(str(store))), keep=0, untouched=timedelta(0), **named).run()[0]
        ]

    assert kinds() == ["engine", "engine"]
    assert bucket.sizes("jobs")
    assert kinds(sweep=(bucket.uri,)) == ["study"]
    assert {key.rpartition("/")[0] for key in bucket.sizes()} == {"engines/default/second"}


def test_the_engines_and_studies_of_a_cluster_are_left_to_that_cluster(bucket, tmp_path):
    for name in ("first", "second"):
        upload_folder(bucket, write_engine(tmp_path / name, name), f"engines/default/{name}")
    upload_folder(bucket, RELEASED_JOB, f"jobs/default/tiny/{UID}")
    before = bucket.sizes()
    for command in (["prune", "--idle", "0s"], ["resolve", "token_ids"], ["promote", "token_ids", "--rollback"]):
        assert "If this is a cluster's bucket, use --cluster" in catalog(*command, "--store", bucket.uri).err
    assert bucket.sizes() == before
    assert names("--store", bucket.uri) == {"first", "second"}
    assert catalog("pull", "first", "served", "--store", bucket.uri).status == 0


def test_a_catalog_of_0_2_0_lists_loads_promotes_and_prunes(store):
    shutil.copytree(FORMAT_1 / "0.2.0/store", store)
    opened = enginetune.Catalog(store)

    def states():
        return {e.spec.model.version: (e.state.pinned, e.state.regressed, e.state.held) for e in opened.list("fraud")}

    usual, before = (False, False, None), opened.list()
    assert states() == {
        "v1": usual,
        "v2": (True, False, None),
        "v3": (False, False, "rolled-back"),
        "v4": (False, True, None),
    }
    assert opened.show("fraud@v4").spec.comparison.problems
    for entry in before:
        with opened.load(entry.name, any_version=True) as engine:
            assert engine.record.name == entry.name
    # The first change writes every state file anew, and loses nothing of any.
    opened.promote("fraud@v2")
    assert opened.list() == before
    assert not (store / "catalog/default/checks").exists()
    assert opened.promote("fraud@v1").name == opened.show("fraud").name
    assert {kind for kind, _ in pruned("--keep", "0", "--idle", "0s")} == {"engine", "model", "study"}
    assert states() == {"v1": (True, False, None)}
    assert {key.split("/")[0] for key in keys(store)} <= {"catalog", "engines", "hints"}


def test_a_catalog_with_sealed_states_opens(store):
    shutil.copytree(FORMAT_1 / "0.2.0/store/engines", store / "engines")
    shutil.copytree(FORMAT_1 / "sealed", store / "catalog/default")
    opened = enginetune.Catalog(store)
    assert [entry.spec.model.version for entry in opened.list("fraud", current=True)] == ["v2"]
    assert (opened.show("fraud@v3").state.held, opened.show("fraud@v4").spec.comparison.result) == (
        "rolled-back",
        "regressed",
    )


@pytest.mark.parametrize("way", ["name", "uri"])
@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_an_engine_stays_while_a_server_runs_it(store, bucket, history, place, way):
    opened = bucket if place == "bucket" else Store(str(store))
    if place == "bucket":
        upload_folder(bucket, store / "engines", "engines")
        upload_folder(bucket, store / "catalog", "catalog")
    flags = ["--store", opened.uri]
    with serving("first" if way == "name" else opened.uri_of("engines/default/first"), *flags) as server:
        eventually(lambda: opened.folder or bucket.sizes("leases"))
        assert pruned("--keep", "0", *flags) == [("engine", "slow")]
        assert "A server is running first" in catalog("delete", "first", *flags).err
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert pruned("--keep", "0", *flags) == [("engine", "first")]
