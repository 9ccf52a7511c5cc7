"""Small networks in the spellings of real exporters, and the means to rewrite and run them."""

import copy
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto

from enginetune.api.figures import DeviceInfo
from enginetune.backends.context import TuningContext
from enginetune.backends.registry import backend
from enginetune.backends.rewriting.rewriter import Rewriter
from enginetune.graph.recipe import Recipe
from enginetune.tuning.search.space_builder import BranchBuilder
from tests.models import Net, tensor

GPU = DeviceInfo(kind="cuda", name="NVIDIA H100", compute_capability="9.0")
CPU = DeviceInfo(kind="cpu", name="x86", cores=2)
HIDDEN, HEADS = 32, 4
LOWEST = np.finfo(np.float32).min


def recipe(precision="fp32", *, device=GPU, batch_size=2, keep=(), **options):
    options = {name: str(value) for name, value in options.items()}
    return Recipe(device=device, precision=precision, batch_size=batch_size, options=options, keep=keep)


def rewriter(model, cache, name="onnxruntime"):
    return Rewriter(model, backend(name).rewrites, cache)


def rewrite(model, wanted, cache, name="onnxruntime"):
    return rewriter(model, cache, name).rewrite(wanted)


def branch(model, spec, device, name="onnxruntime"):
    """A back end's precisions and the options of its rewrites, and the notes on them. It needs no runtime."""
    runtime = copy.copy(backend(name))
    runtime.runtime_options = ()
    builder = BranchBuilder(TuningContext(model, spec, device, model.folder), runtime)
    return builder.branch(), builder.notes


def operators(path):
    return Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)


def run(path, inputs):
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)[0]


def error(got, want):
    return float(np.linalg.norm(got.astype(np.float32) - want) / np.linalg.norm(want))


