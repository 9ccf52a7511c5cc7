"""A catalog with a damaged file, a killed command or a full disk. None of them changes what is current."""

import os
import random
import shutil
import subprocess
from collections import Counter
from contextlib import contextmanager, suppress
from unittest import mock

import pytest

import enginetune
from enginetune.api.errors import DamagedStateError, EnginetuneError
from enginetune.store.objects import Store
from tests.builders import eventually
from tests.catalogs import catalog, names
from tests.damage import DAMAGES
from tests.engines import FORMAT_1, publish
from tests.serving import serving, tokens
from tests.sites import Folder, new_job

SEEDS = int(os.environ.get("HISTORY_SEEDS", "3"))
COMMANDS = ["tune"] * 4 + ["re-apply", "promote", "roll back", "unpin", "prune", "prune"]
STATE, RECORD = "catalog/default/{}.json", "engines/default/{}/engine.json"


class Killed(BaseException):
    pass


@contextmanager
def killed_after(writes):
    """Lets that many writes to any store through, and no later one. It yields a list of those that were made."""
    made, originals = [], {name: getattr(Store, name) for name in ("put", "create", "delete", "move")}

    def counted(name):
        def write(store, key, *arguments):
            if len(made) == writes:
                raise Killed
            made.append(key)
            return originals[name](store, key, *arguments)

        return write

    def delete(store, *keys):
        for key in keys:
            counted("delete")(store, key)

    with (
        mock.patch.multiple(Store, **{name: counted(name) for name in originals} | {"delete": delete}),
        suppress(Killed),
    ):
        yield made


def current(site):
    """Returns the current engine's name, and whether it is pinned."""
    return next(((entry.name, entry.state.pinned) for entry in site.catalog.list("tiny", current=True)), None)


def files(site):
    return {key: site.store.get(key) for key in site.store.sizes() if not key.startswith("scratch/")}


def copy_of(site, folder):
    shutil.rmtree(folder, ignore_errors=True)
    copy = Folder(shutil.copytree(site.store.folder, folder))
    copy.tuned = list(site.tuned)
    return copy


def draw_command(site, jobs, chance):
    kind = chance.choice(COMMANDS) if jobs else "tune"
    if kind == "tune":
        jobs.append(new_job(len(jobs), jobs, chance))
    job = jobs[-1] if kind == "tune" else chance.choice(jobs)
    engine, keep = chance.choice([entry.name for entry in site.catalog.list()] or [""]), chance.randrange(3)

    def command(at):
        with suppress(EnginetuneError):
            match kind:
                case "tune" | "re-apply":
                    at.apply(job)
                case "promote":
                    at.catalog.promote(engine)
                case "roll back" | "unpin":
                    at.catalog.promote("tiny", rollback=kind == "roll back", unpin=kind == "unpin")
                case "prune":
                    at.catalog.prune(keep=keep, idle="0s")

    return kind, command


def assert_kept(site, before, engine, but=None):
    now = files(site)
    own = {key for key in before if engine and key.startswith(f"engines/default/{engine[0]}/")} - {but}
    assert {key: now.get(key) for key in own} == {key: before[key] for key in own}


def play(folder, chance):
    """Each command runs on a sound store, and on copies with a fault. Those end as it began or as it ends."""
    site, jobs, seen = Folder(folder / "sound"), [], Counter()
    for _ in range(16):
        kind, command = draw_command(site, jobs, chance)
        start, before, stored = copy_of(site, folder / "start"), current(site), files(site)
        with killed_after(None) as writes:
            command(site)
        after = current(site)

        for count in chance.sample(range(len(writes)), min(3, len(writes))):
            faulty = copy_of(start, folder / "faulty")
            with killed_after(count):
                command(faulty)
            assert current(faulty) in (before, after), f"{kind}, killed before {writes[count]}"
            assert_kept(faulty, stored, before)
            command(faulty)
            assert current(faulty) == after, f"{kind}, repeated after a kill before {writes[count]}"
            assert faulty.catalog.prune(keep=0, idle="0s")[1] == []
            assert current(faulty) == after
            assert_kept(faulty, files(site) if after == before else {}, after)
            seen["killed", kind] += 1

        for key in chance.sample(sorted(stored), min(3, len(stored))):
            faulty, how = copy_of(start, folder / "faulty"), chance.choice(sorted(DAMAGES))
            DAMAGES[how](faulty.store, key)
            try:
                assert current(faulty) == before, f"{key} is {how}"
            except DamagedStateError:
                assert key in faulty.catalog.read().damage[0].message
                seen["stopped", how] += 1
            command(faulty)
            faulty.catalog.prune(keep=0, idle="0s")
            if faulty.catalog.read().damage:
                faulty.store.put(key, stored[key])
            now = current(faulty)
            # A job replaces its own engine if that is damaged.
            is_repair = kind == "re-apply" and before and f"/{before[0]}/" in key and not before[1]
            assert is_repair or now in (before, after), f"{kind}, while {key} is {how}"
            if now == before:
                assert_kept(faulty, stored, before, but=key)
            seen["damaged", kind] += 1
    return seen


