"""Races Inductor's fp16, int8 and fp8 on a GPU with trained weights, then tunes under a limit that 8 bits can meet.

    python -m benchmarks.eight_bits

Needs enginetune[gpu,inductor], and what benchmarks/trained.py needs.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks import trained
from benchmarks.builds import first_guess, gpu_context, race
from enginetune.model.prepared import Purpose
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.builder import Builder

PRECISIONS = ("fp16", "int8", "fp8")
TUNED, TUNED_BATCH, LIMIT = "resnet50", 64, 0.15


def row(name: str, model: Path, samples: Path, batch: int) -> None:
    """No precision is repaired. The errors are those of the worst sample, of those that calibration never saw."""
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        context = gpu_context(model, samples, batch, Path(temporary))
        builder, check = Builder(context), AccuracyCheck(context.model, Purpose.HOLDOUT)
        builds = {precision: builder.build(first_guess(context, precision)) for precision in PRECISIONS}
        engines = {precision: stack.enter_context(builder.open(build)) for precision, build in builds.items()}
        timings = race(context, engines)
        for precision, engine in engines.items():
            accuracy, gain = (
                check.check((engine.run, batch)).outputs[0],
                timings[precision].speedup_over(timings["fp16"]),
            )
            print(
                f"{name} at batch {batch} in {builds[precision].candidate.precision}: "
                f"{timings[precision].latency_ms.p50} ms, {gain.value:.2f}x fp16; error {accuracy.relative_error:.4f}, "
                f"cosine {accuracy.cosine:.4f}, top-1 agreement {accuracy.top1_agreement:.2f}",
                flush=True,
            )


def tune(model: Path, samples: Path, output: Path) -> None:
    command = [sys.executable, "-m", "enginetune", "tune", model, "--samples", samples, "--output", output, "--json"]
    command += ["--target", "gpu", "--io", "device", "--batch-size", str(TUNED_BATCH), "--time", "4m"]
    command += ["--max-relative-error", str(LIMIT)]
    best = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["targets"][0]["best"]
    print(f"{TUNED} under a limit of {LIMIT}: {json.dumps(best)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--together", type=int, default=1, help="how many rows of the table are built side by side")
    parser.add_argument(
        "--hub", type=Path, default=Path(), help="a folder with the repositories, if there is no network"
    )
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/eight-bits"))
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as temporary,
        ProcessPoolExecutor(arguments.together, multiprocessing.get_context("spawn")) as pool,
    ):
        work = []
        for name in trained.MODELS:
            files = trained.write(name, Path(temporary), arguments.hub)
            work += [pool.submit(row, name, *files, batch) for batch in arguments.batches]
            work += [pool.submit(tune, *files, arguments.output)] if name == TUNED else []
    for each in work:
        each.result()


if __name__ == "__main__":
    main()