class Encoder(Net):
    """Two transformer layers.

    eager: opset 11, a mask of (1 - mask) * lowest, and norms spelled out.
    sdpa: a boolean mask, the scale split over queries and keys, keys swapped in three dimensions, and a NaN guard.
    operator: the Attention and Gelu operators of opset 23.
    bmm: the heads merged into the batch, and split again to add eager's mask.
    relative: as bmm, with a bias for each head that is added while they are merged.
    causal: a norm before each block, scores hidden by Where, and GELU by tanh.
    """

    def __init__(self, style):
        super().__init__("encoder")
        self.style, self.opset = style, {"eager": 11, "operator": 23}.get(style, 18)

    def node(self, op_type, *inputs, **attributes):
        name = f"{op_type}_{len(self.nodes)}"
        names = [
            item
            if isinstance(item, str)
            else (self.ints if isinstance(item, list) else self.const)(f"{name}_{i}", item)
            for i, item in enumerate(inputs)
        ]
        return self.op(op_type, names, name, **attributes)

    def unsqueeze(self, x, axes):
        return self.node("Unsqueeze", x, axes=axes) if self.opset < 13 else self.node("Unsqueeze", x, axes)

    def linear(self, x, n_in, n_out):
        product = self.node("MatMul", x, self.weight(f"w{len(self.nodes)}", (n_in, n_out), n_in**-0.5))
        return self.node("Add", self.weight(f"b{len(self.nodes)}", n_out, 0.3), product)

    def norm(self, x):
        gain, shift = self.rng.normal(1, 0.2, HIDDEN), self.rng.normal(0, 0.2, HIDDEN)
        if self.style != "eager":
            return self.node("LayerNormalization", x, gain, shift, epsilon=1e-2)
        centred = self.node("Sub", x, self.node("ReduceMean", x, axes=[-1]))
        variance = self.node("ReduceMean", self.node("Pow", centred, 2), axes=[-1])
        scaled = self.node("Div", centred, self.node("Sqrt", self.node("Add", variance, 1e-2)))
        return self.node("Add", self.node("Mul", scaled, gain), shift)

    def gelu(self, x):
        if self.style == "operator":
            return self.node("Gelu", x)
        if self.style == "causal":
            inner = self.node("Add", x, self.node("Mul", self.node("Pow", x, 3), 0.044715))
            curve = self.node("Tanh", self.node("Mul", inner, (2 / np.pi) ** 0.5))
            return self.node("Mul", self.node("Mul", x, 0.5), self.node("Add", curve, 1))
        curve = self.node("Add", self.node("Erf", self.node("Div", x, 2**0.5)), 1)
        return self.node("Mul", self.node("Mul", x, curve), 0.5)

    def reshape(self, x, *last):
        leading = self.node("Slice", self.node("Shape", x), [0], [2])
        return self.node("Reshape", x, self.node("Concat", leading, list(last), axis=0))

    def heads(self, x, order=(0, 2, 1, 3)):
        return self.node("Transpose", self.reshape(self.linear(x, HIDDEN, HIDDEN), -1, HIDDEN // HEADS), perm=order)

    def swap(self, key):
        shape = self.node("Shape", key)
        outer, tokens, size = (self.node("Slice", shape, [a], [b]) for a, b in ((0, 2), (2, 3), (3, 4)))
        merged = self.node("Reshape", key, self.node("Concat", [-1], tokens, size, axis=0))
        swapped = self.node("Transpose", merged, perm=(0, 2, 1))
        return self.node("Reshape", swapped, self.node("Concat", outer, size, tokens, axis=0))

    def attend(self, x, mask):
        query, value = self.heads(x), self.heads(x)
        if self.style == "operator":
            return self.node("Attention", query, self.heads(x), value, mask)
        if self.style in ("bmm", "relative"):
            return self.attend_merged(query, self.heads(x), value, mask)
        if self.style == "sdpa":
            key = self.node("Mul", self.swap(self.heads(x)), 0.6)
            scores = self.node("MatMul", self.node("Mul", query, 0.6), key)
            weights = self.node("Softmax", self.node("Add", scores, self.node("Where", mask, 0, -np.inf)), axis=-1)
            return self.node("MatMul", self.node("Where", self.node("IsNaN", weights), 0, weights), value)
        scores = self.node("Div", self.node("MatMul", query, self.heads(x, (0, 2, 3, 1))), 2.5)
        scores = self.node("Where", mask, scores, LOWEST) if self.style == "causal" else self.node("Add", scores, mask)
        return self.node("MatMul", self.node("Softmax", scores, axis=3), value)

    def attend_merged(self, query, key, value, mask):
        shape = self.node("Shape", query)
        batch, tokens = (self.node("Slice", shape, [axis], [axis + 1]) for axis in (0, 2))

        def view(x, *sizes):
            return self.node("Reshape", x, self.node("Concat", *sizes, axis=0))

        rows, size = self.node("Mul", batch, [HEADS]), [HIDDEN // HEADS]
        query, key, value = (view(x, rows, [-1], size) for x in (query, key, value))
        scores = self.node("MatMul", self.node("Mul", query, 0.4), self.node("Transpose", key, perm=(0, 2, 1)))
        if self.style == "relative":
            first = self.node("Slice", key, [0], [1], [2])
            scores = self.node("Add", self.node("Transpose", self.node("Tanh", first), perm=(0, 2, 1)), scores)
        scores = view(self.node("Add", view(scores, batch, [HEADS], tokens, tokens), mask), rows, tokens, tokens)
        return view(self.node("MatMul", self.node("Softmax", scores, axis=-1), value), batch, [HEADS], tokens, size)

    def mask(self, tokens):
        mask = self.unsqueeze("mask", [1, 2])
        if self.style in ("eager", "bmm", "relative"):
            return self.node("Mul", self.node("Sub", 1, self.node("Cast", mask, to=TensorProto.FLOAT)), LOWEST)
        zero, one = self.ints("zero", 0), self.ints("one", 1)
        places = self.node("Range", zero, self.node("Squeeze", tokens), one)
        reach = self.unsqueeze(places if self.style == "causal" else self.node("Add", places, tokens), [1])
        return self.node("And", self.node("Cast", mask, to=TensorProto.BOOL), self.node("LessOrEqual", places, reach))

    def model(self, *, pooled=False):
        tokens = self.node("Slice", self.node("Shape", "ids"), [1], [2])
        places = self.node("Slice", self.weight("places", (1, 24, HIDDEN), 1), [0], tokens, [1])
        x, mask = (
            self.node("Add", self.node("Gather", self.weight("words", (50, HIDDEN), 1), "ids"), places),
            self.mask(tokens),
        )
        before, after = (self.norm, str) if self.style == "causal" else (str, self.norm)
        for _ in range(2):
            mixed = self.reshape(self.node("Transpose", self.attend(before(x), mask), perm=(0, 2, 1, 3)), -1)
            x = after(self.node("Add", self.linear(mixed, HIDDEN, HIDDEN), x))
            x = after(self.node("Add", self.linear(self.gelu(self.linear(before(x), HIDDEN, 64)), 64, HIDDEN), x))
        inputs = [tensor(name, ["batch", "tokens"], TensorProto.INT64) for name in ("ids", "mask")]
        if pooled:
            first = self.op("Gather", [x, self.ints("first", 0)], "y", axis=1)
            return self.build(inputs, [tensor(first, ["batch", HIDDEN])], self.opset, 11)
        return self.build(inputs, [tensor(self.op("Identity", [x], "y"), ["batch", "tokens", HIDDEN])], self.opset, 11)


def sentences(count, tokens, seed=0):
    """Their masks have holes anywhere but at the first token."""
    rng = np.random.default_rng(seed)
    mask = (rng.random((count, tokens)) > 0.4).astype(np.int64)
    mask[:, 0] = 1
    return {"ids": rng.integers(0, 50, (count, tokens)), "mask": mask}


def residual_network(kernel=7, pad=3):
    """A stem with a batch norm, a block with a projected shortcut, and a block with a plain one."""
    n = Net("residual")

    def conv(x, c_in, c_out, name, size=1, pad=0, stride=1):
        weight = n.weight(f"{name}_w", (c_out, c_in, size, size), (2 / (c_in * size * size)) ** 0.5)
        return n.op("Conv", [x, weight, n.weight(f"{name}_b", c_out, 0.3)], name, pads=[pad] * 4, strides=[stride] * 2)

    statistics = [n.weight(f"norm_{i}", 8, 0.1, mean) for i, mean in enumerate((1, 0, 0.3, 2))]
    x = n.op("BatchNormalization", [conv("x", 3, 8, "stem", kernel, pad, 2), *statistics], "norm")
    x = n.op("MaxPool", [n.op("Relu", [x], "stem_relu")], "pool", kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for name, width in (("first", 8), ("second", 16)):
        inner = n.op("Relu", [conv(x, width, 8, f"{name}_wide", 3, 1)], f"{name}_relu")
        shortcut = x if width == 16 else conv(x, 8, 16, "shortcut")
        x = n.op("Relu", [n.op("Add", [conv(inner, 8, 16, f"{name}_out"), shortcut], f"{name}_sum")], name)
    n.dense(n.op("Flatten", [n.op("GlobalAveragePool", [x], "mean")], "flat"), 16, 10, "y")
    return n.build([tensor("x", ["batch", 3, 48, 48])], [tensor("y", ["batch", 10])])


def images(count, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((count, 3, 48, 48), np.float32)}


def lopsided_network():
    """Six products, of which only `fragile` suffers in 8 bits: one input channel is huge, and it ignores that one."""
    n = Net("lopsided")
    x = n.dense(n.dense(n.dense("x", 64, 64, "a"), 64, 64, "b"), 64, 64, "c")
    x = n.op("Mul", [x, n.const("gains", [300] + [1] * 63)], "uneven")
    weight = n.rng.normal(0, 1 / 8, (64, 64))
    weight[0] = 0
    x = n.op("MatMul", [x, n.const("fragile_w", weight)], "fragile")
    n.dense(n.dense(x, 64, 64, "d"), 64, 64, "y")
    return n.build([tensor("x", ["batch", 64])], [tensor("y", ["batch", 64])])


def vectors(count, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((count, 64), np.float32)}


def layers(width, shape):
    """Two layers on one input, and a third that shares a weight with one and reads an output."""
    n = Net("layers")
    shared = n.weight("w", (width, width), width**-0.5)
    n.op(
        "Add",
        [n.op("MatMul", ["x", shared], "a"), n.op("MatMul", ["x", n.weight("v", (width, width), 0.1)], "b")],
        "hidden",
    )
    n.op("MatMul", ["hidden", shared], "y")
    sizes = [*shape, width]
    return n.build([tensor("x", sizes)], [tensor("y", sizes), tensor("hidden", sizes)])


def spiky(*shape, seed=0):
    """Each row has one large value in a channel of its own, and channel 3 is large in all."""
    random = np.random.default_rng(seed)
    rows = random.normal(size=shape) + 40 * np.eye(shape[-1])[random.integers(shape[-1], size=shape[:-1])]
    rows[..., 3] *= 30
    return rows.astype(np.float32)
