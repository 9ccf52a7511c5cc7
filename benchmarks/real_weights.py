"""Tunes two trained models on real samples, under the default accuracy limit.

    python -m benchmarks.real_weights

Needs enginetune[gpu], torch, timm, transformers and scikit-learn. The text is the project's licence, and the images
are crops of the two photographs that come with scikit-learn.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

import enginetune
from enginetune.cli.python.progress import TerminalProgress, print_summary
from enginetune.store.connect import local_path

SAMPLES, TOKENS = 96, 128


def minilm(folder: Path, arguments: argparse.Namespace) -> tuple[str, dict[str, np.ndarray]]:
    from transformers import AutoTokenizer

    words = Path(__file__).parents[1].joinpath("LICENSE").read_text().split()
    random = np.random.default_rng(0)
    starts, lengths = random.integers(0, len(words) - 120, SAMPLES), random.integers(8, 120, SAMPLES)
    texts = [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=TOKENS, return_token_type_ids=True)
    return arguments.minilm, {name: np.array(values, np.int64) for name, values in tokens.items()}


def resnet18(folder: Path, arguments: argparse.Namespace) -> tuple[str, dict[str, np.ndarray]]:
    import timm
    from sklearn.datasets import load_sample_images

    source = {"file": arguments.resnet18} if arguments.resnet18 else None
    module = timm.create_model("resnet18.a1_in1k", pretrained=True, pretrained_cfg_overlay=source).eval()
    path = folder / "resnet18.onnx"
    names = {"input_names": ["images"], "output_names": ["logits"]}
    axes = {name: {0: "batch"} for name in ("images", "logits")}
    torch.onnx.export(module, torch.zeros(2, 3, 224, 224), path, dynamic_axes=axes, dynamo=False, **names)
    photographs, random = load_sample_images().images, np.random.default_rng(0)
    corners = zip(random.integers(0, 200, SAMPLES), random.integers(0, 400, SAMPLES), strict=True)
    crops = np.stack([photographs[i % 2][y : y + 224, x : x + 224] for i, (y, x) in enumerate(corners)]) / 255
    images = (crops - module.pretrained_cfg["mean"]) / module.pretrained_cfg["std"]
    return str(path), {"images": np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--time", default="60s", help="the budget of a model")
    parser.add_argument("--minilm", default="hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    parser.add_argument("--tokenizer", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--resnet18", help="its model.safetensors, on a machine with no network")
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/real-weights"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    for make in (minilm, resnet18):
        with tempfile.TemporaryDirectory() as temporary, TerminalProgress(60) as progress:
            folder = Path(temporary)
            uri, samples = make(folder, arguments)
            np.savez(folder / "samples.npz", **samples)
            spec = {
                "model": {"uri": uri},
                "inputs": {"samples": {"uri": str(folder / "samples.npz")}},
                "objective": {"goal": "throughput"},
                "search": {"batchSizes": [1, 32], "concurrency": [1, 2]},
                "budget": {"time": arguments.time},
            }
            job = {"apiVersion": "enginetune.dev/v1alpha1", "kind": "TuningJob", "metadata": {"name": make.__name__}}
            status = enginetune.tune(job | {"spec": spec}, output=folder / "out", observer=progress)
            print_summary(status)
            engine = local_path(status.targets[0].best.uri)
            shutil.copy(engine / "report.html", arguments.output / f"{make.__name__}.html")
            trials = [json.loads(line) for line in (engine / "trials.jsonl").read_text().splitlines()]
            result = {"record": json.loads((engine / "engine.json").read_text()), "log": trials}
            (arguments.output / f"{make.__name__}.json").write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
