"""Tiny Hugging Face checkpoints with random weights, and samples for them."""

import json

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image

WORDS = ["good", "bad", "film", "a", "the", "very", "café", "not", "plot", "long", ",", '"', ";"]
TEXTS = [" ".join(np.random.default_rng(seed).choice(WORDS[:10], 2 + seed % 9)) for seed in range(36)]


def text_classifier(folder):
    torch.manual_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), max_position_embeddings=32, initializer_range=0.3, **sizes
    )
    config.id2label = {0: "NEGATIVE", 1: "POSITIVE"}
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(vocabulary), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": true, "strip_accents": false}')
    return folder


def tiny(parent, kind, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = (model := getattr(transformers, kind)).config_class(
        **sizes | tokens | settings, intermediate_size=64, initializer_range=0.2
    )
    model(config).save_pretrained(parent / "checkpoint")
    return parent / "checkpoint"


def sharded(folder):
    """Splits a checkpoint's weights in two files, and returns its index and those."""
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    names = [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)]
    places = {key: names[number % 2] for number, key in enumerate(weights)}
    for name in names:
        safetensors.torch.save_file({key: weights[key] for key in places if places[key] == name}, folder / name)
    (index := folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return [index, *(folder / name for name in names)]


def image_classifier(folder):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    config.id2label = {0: "tabby, tabby cat", 1: "golden retriever", 2: "teapot"}
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}, "crop_pct": 0.875}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)).resize((64, 48))


def pictures(folder, classes=("tabby_cat", "Golden Retriever"), suffix=".jpg"):
    for seed in range(24):
        (parent := folder / classes[seed % len(classes)]).mkdir(parents=True, exist_ok=True)
        picture(seed).save(parent / f"{seed}{suffix}")
    return folder
