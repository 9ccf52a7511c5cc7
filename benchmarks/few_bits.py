"""Tunes a decoder in fp32 and with weights of few bits on a CPU, and races both against onnxruntime-genai.

    python -m benchmarks.few_bits [CASE] [--bits 8]

It needs onnxruntime-genai, whose builder quantizes the same checkpoint. All continue one text greedily. The agreement
is the share of next tokens that are the original's, on the original's own answers to prompts that no tuner has seen.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
import transformers

from benchmarks.generation import CASES, FOLDER, NEW_TOKENS, PROMPTS, SENTENCES, race, tuned
from enginetune.model.decoding.traces import Script, record
from enginetune.pipelines.loop import decoder_of


def choices(engine, prompt: list[int], answer: list[int]) -> list[int]:
    """Returns the likeliest token before each of an answer's tokens."""
    pieces = [prompt, *([token] for token in answer[:-1])]
    return list(record(decoder_of(engine, engine.pipeline.settings, None), [Script({}, pieces)])[0].likeliest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", nargs="?", default="smollm2")
    parser.add_argument("--bits", type=int, choices=(4, 8), default=8)
    parser.add_argument("--time", default="2m")
    parser.add_argument("--max-drop", type=float, default=0.1)
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    (samples := FOLDER / "prompts.txt").write_text("\n".join(SENTENCES[:-20]))
    exact, ours = (
        tuned(arguments.case, samples, argparse.Namespace(**vars(arguments), precision=precision))
        for precision in ("fp32", f"int{arguments.bits}-weights")
    )
    with tempfile.TemporaryDirectory() as folder:
        build = ["-m", CASES[arguments.case], "-o", folder, "-c", Path(folder, "cache"), "-e", "cpu"]
        build += ["-p", f"int{arguments.bits}", "--extra_options", "hf_token=false"]
        subprocess.run(
            [sys.executable, "-m", "onnxruntime_genai.models.builder", *build], check=True, capture_output=True
        )
        rival = genai.Model(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CASES[arguments.case])

    def generator(tokens: list[int]) -> genai.Generator:
        settings, length = genai.GeneratorParams(rival), len(tokens) + NEW_TOKENS
        settings.set_search_options(max_length=length, do_sample=False)
        (started := genai.Generator(rival, settings)).append_tokens(tokens)
        return started

    def theirs(prompt: str) -> str:
        running = generator(tokens := tokenizer.encode(prompt))
        while not running.is_done():
            running.generate_next_token()
        return tokenizer.decode(running.get_sequence(0)[len(tokens) :])

    agreed: dict[str, list[bool]] = {"enginetune": [], "onnxruntime-genai": []}
    for prompt in SENTENCES[-20:]:
        answer = tokenizer.encode(exact.generate(prompt, NEW_TOKENS))[: NEW_TOKENS - 1]
        running = generator(tokens := tokenizer.encode(prompt))
        for token, wanted, own in zip(
            answer, choices(exact, tokens, answer), choices(ours, tokens, answer), strict=False
        ):
            agreed["enginetune"].append(own == wanted)
            agreed["onnxruntime-genai"].append(running.get_logits().argmax() == wanted)
            running.append_tokens([token])
    for name, own in agreed.items():
        print(f"  {name} agrees on {np.mean(own):.1%} of {len(own)} next tokens")
    prompt = PROMPTS[0] + " Once upon a time,"
    calls = {
        f"enginetune in {ours.record.precision}": lambda: ours.generate(prompt, NEW_TOKENS),
        "enginetune in fp32": lambda: exact.generate(prompt, NEW_TOKENS),
        "onnxruntime-genai": lambda: theirs(prompt),
    }
    print(f"  Their answers have {[len(tokenizer.encode(call())) for call in calls.values()]} tokens")
    race(calls)


if __name__ == "__main__":
    main()