def test_no_fault_changes_what_is_current_or_deletes_it(tmp_path):
    seen = Counter()
    for seed in range(SEEDS):
        try:
            seen += play(tmp_path / str(seed), random.Random(seed))
        except AssertionError as error:
            error.add_note(f"The seed is {seed}.")
            raise
    wanted = {(fault, kind) for fault in ("killed", "damaged") for kind in ("tune", "promote", "roll back", "prune")}
    assert wanted | {("stopped", how) for how in DAMAGES} <= seen.keys()


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize("file", [STATE, RECORD])
def test_a_damaged_file_stops_its_model_alone_and_names_the_repair(store, history, file, how):
    publish(store, "unrelated", model={"name": "other", "digest": "sha256:other"})
    catalog("promote", "second")
    DAMAGES[how](Store(str(store)), key := file.format("second"))
    for command in ("resolve", "show", "promote --rollback", "list --current", "delete --force", "prune --keep 0"):
        answer = catalog(*command.split(), "token_ids")
        assert (answer.status != 0, str(store / key) in answer.err) == (True, True), command
    assert catalog("resolve", "other").out == "unrelated\n"
    assert {"first", "slow"} <= names()

    repair = "promote second" if file == STATE else "delete second --force"
    assert f"enginetune catalog {repair.replace('promote second', 'promote ENGINE')}" in answer.err
    assert catalog(*repair.split()).status == 0
    assert names("--current") == {"second" if file == STATE else "first", "unrelated"}


@pytest.mark.parametrize("how", ["emptied", "cut", "missing"])
@pytest.mark.parametrize("file", [STATE, RECORD])
def test_a_store_of_0_2_0_is_not_guessed_at_either(store, file, how):
    shutil.copytree(FORMAT_1 / "0.2.0/store", store)
    pinned = enginetune.Catalog(store).show("fraud").name
    DAMAGES[how](Store(str(store)), file.format(pinned))
    before = sorted(store.glob("engines/*/fraud*/*"))
    with pytest.raises(DamagedStateError, match=pinned):
        enginetune.Catalog(store).show("fraud")
    assert catalog("prune", "--keep", "0", "--idle", "0s").status != 0
    assert sorted(store.glob("engines/*/fraud*/*")) == before


@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_engine_is_not_promoted_and_a_damaged_current_one_keeps_the_others(store, history, how):
    DAMAGES[how](Store(str(store)), "engines/default/first/model.onnx")
    for command in (["first"], ["token_ids", "--rollback"]):
        assert "model.onnx" in catalog("promote", *command).err
    assert names("--current") == {"second"}
    DAMAGES[how](Store(str(store)), "engines/default/second/model.onnx")
    assert "as the current one is damaged" in catalog("prune", "--keep", "0").err
    assert names() == {"first", "second", "slow"}


def test_a_server_stays_on_its_engine_and_counts_the_error(store, history):
    with serving("token_ids", "--follow", "--poll-interval=100ms") as server:
        DAMAGES["cut"](Store(str(store)), RECORD.format("second"))
        eventually(lambda: server.metric("follow_errors_total", stage="poll") >= 3)
        assert server.infer("http", tokens()).get_response()["parameters"] == {"engine": "second"}
        assert RECORD.format("second") in server.log.read_text()


@pytest.mark.parametrize("command", ["prune --keep 0", "delete first"])
def test_a_full_disk_can_be_freed(store, command):
    store.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", store], capture_output=True).returncode:
        pytest.skip("mounting a small disk takes root")
    try:
        for name in ("first", "second"):
            publish(store, name)
        with pytest.raises(OSError, match="No space left"):
            (store / "filler").write_bytes(bytes(2**20))
        assert catalog(*command.split()).status == 0
        assert names() == names("--current") == {"second"}
        assert shutil.disk_usage(store).free
    finally:
        subprocess.run(["umount", store], check=True)
