"""The protocol between a parent and a real child process."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest

from enginetune.api.spec import BackendName
from enginetune.child import Child, ChildFailure, FailureKind, run_in_child
from tests.builders import eventually
from tests.in_child import FieldError, chatter, crash_beside_a_fork, fail, fail_at_field

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def importable_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def test_what_a_child_prints_disturbs_neither_its_events_nor_its_answer(capfd):
    events, plug_in = [], BackendName("faulty")
    with closing(Child()) as child:
        assert child.call(partial(chatter, plug_in), 60, events.append) == plug_in
    assert (events, capfd.readouterr()) == (["halfway"], ("", ""))


def test_our_errors_keep_their_class_and_attributes_but_no_secret():
    with closing(Child()) as child:
        with pytest.raises(FieldError, match="refused") as raised:
            child.call(partial(fail_at_field, "model.uri", "https://me:hunter2@host/x refused"), 60)
        assert child.call(os.getpid, 60) == child.pid
    assert (raised.value.place, "hunter2" in str(raised.value)) == ("model.uri", False)


@pytest.mark.parametrize(
    ("request_", "kind", "words"),
    [
        (partial(fail, KeyError("x")), FailureKind.RUNTIME, "KeyError at in_child.py"),
        (partial(fail, MemoryError()), FailureKind.MEMORY, "MemoryError"),
        (partial(fail, OSError(errno.ENOSPC, "full")), FailureKind.DISK, "full"),
        (partial(signal.raise_signal, signal.SIGKILL), FailureKind.MEMORY, "was killed"),
        (partial(sys.exit, "last words"), FailureKind.CRASH, "exit status 1: last words"),
        (crash_beside_a_fork, FailureKind.CRASH, "crashed with SIGABRT"),
    ],
)
def test_any_other_end_has_a_kind(request_, kind, words):
    with pytest.raises(ChildFailure, match=words) as raised:
        run_in_child(request_, 60)
    assert raised.value.kind is kind


def test_a_child_that_does_not_even_read_a_large_request_times_out():
    with closing(Child()) as child:
        child.send_signal(signal.SIGSTOP)
        with pytest.raises(ChildFailure) as raised:
            child.call(partial(len, bytes(2**24)), 0.3)
    assert raised.value.timed_out
    assert not psutil.pid_exists(child.pid)


def test_a_killed_parent_leaves_no_child_no_compiler_and_no_scratch_folder(tmp_path):
    script = (
        "import functools, sys; from enginetune.child import Child; from tests.in_child import compile_forever\n"
        "Child().call(functools.partial(compile_forever, sys.argv[1]), on_event=lambda text: print(text, flush=True))"
    )
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen([sys.executable, "-c", script, scratch], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"compiling\n"
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(descendants) == 2
    eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in descendants))
    assert not scratch.exists()
