"""Tunes the models of the zoo on a GPU, then races each loaded engine against its rivals in one process.

    python -m benchmarks.gpu_speed                # every family
    python -m benchmarks.gpu_speed --together 5   # in a third of the time, but the searches disturb each other
    python -m benchmarks.gpu_speed swin-tiny

Needs enginetune[gpu,inductor], transformers, diffusers and onnxscript. Each case has a process and a store of its
own, so no case learns from another. A race always has the GPU to itself.
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from torch._inductor.async_compile import shutdown_compile_workers

import enginetune
from benchmarks import families, rivals, zoo
from enginetune.api.spec import DeviceKind, Goal
from enginetune.device.turns import turn_at
from enginetune.store.connect import local_path
from enginetune.tuning.measure import timing

CASES = zoo.CASES | zoo.OTHERS | families.CASES
FAIR_RIVAL, DEFAULTS = "torch.compile in a graph", "ONNX Runtime"
SAMPLES, SECONDS = 16, 400


def run_case(name: str, arguments: argparse.Namespace, start: Any, done: Any, compiling: Any, ready: Any) -> None:
    case = CASES[name]
    with tempfile.TemporaryDirectory() as temporary:
        model, inputs = Path(temporary, name, "model.onnx"), case.example(case.batch)
        try:
            zoo.export(case, model)
            with ThreadPoolExecutor(1) as pool:
                tuned = pool.submit(tune_case, name, model, arguments.output, start)
                tuned.add_done_callback(lambda _: done.release())
                with compiling:
                    others = rivals.strongest(case, inputs) | {DEFAULTS: rivals.defaults(model, inputs)}
            result = tuned.result()
        finally:
            ready.wait()
        with turn_at(DeviceKind.CUDA):
            result |= race(result["best"]["uri"], {key: tensor.numpy() for key, tensor in inputs.items()}, others)
    (arguments.output / f"{name}.json").write_text(json.dumps(result, indent=1))
    shutdown_compile_workers()  # Or the process would wait for them.


def tune_case(name: str, model: Path, output: Path, start: Any) -> dict:
    case, samples = CASES[name], model.with_name("samples.npz")
    # For random weights, random inputs are the real ones.
    np.savez(samples, **{key: tensor.numpy() for key, tensor in case.example(SAMPLES).items()})
    start.wait()
    return tune(
        name, model, output, SECONDS, f"--trials={case.trials}", *full_batches(case.batch), "--samples", samples
    )


def full_batches(rows: int) -> list[str]:
    """The rivals take no other batch."""
    return [f"--batch-size={rows}", f"--traffic=rows={rows}"]


def tune(name: str, model: Path, output: Path, seconds: int, *flags: object) -> dict:
    command = [sys.executable, "-m", "enginetune", "tune", model, "--json", "--output", model.with_name("store")]
    command += ["--time", f"{seconds}s", "--io", "device"]
    # Resident tensors have the tuned graph's types, which must be the rivals'.
    command += ["--target", "gpu", "--option", "onnxruntime.narrow_io=0", *flags]
    with (output / f"{name}.log").open("w") as log:
        started = time.monotonic()
        status = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=log).stdout)
    result, engine = status["targets"][0], local_path(status["targets"][0]["best"]["uri"])
    shutil.copy(engine / "report.html", output / f"{name}.html")
    trials = [json.loads(line) for line in (engine / "trials.jsonl").read_text().splitlines()]
    record = json.loads((engine / "engine.json").read_text())
    return result | {"seconds": time.monotonic() - started, "log": trials, "record": record}


def race(uri: str, inputs: dict, others: dict[str, rivals.Rival]) -> dict:
    with enginetune.load(uri) as engine, engine.resident(inputs) as batch:
        assert all(tensor.dtype != np.float16 for tensor in (*batch.inputs.values(), *batch.outputs.values()))
        calls = {"enginetune": batch.run} | {name: rival.call for name, rival in others.items()}
        workloads = {
            name: timing.Workload(lambda call=call: nullcontext([call]), engine.batch_size)
            for name, call in calls.items()
        }
        timings = timing.race(workloads, Goal.LATENCY, seconds=2)
        ours = batch.read()["output"]
    return {
        "raceMs": {name: measured.latency_ms.p50 for name, measured in timings.items()},
        "difference": {
            name: float(np.linalg.norm(ours - rival.output.numpy()) / np.linalg.norm(ours))
            for name, rival in others.items()
        },
    }


def report(names: list[str], folder: Path) -> None:
    gains: dict[str, list[float]] = {}
    for name in names:
        if not (path := folder / f"{name}.json").exists():
            print(f"\n{name}: failed")
            continue
        result = json.loads(path.read_text())
        best, ours = result["best"], result["raceMs"].pop("enginetune")
        print(
            f"\n{name} on {result['record']['device']['name']}: {len(result['log'])} trials, {result['seconds']:.0f} s"
        )
        print(f"  {best['backend']} {best['precision']} {best['options']}: {ours:.3f} ms")
        for rival, ms in result["raceMs"].items():
            print(f"  {rival:25} {ms:7.3f} ms  {ms / ours:.2f}x  outputs differ by {result['difference'][rival]:.4f}")
        gains.setdefault(DEFAULTS, []).append(result["raceMs"].pop(DEFAULTS) / ours)
        gains.setdefault(FAIR_RIVAL, []).append(min(result["raceMs"].values()) / ours)
    for rival, values in gains.items():
        print(f"Over {rival}: {statistics.geometric_mean(values):.2f}x in geometric mean, {min(values):.2f}x at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--together", type=int, default=1, help="how many searches share the GPU")
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/gpu-speed"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("spawn")
    free, ready = context.Semaphore(arguments.together), context.Barrier(len(arguments.cases))
    compiling = context.Semaphore(1 + arguments.together // 3)  # Rivals take cores from the searches.
    starts = {name: context.Event() for name in arguments.cases}
    processes = [
        context.Process(target=run_case, args=(name, arguments, starts[name], free, compiling, ready))
        for name in starts
    ]
    for process in processes:
        process.start()
    for start in starts.values():
        free.acquire()
        start.set()
    for process in processes:
        process.join()
    report(arguments.cases, arguments.output)


if __name__ == "__main__":
    main()
