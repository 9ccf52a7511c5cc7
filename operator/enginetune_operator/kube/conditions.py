"""Builds the conditions that kstatus reads."""

from collections.abc import Mapping, Sequence

from enginetune.api.protocol import Problem
from enginetune.api.status import Condition
from enginetune_operator.kube.client import to_text


def conditions_of(
    holds: Mapping[str, bool], headline: Problem, earlier: Sequence[Condition], generation: int, now: int
) -> list[Condition]:
    since = {(old.type, old.status == "True"): old.last_transition_time for old in earlier}
    return [
        Condition(
            type=kind,
            status="True" if true else "False",
            reason=headline.reason,
            message=headline.message if true or kind == "Ready" else "",
            last_transition_time=since.get((kind, true), to_text(now)),
            observed_generation=generation,
        )
        for kind, true in holds.items()
    ]
