"""Measures every configuration of a space on a GPU, for benchmarks.search_quality to replay.

    python -m benchmarks.record_sweeps MODEL...   # names in benchmarks/zoo.py

Each model keeps about four cores busy. Builds disturb trials, so the timings are taken again once all have ended.
"""

import argparse
import dataclasses
import json
import multiprocessing
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks import zoo
from enginetune.api.spec import DeviceKind, Precision, TuningJobSpec
from enginetune.backends.context import TuningContext
from enginetune.backends.inductor import options
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.option import OptionStage
from enginetune.child import ChildFailure
from enginetune.device.discover import describe
from enginetune.model.prepare import prepare_model
from enginetune.tuning.measure.messages import Evaluate, Evaluation, Race, RaceResult
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.search.space import Axis
from enginetune.tuning.search.space_builder import build_space

SWEEPS = Path(__file__).with_name("sweeps")
CASES = zoo.CASES | zoo.OTHERS
SWITCHES = ("pin_dimensions", "fuse_transformer", "pack_projections", "prefer_nhwc", "enable_cuda_graph")
RACED, AT_ONCE = 80, 20
TIMEOUT = 1200


def job(model: Path, batch: int, kernels: Iterable) -> TuningJobSpec:
    inductor = {name: [0, 1] for name in ("enable_cuda_graph", "overlap_launches", "pack_matmuls")}
    search = {
        "backends": ["onnxruntime", "inductor"],
        "precisions": ["tf32", "fp16", "bf16"],
        "batchSizes": [batch],
        "options": {
            "onnxruntime": {"*": ["default"]} | {name: [0, 1] for name in SWITCHES},
            "inductor": {"*": ["default"]} | inductor | {each.name: list(each.searched_values) for each in kernels},
        },
    }
    return TuningJobSpec.model_validate({"model": {"uri": str(model)}, "objective": {"io": "device"}, "search": search})


def export(name: str, folder: Path) -> None:
    zoo.export(CASES[name], folder / name / "model.onnx")


def recorded(axis: Axis) -> dict:
    """Returns the fields of an axis that search_quality.py reads."""
    return {
        **{name: getattr(axis, name) for name in ("name", "values", "first_guess", "needs", "reuses_build")},
        **{name: getattr(axis.option, name) for name in ("divides_batch", "fragile", "touches", "slows_builds")},
        "precisions": sorted(filter(axis.applies_in, Precision)),
        "rewrites_graph": axis.option.stage is OptionStage.GRAPH,
    }


def side_by_side(work: Callable, items: list) -> list:
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


class Recording:
    """The sweep of one model. It varies the kernels of MatMuls, and those of attention or else of convolutions."""

    def __init__(self, folder: Path) -> None:
        self.name, self.rows, self.starts = folder.name, {}, []
        model, batch = folder / "model.onnx", CASES[self.name].batch
        (prepared := folder / "prepared").mkdir()
        spec = job(model, batch, ())
        context = TuningContext(prepare_model(spec, prepared), spec, describe(DeviceKind.CUDA), folder)
        heaviest = options.CONVOLUTION_KERNEL if options.ATTENTION.why_not(context) else options.ATTENTION_KERNEL
        self.context = dataclasses.replace(context, spec=job(model, batch, (options.MATMUL_KERNEL, heaviest)))
        self.space = build_space(self.context)
        self.candidates = list(dict.fromkeys([self.space.baseline(batch, 1), *self.space.everything(10**5)]))

    def measure(self) -> None:
        families = defaultdict(lambda: defaultdict(list))
        for each in self.candidates:
            is_slow = self.space.branches[each.backend].slow_builds
            families[is_slow and each.precision][is_slow and self.space.build_of(each)].append(each)
        groups = [[builds[key] for key in sorted(builds, key=_options_in)] for builds in families.values()]
        side_by_side(self._measure_builds, groups)
        self.write()

    def _measure_builds(self, builds: list[list[Candidate]]) -> None:
        """The plainest fills the caches, and two processes share the others."""
        with Supervisor(self.context) as first, Supervisor(self.context) as second:
            self._try(first, builds[0])

            def rest(child: Supervisor) -> None:
                own = builds[1::2] if child is first else builds[2::2]
                if own and child is second:  # All that this build takes is to import the compiler.
                    again = child.ask(Evaluate(candidate=builds[0][0], seconds=0), Evaluation, TIMEOUT)
                    self.starts.append(again.rewrite_seconds + again.build_seconds - again.load_seconds)
                self._try(child, [each for build in own for each in build])

            side_by_side(rest, [first, second])

    def _try(self, child: Supervisor, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            row = {"backend": candidate.backend, "precision": candidate.precision, "options": candidate.options}
            started = time.monotonic()
            try:
                result = child.ask(Evaluate(candidate=candidate, seconds=0.1), Evaluation, TIMEOUT)
                row |= {"ms": result.timing.latency_ms.p50, "error": result.accuracy.outputs[0].relative_error}
                row["build"] = round(result.rewrite_seconds + result.build_seconds - result.load_seconds, 2)
                row["seconds"] = round(result.load_seconds + result.check_seconds + result.measure_seconds, 2)
            except ChildFailure as failure:
                row |= {"failure": str(failure)[:200], "seconds": round(time.monotonic() - started, 2)}
            self.rows[candidate] = row
            print(self.name, json.dumps(row), flush=True)

    def race(self, count: int, seconds: float) -> None:
        """Times the fastest that are accurate again, in turns, since a trial alone cannot tell 3%."""
        limit = self.context.spec.accuracy.max_relative_error
        accurate = [each for each, row in self.rows.items() if row.get("error", 1) <= limit]
        best = sorted(accurate, key=lambda each: self.rows[each]["ms"])[:count]
        with Supervisor(self.context) as child:
            for entrants in (best[start : start + AT_ONCE] for start in range(0, len(best), AT_ONCE)):
                timings = child.ask(Race(candidates=entrants, seconds=seconds), RaceResult, TIMEOUT).timings
                for each in entrants:
                    self.rows[each]["ms"] = timings[each.key].latency_ms.p50
        self.write()

    def write(self) -> None:
        branches = {
            name: vars(branch) | {"options": list(map(recorded, branch.options))}
            for name, branch in self.space.branches.items()
        }
        head = {
            "device": self.context.device.name,
            "untuned": self.space.untuned_precision,
            "batch": self.space.batch_sizes[0],
            "import": round(max(self.starts, default=0), 2),
            "branches": branches,
        }
        lines = ",\n".join(json.dumps(self.rows[each]) for each in self.candidates)
        (SWEEPS / f"{self.name}.json").write_text(f'{{"space": {json.dumps(head)},\n"rows": [\n{lines}\n]}}\n')


def _options_in(build: Candidate | bool) -> int:
    return len(build.options) if build else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL", choices=CASES)
    names = parser.parse_args().models
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with ProcessPoolExecutor(len(names), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(export, names, [folder] * len(names)))
        recordings = side_by_side(Recording, [folder / name for name in names])
        side_by_side(Recording.measure, recordings)
        side_by_side(lambda each: each.race(RACED, 1), recordings)
        for recording in recordings:
            recording.race(AT_ONCE, 4)


if __name__ == "__main__":
    main()
