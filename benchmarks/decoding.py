"""Tunes a decoder, and generates from an empty cache with `engine.sequence` and with a plain ONNX Runtime loop.

    python -m benchmarks.decoding [whisper|gpt2] [--tokens 64] [--time 3m] [--precision fp32]

Both are greedy, and take and give host arrays. A second run generates with the engine of the first.
"""

import argparse
import functools
from pathlib import Path

import numpy as np

import enginetune
from benchmarks.decoders import DECODERS, Decoder
from benchmarks.traffic import in_turns, plain_session
from enginetune.device.turns import turn_at

ROUNDS = 7


def generate(step, decoder: Decoder, count: int) -> list[int]:
    ids, tokens = np.array([decoder.prompt]), []
    for _ in range(count):
        ids = step({"input_ids": ids} | decoder.other_inputs(bool(tokens)))["logits"][:, -1:].argmax(-1)
        tokens.append(ids.item())
    return tokens


def with_engine(engine, decoder: Decoder, count: int) -> list[int]:
    with engine.sequence(decoder.constant_inputs) as steps:
        return generate(functools.partial(steps.run, outputs=["logits"]), decoder, count)


def with_session(session, decoder: Decoder, count: int) -> list[int]:
    past = [each for each in session.get_inputs() if each.name.startswith("past_key_values")]
    cache = {each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in past}

    def step(call):
        # An encoder's keys and values come from the first step alone.
        names = [name for name, held in cache.items() if ".encoder." not in name or not held.size]
        outputs = ["logits", *(name.replace("past_key_values", "present") for name in names)]
        logits, *present = session.run(outputs, call | cache | decoder.constant_inputs)
        cache.update(zip(names, present, strict=True))
        return {"logits": logits}

    return generate(step, decoder, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("decoder", nargs="?", default="whisper", choices=DECODERS)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--time", default="3m")
    parser.add_argument("--precision", help="the only one to search")
    parser.add_argument("--hub", type=Path, help="a folder with the repositories, if there is no network")
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/decoding"))
    arguments = parser.parse_args()
    decoder, count = DECODERS[arguments.decoder](arguments.output, arguments.hub), arguments.tokens
    fields = decoder.fields(count) | {"state": {"past_key_values.*": "present.*"}, "precisions": arguments.precision}
    best = enginetune.tune(decoder.path, output=arguments.output, time=arguments.time, **fields).best
    with enginetune.load(best.uri) as engine, turn_at(engine.device):
        session = plain_session(decoder.path, engine.device)
        runs = [functools.partial(with_engine, engine, decoder), functools.partial(with_session, session, decoder)]
        same = np.equal(*(run(count) for run in runs)).cumprod().sum()
        ours, plain = np.median(in_turns(runs, [count] * ROUNDS, 1), axis=1) / count
    print(f"{best.backend} in {best.precision}, {best.options}: the first {same} of {count} tokens are the original's")
    print(f"A token: {ours:.3g} against {plain:.3g} ms, {plain / ours:.2f}x")


if __name__ == "__main__":
    main()
