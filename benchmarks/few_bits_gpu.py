"""Races a decoder's steps with weights of 8 and 4 bits against fp16, on a GPU.

    python -m benchmarks.few_bits_gpu [--layers 8]

The layers have the sizes of Qwen2.5-3B's, and random weights. Needs enginetune[gpu,inductor,export].
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import builds, transformer
from benchmarks.generation_gpu import generation
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.variants import Use

PRECISIONS = ("fp16", "int8-weights", "int4-weights")
PROMPT, STEPS, ROWS, ROUNDS = 50, 200, 16, 5
INPUTS = {
    "dims": {"tokens": {"min": 1, "opt": 1, "max": PROMPT}, "past": {"min": 0, "opt": PROMPT, "max": PROMPT + STEPS}},
    "state": {"past.*": "present.*"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=8)
    form = transformer.Form(parser.parse_args().layers, 2048, 16, 2, 11008, 8192, is_modern=True)
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        transformer.export(form, model := Path(temporary, "model.onnx"))
        context = builds.prepared(model, [ROWS], inputs=INPUTS)
        with builds.side_by_side(len(PRECISIONS)) as pool:
            built = {each: pool.submit(builds.first_guess, context, each, ROWS) for each in PRECISIONS}
        engines = {p: stack.enter_context(Builder(context).open(b.result(), Use.SERVICE)) for p, b in built.items()}
        for rows in (1, ROWS):
            ids, times = np.random.default_rng(0).integers(0, form.vocabulary, (rows, PROMPT)), {p: [] for p in engines}
            for _ in range(ROUNDS):
                for precision, engine in engines.items():
                    times[precision].append(generation(engine.sequence(), ids, STEPS))
            for precision, own in times.items():
                prompt, step, rival = np.median(own, 0)[0], np.median(own), np.median(times["fp16"])
                print(
                    f"{rows} rows, {precision}: {step:.3f} ms a step, {rival / step:.2f}x fp16; prompt {prompt:.2f} ms"
                )


if __name__ == "__main__":
    main()
