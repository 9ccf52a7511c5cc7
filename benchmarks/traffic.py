"""Tunes a text model for calls of mixed sizes, and replays such calls from the first one after loading.

    python -m benchmarks.traffic [MODEL] [--calls 500] [--time 5m]

Calls have 1, 1, 1, 2, 4 or 8 rows, and log-normal lengths from 8 to 512. The job is told the sizes of another draw, in
classes. The engine and a plain ONNX Runtime session take turns at each ten calls. A second run
replays the calls on the engine of the first.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import enginetune
from enginetune.device.turns import turn_at
from enginetune.tuning.measure.timing import SPIN_SECONDS

ROWS = (1, 1, 1, 2, 4, 8)
SHORTEST, LONGEST = 8, 512
CORNERS = [(rows, length) for rows in (1, 8) for length in (SHORTEST, 64, LONGEST)]


def draw(count: int, seed: int) -> list[tuple[int, int]]:
    random = np.random.default_rng(seed)
    lengths = np.clip(random.lognormal(4.3, 0.8, count), SHORTEST, LONGEST).astype(int)
    return list(zip(random.choice(ROWS, count).tolist(), lengths.tolist(), strict=True))


def traffic() -> list[dict[str, object]]:
    classes = Counter((1 if rows < 4 else 8, 40 if length < 72 else 144) for rows, length in draw(1000, seed=1))
    return [{"rows": rows, "dims": {"sequence_length": length}, "share": n} for (rows, length), n in classes.items()]


def call(names: list[str], rows: int, length: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng([rows, length]).integers(1000, 30000, (rows, length))
    return {name: ids if name == "input_ids" else np.full_like(ids, "mask" in name) for name in names}


def in_turns(runs, calls, turn: int) -> np.ndarray:
    """Milliseconds, by contender and call."""
    times = [[] for _ in runs]
    for start in range(0, len(calls), turn):
        for run, own in zip(runs, times, strict=True):
            time.sleep(2 * SPIN_SECONDS)
            for inputs in calls[start : start + turn]:
                started = time.perf_counter()
                run(inputs)
                own.append(1000 * (time.perf_counter() - started))
    return np.array(times)


def bert_base(path: Path) -> Path:
    from benchmarks import zoo

    case = zoo.CASES["bert-base"]
    if not path.exists():
        zoo.write(zoo.build(case), case.example(2), path, dynamo=True, axes=("batch", "sequence_length"))
    return path


def plain_session(path: str | Path, device: str) -> onnxruntime.InferenceSession:
    if device == "cuda":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(path, providers=[provider := f"{device.upper()}ExecutionProvider"])
    assert session.get_providers()[0] == provider
    return session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "model", nargs="?", help="bert-base, of the zoo, or a file with the axis sequence_length. Default: MiniLM."
    )
    parser.add_argument("--calls", type=int, default=500)
    parser.add_argument("--time", default="5m")
    parser.add_argument("--untold", action="store_true", help="Tune for throughput, and tell the job only the range.")
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/traffic"))
    arguments = parser.parse_args()
    path = arguments.model or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    path = bert_base(arguments.output / "bert-base.onnx") if path == "bert-base" else path
    dims = {"sequence_length": (SHORTEST, 128 if arguments.untold else 72, LONGEST)}
    fields = {"goal": "throughput"} if arguments.untold else {"traffic": traffic()}
    best = enginetune.tune(path, output=arguments.output, dims=dims, time=arguments.time, **fields).best
    with enginetune.load(best.uri) as engine, turn_at(engine.device):
        session = plain_session(path, engine.device)
        names, runs = [each.name for each in session.get_inputs()], [engine.run, lambda c: session.run(None, c)]
        ours, plain = in_turns(runs, [call(names, *size) for size in draw(arguments.calls, seed=0)], 10)
        print(f"{best.backend} in {best.precision} at batch {best.batch_size}, {best.options}")
        print(f"Published as {best.speedup.value:.2f}x")
        print(f"The mix: {ours.mean():.3g} against {plain.mean():.3g} ms, {plain.mean() / ours.mean():.2f}x")
        print(f"Its p99: {np.percentile(ours, 99):.3g} against {np.percentile(plain, 99):.3g} ms")
        for size in CORNERS:
            ours, plain = np.median(in_turns(runs, [call(names, *size)] * 21, 7), axis=1)
            print(f"{size[0]} x {size[1]}: {ours:.3g} against {plain:.3g} ms, {plain / ours:.2f}x")


if __name__ == "__main__":
    main()
