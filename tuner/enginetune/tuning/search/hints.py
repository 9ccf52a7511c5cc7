"""Remembers what won for an architecture on a device, as a first guess for the next study of it."""

from enginetune.api.base import Record, fingerprint
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.store import layout
from enginetune.store.objects import Store

_MAX_HINTS = 3


class _Hints(Record):
    winners: list[Candidate]
    """The candidates that won, with the latest first."""
    checksum: str | None = None
    """The fingerprint of the winners. The hints of 0.2.0 and earlier have none."""


def read_hints(store: Store, context: TuningContext) -> list[Candidate]:
    """Returns the earlier winners. No search needs them, so damaged hints are left out."""
    hints = store.get_readable(_key(context), _Hints)
    return hints.winners if hints and hints.checksum in (None, fingerprint(hints.winners)) else []


def leave_hint(store: Store, context: TuningContext, winner: Candidate) -> None:
    # Which nodes to keep depends on the weights, and the next model's are not these.
    winners = list(dict.fromkeys([winner.replace(keep=()), *read_hints(store, context)]))[:_MAX_HINTS]
    store.put_record(_key(context), _Hints(winners=winners, checksum=fingerprint(winners)))


def _key(context: TuningContext) -> str:
    return layout.HINT(key=fingerprint(context.model.info.facts.architecture, context.device))
