"""Which calls share a batch, and in what order batches and the pieces of large calls run."""

import numpy as np
import pytest

from enginetune.api.signature import Signature, TensorSpec
from enginetune.serve.batch_queue import QueuedCall
from enginetune.serve.scheduler import Scheduler

X = TensorSpec(name="x", dtype="int64", shape=[2, "batch"], batch_axis=1)
ROWS = Signature(inputs=[X], outputs=[X], batch_dim="batch")


def scheduler(*calls, signature=ROWS, by_time=True):
    """It has room for four rows, at ten units each. A call is its rows and its key."""
    made = Scheduler(signature, 40, 1, fewer_rows_are_quicker=by_time)
    for number, (rows, key) in enumerate(calls):
        put(made, number, rows, key)
    return made


def put(made, number, rows, key="a", **options):
    inputs = {"x": np.tile(np.arange(rows), (2, 1))}
    made.put(QueuedCall(None, number, inputs, rows, ("x",), 16 * rows, 10 * rows, number), key, **options)


def numbers(made, now=100, running=()):
    return [call.number for call in made.take(now, running)]


def all_numbers(made):
    return list(iter(lambda: numbers(made), []))


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([(1, "a")] * 6, [[0, 1, 2, 3], [4, 5]]),
        ([(1, "a"), (1, "b"), (1, "a"), (1, "b")], [[0, 2], [1, 3]]),
        ([(3, "a"), (2, "a"), (1, "a"), (2, "a")], [[0, 2], [1, 3]]),
        ([(4, "a"), (1, "b"), (1, "a")], [[0], [1], [2]]),
        ([(1, None), (1, None)], [[0], [1]]),
        ([(9, "a"), (1, "a"), (1, "b")], [[0], [1], [0], [2], [0]]),
        ([(12, "a"), (5, "a")], [[0], [1], [0], [1], [0]]),
    ],
    ids=["full", "keys", "what fits", "oldest first", "no key", "large and small", "two large"],
)
def test_the_order_of_runs(calls, expected):
    assert all_numbers(scheduler(*calls)) == expected


def test_the_pieces_of_a_call_have_each_of_its_rows_once():
    made = scheduler((10, "a"))
    pieces = [(call.first_row, call.inputs["x"][1].tolist()) for [call] in iter(lambda: made.take(0, ()), [])]
    assert pieces == [(0, [0, 1, 2, 3]), (4, [4, 5, 6, 7]), (8, [8, 9])]


def test_a_call_whose_shapes_depend_on_its_values_stays_whole():
    assert all_numbers(scheduler((9, None), signature=ROWS.replace(data_dependent_shapes=True))) == [[0]]


@pytest.mark.parametrize(("by_time", "rows"), [(True, 2), (False, 4)])
def test_slow_rows_make_smaller_pieces_unless_every_run_is_a_full_batch(by_time, rows):
    made = scheduler(by_time=by_time)
    made.learn(16, 0.01)
    made.learn(16, 0.09)
    put(made, 0, 4)
    assert made.take(0, ())[0].rows == rows


def test_a_batch_waits_for_its_delay_unless_it_is_full():
    made = scheduler((1, "a"), (2, "b"), (2, "b"))
    made.small.delay_seconds = 5
    assert [numbers(made, 4), numbers(made, 4), made.small.next_due(), numbers(made, 5)] == [[1, 2], [], 5, [0]]


@pytest.mark.parametrize(("seconds", "running", "expected"), [(0.002, 20, [0, 1]), (0.002, 30, []), (1, 20, [])])
def test_a_batch_starts_early_behind_a_short_run_that_is_no_larger(seconds, running, expected):
    made = scheduler((1, "a"), (1, "a"))
    made.learn(16, seconds)
    assert numbers(made, running=[running]) == expected


def test_a_suspect_has_nothing_beside_it():
    made = scheduler((1, "a"), (1, "a"))
    made.learn(16, 0.001)
    put(made, 2, 1, is_suspect=True)
    assert [numbers(made, running=running) for running in ([10], [], [10], [])] == [[], [2], [], [0, 1]]


def test_a_withdrawn_call_does_not_run():
    made = scheduler((1, "a"), (1, "a"), (9, "a"), (1, None))
    made.withdraw(lambda call: call.number != 1)
    assert all_numbers(made) == [[1]]
