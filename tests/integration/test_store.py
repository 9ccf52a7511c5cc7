"""One contract for every store: a folder, and a real S3 server."""

import errno
import itertools
import json
import os
import re
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import optuna
import pytest
from optuna.storages import JournalStorage

from enginetune.api.errors import (
    DamagedStateError,
    DiskFullError,
    InvalidSpecError,
    StoreUnreachableError,
    UnsuitableStoreError,
)
from enginetune.store.commit import FolderCommit
from enginetune.store.journal import ObjectJournal
from enginetune.store.objects import Store
from tests.damage import DAMAGES
from tests.engines import write_engine
from tests.s3 import KEYS, free_ports, program

WORKER = """
import sys, optuna
from enginetune.store.journal import ObjectJournal
from enginetune.store.objects import Store
storage = optuna.storages.JournalStorage(ObjectJournal(Store(sys.argv[1]), "journal"))
study = optuna.create_study(study_name="shared", storage=storage, load_if_exists=True)
study.optimize(lambda trial: int(sys.argv[2]), n_trials=10)
"""


def use(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return Store(str(tmp_path / "a store"))
    s3 = request.getfixturevalue("s3")
    use(monkeypatch, s3.env)
    return Store(f"{s3.uri}/{uuid.uuid4().hex}")


def test_objects_come_back_as_they_were_written(store, tmp_path):
    store.check()
    (tmp_path / "large").write_bytes(content := bytes(range(256)) * 50_000)
    store.put("a/large", tmp_path / "large")
    store.put("ab", b"")
    assert store.sizes("a") == {"a/large": len(content)}
    assert store.download("a/large", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content
    store.delete("a/large", "never there")
    assert (store.get("a/large"), store.get("ab"), store.download("a/large", tmp_path / "none")) == (None, b"", False)


def test_exactly_one_of_many_writers_creates_an_object(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: store.create("claim", b"%d" % number), range(8)))
    assert sum(won) == 1
    assert store.get("claim") == b"%d" % won.index(True)


def test_processes_that_share_a_journal_lose_no_trial(store):
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, store.uri, str(number)]) for number in range(3)]
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    study = optuna.load_study(study_name="shared", storage=JournalStorage(ObjectJournal(store, "journal")))
    assert sorted(trial.value for trial in study.trials) == [0] * 10 + [1] * 10 + [2] * 10


@pytest.mark.parametrize("overtaken", [True, False])
def test_a_journal_goes_on_without_the_answer_to_a_write_that_is_settled(bucket, overtaken):
    store, release, answered = bucket, threading.Event(), []

    class Sluggish(Store):
        def create(self, key, content):
            first = self.get(key) is None and key.endswith("00000000.json")
            if first and overtaken:
                ObjectJournal(store, "journal").append_logs([{"by": "another"}])
            created = super().create(key, content)
            if first:
                answered.append(release.wait(30))
            return created

    ObjectJournal(Sluggish(store.uri), "journal").append_logs([{"by": "us"}])
    assert not answered
    release.set()
    assert ObjectJournal(store, "journal").read_logs(0) == [{"by": "another"}] * overtaken + [{"by": "us"}]


def test_a_roles_variables_override_the_usual_ones_and_never_show(s3, monkeypatch):
    use(monkeypatch, s3.env | {"ENGINETUNE_STORE_AWS_SECRET_ACCESS_KEY": "not-the-right-key"})
    Store(s3.uri, role="MODEL").check()
    with pytest.raises(UnsuitableStoreError, match="refused a request") as raised:
        Store(s3.uri).check()
    assert "not-the-right-key" not in str(raised.value)


def test_a_store_that_is_down_is_a_passing_error(monkeypatch):
    use(monkeypatch, KEYS | {"AWS_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"})
    with pytest.raises(StoreUnreachableError, match="Cannot reach the store s3://bucket"):
        Store("s3://bucket", retry_timeout=0.5).get("key")


