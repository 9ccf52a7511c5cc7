"""Repairs a reduced precision, by finding the few nodes that must stay in a higher one."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from enginetune.api.errors import CandidateError
from enginetune.backends.rewriting.rewriter import Rewriter, as_failed_candidate
from enginetune.backends.rewriting.savings import costs_of_keeping
from enginetune.graph.precision.lowering import Half
from enginetune.graph.precision.sensitivity import node_errors
from enginetune.graph.recipe import Recipe

# The share of the limit that a repair aims for. The worst of the unseen samples can be a third worse than the search's.
_MARGIN = 0.75
_SHARE_FOR_SIMULATION = 1 / 3
_MOST_TRIES_TO_SHRINK = 12


def repair(
    rewriter: Rewriter,
    recipe: Recipe,
    excess: Callable[[Recipe], float],
    deadline: float,
    weights: Sequence[float] = (),
    time_saved: Callable[[ir.Model, list[ir.Node]], Mapping[str, float]] = lambda *_: {},
) -> tuple[str, ...] | None:
    """Finds nodes for Recipe.keep with which an inaccurate recipe passes. None if there are none to be found.

    `excess` gives a recipe's worst error over its limit. It is not called after `deadline`, a time.monotonic() value.
    `weights` says how much the error of each output matters, if not equally. `time_saved` measures what the nodes of a
    graph save in the lower precision, as far as it can. Those with the most error for that time are kept first.
    """
    if time.monotonic() >= deadline:
        return None
    tries = _Tries(recipe, excess, deadline)
    try:
        with as_failed_candidate(recipe):
            if (lowering := rewriter.lowering(recipe)) is None:
                return None
            graph = lowering.stage.load()
            nodes = lowering.candidates(graph)
            # These stay even if the samples pass without them: the next input may be a little larger.
            certain = lowering.overflowing(graph)
        others = [str(node.name) for node in nodes if node.name not in certain]
        if not others or (certain and tries.passes(certain)):
            return tries.best()
        with as_failed_candidate(recipe):
            saved = time_saved(graph, nodes)
            # In 16 bits any node can be at fault, and only a measurement tells that one is dearer than another.
            costs = costs_of_keeping(graph, nodes, saved) if saved or not isinstance(lowering, Half) else {}
            now = time.monotonic()
            errors = node_errors(lowering, others, now + (deadline - now) * _SHARE_FOR_SIMULATION, weights)
        # Independent errors add up in their squares.
        others.sort(key=lambda name: -(errors.get(name, 0) ** 2) / costs.get(name, 1))
        if needed := _shortest_prefix(tries, certain, others):
            usual = statistics.median(errors.values()) if errors else 0
            _shrink(tries, certain + needed, [name for name in needed[:-1] if errors.get(name, 0) <= 2 * usual])
    except (CandidateError, _OutOfTimeError):
        pass
    return tries.best()


class _OutOfTimeError(Exception):
    pass


class _Tries:
    """The sets of nodes measured so far."""

    def __init__(self, recipe: Recipe, excess: Callable[[Recipe], float], deadline: float) -> None:
        self._recipe, self._excess, self._deadline = recipe, excess, deadline
        self._results: dict[tuple[str, ...], float] = {}

    def passes(self, names: Sequence[str]) -> bool:
        keep = tuple(sorted(names))
        if keep not in self._results:
            if time.monotonic() >= self._deadline:
                raise _OutOfTimeError
            self._results[keep] = self._excess(self._recipe.replace(keep=keep))
        return self._results[keep] <= _MARGIN

    def best(self) -> tuple[str, ...] | None:
        """The smallest set within the margin, or else the one that comes closest to it."""
        passing = [keep for keep, excess in self._results.items() if excess <= 1]
        return min(passing, key=lambda keep: (max(self._results[keep], _MARGIN), len(keep)), default=None)


def _shortest_prefix(tries: _Tries, certain: list[str], ranked: list[str]) -> list[str] | None:
    """Finds how many ranked nodes to keep, by doubling and then bisecting. At least one node is always lowered."""
    failing, passing, most = 0, 1, len(ranked) - 1
    while passing <= most and not tries.passes(certain + ranked[:passing]):
        failing, passing = passing, max(passing + 1, min(2 * passing, most))
    if passing > most:
        return None
    while passing - failing > 1:
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if tries.passes(certain + ranked[:middle]) else (middle, passing)
    return ranked[:passing]


def _shrink(tries: _Tries, keep: list[str], doubtful: list[str]) -> None:
    """Drops nodes that were kept only for being ranked ahead of one whose error the simulation did not see."""
    pending = [doubtful] if doubtful else []
    for _ in range(_MOST_TRIES_TO_SHRINK):
        if not pending:
            return
        part = pending.pop(0)
        if tries.passes(rest := [name for name in keep if name not in part]):
            keep = rest
        elif len(part) > 1:
            pending += [part[: len(part) // 2], part[len(part) // 2 :]]
