"""A running batch, which rows join when their prompts have been read and leave when they end."""

import bisect
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from enginetune.api.signature import TensorSpec
from enginetune.model.decoding import tensors
from enginetune.model.decoding.choice import Scores
from enginetune.model.prepared import Arrays

# A row is admitted with room for this many further tokens. Most answers end long before their limit.
_HEADROOM = 256


class Steps(Protocol):
    """A series of calls that hand a state on, as `Engine.sequence` gives it."""

    state: Arrays

    def scores(self, inputs: Mapping[str, Any], meanwhile: Callable[[], object]) -> Sequence[Scores]: ...


@dataclass(frozen=True)
class Decoder:
    """A way to run an exported decoder, and its encoder if it has one."""

    inputs: Sequence[TensorSpec]
    sequence: Callable[[Arrays], AbstractContextManager[Steps]]
    encode: Callable[[Arrays], Arrays] | None
    most_rows: int
    most_tokens: int
    """The most tokens of a row in one call."""
    joins: bool
    """Whether rows of different lengths may share a call."""
    pieces: Sequence[int] = ()
    """The numbers of tokens, in ascending order, that it reads much sooner than others."""

    def next_piece(self, pending: int) -> int:
        count = min(pending, self.most_tokens)
        return self.pieces[place - 1] if (place := bisect.bisect(self.pieces, count)) else count


class Row(Protocol):
    """One sequence of tokens, which decides how it goes on."""

    @property
    def source(self) -> Arrays:
        """The encoder's inputs, as a batch of one row. It is empty for a model without an encoder."""

    @property
    def prompt(self) -> Sequence[int]: ...

    @property
    def longest(self) -> int:
        """The most tokens that it will give the decoder."""

    def advance(self, logits: Scores) -> Sequence[int]:
        """Takes the scores that follow all its tokens so far. Returns its next tokens, or none if it has ended."""

    def fail(self, error: Exception) -> None: ...


@dataclass(eq=False)
class _Member:
    row: Row
    pending: Sequence[int]
    """The tokens that the decoder has yet to read. A row without any has ended."""
    source_length: int = 0
    read: list[int] = field(default_factory=list)
    """The tokens in its cache."""

    def length_after(self, new_tokens: int) -> int:
        return min(self.row.longest, len(self.read) + len(self.pending) + new_tokens)


class _Group:
    """Rows that run in one call, and their state."""

    def __init__(self, decoder: Decoder, members: Sequence[_Member], state: Arrays) -> None:
        self.members, self._closing = members, ExitStack()
        self._steps = self._closing.enter_context(decoder.sequence(state))
        self._with_positions = any(spec.name == tensors.POSITIONS for spec in decoder.inputs)

    def run(self, count: int, meanwhile: Callable[[], object]) -> None:
        """Gives the decoder the next tokens of each row."""
        tokens, lengths = [each.pending[:count] for each in self.members], [len(each.read) for each in self.members]
        try:
            inputs = tensors.step_inputs(tokens, lengths, with_positions=self._with_positions)
            for member, scores in zip(self.members, self._steps.scores(inputs, meanwhile), strict=True):
                member.read += member.pending[:count]
                member.pending = member.pending[count:] or member.row.advance(scores)
        except Exception as error:
            _fail(self.members, error)

    def dissolve(self) -> dict[_Member, tensors.CachedRow]:
        """Closes the group, and returns the state of the rows that go on."""
        with self._closing:
            going = [(number, each) for number, each in enumerate(self.members) if each.pending]
            state = dict(self._steps.state)
        return {each: tensors.CachedRow(state, number, len(each.read), each.source_length) for number, each in going}