def test_a_store_that_ignores_create_if_absent_is_refused(monkeypatch):
    class Careless(BaseHTTPRequestHandler):
        """Accepts every write, as S3 servers did before they knew If-None-Match."""

        def do_PUT(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = b"<DeleteResult><Deleted><Key>key</Key></Deleted></DeleteResult>"
            self.send_response(200)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_POST = do_DELETE = do_PUT  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use(monkeypatch, KEYS | {"AWS_ENDPOINT": f"http://127.0.0.1:{server.server_port}"})
        with pytest.raises(UnsuitableStoreError, match="does not honour create-if-absent"):
            Store("s3://bucket").check()
        server.shutdown()


def test_a_conflict_with_a_write_that_then_fails_is_tried_again(monkeypatch):
    writes = []

    class Conflicting(BaseHTTPRequestHandler):
        """Answers as Amazon's S3 does while another conditional write is in flight. SeaweedFS waits instead."""

        def do_PUT(self):
            writes.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.answer(409 if len(writes) == 1 else 200)

        def do_GET(self):
            self.answer(404)

        def answer(self, status):
            self.send_response(status)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Conflicting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use(monkeypatch, KEYS | {"AWS_ENDPOINT": f"http://127.0.0.1:{server.server_port}"})
        assert Store("s3://bucket").create("key", b"ours")
        server.shutdown()
    assert writes == [b"ours", b"ours"]


class Death(Exception):  # noqa: N818
    pass


def commit(store, folder, writer, before_request=lambda: None):
    """Writes three files that all hold the writer's name."""

    class Watched:
        def __getattr__(self, name):
            before_request()
            return getattr(store, name)

    (folder := folder / writer).mkdir(exist_ok=True)
    for name in ("first", "second", "last"):
        (folder / name).write_text(writer)
    FolderCommit(Watched(), "whole", "last", "staging").write(folder, ["first", "second"])


@pytest.mark.parametrize("dies", [False, True], ids=["overtaken", "killed"])
def test_a_folder_is_one_writers_whenever_a_second_comes_between(store, tmp_path, dies):
    winners = set()
    for step in itertools.count():
        requests, place = itertools.count(), Store(f"{store.uri}/{step}")

        def interrupt(requests=requests, place=place, step=step):
            if next(requests) == step:
                commit(place, tmp_path, "b")
                if dies:
                    raise Death

        with suppress(Death):
            commit(place, tmp_path, "a", interrupt)
        (winner,) = {place.get(f"whole/{name}") for name in ("first", "second", "last")}
        winners.add(winner)
        assert place.sizes("staging") == {}
        if next(requests) <= step:
            break
    assert winners == {b"a", b"b"}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("victim", ["choice.json", "second", "last"])
def test_a_damaged_staged_file_is_never_published(store, tmp_path, victim, damage):
    class Dying(Store):
        def put(self, key, content):
            if key.startswith("whole/"):
                raise Death
            super().put(key, content)

    with pytest.raises(Death):
        commit(Dying(store.uri), tmp_path, "a")
    (key,) = (key for key in store.sizes("staging") if key.endswith(victim))
    DAMAGES[damage](store, key)
    commit(store, tmp_path, "b")
    assert [store.get(f"whole/{name}") for name in ("first", "second", "last")] == [b"b"] * 3


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("number", [0, 1])
def test_a_damaged_or_missing_journal_entry_is_named(store, number, damage):
    for trial in range(3):
        ObjectJournal(store, "journal").append_logs([{"trial": trial}])
    DAMAGES[damage](store, f"journal/0000000{number}.json")
    with pytest.raises(DamagedStateError, match=f"journal/0000000{number}.json is"):
        ObjectJournal(store, "journal").append_logs([{"trial": 3}])


def test_no_flipped_bit_of_a_journal_entry_goes_unseen(tmp_path):
    store, logs = Store(str(tmp_path)), [{"op_code": 4, "values": [0.25], "user_attr": {"a": None}}]
    ObjectJournal(store, "journal").append_logs(logs)
    content = (file := tmp_path / "journal/00000000.json").read_bytes()
    assert json.loads(content)["logs"] == logs  # Earlier releases read only this.
    for place, bit in itertools.product(range(len(content)), range(8)):
        file.write_bytes(content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :])
        with pytest.raises(DamagedStateError):
            ObjectJournal(store, "journal").read_logs(0)


