"""Passes the fronts' requests for generations to an engine's decoding loop, and its tokens back."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from enginetune.model.decoding.generation import Event
from enginetune.serve import wire

if TYPE_CHECKING:
    from enginetune.pipelines.loop import DecodingLoop


class Generations:
    """The generations that a runner has in flight. `explain` turns an error into one that a front can pass on."""

    def __init__(self, loop: "DecodingLoop", explain: Callable[[Exception], Exception]) -> None:
        self._loop, self._explain = loop, explain
        self._running: dict[tuple[Hashable, int], Callable[[], None]] = {}

    def start(self, front: Hashable, order: wire.Generate, send: Callable[[list[wire.Generated]], None]) -> None:
        """Starts a generation, which is kept until its front withdraws it. A front does so however it has ended."""

        def emit(event: Event) -> None:
            send([wire.Generated(order.number, self._explain(event) if isinstance(event, Exception) else event)])

        self._running[front, order.number] = self._loop.submit(order.request, emit)

    def withdraw(self, front: Hashable, numbers: set[int] | None = None) -> None:
        """Ends some of a front's generations, or all."""
        for key in list(self._running) if numbers is None else [(front, number) for number in numbers]:
            if key[0] is front and (withdraw := self._running.pop(key, None)):
                withdraw()
