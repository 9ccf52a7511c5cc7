"""Runs live calls on a new engine, and judges it against the engine that answered them."""

import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np

from enginetune.api.engine import StoredEngine
from enginetune.api.errors import InvalidInputsError
from enginetune.api.pipeline import SETTINGS_FILE, TOKENIZER_FILE
from enginetune.model.prepared import Arrays
from enginetune.model.reference.distance import distance
from enginetune.runtime.engine import Engine
from enginetune.runtime.joining import Joiner
from enginetune.serve.lending import LiveBatch

MOST_SECONDS = 60
_BATCHES = 40
_FEWEST_TIMED = 5
# A live call is timed once, on a busy machine. So only a large loss is clear, and the worst tenth does not count.
_CLEARLY_SLOWER, _SLACK_SECONDS, _OUTLIERS = 1.5, 0.0003, 0.1
# Each engine's error was measured on samples, and live calls can be harder.
_ERRORS_OF_TOLERANCE, _LEAST_TOLERANCE = 4, 0.02
# A near tie can flip a label.
_MOST_DIFFERING = 0.05
_MAX_CAUSE_LENGTH = 300


@dataclass(frozen=True)
class _Outcome:
    old_seconds: float
    new_seconds: float
    differences: list[float]
    """For each call, that of its worst output."""


class _FailedError(Exception):
    """The new engine fails on a call that the old one answered."""


class Proof:
    """Lives in the new engine's runner, before that gets any call of its own."""

    def __init__(self, engine: Engine, serving: StoredEngine, pid: int) -> None:
        self._engine, self._joiner, self._old, self._pid = engine, Joiner(engine), serving, pid
        new, files = engine.record, (SETTINGS_FILE, TOKENIZER_FILE)
        self._same_tokens = all(new.files.get(name) == serving.files.get(name) for name in files)
        self._same_model = self._same_tokens and new.model.digest == serving.model.digest
        # An engine with more lanes gives each a smaller share of the device.
        self._allowed = _CLEARLY_SLOWER * max(new.concurrency / serving.concurrency, 1)

    def objection(self, lender: Connection) -> str | None:
        """Returns why the engine must not serve, or None. The reason holds nothing that a request said."""
        outcomes: list[_Outcome] = []
        deadline = time.monotonic() + MOST_SECONDS
        try:
            with lender, suppress(EOFError, ConnectionError):  # The engine that serves may crash meanwhile.
                while len(outcomes) < _BATCHES:
                    lender.send(deadline - time.monotonic())
                    if not (batch := lender.recv()):
                        break
                    started = time.monotonic()
                    outcomes += filter(None, [self._try(batch)])
                    time.sleep(min(2 * (time.monotonic() - started), max(deadline - time.monotonic(), 0)))
        except _FailedError as error:
            return str(error)
        return self._differs(outcomes) or self._is_slower(outcomes)

    def _try(self, batch: LiveBatch) -> _Outcome | None:
        try:
            answers, seconds = self._run(batch)
            if seconds > (limit := self._allowed * batch.seconds + _SLACK_SECONDS):
                # That run was cold, and shared the device with the calls that go on.
                with _paused(self._pid, limit):
                    seconds = min(seconds, self._run(batch)[1])
        except Exception as error:
            if isinstance(error, InvalidInputsError) and not self._same_tokens:
                return None  # These are the old tokenizer's ids.
            cause = "".join(str(error).strip() or type(error).__name__)[:_MAX_CAUSE_LENGTH].rstrip(".")
            raise _FailedError(f"it failed on a live call: {cause}") from None
        pairs = list(zip(batch.answers, answers, strict=True))
        for old, new in pairs:
            if name := next((n for n in old if np.isfinite(old[n]).all() and not np.isfinite(new[n]).all()), None):
                raise _FailedError(f"its output {name} had values that are not finite on a live call")
        differences = [max(distance(new[name], old[name]) for name in old) for old, new in pairs if self._same_model]
        return _Outcome(batch.seconds, seconds, differences)

    def _run(self, batch: LiveBatch) -> tuple[list[Arrays], float]:
        """Runs the calls as this engine would have joined them."""
        names, signature = list(batch.answers[0]), self._engine.signature
        if missing := [name for name in names if name not in {spec.name for spec in signature.outputs}]:
            raise InvalidInputsError(f"It has no output {missing[0]}.")
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for number, call in enumerate(batch.calls):
            key = self._joiner.key(call) if signature.inputs == self._old.signature.inputs else None
            groups[number if key is None else key].append(number)
        started, answers = time.monotonic(), dict[int, Arrays]()
        for group in groups.values():
            answers.update(zip(group, self._joiner.run([batch.calls[n] for n in group], names), strict=True))
        return [answers[number] for number in range(len(batch.calls))], time.monotonic() - started

    def _differs(self, outcomes: Sequence[_Outcome]) -> str | None:
        errors = sum(each.accuracy.relative_error or 0 for each in (self._old, self._engine.record) if each.accuracy)
        tolerance = max(_ERRORS_OF_TOLERANCE * errors, _LEAST_TOLERANCE)
        differences = [each for outcome in outcomes for each in outcome.differences]
        large = [each for each in differences if each > tolerance]
        if len(large) <= max(_MOST_DIFFERING * len(differences), 1):
            return None
        return (
            f"with the same weights, it answered {len(large)} of {len(differences)} live calls differently, "
            f"by up to {max(large):.2g}"
        )

    def _is_slower(self, outcomes: Sequence[_Outcome]) -> str | None:
        ordered = sorted(outcomes, key=lambda each: each.new_seconds - self._allowed * each.old_seconds)
        usual = ordered[: len(ordered) - max(int(_OUTLIERS * len(ordered)), 1)]
        old, new = sum(each.old_seconds for each in usual), sum(each.new_seconds for each in usual)
        if len(outcomes) < _FEWEST_TIMED or new <= self._allowed * old + _SLACK_SECONDS * len(usual):
            return None
        return f"it took {new / old:.1f} times as long on {len(outcomes)} live batches"


@contextmanager
def _paused(pid: int, most_seconds: float) -> Iterator[None]:
    """Stops a process for a moment. Merely holding its calls back would leave its runtime's threads spinning."""

    def send(number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    timer = threading.Timer(most_seconds, send, [signal.SIGCONT])
    send(signal.SIGSTOP)
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        send(signal.SIGCONT)
