"""Embeds texts with one library whenever `benchmarks.embeddings` asks. It runs in that library's own environment."""

import json
import sys
import time
from pathlib import Path

import numpy as np


def with_enginetune(uri):
    import enginetune

    return enginetune.load(uri).embed


def with_sentence_transformers(name, dtype):
    import torch
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu").to(getattr(torch, dtype)).encode


def with_fastembed(folder, order):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model("local", PoolingType.MEAN, True, ModelSource(hf="local"), 384, "model.onnx")
    model = TextEmbedding("local", specific_model_path=folder, local_files_only=True)

    def by_length(texts):
        """fastembed pads each batch as it comes, so a careful user sorts the texts first."""
        places = np.argsort([len(text) for text in texts])
        return np.stack(list(model.embed([texts[place] for place in places], batch_size=32)))[np.argsort(places)]

    return by_length if order == "sorted" else lambda texts: np.stack(list(model.embed(texts)))


def main() -> None:
    folder, library, *arguments = sys.argv[1:]
    answers, sys.stdout = sys.stdout, sys.stderr
    texts, embed = json.loads(Path(folder, "texts.json").read_text()), globals()[f"with_{library}"](*arguments)
    embed(texts[:64])
    print("ready", file=answers, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        embeddings = embed(texts)
        seconds = time.perf_counter() - start
        np.save(Path(folder, "embeddings.npy"), np.asarray(embeddings, np.float32))
        print(seconds, file=answers, flush=True)


if __name__ == "__main__":
    main()
