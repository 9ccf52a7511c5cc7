"""Tunes MiniLM under short budgets, and shows what share of each it takes: python -m benchmarks.budget

Each budget runs three times as it is. In three further runs, every finalist in a reduced precision gets half of its
weights zeroed, and so fails its confirmation.
"""

import itertools
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import enginetune
from enginetune.api.spec import Precision
from enginetune.tuning import target
from enginetune.tuning.search.budget import Clock
from enginetune.tuning.search.finals import Finals

JOB = Path(__file__).parents[1] / "examples/search.yaml"
BUDGETS = (30, 45, 60)
RUNS = 3


def share_used(seconds: int, *, fails: bool) -> tuple[float, int]:
    """Also returns how many finalists were made to fail."""
    clocks, failed, measure = [], [], Finals._measure

    def measured(finals, built, folder, baseline):
        if fails and built.precision not in (Precision.FP32, Precision.TF32):
            failed.append(built)
            weights = max(folder.iterdir(), key=lambda path: path.stat().st_size)
            size = weights.stat().st_size
            os.truncate(weights, size // 2)
            os.truncate(weights, size)
        return measure(finals, built, folder, baseline)

    def clock(budget):
        clocks.append(time.monotonic())
        return Clock(budget)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Finals, "_measure", measured),
        mock.patch.object(target, "Clock", clock),
    ):
        enginetune.tune(JOB, output=folder, time=f"{seconds}s", progress=False)
        return (time.monotonic() - clocks[0]) / seconds, len(failed)


if __name__ == "__main__":
    for budget, fails in itertools.product(BUDGETS, (False, True)):
        runs = [share_used(budget, fails=fails) for _ in range(RUNS)]
        print(
            f"{budget} s:", ", ".join(f"{share:.0%} with {failed} made to fail" for share, failed in runs), flush=True
        )
