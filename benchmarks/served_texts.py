"""Tunes a checkpoint of BERT-base's sizes on a GPU, and holds the server's rate against the engine's own.

    python -m benchmarks.served_texts tune
    python -m benchmarks.served_texts race     # with the machine to itself

The weights are random. The texts have the lengths of `benchmarks.packing`, and are made of words of one token each.
"""

import argparse
import json
import statistics
import string
import time
from pathlib import Path

import transformers

import enginetune
from benchmarks import load, packing

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["".join(string.ascii_lowercase[n * 7919 // 26**place % 26] for place in range(5)) for n in range(30000)]


def texts(count: int, seed: int = 0) -> list[str]:
    return [" ".join(WORDS[token] for token in tokens[2:]) for tokens in packing.texts(count, seed)]


def tune(folder: Path, trials: int) -> None:
    transformers.BertModel(transformers.BertConfig()).save_pretrained(model := folder / "embedder")
    vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    transformers.BertTokenizer(vocabulary, model_max_length=packing.LONGEST).save_pretrained(model)
    (samples := folder / "texts.txt").write_text("\n".join(texts(120, 1)))
    settings = {"pipeline": "embedding", "goal": "throughput", "trials": trials, "time": "10m"}
    status = enginetune.tune(str(model), samples=samples, output=folder / "store", target="gpu", **settings)
    (folder / "uri").write_text(status.best.uri)
    print(json.dumps(json.loads(status.to_json())["targets"][0]["best"]))


def race(uri: str) -> None:
    given, seconds = texts(2 * packing.TEXTS), []
    with enginetune.load(uri) as engine:
        for _ in range(5):
            started = time.perf_counter()
            engine.embed(given)
            seconds.append(time.perf_counter() - started)
    print(f"embed: {len(given) / statistics.median(seconds):.0f} texts a second", flush=True)
    load.measure(uri, given, clients=(128, 256), seconds=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verb", choices=["tune", "race"])
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/served-texts"))
    arguments = parser.parse_args()
    if arguments.verb == "tune":
        tune(arguments.output, arguments.trials)
    else:
        race((arguments.output / "uri").read_text())


if __name__ == "__main__":
    main()
