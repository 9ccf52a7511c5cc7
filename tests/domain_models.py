"""Models on which an engine that was checked at three sizes and on tame values is wrong, or refuses ordinary calls."""

import numpy as np
from onnx import TensorProto

from tests.random_graphs import GraphWriter

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


def hashed_ids():
    """Ids of any size are hashed into a table. OpenVINO's Mod is wrong above 2**24."""
    g = GraphWriter()
    rows = g.add("Gather", g.random(1009, 16), g.add("Mod", "ids", g.constant(1009)))
    g.dense(g.add("Flatten", rows), 64, 128, 32, out="y")
    return g.model([("ids", INT64, ["batch", 4])], [("y", FLOAT, ["batch", 32])])


def seasons():
    """A count of days becomes a float, whose sine is a feature. A 16-bit float, or an int32, loses a large one."""
    g = GraphWriter()
    days = g.add("Cast", g.add("Div", "days", g.constant(3)), to=FLOAT)
    g.dense(g.add("Concat", g.add("Sin", days), "x", axis=1), 20, 64, 16, out="y")
    return g.model([("days", INT64, ["batch", 4]), ("x", FLOAT, ["batch", 16])], [("y", FLOAT, ["batch", 16])])


def averages():
    """A total is divided by a count that the call gives. At zero the original fails, and OpenVINO does not."""
    g = GraphWriter()
    mean = g.add("Cast", g.add("Div", "totals", g.add("Abs", "counts")), to=FLOAT)
    g.dense(g.add("Tanh", mean), 4, 64, 16, out="y")
    return g.model([(name, INT64, ["batch", 4]) for name in ("totals", "counts")], [("y", FLOAT, ["batch", 16])])


def counts():
    """Counts become floats, which overflow in fp16."""
    g = GraphWriter()
    g.dense(g.add("Cast", "counts", to=FLOAT), 32, 64, 16, out="y")
    return g.model([("counts", INT64, ["batch", 32])], [("y", FLOAT, ["batch", 16])])


def anomaly_scores():
    """A detector whose samples are all normal, so that static scales clip the rows that it is there to find."""
    g = GraphWriter()
    features = g.dense("x", 64, 512, 512)
    g.add("ReduceMean", g.add("Mul", features, features), g.constant([1]), out="y")
    return g.model([("x", FLOAT, ["batch", 64])], [("y", FLOAT, ["batch", 1])])


def normal_readings(count, seed=1):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 64)).astype(np.float32)


def ceil_max_pool():
    """At odd widths the last window would begin in the padding, and is dropped."""
    g = GraphWriter()
    x = g.add("MaxPool", g.conv("x", 3, 16), kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    g.add("GlobalAveragePool", g.conv(x, 16, 16), out="pooled")
    g.conv(x, 16, 16, out="features")
    outputs = [("features", FLOAT, ["batch", 16, "h", "w"]), ("pooled", FLOAT, ["batch", 16, 1, 1])]
    return g.model([("x", FLOAT, ["batch", 3, 8, "width"])], outputs)


def resize_at_middle_widths():
    """A scale whose product is whole at multiples of 10, places that are whole at some widths, and a partial window."""
    g = GraphWriter()
    g.add("Resize", "x", "", g.constant([1, 1, 1, 0.7], np.float32), mode="linear", out="scaled")
    nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    g.add("Resize", "x", "", "", g.constant([8, 56]), out="nearest", axes=[2, 3], **nearest)
    g.add("AveragePool", "x", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1, out="averaged")
    outputs = [(name, FLOAT, ["batch", 3, f"{name}_h", f"{name}_w"]) for name in ("scaled", "nearest", "averaged")]
    return g.model([("x", FLOAT, ["batch", 3, 8, "width"])], outputs)


def tagger(positions=None, *, slices=False):
    """Scores each token. With `positions`, it has a table of that many, and takes no longer text."""
    g = GraphWriter()
    x = g.add("Gather", g.random(50, 16), "tokens")
    if positions:
        table, length = g.random(positions, 16), g.add("Shape", "tokens", start=1)
        if slices:
            x = g.add("Add", x, g.add("Slice", table, g.constant([2]), g.add("Add", length, g.constant([2]))))
        else:
            places = g.add("Range", g.constant(0), g.add("Squeeze", length), g.constant(1))
            x = g.add("Add", x, g.add("Gather", table, places))
    g.dense(x, 16, 32, 5, out="y")
    return g.model([("tokens", INT64, ["batch", "length"])], [("y", FLOAT, ["batch", "length", 5])])


def two_towers(*, matches):
    """Embeds texts and images, which have batch axes of their own. With `matches`, it scores every pair."""
    g = GraphWriter()
    texts, images = g.dense("texts", 8, 32, 4, out="a"), g.dense("images", 12, 32, 4, out="b")
    outputs = [("a", FLOAT, ["text_batch", 4]), ("b", FLOAT, ["image_batch", 4])]
    if matches:
        outputs = [(g.add("Gemm", images, texts, transB=1, out="y"), FLOAT, ["image_batch", "text_batch"])]
    return g.model([("texts", FLOAT, ["text_batch", 8]), ("images", FLOAT, ["image_batch", 12])], outputs)
