"""Whole generations of the original model, which an engine has to follow token by token."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from enginetune.model.decoding.batch import Decoder, Row, RunningBatch
from enginetune.model.decoding.choice import Scores
from enginetune.model.prepared import Array, Arrays, Purpose

_SCORES_KEPT = 2048


@dataclass(frozen=True)
class Trace:
    """The tokens that a decoder was given, in pieces, and what it answered to each piece."""

    source: Arrays
    pieces: list[list[int]] = field(default_factory=list)
    scores: list[Array] = field(default_factory=list)
    """A sample of the scores after each piece, as `summary` gives it."""
    likeliest: list[int] = field(default_factory=list)
    label: str | None = None
    """The words that the source says, if a person has given them."""

    @property
    def tokens(self) -> list[int]:
        return [token for piece in self.pieces for token in piece]

    def errors(self, other: "Trace") -> Array:
        """Returns the relative error of another model's scores after each piece."""
        own = np.array(self.scores)
        errors: Array = np.linalg.norm(np.array(other.scores) - own, axis=1) / np.linalg.norm(own, axis=1).clip(1e-30)
        return errors


def summary(logits: Array) -> Array:
    """Returns a sample of the scores, less its mean. No probability depends on that, and it can dwarf the rest."""
    sample = logits[:: max(len(logits) // _SCORES_KEPT, 1)].astype(np.float32)
    return sample - sample.mean() if np.isfinite(logits).all() else np.full_like(sample, np.nan)


class Script:
    """A row that gives the decoder fixed pieces, whatever it answers."""

    def __init__(self, source: Arrays, pieces: Sequence[Sequence[int]]) -> None:
        self.source, self.prompt, self.longest = source, pieces[0], sum(map(len, pieces))
        self._rest = iter(pieces[1:])

    def advance(self, logits: Scores) -> Sequence[int]:
        return next(self._rest, ())

    def fail(self, error: Exception) -> None:
        raise error


class _Recorder:
    def __init__(self, row: Row) -> None:
        self._row, self.trace = row, Trace(row.source, [list(row.prompt)])
        self.source, self.prompt, self.longest = row.source, row.prompt, row.longest

    def advance(self, logits: Scores) -> Sequence[int]:
        self.trace.scores.append(summary(logits := np.asarray(logits)))
        self.trace.likeliest.append(int(logits.argmax()))
        if piece := self._row.advance(logits):
            self.trace.pieces.append(list(piece))
        return piece

    def fail(self, error: Exception) -> None:
        raise error


def record(decoder: Decoder, rows: Sequence[Row]) -> list[Trace]:
    """Runs rows to their ends in one running batch."""
    RunningBatch(decoder).finish(recorders := [_Recorder(row) for row in rows])
    return [recorder.trace for recorder in recorders]


def replay(decoder: Decoder, traces: Sequence[Trace]) -> list[Trace]:
    return record(decoder, [Script(trace.source, trace.pieces) for trace in traces])


def write_traces(folder: Path, purpose: Purpose, traces: Sequence[Trace]) -> None:
    arrays: Arrays = {"count": np.array(len(traces))}
    for number, trace in enumerate(traces):
        own = {"tokens": trace.tokens, "sizes": list(map(len, trace.pieces)), "scores": trace.scores}
        labels = {} if trace.label is None else {"label": trace.label}
        sources = {f"source.{name}": array for name, array in trace.source.items()}
        named = {**own, "likeliest": trace.likeliest, **labels, **sources}
        arrays |= {f"{number}.{key}": np.array(value) for key, value in named.items()}
    np.savez(_file(folder, purpose), allow_pickle=False, **arrays)


def read_traces(folder: Path, purpose: Purpose) -> list[Trace]:
    """Returns the traces of a prepared model. The last is made up, to reach far into the cache."""
    with np.load(_file(folder, purpose), allow_pickle=False) as stored:

        def read(number: int) -> Trace:
            own = {key.partition(".")[2]: stored[key] for key in stored.files if key.startswith(f"{number}.")}
            return Trace(
                {key.removeprefix("source."): array for key, array in own.items() if key.startswith("source.")},
                [piece.tolist() for piece in np.split(own["tokens"], own["sizes"].cumsum()[:-1])],
                list(own["scores"]),
                own["likeliest"].tolist(),
                str(own["label"]) if "label" in own else None,
            )

        return [read(number) for number in range(int(stored["count"]))]


def _file(folder: Path, purpose: Purpose) -> Path:
    return folder / f"{purpose}-generations.npz"
