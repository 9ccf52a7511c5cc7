"""Shares budget.time out between the search and the finals."""

import time

from enginetune.api.spec import Budget
from enginetune.backends.options.shared import CUDA_GRAPH
from enginetune.tuning.measure.messages import Evaluation
from enginetune.tuning.measure.timing import BLOCK_SECONDS, MIN_ROUNDS, SPIN_SECONDS
from enginetune.tuning.search.trial import Trial

# On a restless host, the few rounds of one race cannot prove even a twofold gain. So this many more are kept in hand.
_LEAST_SPARE = 2


class Clock:
    """The time that a run has used, over all its attempts."""

    def __init__(self, budget: Budget) -> None:
        self.total = budget.seconds
        self._trials = budget.trials
        self._started = time.monotonic()

    def catch_up(self, used: float) -> None:
        """Accounts for time that an earlier attempt, or another worker, is known to have used."""
        self._started = min(self._started, time.monotonic() - used)

    def set_aside(self, seconds: float) -> None:
        """Keeps part of the budget for work that follows the finals."""
        self.total -= min(seconds, self.total / 4)

    @property
    def used(self) -> float:
        return time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.total - self.used

    @property
    def trial_seconds(self) -> float:
        """The most that timing one trial may take."""
        return min(1.0, max(0.2, self.total / 150))

    @property
    def race_seconds(self) -> float:
        """The most that each of the two races of the finals may take. A budget of few trials is a quick look too."""
        return max(0.5, min(5.0, self.total / 30, self._trials / 6))

    def spare_seconds(self, needed: float) -> float:
        """Returns how much longer than planned a race may take, when the work that is left needs this many seconds."""
        return max(_LEAST_SPARE * self.race_seconds, min(8 * self.race_seconds, (self.left - needed) / 2))


def start_up_seconds(trials: list[Trial]) -> float:
    """Estimates the start of a process, from the time of a worker's first trial that its stages leave over."""
    overheads = [
        trial.seconds - (e.rewrite_seconds + e.build_seconds + e.gate_seconds + e.measure_seconds)
        for trial in trials
        if (e := trial.evaluation)
    ]
    return max(overheads, default=2.0)


def rounds_cost(entrant: Evaluation) -> float:
    """Returns the least that an entrant adds to a race: untimed calls, a block and a wait in each round."""
    calls = (entrant.timing.latency_ms.p50 + entrant.timing.round_ms) / 1000
    return MIN_ROUNDS * (calls + 1.5 * BLOCK_SECONDS + SPIN_SECONDS)


def race_cost(entrants: list[Trial], trials: list[Trial], seconds: float) -> float:
    """Estimates the seconds that a fresh process takes to load these and race them for `seconds`."""
    evaluations = [trial.evaluation for trial in entrants if trial.evaluation]
    rounds = sum(map(rounds_cost, evaluations))
    return start_up_seconds(trials) + sum(e.load_seconds for e in evaluations) + max(seconds, rounds)


def confirmation_cost(winner: Trial, baseline: Trial, trials: list[Trial], seconds: float) -> float:
    check = winner.evaluation.gate_seconds if winner.evaluation else 0
    if winner is baseline:
        return race_cost([winner], trials, seconds) + 2 * check
    # An engine with CUDA graphs has more variants to capture and to check than its trial had.
    has_graphs = CUDA_GRAPH.is_set_in(winner.candidate.options)
    variants = winner.evaluation.load_seconds + check if winner.evaluation and has_graphs else 0
    return race_cost([winner, baseline], trials, (1 + _LEAST_SPARE) * seconds) + 2 * check + variants


def failure_cost(finalist: Trial) -> float:
    """Estimates the seconds of a confirmation that ends with a failed accuracy check."""
    return finalist.evaluation.load_seconds + 2 * finalist.evaluation.gate_seconds if finalist.evaluation else 0
