"""Small models of kinds that can be tuned into a wrong engine. Each docstring gives the right result."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.models import tensor


class Chain:
    """`net.Add(a, 1.0)` adds a node and returns its output. Numbers and arrays become weights."""

    def __init__(self, prefix="t"):
        self.nodes, self.weights, self.prefix, self.rng = [], [], prefix, np.random.default_rng(0)

    def constant(self, value, name=None):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = name or f"{self.prefix}_w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(array, name))
        return name

    def __getattr__(self, operator):
        def add(*inputs, out=None, **attributes):
            names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
            out = out or f"{self.prefix}{len(self.nodes)}"
            outputs = [out] if isinstance(out, str) else out
            name = f"{self.prefix}_{operator}_{len(self.nodes)}"
            self.nodes.append(helper.make_node(operator, names, outputs, name, **attributes))
            return out

        return add

    def noise(self, *shape, scale=1.0):
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def dense(self, x, wide, narrow, out=None):
        return self.Add(
            self.MatMul(x, self.noise(wide, narrow, scale=wide**-0.5)), self.noise(narrow, scale=0.1), out=out
        )

    def heads(self, x, width, count):
        return self.Transpose(
            self.Reshape(self.dense(x, width, width), [0, 0, count, width // count]), perm=[0, 2, 1, 3]
        )

    def merged(self, x, width):
        return self.dense(self.Reshape(self.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, width]), width, width)

    def save(self, path, inputs, outputs):
        graph = helper.make_graph(self.nodes, self.prefix, inputs, outputs, self.weights)
        proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        onnx.checker.check_model(proto)
        onnx.save(proto, path)


def _decoder(path, mask_axis):
    net = Chain()
    x = net.Gather(net.noise(100, 64), "input_ids")
    keys = net.Concat("past_key", net.heads(x, 64, 4), axis=2, out="present_key")
    values = net.Concat("past_value", net.heads(x, 64, 4), axis=2, out="present_value")
    scores = net.Mul(net.MatMul(net.heads(x, 64, 4), net.Transpose(keys, perm=[0, 1, 3, 2])), 0.25)
    hidden = net.Mul(net.Sub(1.0, net.Cast(net.Unsqueeze("attention_mask", [1, 2]), to=TensorProto.FLOAT)), -1e9)
    mixed = net.MatMul(net.Softmax(net.Add(scores, hidden), axis=-1), values)
    net.dense(net.Add(x, net.merged(mixed, 64)), 64, 100, out="logits")
    past, present = (["batch_size", 4, axis, 16] for axis in ("past_sequence_length", mask_axis))
    inputs = [
        tensor("input_ids", ["batch_size", "sequence_length"], TensorProto.INT64),
        tensor("attention_mask", ["batch_size", mask_axis], TensorProto.INT64),
    ]
    inputs += [tensor("past_key", past), tensor("past_value", past)]
    outputs = [
        tensor("logits", ["batch_size", "sequence_length", 100]),
        tensor("present_key", present),
        tensor("present_value", present),
    ]
    net.save(path, inputs, outputs)


def empty_kv_cache(path):
    """A decoder whose first call has a cache of length 0. Right: one engine serves that call and the later ones."""
    _decoder(path, "past_sequence_length + sequence_length")


def cache_axis_plus_one(path):
    """The mask's axis is called `past + 1` but is past + sequence. Right: a prompt of several tokens can be tuned."""
    _decoder(path, "past_sequence_length + 1")


def graph_convolution(path):
    """The leading axis counts nodes, which edges connect. Right: it is no batch, and a graph is never cut into rows."""
    net = Chain()
    count = net.Gather(net.Shape("x"), 0)
    loops = net.Unsqueeze(net.Range(0, count, 1), [0])
    edges = net.Concat("edge_index", net.Concat(loops, loops, axis=0), axis=1)
    source, target = net.Gather(edges, 0), net.Gather(edges, 1)
    h = net.dense("x", 16, 8)
    messages = net.Gather(h, source)
    places = net.Expand(net.Unsqueeze(target, [1]), net.Shape(messages))
    zeros = net.ConstantOfShape(net.Shape(h))
    total = net.ScatterElements(zeros, places, messages, reduction="add")
    degree = net.ScatterElements(zeros, places, net.Add(net.Mul(messages, 0.0), 1.0), reduction="add")
    net.Div(total, degree, out="y")
    net.save(
        path,
        [tensor("x", ["num_nodes", 16]), tensor("edge_index", [2, "num_edges"], TensorProto.INT64)],
        [tensor("y", ["num_nodes", 8])],
    )


