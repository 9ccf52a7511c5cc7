"""Tunes Whisper's decoder, and generates from an empty cache with `engine.sequence` and with a plain ONNX Runtime loop.

    python -m benchmarks.decoding [MODEL] [--tokens 64] [--time 3m]

Both are greedy, take and give host arrays, and listen to the same noise in place of an encoder's output.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import enginetune
from benchmarks.traffic import in_turns, plain_session
from enginetune.device.turns import turn_at

PROMPT = [[50258, 50259, 50359, 50363]]
"""Transcribe English, without timestamps."""
FRAMES, ROUNDS = 1500, 7


def generate(step, heard: np.ndarray, count: int) -> list[int]:
    ids, tokens = np.array(PROMPT), []
    for _ in range(count):
        call = {"input_ids": ids, "encoder_hidden_states": heard, "use_cache_branch": np.array([bool(tokens)])}
        ids = step(call)["logits"][:, -1:].argmax(-1)
        tokens.append(ids.item())
    return tokens


def with_engine(engine, heard: np.ndarray, count: int) -> list[int]:
    with engine.sequence() as steps:
        return generate(functools.partial(steps.run, outputs=["logits"]), heard, count)


def with_session(session, heard: np.ndarray, count: int) -> list[int]:
    past = [each for each in session.get_inputs() if each.name.startswith("past_key_values")]
    cache = {each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in past}

    def step(call):
        # The encoder's keys and values come from the first step alone.
        names = [name for name in cache if ".decoder." in name or not call["use_cache_branch"]]
        outputs = ["logits", *(name.replace("past_key_values", "present") for name in names)]
        logits, *present = session.run(outputs, call | cache)
        cache.update(zip(names, present, strict=True))
        return {"logits": logits}

    return generate(step, heard, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="A decoder_model_merged.onnx. Default: whisper-tiny's.")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--time", default="3m")
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/decoding"))
    arguments = parser.parse_args()
    path = arguments.model or hf_hub_download("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx")
    dims = {
        "decoder_sequence_length": (1, 1, len(PROMPT[0])),
        "past_decoder_sequence_length": (0, arguments.tokens // 2, arguments.tokens + len(PROMPT[0])),
        "encoder_sequence_length / 2": FRAMES,
        "encoder_sequence_length_out": FRAMES,
    }
    fields = {"dims": dims, "values": {"use_cache_branch": True}, "state": {"past_key_values.*": "present.*"}}
    best = enginetune.tune(path, output=arguments.output, time=arguments.time, **fields).best
    with enginetune.load(best.uri) as engine, turn_at(engine.device):
        session = plain_session(path, engine.device)
        width = next(each.shape[-1] for each in session.get_inputs() if each.name == "encoder_hidden_states")
        heard = np.random.default_rng(0).normal(size=(1, FRAMES, width)).astype(np.float32)
        runs = [functools.partial(with_engine, engine, heard), functools.partial(with_session, session, heard)]
        same = np.equal(*(run(arguments.tokens) for run in runs)).sum()
        ours, plain = np.median(in_turns(runs, [arguments.tokens] * ROUNDS, 1), axis=1) / arguments.tokens
    print(f"{best.backend} in {best.precision}, {best.options}: {same} of {arguments.tokens} tokens are the original's")
    print(f"A token: {ours:.3g} against {plain:.3g} ms, {plain / ours:.2f}x")


if __name__ == "__main__":
    main()