WRITES = """
import os, pathlib, sys
from enginetune.catalog.pull import pull
from enginetune.runtime.stored import Origin
from enginetune.store.objects import Store
root = pathlib.Path(sys.argv[1])
store = Store(str(root / "new/store"))
for write in (
    lambda: store.put("a/b/bytes", b"1"),
    lambda: store.put("a/b/bytes", root / "file"),
    lambda: store.create("c/d/created", b"2"),
    lambda: store.move("e/f/moved", root / "file"),
    lambda: store.delete("e/f/moved"),
    lambda: pull(Origin.at(str(root / "first")), None, root / "new/pulled/engine"),
    lambda: pull(Origin.at(str(root / "second")), None, root / "new/pulled/engine"),
):
    write()
    os.sched_yield()
"""


def test_each_write_is_on_the_disk_before_it_counts(tmp_path):
    (tmp_path / "file").write_text("content")
    for name in ("first", "second"):
        write_engine(tmp_path / name, name)
    calls = "trace=/^(fsync|rename.*|link.*|unlink.*|mkdir.*|rmdir|sched_yield)$"
    trace = [program("strace", "strace"), "-yze", calls, "-o", tmp_path / "trace"]
    subprocess.run([*trace, sys.executable, "-c", WRITES, tmp_path], check=True)

    synced, waiting, named = set(), set(), []
    for line in (tmp_path / "trace").read_text().splitlines():
        call, paths = line.partition("(")[0], re.findall(rf'["<]({re.escape(str(tmp_path))}[^">]*)', line)
        if call == "sched_yield":  # A write has returned.
            assert not waiting
        elif call == "fsync":
            synced.update(paths)
            waiting -= set(paths)
        elif paths and call.startswith(("rename", "link")):
            source, target = paths[-2:]
            assert source in synced, line
            if target.endswith("engine.json"):
                assert not waiting
            if target.endswith("pulled/engine"):
                assert {f"{source}/model.onnx", f"{source}/engine.json"} <= synced
            named.append(Path(target).name)
            waiting.add(str(Path(target).parent))
        elif paths and ".enginetune-pull" not in line:
            waiting = waiting - {paths[-1]} | {str(Path(paths[-1]).parent)}
    assert named[:5] == ["bytes", "bytes", "created", "moved", "engine"]
    assert named[-1] == "engine.json"
    assert not (tmp_path / "new/store/e").exists()


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_disk_that_fills_up_while_syncing_keeps_the_old_object(tmp_path, monkeypatch, number):
    def fail(_):
        raise OSError(number, os.strerror(number))

    store, file = Store(str(tmp_path / "store")), tmp_path / "file"
    store.put("key", b"old")
    file.write_text("new")
    monkeypatch.setattr(os, "fsync", fail)
    for write, *arguments in ((store.put, "key", b"new"), (store.create, "other", b"new"), (store.move, "key", file)):
        with pytest.raises(DiskFullError):
            write(*arguments)
    assert {path.name: path.read_bytes() for path in store.folder.iterdir()} == {"key": b"old"}


def test_a_moved_file_is_in_the_store_and_a_folder_makes_no_copy(store, tmp_path):
    (file := tmp_path / "file").write_text("content")
    inode = file.stat().st_ino
    store.move("a/b", file)
    assert (store.get("a/b"), file.exists()) == (b"content", False)
    assert not store.folder or (store.folder / "a/b").stat().st_ino == inode


def test_other_uris_are_refused():
    with pytest.raises(InvalidSpecError, match=r"^ftp://host/x is not a store"):
        Store("ftp://user:password@host/x")
