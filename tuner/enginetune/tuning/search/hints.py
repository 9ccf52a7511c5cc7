"""Remembers what won for an architecture on a device, as a first guess for the next study of it."""

from pydantic import ValidationError

from enginetune.api.base import Record, fingerprint
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.store.objects import Store

_MAX_HINTS = 3


class _Hints(Record):
    winners: list[Candidate]
    """The latest first."""


def read_hints(store: Store, context: TuningContext) -> list[Candidate]:
    try:
        hints = store.get_record(_key(context), _Hints)
    except ValidationError:  # From a later release. A hint is never needed.
        return []
    return hints.winners if hints else []


def leave_hint(store: Store, context: TuningContext, winner: Candidate) -> None:
    # Which nodes to keep depends on the weights, and the next model's are not these.
    winners = dict.fromkeys([winner.replace(keep=()), *read_hints(store, context)])
    store.put_record(_key(context), _Hints(winners=list(winners)[:_MAX_HINTS]))


def _key(context: TuningContext) -> str:
    return f"hints/{fingerprint(context.model.info.facts.architecture, context.device)}.json"
