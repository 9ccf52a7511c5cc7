"""Tiny stored engines with a pipeline, written in milliseconds and without tuning or PyTorch."""

import numpy as np
import onnx
from onnx import numpy_helper
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from enginetune.api.pipeline import SETTINGS_FILE, TOKENIZER_FILE, PipelineSettings
from enginetune.api.signature import Signature
from enginetune.model.inputs.declared import tensor_spec
from tests.engines import write_engine

VOCABULARY = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "good",
    "bad",
    "film",
    "a",
    "the",
    "very",
    "not",
    "plot",
    "query",
    ":",
]
LABELS = ["cat", "dog", "teapot"]
LONGEST = 64
WIDTH = 8

_TEXTS = """
(int64[batch, seq] input_ids, int64[batch, seq] attention_mask, int64[batch, seq] token_type_ids) => ({output}) {{
    words = Gather(table, input_ids)
    types = Gather(table, token_type_ids)
    sums = Add(words, types)
    states = Tanh(sums)
    mask = Cast<to = 1>(attention_mask)
    axis = Constant<value_ints = [1]>()
    weights = Unsqueeze(mask, axis)
    total = MatMul(weights, states)
    flat = Squeeze(total, axis)
    count = ReduceSum(mask, axis)
    pooled = Div(flat, count)
    {head}
}}"""
_IMAGES = """
(float[batch, 3, 16, 16] pixel_values) => ({output}) {{
    flat = Flatten(pixel_values)
    pooled = MatMul(flat, table)
    {head}
}}"""
_HEADS = {
    "embedding": ("embeddings", f"[batch, {WIDTH}]", "embeddings = LpNormalization(pooled)"),
    "reranking": ("scores", "[batch]", "scores = MatMul(pooled, head)"),
    "classification": ("probabilities", "[batch, 3]", "logits = MatMul(pooled, head) probabilities = Softmax(logits)"),
}


def tiny_model(nodes, output, *, head_shape=None, images=False, words=None, seed=0):
    """`nodes` lead from `pooled` and the weight `head` to the output."""
    body = (_IMAGES if images else _TEXTS).format(output=output, head=nodes)
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> tiny {body}')
    draw = np.random.default_rng(seed).normal
    weights = {"table": draw(0, 0.05, (768, WIDTH)) if images else draw(size=(words or len(VOCABULARY), WIDTH))}
    weights |= {"head": draw(size=head_shape)} if head_shape else {}
    model.graph.initializer.extend(numpy_helper.from_array(w.astype(np.float32), n) for n, w in weights.items())
    return model


def write_pipeline(folder, kind="embedding", *, images=False, name="first", seed=0, batch_size=8, **fields):
    """Writes an engine of the model `tiny`. Another `seed` gives other weights. Fields are those of engine.json."""
    output, shape, head = _HEADS[kind]
    head_shape = {"reranking": (WIDTH,), "classification": (WIDTH, 3)}.get(kind)
    model = tiny_model(head, f"float{shape} {output}", head_shape=head_shape, images=images, seed=seed)
    inputs, outputs = (
        [tensor_spec(v).replace(batch_axis=0) for v in side] for side in (model.graph.input, model.graph.output)
    )
    dims = {} if images else {"seq": {"min": 1, "opt": 16, "max": LONGEST}}
    pixels = {"input": "pixel_values", "resize": 18, "size": (16, 16), "scale": [2 / 255] * 3, "offset": [-1] * 3}
    texts = {"inputs": {s.name: {"role": s.name} for s in inputs}, "longest": LONGEST, "prompts": {"query": "query: "}}
    settings = PipelineSettings(
        kind=kind,
        output=output,
        labels=LABELS if kind == "classification" else [],
        **({"images": pixels} if images else {"texts": texts}),
    )
    files = {"model.onnx": model.SerializeToString(), SETTINGS_FILE: settings.to_json().encode()}
    usual = {
        "model": {"name": "tiny", "digest": f"sha256:{seed:064}"},
        "signature": Signature(inputs=inputs, outputs=outputs, batch_dim="batch", dims=dims).to_wire(),
        "pipeline": kind,
        "shapes": dims,
        "batchSize": batch_size,
        "calls": {}
        if images
        else {
            "padding": {"seq": dict.fromkeys(texts["inputs"], 0)},
            "blanks": {"attention_mask": 0},
            "indexLimits": {"input_ids": len(VOCABULARY)},
        },
    }
    files |= {} if images else {TOKENIZER_FILE: _tokenizer().to_str().encode()}
    return write_engine(folder, name, files=files, **usual | fields)


def _tokenizer():
    tokenizer = Tokenizer(models.WordPiece({word: number for number, word in enumerate(VOCABULARY)}))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer
