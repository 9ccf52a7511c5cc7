"""A real child process that is killed, frozen or starved costs one request."""

import os
import signal

import psutil
import pytest

from enginetune.child import ChildFailure
from enginetune.tuning.measure import supervisor
from enginetune.tuning.measure.messages import Evaluate, Evaluation, Race, RaceResult
from enginetune.tuning.measure.supervisor import Supervisor
from tests.builders import candidate, eventually, tuning_context

# A process that is caught between vfork and its child's exec waits for that child, and is not shown as stopped.
FROZEN = {psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP}


class Watched(Supervisor):
    """Tells a test when its child begins and ends timing."""

    def __init__(self, context, on_timing):
        super().__init__(context)
        self.on_timing = on_timing

    def _timing(self, has_begun):
        super()._timing(has_begun)
        self.on_timing(has_begun)


def evaluate(child, timeout=120, seconds=0.1, **options):
    return child.ask(Evaluate(candidate=candidate(**options), seconds=seconds), Evaluation, timeout)


def test_a_child_is_kept_after_an_error_and_replaced_after_a_crash_or_a_hang(tmp_path):
    crashes = []
    with Watched(tuning_context("control_cnn", tmp_path), lambda _: crashes and crashes.pop()()) as child:
        evaluate(child)
        first = child.pid
        with pytest.raises(ChildFailure, match="does not run fp8"):
            evaluate(child, precision="fp8")
        assert child.pid == first

        crashes.append(lambda: os.kill(first, signal.SIGSEGV))
        with pytest.raises(ChildFailure, match="crashed with SIGSEGV") as crash:
            evaluate(child, seconds=5)
        assert "Segmentation fault" in crash.value.log

        frozen = child.start().pid
        os.kill(frozen, signal.SIGSTOP)
        with pytest.raises(ChildFailure, match="hung"):
            evaluate(child, timeout=0.5)
        assert not psutil.pid_exists(frozen)
        assert evaluate(child).timing.calls


def test_the_next_child_starts_ahead_is_frozen_during_timing_and_ends_with_the_supervisor(tmp_path):
    frozen, before = [], set(psutil.Process().children())

    def on_timing(has_begun):
        if has_begun and ahead:
            frozen.append(eventually(lambda: ahead[0].status() in FROZEN))

    def others():
        return [each for each in set(psutil.Process().children()) - before if each.pid != child.pid]

    with Watched(tuning_context("control_cnn", tmp_path), on_timing) as child:
        child.renew(another_may_follow=True)
        ahead = others()
        child.ask(Race(candidates=[candidate()], seconds=0.1), RaceResult, 120)
        assert frozen == [True]
        child.renew(another_may_follow=False)
        assert (child.pid, others()) == (ahead.pop().pid, [])
        assert evaluate(child).timing.calls
        child.renew(another_may_follow=True)
        with child.variables(CUDA_LAUNCH_BLOCKING="1"):
            evaluate(child)
            assert psutil.Process(child.pid).environ()["CUDA_LAUNCH_BLOCKING"] == "1"
        child.renew(another_may_follow=True)
    assert set(psutil.Process().children()) <= before


def test_a_child_is_stopped_before_the_container_runs_out_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "memory_limit", lambda: 2**20)
    with Supervisor(tuning_context("control_cnn", tmp_path)) as child, pytest.raises(ChildFailure) as failure:
        evaluate(child)
    assert failure.value.out_of_memory
