"""Holds `generate` and `transcribe` against transformers on real checkpoints, and times them on a CPU beside rivals.

    python -m benchmarks.generation [CASE ...] [--time 2m] [--precision fp32] [--max-drop 0.1]

Speech needs espeak-ng and faster-whisper. In fp32 it ends with status 1 if a text differs from that of transformers.
The rivals that batch get the same parts of a recording as enginetune. A second run uses the engines of the first.
granite-moe runs only if it is named, as it takes 40 GB of disk.
"""

import argparse
import functools
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import soxr
import torch
import transformers

import enginetune
from enginetune.device.host import usable_cores

CASES = {
    "distilgpt2": "distilbert/distilgpt2",
    "flan-t5-small": "google/flan-t5-small",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "whisper-tiny": "openai/whisper-tiny",
    "granite-moe": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
FOLDER = Path("enginetune-output/generation")
SENTENCES = Path(__file__).parents[1].joinpath("examples/sentences.txt").read_text().splitlines()
PROMPTS = [
    "Write a story about a lighthouse keeper who finds a letter.",
    "Translate to German: The ferry leaves at noon, and it does not wait for anyone.",
    "What is the capital of France?",
    "Grüße aus Köln! 你好 🙂 Explain what these greetings mean.",
    "Summarize: " + " ".join(SENTENCES[-20:]),
]
NEW_TOKENS, ROUNDS, RATE = 64, 5, 16000


def race(calls: dict[str, Callable[[], object]]) -> None:
    """Prints the median seconds of each call, and of its ratio to the first in the same round."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(0.3)  # The threads of the one before spin for a while.
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    ours = next(iter(times.values()))
    for name, own in times.items():
        ratios = np.divide(own, ours)
        spread = f"{np.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name}: {statistics.median(own):.2f} s, {spread}", flush=True)


def tuned(case: str, samples: Path, arguments: argparse.Namespace) -> enginetune.PipelineEngine:
    limit = {} if arguments.max_drop is None else {"max_drop": arguments.max_drop}
    status = enginetune.tune(
        f"hf://{CASES[case]}",
        name=f"{case}-{arguments.precision.replace(',', '-')}",
        samples=str(samples),
        target="cpu",
        time=arguments.time,
        precisions=arguments.precision.split(","),
        output=FOLDER,
        **limit,
    )
    best = status.best
    print(f"{case}: {best.backend} {best.precision} {best.options}, {best.speedup}, {best.accuracy.task}, {best.uri}")
    return enginetune.load(best.uri)


def generation(case: str, arguments: argparse.Namespace) -> bool:
    tokenizer, config = (
        kind.from_pretrained(CASES[case]) for kind in (transformers.AutoTokenizer, transformers.AutoConfig)
    )
    (samples := FOLDER / "prompts.txt").write_text("\n".join(SENTENCES[:-20]))
    engine = tuned(case, samples, arguments)
    model = getattr(transformers, config.architectures[0]).from_pretrained(CASES[case], dtype=torch.float32)
    prompts = [[{"role": "user", "content": text}] for text in PROMPTS] if tokenizer.chat_template else PROMPTS

    def theirs(prompt: object) -> str:
        if isinstance(prompt, str):
            given = tokenizer(prompt, return_tensors="pt")
        else:
            given = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)[0]
        return tokenizer.decode(tokens[0 if config.is_encoder_decoder else given["input_ids"].shape[1] :], True)

    expected, alone = list(map(theirs, prompts)), [engine.generate(prompt, NEW_TOKENS) for prompt in prompts]
    together, same = engine.generate(prompts, NEW_TOKENS), sum(map(str.__eq__, alone, expected))
    print(f"  {same} of {len(prompts)} texts are those of transformers. In one batch the same: {together == alone}")
    one, many = prompts[0], [prompts[number % 4] for number in range(16)]
    ours = functools.partial(engine.generate, max_new_tokens=NEW_TOKENS)
    race({"enginetune": lambda: ours(one), "transformers": lambda: theirs(one)})
    race({"4 prompts one by one": lambda: list(map(ours, many[:4])), "4 times as many together": lambda: ours(many)})
    return alone == together == expected


def speak(text: str, path: Path) -> Path:
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path, "--stdin"], input=text.encode(), check=True)
    return path


def transcription(case: str, arguments: argparse.Namespace) -> bool:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    (samples := FOLDER / "speech").mkdir(exist_ok=True)
    for number in range(16):
        (samples / f"{number}.txt").write_text(text := " ".join(SENTENCES[3 * number : 3 * number + 3]))
        speak(text, samples / f"{number}.wav")
    engine = tuned(case, samples, arguments)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(CASES[case], dtype=torch.float32)
    processor = transformers.WhisperProcessor.from_pretrained(CASES[case])
    if not (converted := FOLDER / f"{case}-ctranslate2").exists():
        TransformersConverter(CASES[case], copy_files=["tokenizer.json"]).convert(str(converted))
    kind = "float32" if engine.record.precision == "fp32" else "int8"
    rival = WhisperModel(str(converted), "cpu", compute_type=kind, cpu_threads=usable_cores())
    greedy = {"beam_size": 1, "temperature": 0, "language": "en"}

    def theirs(parts: list[np.ndarray], *, in_turn: bool = False) -> str:
        features = processor(
            parts, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, truncation=not in_turn
        )
        tokens = model.generate(**features, language="en", return_timestamps=in_turn)
        return "".join(processor.batch_decode(tokens, skip_special_tokens=True)).strip()

    def agrees(script: str, path: Path) -> bool:
        samples, rate = soundfile.read(path, dtype="float32")
        sound = soxr.resample(samples, rate, RATE)
        seconds, parts = len(sound) / RATE, list(engine.pipeline.audio.parts(sound, path.name))
        clips = [{"start": a / RATE, "end": b / RATE} for a, b in itertools.pairwise(np.cumsum([0, *map(len, parts)]))]
        calls = {
            "enginetune": lambda: engine.transcribe(sound, language="en"),
            "transformers": lambda: theirs(parts),
            "faster-whisper": lambda: "".join(each.text for each in rival.transcribe(sound, **greedy)[0]),
            "faster-whisper, batched": lambda: "".join(
                each.text
                for each in BatchedInferencePipeline(rival).transcribe(sound, clip_timestamps=clips, **greedy)[0]
            ),
        }
        in_turn = {"transformers, in turn": theirs([sound], in_turn=True)} if len(parts) > 1 else {}
        texts = {name: call() for name, call in calls.items()} | in_turn
        plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
        rates = {name: round(jiwer.wer(plain(script), plain(text)), 3) for name, text in texts.items()}
        is_same = texts["transformers"] == texts["enginetune"] == engine.transcribe(path, language="en")
        print(f"  {seconds:.0f} s of speech. The text is that of transformers: {is_same}. Word error rates: {rates}")
        race(calls)
        return is_same

    scripts = [" ".join(SENTENCES[-count:]) for count in (4, 30)]
    return all([agrees(text, speak(text, FOLDER / f"{number}.wav")) for number, text in enumerate(scripts)])  # noqa: C419


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES)[:-1], metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--time", default="2m")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--max-drop", type=float)
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    agreed = [(transcription if "whisper" in case else generation)(case, arguments) for case in arguments.cases]
    sys.exit(arguments.precision == "fp32" and not all(agreed))


if __name__ == "__main__":
    main()