def mask_from_longest_row(path):
    """A speech encoder whose mask is as wide as max(lengths). Right: a padded batch gives the original's outputs."""
    net = Chain()
    steps = net.Range(0, net.ReduceMax("x_lens", keepdims=0), 1)
    mask = net.Cast(net.Less(net.Unsqueeze(steps, [0]), net.Unsqueeze("x_lens", [1])), to=TensorProto.FLOAT)
    net.Mul(net.Tanh(net.dense("x", 20, 32)), net.Unsqueeze(mask, [2]), out="encoded")
    net.save(
        path,
        [tensor("x", ["N", "T", 20]), tensor("x_lens", ["N"], TensorProto.INT64)],
        [tensor("encoded", ["N", "T", 32])],
    )


def masked_logits(path):
    """Scores of 32 choices, of which the forbidden hold -1e9. Right: the allowed scores are within the error limit."""
    net = Chain()
    x = "state"
    for _ in range(4):
        x = net.Relu(net.dense(x, 768, 768))
    net.Where("allowed", net.dense(x, 768, 32), -1e9, out="logits")
    net.save(
        path,
        [tensor("state", ["batch", 768]), tensor("allowed", ["batch", 32], TensorProto.BOOL)],
        [tensor("logits", ["batch", 32])],
    )


def rows_share_a_scale(path):
    """A plain classifier. Right: in an int8 engine, a row's answer is not spoilt by a large or NaN row beside it."""
    net = Chain()
    net.Sigmoid(net.Mul(net.dense(net.Relu(net.dense("x", 1024, 1024)), 1024, 64), 0.7), out="y")
    net.save(path, [tensor("x", ["batch", 1024])], [tensor("y", ["batch", 64])])


def attention_to_nothing(path):
    """Cross-attention with the exporter's NaN guard. Right: a row whose memory is all masked attends to nothing."""
    net = Chain()
    keys = net.Transpose(net.heads("memory", 64, 8), perm=[0, 1, 3, 2])
    scores = net.Mul(net.MatMul(net.heads("x", 64, 8), keys), 8**-0.5)
    weights = net.Softmax(net.Add(scores, net.Where(net.Unsqueeze("memory_mask", [1, 2]), 0.0, -np.inf)), axis=-1)
    mixed = net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), net.heads("memory", 64, 8))
    net.Add("x", net.merged(mixed, 64), out="y")
    inputs = [
        tensor("x", ["batch", "tokens", 64]),
        tensor("memory", ["batch", "slots", 64]),
        tensor("memory_mask", ["batch", "slots"], TensorProto.BOOL),
    ]
    net.save(path, inputs, [tensor("y", ["batch", "tokens", 64])])


def one_name_two_axes(path):
    """Source and target lengths are both called `sequence`. Right: they may differ, as in ONNX Runtime."""
    net = Chain()
    weights = net.Softmax(net.MatMul(net.dense("target", 16, 16), net.Transpose("source", perm=[0, 2, 1])), axis=-1)
    net.MatMul(weights, "source", out="y")
    shape = ["batch", "sequence", 16]
    net.save(path, [tensor("target", shape), tensor("source", shape)], [tensor("y", shape)])


def input_with_default(path):
    """`temperature` is an input with a default. Right: a caller may still pass it, or is told that it was frozen."""
    net = Chain()
    net.Softmax(net.Div(net.dense("x", 16, 8), net.constant(1.0, "temperature")), out="y")
    net.save(path, [tensor("x", ["batch", 16]), tensor("temperature", [])], [tensor("y", ["batch", 8])])


def scales_by_channel(path):
    """A price beside rates a millionth of its size. Right: the rates are within the error limit too."""
    net = Chain()
    x = net.Relu(net.dense("x", 256, 256))
    price = net.Add(net.Mul(net.ReduceMean("x", axes=[1]), 1e5), 1e5)
    net.Concat(price, net.Mul(net.dense(net.Relu(net.dense(x, 256, 256)), 256, 8), 0.1), axis=1, out="y")
    net.save(path, [tensor("x", ["batch", 256])], [tensor("y", ["batch", 9])])


def phase_of_last_bit(path):
    """A phase so large that folding the norm into the convolution moves it. Right: the answers as it is written."""
    net = Chain()
    x = net.Conv("x", net.noise(8, 4, 3), pads=[1, 1])
    x = net.BatchNormalization(x, net.noise(8), net.noise(8), net.noise(8), 1 + net.noise(8) ** 2)
    net.Sin(net.Mul(x, 1e6), out="y")
    net.save(path, [tensor("x", [1, 4, "time"])], [tensor("y", [1, 8, "time"])])
