"""Draws small graphs of the operators on which runtimes disagree at odd sizes or extreme values, and calls for them."""

import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

DIMS = {"height": {"min": 9, "opt": 16, "max": 24}, "width": {"min": 12, "opt": 32, "max": 72}}
_TRANSFORMS = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


class GraphWriter:
    """Collects the nodes and the weights of a graph."""

    def __init__(self, seed=0):
        self.nodes, self.weights, self.rng = [], [], np.random.default_rng(seed)

    def constant(self, value, dtype=np.int64):
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, *shape, scale=1.0):
        return self.constant(self.rng.standard_normal(shape) * scale, np.float32)

    def add(self, operator, *inputs, out=None, **attributes):
        outputs = out if isinstance(out, list) else [out or f"t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(operator, inputs, outputs, f"{operator}_{len(self.nodes)}", **attributes))
        return outputs[0]

    def dense(self, x, *sizes, out=None):
        for number, (before, after) in enumerate(itertools.pairwise(sizes)):
            x = self.add("Relu", x) if number else x
            x = self.add("MatMul", x, self.random(before, after, scale=(2 / before) ** 0.5))
            x = self.add("Add", x, self.random(after, scale=0.1), out=out if number == len(sizes) - 2 else None)
        return x

    def conv(self, x, before, after, out=None, **attributes):
        weight = self.random(after, before, 3, 3, scale=(2 / (9 * before)) ** 0.5)
        return self.add("Conv", x, weight, self.random(after, scale=0.1), out=out, **{"pads": [1] * 4} | attributes)

    def model(self, inputs, outputs, opset=18):
        ports = [[helper.make_tensor_value_info(*port) for port in side] for side in (inputs, outputs)]
        graph = helper.make_graph(self.nodes, "graph", *ports, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]


def _pool(g, x):
    kernel, kind = [g.pick(2, 3), g.pick(2, 3)], g.pick("MaxPool", "AveragePool")
    settings = {"kernel_shape": kernel, "strides": [g.pick(1, 2), g.pick(1, 2, 3)]}
    if g.rng.random() < 0.2:
        settings |= {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER"), "strides": [g.pick(1, 2), 2]}
    else:
        settings |= {"pads": [int(g.rng.integers(size)) for size in kernel * 2], "ceil_mode": g.pick(0, 1, 1)}
    return g.add(kind, x, **settings | ({"count_include_pad": g.pick(0, 1)} if kind == "AveragePool" else {}))


def _resize(g, x):
    mode = g.pick("nearest", "nearest", "linear", "cubic")
    settings = {"mode": mode, "coordinate_transformation_mode": g.pick(*_TRANSFORMS)}
    settings |= {"nearest_mode": g.pick(*_ROUNDINGS)} if mode == "nearest" else {}
    if g.rng.random() < 0.5:
        scales = [1, 1, g.pick(1, 2, 1.5), g.pick(0.6, 0.7, 0.9, 1.1, 1.3, 2, 2 / 3, 2.5)]
        return g.add("Resize", x, "", g.constant(scales, np.float32), **settings)
    leading = g.add("Shape", x, end=2)
    sizes = g.add("Concat", leading, g.constant([g.pick(7, 14, 20), g.pick(14, 21, 28, 56)]), axis=0)
    return g.add("Resize", x, "", "", sizes, **settings)


def _pad(g, x):
    mode = g.pick("constant", "constant", "edge", "reflect")
    most = 2 if mode == "reflect" else 4
    pads = [size for _ in range(2) for size in (0, 0, *g.rng.integers(0, most, 2))]
    value = [g.constant(g.pick(0, -1.5), np.float32)] * (mode == "constant")
    return g.add("Pad", x, g.constant(pads), *value, mode=mode)


def _slice(g, x):
    start, end, step = g.pick((1, -1, 1), (0, 2**62, 2), (1, 2**31, 2), (-1, -(2**62), -1), (-7, 400, 1), (-2, 0, -2))
    return g.add("Slice", x, *(g.constant([number]) for number in (start, end, 3, step)))


def _conv(g, x):
    return g.conv(x, 2, 2, strides=[1, g.pick(1, 2)])


def _arithmetic(g, x):
    operator = g.pick("Add", "Sub", "Mul", "Div", "Mod", "Mod", "Max", "Abs")
    return g.add(operator, x, *[g.constant(g.pick(3, 7, 31, 1009, 65537))] * (operator != "Abs"))


def random_graph(seed):
    """Returns a model with an image of two ranged axes, integers, and scores to rank."""
    g = GraphWriter(seed)
    outputs, floats, integers = [], TensorProto.FLOAT, TensorProto.INT64
    for name in ("first", "second"):
        x = "image"
        for step in g.rng.choice([_pool, _pool, _resize, _resize, _pad, _slice, _conv], 2, replace=False):
            x = step(g, x)
        outputs.append((g.add("Identity", x, out=name), floats, ["batch", 2, None, None]))
    ids = _arithmetic(g, _arithmetic(g, "ids"))
    if g.rng.random() < 0.7:
        rows = g.add("Gather", g.random(101, 4), g.add("Mod", ids, g.constant(101)))
        outputs.append((g.dense(g.add("Flatten", rows), 16, 8, out="looked_up"), floats, ["batch", 8]))
    else:
        outputs.append((g.add("Identity", ids, out="computed"), integers, ["batch", 4]))
    scores = g.pick(lambda x: x, lambda x: g.add("Relu", x), lambda x: g.add("Floor", x))("scores")
    if g.rng.random() < 0.5:
        count = g.pick(1, 3, 20, 40)
        g.add("TopK", scores, g.constant([count]), out=["best", "places"], largest=g.pick(0, 1))
        outputs += [("best", floats, ["batch", count]), ("places", integers, ["batch", count])]
    else:
        g.add(g.pick("ArgMax", "ArgMin"), scores, axis=1, select_last_index=g.pick(0, 1), out="place")
        outputs.append(("place", integers, ["batch", 1]))
    inputs = [
        ("image", floats, ["batch", 2, *DIMS]),
        ("ids", integers, ["batch", 4]),
        ("scores", floats, ["batch", 40]),
    ]
    return g.model(inputs, outputs, opset=g.pick(17, 18, 19))


def random_call(rng):
    """Returns a call of any size in the ranges, with integers of any magnitude, and at times with spikes or ties."""
    rows, sizes = rng.integers(1, 4), [rng.integers(dim["min"], dim["max"] + 1) for dim in DIMS.values()]
    image, scores = rng.standard_normal((rows, 2, *sizes), np.float32), rng.standard_normal((rows, 40), np.float32)
    image.flat[rng.integers(image.size)] *= rng.choice([1, 1, 30, 500])
    bound = 2 ** int(rng.integers(2, 45))
    ids = rng.integers(-bound * rng.integers(2), bound, (rows, 4))
    return {"image": image, "ids": ids, "scores": scores.round() if rng.random() < 0.5 else scores}
