"""Rewrites or builds the likely next trials on spare cores, while the device works on this one."""

import os
import signal
import threading
import time
from contextlib import suppress
from typing import Self

from enginetune.api.errors import EnginetuneError
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.registry import backend
from enginetune.tuning.measure.messages import Compile, Rewrite, Rewritten
from enginetune.tuning.measure.supervisor import Supervisor

_REWRITE_SECONDS = 600
_NICENESS = 10


class Lookahead:
    """A further child that fills the cache of graphs, or that of builds. A wrong guess or a failure costs nothing."""

    def __init__(self, context: TuningContext, *, builds: bool = False) -> None:
        self._child = Supervisor(context, is_spare=True)
        self._builds = builds
        self._changed = threading.Condition()
        self._wanted: list[Candidate] = []
        self._paused = self._closed = False
        self._current: tuple[Candidate, float] | None = None
        self._spent: dict[Candidate, float] = {}
        self._thread = threading.Thread(target=self._work, name="enginetune-lookahead", daemon=True)

    @property
    def pid(self) -> int | None:
        return self._child.pid

    def expect(self, candidates: list[Candidate]) -> None:
        """Takes the place of the list before it. What has been begun goes on."""
        with self._changed:
            self._wanted = list(candidates)
            self._changed.notify_all()

    def progress(self) -> dict[Candidate, float]:
        """The seconds that have gone into each candidate that is done or under way."""
        with self._changed:
            running = {self._current[0]: time.monotonic() - self._current[1]} if self._current else {}
            return self._spent | running

    def pause(self, paused: bool) -> None:
        """Freeze the process and its compilers: a low priority would still compete for memory, caches and the GPU."""
        with self._changed:
            self._paused = paused
            self._signal(signal.SIGSTOP if paused else signal.SIGCONT)
            self._changed.notify_all()

    def halt(self) -> None:
        """End the process, and so free what it holds of the device. `expect` starts another."""
        with self._changed:
            self._wanted = []
            while self._current:
                self._signal(signal.SIGKILL)
                self._changed.wait(0.05)
            self._child.stop()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.halt()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def _signal(self, number: int) -> None:
        if pid := self._child.pid:
            with suppress(ProcessLookupError):
                os.killpg(pid, number)

    def _work(self) -> None:
        with self._child:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._closed or (self._wanted and not self._paused))
                    if self._closed:
                        return
                    candidate, started = self._current = self._wanted.pop(0), time.monotonic()
                    os.setpriority(os.PRIO_PROCESS, self._child.start().pid, max(_NICENESS, os.nice(0)))
                is_done = False
                try:
                    is_done = self._prepare(candidate)
                finally:
                    with self._changed:
                        if is_done:
                            self._spent[candidate] = time.monotonic() - started
                        self._current = None
                        self._changed.notify_all()

    def _prepare(self, candidate: Candidate) -> bool:
        request = Compile(candidate=candidate) if self._builds else Rewrite(candidate=candidate)
        seconds = backend(candidate.backend).build_seconds if self._builds else _REWRITE_SECONDS
        try:
            self._child.ask(request, Rewritten, seconds)
        except EnginetuneError:
            return False
        return True
