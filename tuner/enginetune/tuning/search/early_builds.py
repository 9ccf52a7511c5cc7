"""Decides which slow builds to begin before their trials, and when they have to leave the device alone."""

from collections.abc import Sequence
from typing import Protocol

from enginetune.backends.options.candidate import Candidate
from enginetune.backends.registry import backend
from enginetune.tuning.search.space import Space


class SpareBuilder(Protocol):
    """A process that builds on spare cores."""

    @property
    def pid(self) -> int | None: ...

    def expect(self, candidates: list[Candidate]) -> None: ...

    def progress(self) -> dict[Candidate, float]: ...

    def halt(self) -> None: ...


class EarlyBuilds:
    """Without a builder it does nothing."""

    def __init__(self, space: Space, builder: SpareBuilder | None = None) -> None:
        self._space, self._builder = space, builder
        self._begun: set[Candidate] = set()
        self._alone: set[Candidate] = set()

    def head_start(self, candidate: Candidate) -> float:
        """The seconds that have gone into its build, unless a trial has had them already."""
        build = self._space.build_of(candidate)
        return self._builder.progress().get(build, 0) if self._builder and build not in self._begun else 0

    def begin(self, candidate: Candidate, following: Sequence[Candidate]) -> float:
        """Says that a trial starts, and what is likely to follow it. Returns its head start."""
        if not self._builder:
            return 0
        if candidate in self._alone or backend(candidate.backend).builds_alone:
            self._builder.halt()
            following = ()
        seconds = self.head_start(candidate)
        self._begun.add(self._space.build_of(candidate))
        slow = (self._space.build_of(each) for each in following if self._space.branches[each.backend].slow_builds)
        known = self._begun | self._builder.progress().keys()
        self._builder.expect([build for build in dict.fromkeys(slow) if build not in known])
        return seconds

    def excuses(self, candidate: Candidate) -> bool:
        """Whether a failed trial is to be run again with the device to itself, whose memory the builder shares."""
        if not (self._builder and self._builder.pid) or candidate in self._alone:
            return False
        self._alone.add(candidate)
        return True

    def succeeded(self, candidate: Candidate) -> None:
        """If it ran only once it was alone, there is no room for a builder."""
        if candidate in self._alone:
            self._builder = None
