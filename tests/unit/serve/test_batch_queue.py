"""Which requests share a batch."""

import numpy as np
import pytest

from enginetune.api.signature import Signature, TensorSpec
from enginetune.serve.batch_queue import BatchQueue, QueuedCall, batch_key

SIGNATURE = Signature(
    inputs=[
        TensorSpec(name="x", dtype="float32", shape=["seq", "batch"], batch_axis=1),
        TensorSpec(name="temperature", dtype="float32", shape=[]),
    ],
    outputs=[],
    batch_dim="batch",
)


def key(seq=3, rows=1, temperature=1.0):
    return batch_key({"x": np.full((seq, rows), rows, "f"), "temperature": np.array(temperature, "f")}, SIGNATURE)


def batches(*requests):
    """The places in line of the requests in each batch of up to four rows. A request is its rows and its key."""
    queue, calls = BatchQueue(4), [QueuedCall({}, rows, group, None) for rows, group in requests]
    for call in calls:
        queue.put(call)
    queue.close()
    return [[calls.index(call) for call in batch] for batch in iter(queue.take, [])]


def test_requests_may_differ_only_in_their_rows():
    assert key(rows=1) == key(rows=5)
    assert len({key(), key(seq=4), key(temperature=0.5)}) == 3


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([(1, "a")] * 6, [[0, 1, 2, 3], [4, 5]]),
        ([(1, "a"), (1, "b"), (1, "a"), (1, "b")], [[0, 2], [1, 3]]),
        ([(3, "a"), (2, "a"), (1, "a"), (2, "a")], [[0, 2], [1, 3]]),
        ([(1, "a"), (9, "a"), (1, "a")], [[0, 2], [1]]),
        ([(1, None), (1, None)], [[0], [1]]),
    ],
    ids=["full", "keys", "what fits", "oversized", "no key"],
)
def test_a_batch_is_the_oldest_request_and_those_that_fit_with_it(requests, expected):
    assert batches(*requests) == expected


def test_a_withdrawn_request_does_not_run():
    queue, kept, dropped = BatchQueue(4), QueuedCall({}, 1, "a", None), QueuedCall({}, 1, "a", None)
    queue.put(dropped)
    queue.put(kept)
    queue.withdraw(dropped)
    assert queue.take() == [kept]
