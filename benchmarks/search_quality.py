"""Replays the search on recorded sweeps, and counts the seconds that it needs to come within 3% of the best.

python -m benchmarks.search_quality                  # replay benchmarks/sweeps/*.json; needs no GPU
python -m benchmarks.search_quality --record MODEL   # measure every configuration of the space below, on a GPU
"""

import argparse
import dataclasses
import functools
import json
import operator
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from enginetune.api.spec import BackendName, DeviceKind, Goal, Precision, SamplerName, TuningJobSpec
from enginetune.context import TuningContext
from enginetune.device.discover import describe
from enginetune.measure.messages import Evaluate, Evaluation, Race, RaceResult
from enginetune.measure.supervisor import ChildFailure, Supervisor
from enginetune.model.prepare import prepare_model
from enginetune.options.candidate import Candidate
from enginetune.search.proposer import Proposer
from enginetune.search.space import Axis, Branch, Space
from enginetune.search.space_builder import build_space
from enginetune.search.trial import Attempt, judge

SWEEPS = Path(__file__).with_name("sweeps")
SEEDS = 50
RACED = 6
SWITCHES = ("pin_dimensions", "fuse_transformer", "pack_projections", "prefer_nhwc", "enable_cuda_graph")
SEARCH = {
    "backends": ["onnxruntime", "inductor"],
    "precisions": ["tf32", "fp16", "bf16"],
    "options": {
        "onnxruntime": {"*": ["default"]} | {name: [0, 1] for name in SWITCHES},
        "inductor": {"*": ["default"], "enable_cuda_graph": [0, 1], "overlap_launches": [0, 1], "pack_matmuls": [0, 1]},
    },
}


def record(name: str) -> None:
    from benchmarks import zoo

    case = (zoo.CASES | zoo.OTHERS)[name]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        zoo.export(case, folder / "model.onnx")
        fields = {"objective": {"io": "device"}, "search": SEARCH | {"batchSizes": [case.batch]}}
        spec = TuningJobSpec.model_validate({"model": {"uri": str(folder / "model.onnx")}, **fields})
        (folder / "prepared").mkdir()
        context = TuningContext(prepare_model(spec, folder / "prepared"), spec, describe(DeviceKind.CUDA), folder)
        write_sweep(context, SWEEPS / f"{name}.json")


def measured(context: TuningContext, candidates: list[Candidate]) -> dict[Candidate, dict]:
    rows = {}
    with Supervisor(context) as child:
        for candidate in sorted(candidates, key=lambda each: each.backend):
            row = {"backend": candidate.backend, "precision": candidate.precision, "options": candidate.options}
            started = time.monotonic()
            try:
                result = child.ask(Evaluate(candidate=candidate, seconds=0.1), Evaluation, 1200)
                row |= {"ms": result.timing.latency_ms.p50, "error": result.accuracy.outputs[0].relative_error}
                row["build"] = round(result.rewrite_seconds + result.build_seconds - result.load_seconds, 2)
                row["seconds"] = round(result.load_seconds + result.gate_seconds + result.measure_seconds, 2)
            except ChildFailure as failure:
                row |= {"failure": str(failure)[:200], "seconds": round(time.monotonic() - started, 2)}
            rows[candidate] = row
            print(json.dumps(row), flush=True)
    return rows


def race_the_best(context: TuningContext, rows: dict[Candidate, dict]) -> None:
    """Times each back end's fastest again, in turns, since a trial alone cannot tell 3%."""
    limit = context.spec.accuracy.max_relative_error
    ranked = sorted((each for each, row in rows.items() if row.get("error", 1) <= limit), key=lambda c: rows[c]["ms"])
    best = [each for name in SEARCH["backends"] for each in [c for c in ranked if c.backend == name][:RACED]]
    with Supervisor(context) as child:
        timings = child.ask(Race(candidates=best, seconds=4), RaceResult, 1200).timings
    for each in best:
        rows[each]["ms"] = timings[each.key].latency_ms.p50


def write_sweep(context: TuningContext, target: Path) -> None:
    space = build_space(context)
    (batch,) = space.batch_sizes
    candidates = list(dict.fromkeys([space.baseline(batch, 1), *space.everything(10**5)]))
    groups = [[each for each in candidates if each.precision == precision] for precision in SEARCH["precisions"]]
    with ThreadPoolExecutor(len(groups)) as pool:
        rows = functools.reduce(operator.or_, pool.map(functools.partial(measured, context), groups))
    race_the_best(context, rows)
    branches = {name: dataclasses.asdict(branch) for name, branch in space.branches.items()}
    for option in (option for branch in branches.values() for option in branch["options"]):
        option |= {"precisions": sorted(option["precisions"] or Precision), "for_parallel_calls": None}
    head = {"device": context.device.name, "untuned": space.untuned_precision, "batch": batch, "branches": branches}
    lines = ",\n".join(map(json.dumps, rows.values()))
    target.write_text(f'{{"space": {json.dumps(head)},\n"rows": [\n{lines}\n]}}\n')


class Sweep:
    """A recorded space. A build is paid for by the first trial that needs it.

    The builds of a back end in one precision share caches. So whichever comes first takes the longest of their times.
    """

    def __init__(self, path: Path, *, first_guesses: bool = True) -> None:
        from tests.builders import candidate, spec

        sweep = json.loads(path.read_text())
        head, branches = sweep["space"], {}
        for name, branch in head["branches"].items():
            axes = [Axis(**each | {"precisions": frozenset(each["precisions"])}) for each in branch["options"]]
            axes = axes if first_guesses else [dataclasses.replace(axis, first_guess=None) for axis in axes]
            fields = {"precisions": tuple(map(Precision, branch["precisions"])), "options": tuple(axes)}
            branches[BackendName(name)] = Branch(**branch | fields)
        self.space, self.spec = Space(branches, (head["batch"],), (1,), Precision(head["untuned"])), spec()
        self.rows, self.builds = {}, defaultdict(float)
        for row in sweep["rows"]:
            chosen = candidate(row["precision"], head["batch"], 1, row.get("backend", "onnxruntime"), **row["options"])
            self.rows[chosen], build = row, self.space.build_of(chosen)
            self.builds[build] = max(self.builds[build], row.get("build", 0))
        limit = self.spec.accuracy.max_relative_error
        times = {chosen: row["ms"] for chosen, row in self.rows.items() if row.get("error", 1) <= limit}
        self.good = {chosen for chosen, ms in times.items() if ms <= 1.03 * min(times.values())}

    def run(self, chosen: Candidate, earlier: list[Candidate]) -> Attempt:
        from tests.builders import evaluation

        row, build = self.rows[chosen], self.space.build_of(chosen)
        alike = {each for each in self.builds if (each.backend, each.precision) == (build.backend, build.precision)}
        done = alike.intersection(map(self.space.build_of, earlier))
        building = 0 if build in done else sorted(map(self.builds.get, alike), reverse=True)[len(done)]
        rest = row.get("seconds", 0.2)
        figures = evaluation(row["ms"], row["error"], chosen.batch_size) if "ms" in row else None
        figures = figures and figures.replace(build_seconds=building, measure_seconds=rest)
        return Attempt(evaluation=figures, error=row.get("failure"), seconds=building + rest)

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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", metavar="MODEL", help="A name in benchmarks/zoo.py.")
    if model := parser.parse_args().record:
        record(model)
    else:
        for sweep_file in sorted(SWEEPS.glob("*.json")):
            replay(sweep_file)
