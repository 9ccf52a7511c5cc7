"""The queue that groups waiting calls into batches."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from enginetune.api.signature import Signature
from enginetune.model.prepared import Arrays


@dataclass(eq=False, slots=True)
class QueuedCall:
    """A call whose inputs have been checked, or some of its rows."""

    front: Any
    number: int
    inputs: Arrays
    rows: int
    outputs: tuple[str, ...]
    input_bytes: float
    cost: float
    arrived: float
    row_share: float = 0
    """The outputs of one of its rows, as a share of the memory that a batch's outputs may take."""
    first_row: int = 0
    """The place of its first row in the call that the front sent."""


def can_batch(signature: Signature) -> bool:
    """Whether requests may share a batch. Where values decide an output's shape, a neighbour could change it."""
    return signature.batch_dim is not None and not signature.data_dependent_shapes


class BatchQueue:
    """Hands out batches whose costs add up to at most `capacity`. The oldest call goes first, so that none starves."""

    def __init__(self, capacity: float, delay_seconds: float = 0) -> None:
        self.delay_seconds = delay_seconds
        """How long a batch that is not full waits for more calls."""
        self._capacity = capacity
        self._groups: dict[Hashable, list[QueuedCall]] = {}
        self._costs: dict[Hashable, float] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def put(self, call: QueuedCall, key: Hashable | None) -> None:
        """Calls with equal keys may share a batch. A call without a key runs alone."""
        if key is None:
            self._groups[call], self._costs[call] = [call], math.inf
        elif group := self._groups.get(key):
            group.append(call)
            self._costs[key] += call.cost
        else:
            self._groups[key], self._costs[key] = [call], call.cost

    def withdraw(self, is_unwanted: Callable[[QueuedCall], bool]) -> None:
        for key, group in list(self._groups.items()):
            if any(map(is_unwanted, group)):
                self._keep(key, [call for call in group if not is_unwanted(call)])

    def take(self, now: float, at_least: float = 0) -> list[QueuedCall]:
        """Returns the next batch that is full or has waited long enough, if one costs `at_least`."""
        due, at_least = now - self.delay_seconds, min(at_least, self._capacity)
        ready = [
            key
            for key, cost in self._costs.items()
            if cost >= at_least and (cost >= self._capacity or self._groups[key][0].arrived <= due)
        ]
        if not ready:
            return []
        key = min(ready, key=lambda each: self._groups[each][0].arrived)
        group = self._groups[key]
        if self._costs[key] <= self._capacity:
            self._keep(key, [])
            return group
        batch, left, room = group[:1], [], self._capacity - group[0].cost
        for call in group[1:]:
            if call.cost <= room:
                batch.append(call)
                room -= call.cost
            else:
                left.append(call)
        self._keep(key, left)
        return batch

    def next_due(self) -> float:
        """Returns the time at which the oldest call has waited long enough."""
        return min((group[0].arrived for group in self._groups.values()), default=math.inf) + self.delay_seconds

    def _keep(self, key: Hashable, calls: list[QueuedCall]) -> None:
        if calls:
            self._groups[key], self._costs[key] = calls, sum(call.cost for call in calls)
        else:
            del self._groups[key], self._costs[key]
