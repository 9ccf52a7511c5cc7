"""Lanes go to callers in the order in which they asked."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginetune.runtime.lane import LanePool
from tests.builders import eventually


def test_a_caller_in_a_loop_cannot_overtake_one_that_waits():
    pool, order = LanePool(["lane"]), []

    def call(name):
        lane = pool.take()
        order.append(name)
        pool.give_back(lane)

    lane = pool.take()
    with ThreadPoolExecutor(1) as threads:
        threads.submit(call, "waiting")
        eventually(lambda: pool._waiters)
        pool.give_back(lane)
        call("looping")
    assert order == ["waiting", "looping"]


def test_closing_turns_away_those_who_wait_and_those_who_come_later():
    pool = LanePool(["lane"])
    pool.take()
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(pool.take)
        eventually(lambda: pool._waiters)
        pool.close()
    for take in (waiting.result, pool.take):
        with pytest.raises(RuntimeError, match="closed"):
            take()


def test_a_large_call_borrows_a_free_lane_until_somebody_asks_for_one():
    pool, used, both = LanePool(["own", "spare"]), [], threading.Barrier(2)

    def run(lane, batch):
        used.append(lane)
        if batch < 2:
            both.wait(30)
            if lane == "spare":
                asking.append(threads.submit(pool.take))
                eventually(lambda: pool._waiters)
            else:
                eventually(lambda: asking and asking[0].done())
        return -batch

    with ThreadPoolExecutor(1) as threads:
        asking = []
        assert pool.share(pool.take(), run, range(6)) == [0, -1, -2, -3, -4, -5]
    assert (asking[0].result(), used.count("spare")) == ("spare", 1)


def test_a_lone_lane_runs_one_batch_while_the_next_is_made_ready_and_each_learns_of_its_own_values():
    class Lane:
        notes, sessions, running, saw = [], [], 0, False

        def run(self, batch, *_):
            self.running += 1
            eventually(lambda: len(ready) > min(batch + 1, 7))
            assert self.running == 1
            self.running, self.saw = 0, batch % 3 == 0

        def saw_outside(self):
            saw, self.saw = self.saw, False
            return saw

    def run(lane, batch):
        ready.append(batch)
        eventually(lambda: batch == 0 or own.running or len(done) == batch)
        lane.run(batch, ())
        done.append(batch)
        eventually(lambda: batch == 7 or own.running or len(done) > batch + 1)
        return lane.saw_outside()

    pool, ready, done = LanePool([own := Lane()]), [], []
    assert pool.share(pool.take(), run, range(8), overlaps=True) == [n % 3 == 0 for n in range(8)]
    assert not pool._free


def test_a_borrowed_lane_comes_back_when_a_batch_fails():
    pool = LanePool(["own", "spare"])
    with pytest.raises(ZeroDivisionError):
        pool.share(pool.take(), lambda lane, batch: 1 / batch, [1, 0, 1, 1])
    assert list(pool._free) == ["spare"]
