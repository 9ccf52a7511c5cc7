"""Replays the search on recorded sweeps, and counts the seconds that it needs to come within 3% of the best.

python -m benchmarks.search_quality   # needs no GPU; benchmarks.record_sweeps writes benchmarks/sweeps/*.json
"""

import dataclasses
import json
import random
import statistics
from collections import defaultdict
from pathlib import Path

from enginetune.api.spec import BackendName, Goal, Precision, SamplerName
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.option import OptionStage
from enginetune.tuning.search.proposer import Proposer
from enginetune.tuning.search.space import Axis, Branch, Space
from enginetune.tuning.search.trial import Attempt, judge
from tests.builders import candidate, evaluation, spec
from tests.search_rig import axis

SWEEPS = Path(__file__).with_name("sweeps")
SEEDS = 50


def recorded_axis(fields: dict) -> Axis:
    stage = (
        OptionStage.GRAPH
        if fields.get("rewrites_graph")
        else OptionStage.SESSION
        if fields.get("reuses_build")
        else OptionStage.BUILD
    )
    names = ("name", "values", "first_guess", "needs", "divides_batch", "fragile", "touches", "slows_builds")
    given = {name: fields[name] for name in names if name in fields}
    return axis(**given, stage=stage, precisions=frozenset(fields["precisions"]))


class Sweep:
    """A recorded space. A build is paid for by the first trial that needs it.

    The builds of a back end in one precision share caches. So whichever comes first swaps times with the one that was
    recorded on cold caches, which took longest. The compiler is imported once, though each such recording did so.
    """

    def __init__(self, path: Path, *, first_guesses: bool = True) -> None:
        sweep = json.loads(path.read_text())
        head, branches = sweep["space"], {}
        for name, branch in head["branches"].items():
            axes = list(map(recorded_axis, branch["options"]))
            axes = axes if first_guesses else [dataclasses.replace(each, first_guess=None) for each in axes]
            fields = {"precisions": tuple(map(Precision, branch["precisions"])), "options": tuple(axes)}
            branches[BackendName(name)] = Branch(**branch | fields)
        self.space, self.spec = Space(branches, (head["batch"],), (1,), Precision(head["untuned"])), spec()
        self.rows, self.builds, self.import_seconds = {}, defaultdict(float), head.get("import", 0)
        for row in sweep["rows"]:
            chosen = candidate(row["precision"], head["batch"], 1, row.get("backend", "onnxruntime"), **row["options"])
            self.rows[chosen], build = row, self.space.build_of(chosen)
            self.builds[build] = max(self.builds[build], row.get("build", 0))
        limit = self.spec.accuracy.max_relative_error
        times = {chosen: row["ms"] for chosen, row in self.rows.items() if row.get("error", 1) <= limit}
        self.good = {chosen for chosen, ms in times.items() if ms <= 1.03 * min(times.values())}

    def run(self, chosen: Candidate, earlier: list[Candidate]) -> Attempt:
        row, building = self.rows[chosen], self._building(chosen, earlier)
        rest = row.get("seconds", 0.2)
        figures = evaluation(row["ms"], row["error"], chosen.batch_size) if "ms" in row else None
        figures = figures and figures.replace(build_seconds=building, measure_seconds=rest)
        return Attempt(evaluation=figures, error=row.get("failure"), seconds=building + rest)

    def _building(self, chosen: Candidate, earlier: list[Candidate]) -> float:
        build = self.space.build_of(chosen)
        own = [self.space.build_of(each) for each in earlier if each.backend == build.backend]
        if build in own:
            return 0
        alike = [each for each in self.builds if (each.backend, each.precision) == (build.backend, build.precision)]
        cold, first = max(alike, key=self.builds.get), next((each for each in own if each in alike), None)
        if first:
            return self.builds[first if build == cold else build]
        return self.builds[cold] - (
            self.import_seconds if own and self.space.branches[build.backend].slow_builds else 0
        )

    def seconds_in_random_order(self, seed: int) -> float:
        order = random.Random(seed).sample(list(self.rows), len(self.rows))
        order = order[: 1 + min(map(order.index, self.good))]
        return sum(self.run(chosen, order[:number]).seconds for number, chosen in enumerate(order))

    def seconds_with(self, sampler: SamplerName, seed: int) -> float:
        proposer, trials, taken = Proposer(self.space, Goal.LATENCY, seed, sampler=sampler), [], []
        while not self.good.intersection(taken):
            state = (trials, set(taken), lambda candidate: candidate)
            chosen = (proposer.opening(*state) or proposer.promising(*state))[0]
            trials.append(judge(len(trials), 0, chosen, self.run(chosen, taken), self.spec))
            taken.append(chosen)
        return sum(trial.seconds for trial in trials)


def replay(path: Path) -> None:
    sweep, unaided = Sweep(path), Sweep(path, first_guesses=False)
    print(f"{path.name}: {len(sweep.rows)} configurations, {len(sweep.good)} of them within 3% of the best")
    searches = {
        "random, never repeating": sweep.seconds_in_random_order,
        "one trial, if it were known": lambda _: min(sweep.run(each, []).seconds for each in sweep.good),
        "tpe": lambda seed: sweep.seconds_with(SamplerName.TPE, seed),
        "guided": lambda seed: sweep.seconds_with(SamplerName.GUIDED, seed),
        "guided, without first guesses": lambda seed: unaided.seconds_with(SamplerName.GUIDED, seed),
    }
    medians = {label: statistics.median(map(search, range(SEEDS))) for label, search in searches.items()}
    for label, seconds in medians.items():
        print(f"  {label:30} {seconds:6.1f} s, {seconds / medians['random, never repeating']:.2f} of random")


if __name__ == "__main__":
    for sweep_file in sorted(SWEEPS.glob("*.json")):
        replay(sweep_file)