class RunningBatch:
    """Runs rows in the order in which they come. It is for one thread.

    Prompts are read alone, a piece between two steps of the others, so that a long one stalls nobody. A row waits
    while the caches would soon outgrow `most_bytes` with it, unless it would be alone. If they outgrow that later, the
    newest rows give theirs up, and read their tokens again when there is room.
    """

    def __init__(self, decoder: Decoder, most_bytes: float = math.inf, meanwhile: Callable[[], object] = bool) -> None:
        """`meanwhile` is called whenever a model is about to run, or on a GPU while it does."""
        self._decoder, self._most_bytes, self._meanwhile = decoder, most_bytes, meanwhile
        self._waiting: deque[_Member] = deque()
        self._reading: deque[_Group] = deque()
        self._groups: list[_Group] = []
        self._token_bytes = tensors.bytes_per_token(decoder.inputs, tensors.PAST)
        self._source_bytes = tensors.bytes_per_token(decoder.inputs, tensors.CROSS)
        axes = (spec.shape[2] for spec in decoder.inputs if spec.name.startswith(tensors.CROSS))
        self._fixed_source = next((axis for axis in axes if isinstance(axis, int)), 0)

    def __bool__(self) -> bool:
        return bool(self._waiting or self._reading or self._groups)

    def add(self, row: Row) -> None:
        self._waiting.append(_Member(row, row.prompt))

    def drop(self, is_unwanted: Callable[[Row], bool]) -> None:
        self._waiting = deque(member for member in self._waiting if not is_unwanted(member.row))
        for member in self._members():
            if is_unwanted(member.row):
                member.pending = ()

    def finish(self, rows: Iterable[Row]) -> None:
        """Runs these rows to their ends."""
        for row in rows:
            self.add(row)
        while self:
            self.step()

    def step(self) -> None:
        """Admits what has room, reads one piece of the prompts, and gives each running row its next token."""
        running = [member for member in self._members() if member.pending]
        if not self._has_room(running, 0):
            self._preempt(running)
        elif self._waiting:
            self._admit(running)
        ready = self._read_prompts()
        if ready or not all(member.pending for group in self._groups for member in group.members):
            self._regroup(ready)
        for group in self._groups:
            group.run(1, self._meanwhile)

    def _members(self) -> list[_Member]:
        return [member for group in (*self._groups, *self._reading) for member in group.members]

    def _preempt(self, running: list[_Member]) -> None:
        while not self._has_room(running, 0):
            member = running.pop()
            self._waiting.appendleft(_Member(member.row, [*member.read, *member.pending]))
            member.pending = ()

    def _admit(self, running: Sequence[_Member]) -> None:
        admitted: list[_Member] = []
        while self._waiting and self._has_room([*running, *admitted, self._waiting[0]], _HEADROOM):
            admitted.append(self._waiting.popleft())
        for _, alike in itertools.groupby(admitted, lambda each: [array.shape for array in each.row.source.values()]):
            self._begin(list(alike))

    def _has_room(self, members: Sequence[_Member], new_tokens: int) -> bool:
        if not 1 < len(members) <= self._decoder.most_rows:
            return len(members) < 2
        sources = (self._fixed_source or array.shape[-1] for each in members for array in each.row.source.values())
        longest = max(each.length_after(new_tokens) for each in members)
        row_bytes = longest * self._token_bytes + max(sources, default=0) * self._source_bytes
        return len(members) * row_bytes <= self._most_bytes

    def _begin(self, members: Sequence[_Member]) -> None:
        """Runs the encoder on rows whose sources have one shape, and puts them in line for their prompts."""
        decoder, groups, rows = self._decoder, [], [member.row for member in members]
        self._meanwhile()
        try:
            sources = {name: np.concatenate([row.source[name] for row in rows]) for name in rows[0].source}
            encoded = decoder.encode(sources) if decoder.encode else {}
            for number, member in enumerate(members):
                state = tensors.first_state(decoder.inputs, {n: a[number : number + 1] for n, a in encoded.items()})
                member.source_length = tensors.source_length(encoded)
                groups.append(_Group(decoder, [member], state))
        except Exception as error:
            _fail(members, error)
        else:
            self._reading += groups

    def _read_prompts(self) -> list[_Group]:
        """Returns the rows that have only one token left to read. An unfinished prompt goes to the end of the line."""
        ready, room = list[_Group](), self._decoder.most_tokens
        while self._reading and room > 0:
            [member] = (group := self._reading.popleft()).members
            if count := self._decoder.next_piece(len(member.pending)):
                group.run(count, self._meanwhile)
            room -= count
            (self._reading.append if len(member.pending) > 1 else ready.append)(group)
        return ready

    def _regroup(self, ready: Sequence[_Group]) -> None:
        groups, self._groups = [*self._groups, *ready], []
        sharing: defaultdict[int, list[_Group]] = defaultdict(list)
        for group in groups:
            sharing[0 if self._decoder.joins else max(len(member.read) for member in group.members)].append(group)
        for alike in sharing.values():
            members = [member for group in alike for member in group.members]
            if len(alike) == 1 and all(member.pending for member in members):
                self._groups += alike
                continue
            try:
                if rows := {member: row for group in alike for member, row in group.dissolve().items()}:
                    self._groups.append(_Group(self._decoder, list(rows), tensors.joined_state(list(rows.values()))))
            except Exception as error:
                _fail(members, error)


def _fail(members: Iterable[_Member], error: Exception) -> None:
    for member in members:
        if member.pending:
            member.pending = ()
            member.row.fail(error)
