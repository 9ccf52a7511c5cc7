"""Lanes go to callers in the order in which they asked."""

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
