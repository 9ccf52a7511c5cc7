"""Holds `embed`, `rerank` and `classify` against sentence-transformers, transformers and timm, on real checkpoints.

It needs those three beside enginetune[cpu,export], and ends with status 1 if an answer differs:

    python -m benchmarks.agreement [CASE ...]

Each checkpoint is tuned for one trial in fp32, so a difference is one of the pipeline and not of a precision.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.datasets import load_sample_images

import enginetune

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = Path(__file__).parents[1] / "examples" / "sentences.txt"
LINES = SENTENCES.read_text().splitlines()
TEXTS = [*LINES[::12], "", "  Spaces around \n", "Ça va? 你好 🙂 [SEP]", " ".join(LINES)]
LIMIT = 1e-4


def photographs():
    """scikit-learn's two, also upright, as a thumbnail, in grey, and with an alpha channel."""
    china, flower = map(Image.fromarray, load_sample_images().images)
    return [
        china,
        flower,
        flower.crop((150, 0, 451, 427)),
        china.resize((97, 64)),
        china.convert("L"),
        flower.convert("RGBA"),
    ]


def embedder(name, tuned, **prompt):
    return tuned(name).embed(TEXTS, **prompt), SentenceTransformer(name).encode(TEXTS, **prompt)


def onnx_file(tuned):
    engine = tuned("Xenova/all-MiniLM-L6-v2/onnx/model.onnx", pipeline="embedding", preprocessor=f"hf://{MINILM}")
    return engine.embed(TEXTS), SentenceTransformer(MINILM).encode(TEXTS)


def first_token(tuned):
    return _saved(tuned, [modules.Pooling(384, "cls"), modules.Normalize()])


def all_modules(tuned):
    torch.manual_seed(0)
    pooling = modules.Pooling(384, modules.Pooling.POOLING_MODES, include_prompt=False)
    layers = [modules.Dense(6 * 384, 128, use_residual=True), modules.LayerNorm(128), modules.Normalize()]
    return _saved(tuned, [pooling, *layers], prompts={"query": "Find: "}, default_prompt_name="query", truncate_dim=96)


def _saved(tuned, steps, **settings):
    """MiniLM's weights with other modules, as sentence-transformers saves them."""
    model = SentenceTransformer(modules=[modules.Transformer(MINILM, max_seq_length=128), *steps], **settings)
    model.save(str(tuned.keywords["folder"] / "checkpoint"), create_model_card=False)
    return tuned(tuned.keywords["folder"] / "checkpoint").embed(TEXTS), model.encode(TEXTS)


def reranker(name, tuned):
    return tuned(name).rerank(LINES[0], TEXTS), CrossEncoder(name).predict([(LINES[0], text) for text in TEXTS])


def classifier(name, task, tuned):
    items, options = (TEXTS, {"truncation": True}) if task == "text-classification" else (photographs(), {})
    # With torchvision, transformers would resize a little differently than it does with Pillow.
    processor = None if options else transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    expected = transformers.pipeline(task, name, image_processor=processor, top_k=2)(items, **options)
    got = tuned(name, **({} if options else {"samples": None})).classify(items, top_k=2)
    assert [list(row) for row in got] == [[each["label"] for each in row] for row in expected]
    return [list(row.values()) for row in got], [[each["score"] for each in row] for row in expected]


def of_timm(name, tuned):
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(image.convert("RGB")) for image in photographs()])).softmax(1).detach()
    engine = tuned(name, samples=None)
    return [[row[label] for label in engine.pipeline.labels] for row in engine.classify(photographs())], expected


CASES = {
    "mean": partial(embedder, MINILM),
    "first-token": first_token,
    "all-modules": all_modules,
    "onnx": onnx_file,
    "reranker": partial(reranker, "cross-encoder/ms-marco-MiniLM-L6-v2"),
    "sst-2": partial(classifier, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"),
    "resnet-50": partial(classifier, "microsoft/resnet-50", "image-classification"),
    "timm": partial(of_timm, "timm/resnet18.a1_in1k"),
}


def tune(model, *, folder, samples=SENTENCES, **settings):
    uri = model if isinstance(model, Path) else f"hf://{model}"
    brief = {"target": "cpu", "backends": "onnxruntime", "precisions": "fp32", "trials": 1, "time": "5s"}
    status = enginetune.tune(uri, output=folder, samples=samples, progress=False, **brief, **settings)
    return enginetune.load(status.best.uri)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/agreement"))
    arguments, differences = parser.parse_args(), []
    for name in arguments.cases:
        got, expected = map(np.asarray, CASES[name](partial(tune, folder=arguments.output / name)))
        assert got.shape == expected.shape
        differences.append(np.abs(got - expected).max())
        print(f"{name}: {list(got.shape)}, largest difference {differences[-1]:.1e}", flush=True)
    sys.exit(not np.max(differences) <= LIMIT)


if __name__ == "__main__":
    main()
