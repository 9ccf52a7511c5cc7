"""Networks that one program cannot serve: sizes in steps, branches, recurrent layers and boxes."""

import numpy as np
from onnx import TensorProto, helper

from tests.models import Net, tensor

WIDTH = 16


class Builder(Net):
    def conv(self, x, channels, width, out, kernel=3, stride=1):
        weight = self.weight(f"{out}_w", (width, channels, kernel, kernel), (channels * kernel**2) ** -0.5)
        pads = [kernel // 2 * (kernel % 2)] * 4
        sums = self.op(
            "Conv", [x, weight, self.weight(f"{out}_b", width, 0.1)], f"{out}_sums", pads=pads, strides=[stride] * 2
        )
        return self.op("Mul", [sums, self.op("Sigmoid", [sums], f"{out}_gate")], out)

    def size(self, x, axis, out):
        return self.op("Gather", [self.op("Shape", [x], f"{out}_shape"), self.ints(f"{out}_axis", [axis])], out)

    def either(self, condition, x, out):
        """Doubles x if the condition holds, and else takes its tanh."""

        def branch(operator, *inputs):
            node = helper.make_node(operator, inputs, [f"{out}_{operator}"], name=f"{out}_{operator}")
            return helper.make_graph([node], operator, [], [tensor(f"{out}_{operator}", None)])

        return self.op("If", [condition], out, then_branch=branch("Add", x, x), else_branch=branch("Tanh", x))

    def model(self, inputs, outputs):
        graph = helper.make_graph(self.nodes, "odd", inputs, outputs, self.inits)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def pictures(rows=1, height=16, width=16, seed=0, level=0):
    return {"x": np.random.default_rng(seed).normal(level, size=(rows, 3, height, width)).astype(np.float32)}


PICTURE = tensor("x", ["batch", 3, "height", "width"])


def restorer(*, pads=False):
    """Halves a picture twice and doubles it again. With `pads`, it pads it to a multiple of 4 and crops it."""
    net, x = Builder("restorer"), "x"
    if pads:
        sizes = [net.size("x", axis, f"size{axis}") for axis in (2, 3)]
        amounts = []
        for size in sizes:
            quarters = net.op(
                "Div",
                [net.op("Cast", [size], f"{size}_f", to=TensorProto.FLOAT), net.const(f"{size}_4", 4)],
                f"{size}_q",
            )
            whole = net.op(
                "Mul", [net.op("Ceil", [quarters], f"{size}_up"), net.const(f"{size}_by", 4)], f"{size}_whole"
            )
            amounts.append(
                net.op("Sub", [net.op("Cast", [whole], f"{size}_i", to=TensorProto.INT64), size], f"{size}_pad")
            )
        x = net.op("Pad", ["x", net.op("Concat", [net.ints("none", [0] * 6), *amounts], "pads", axis=0)], "padded")
    full = net.conv(x, 3, WIDTH, "full")
    half = net.conv(full, WIDTH, 2 * WIDTH, "half", 2, 2)
    quarter = net.conv(half, 2 * WIDTH, 8 * WIDTH, "quarter", 2, 2)
    half = net.op("Add", [net.op("DepthToSpace", [quarter], "up1", blocksize=2, mode="CRD"), half], "sum1")
    wide = net.conv(half, 2 * WIDTH, 4 * WIDTH, "wide", 1)
    full = net.op("Add", [net.op("DepthToSpace", [wide], "up2", blocksize=2, mode="CRD"), full], "sum2")
    result = net.conv(full, WIDTH, 3, "whole" if pads else "y")
    if pads:
        ends = net.op("Concat", sizes, "ends", axis=0)
        net.op("Slice", [result, net.ints("starts", [0, 0]), ends, net.ints("axes", [2, 3])], "y")
    return net.model([PICTURE], [tensor("y", ["batch", 3, "height", "width"])])


def branching(decider):
    """An If between two convolutions. The height, the data or a flag decides it."""
    net, inputs = Builder("branching"), [PICTURE]
    first = net.conv("x", 3, WIDTH, "first")
    if decider == "flag":
        condition = "flag"
        inputs.append(tensor("flag", [], TensorProto.BOOL))
    elif decider == "data":
        condition = net.op("Greater", [net.op("ReduceMean", ["x"], "mean", keepdims=0), net.const("one", 1)], "bright")
    else:
        condition = net.op("Greater", [net.size("x", 2, "height"), net.ints("limit", [decider])], "tall")
    pooled = net.op(
        "GlobalAveragePool", [net.conv(net.either(condition, first, "chosen"), WIDTH, WIDTH, "last")], "pool"
    )
    net.op("Flatten", [pooled], "y")
    return net.model(inputs, [tensor("y", ["batch", WIDTH])])


def line_reader():
    """Convolutions, an LSTM over the columns, and a head that is reshaped by the picture's width."""
    net = Builder("line_reader")
    columns = net.op(
        "ReduceMean", [net.conv(net.conv("x", 3, WIDTH, "a"), WIDTH, WIDTH, "b")], "columns", axes=[2], keepdims=0
    )
    weights = [net.weight(name, (2, 4 * WIDTH, WIDTH), 0.3) for name in ("w", "r")]
    steps = net.op("Transpose", [columns], "steps", perm=[2, 0, 1])
    states = net.op("LSTM", [steps, *weights], "lstm", hidden_size=WIDTH, direction="bidirectional")
    shape = net.op(
        "Concat", [net.size("x", 0, "rows"), net.size("x", 3, "width"), net.ints("rest", [2 * WIDTH])], "shape", axis=0
    )
    joined = net.op("Reshape", [net.op("Transpose", [states], "turned", perm=[2, 0, 1, 3]), shape], "joined")
    net.op("MatMul", [joined, net.weight("head", (2 * WIDTH, 8), 0.3)], "y")
    return net.model([PICTURE], [tensor("y", ["batch", "width", 8])])


def detector(*, second_stage):
    """Keeps some of 16 fixed boxes by NonMaxSuppression. A second stage classifies what RoiAlign cuts out for each."""
    net = Builder("detector")
    features = net.conv(net.conv("x", 3, WIDTH, "a"), WIDTH, WIDTH, "b")
    scores = net.op("Reshape", [net.op("GlobalAveragePool", ["x"], "brightness"), net.ints("flat", [1, 3])], "colours")
    hints = net.op("Flatten", [net.op("GlobalMaxPool", [features], "peaks")], "hints")
    ranks = net.const("ranks", np.linspace(-2, 2, 16))
    scores = net.op("Add", [net.op("MatMul", [scores, net.const("spread", np.ones((3, 16)))], "level"), ranks], "raw")
    scores = net.op("Reshape", [scores, net.ints("by_class", [1, 1, 16])], "scores")
    corners = np.array([[y, x, y + 3, x + 3] for y in range(0, 16, 4) for x in range(0, 16, 4)])
    limits = net.ints("most", [16]), net.const("overlap", [0.5]), net.const("threshold", [0.13])
    kept = net.op("NonMaxSuppression", [net.const("all_boxes", corners[None]), scores, *limits], "nms")
    numbers = net.op("Gather", [kept, net.ints("third", 2)], "numbers", axis=1)
    boxes = net.op("Gather", [net.const("corners", corners), numbers], "boxes")
    if second_stage:
        image = net.op("Gather", [kept, net.ints("zeroth", 0)], "image", axis=1)
        crops = net.op("RoiAlign", [features, boxes, image], "crops", output_height=2, output_width=2)
        net.dense(net.op("Flatten", [net.conv(crops, WIDTH, 4, "refined")], "vectors"), 16, 16, "y")
    else:
        net.op("Gather", [net.op("Transpose", [hints], "by_box"), numbers], "y")
    return net.model([tensor("x", [1, 3, 16, 16])], [tensor("y", ["found", None]), tensor("boxes", ["found", 4])])


def split_block():
    """Splits its channels, works on one half and joins all that it has. A gate, a pool and a resize follow."""
    net = Builder("split_block")
    net.nodes.append(
        helper.make_node("Split", [net.conv("x", 3, 4 * WIDTH, "enter")], ["left", "right"], name="split", axis=1)
    )
    deep = net.conv("right", 2 * WIDTH, WIDTH, "deep")
    parts = ["left", "right", deep, net.op("Add", ["right", net.conv(deep, WIDTH, 2 * WIDTH, "deeper")], "shortcut")]
    joined = net.conv(net.op("Concat", parts, "all", axis=1), 7 * WIDTH, 24, "joined", 1)
    sums = net.op("Conv", [joined, net.weight("wide_w", (32, 24, 1, 1), 0.3), net.weight("wide_b", 32, 0.3)], "wide")
    net.nodes.append(helper.make_node("Split", [sums], ["value", "gate"], name="halves", axis=1))
    pooled = net.op(
        "MaxPool",
        [net.op("Mul", ["gate", "value"], "gated")],
        "pooled",
        kernel_shape=[5, 4],
        pads=[2, 1, 2, 2],
        strides=[2, 1],
    )
    net.op("Resize", [pooled, "", net.const("scales", [1, 1, 3, 2])], "y")
    return net.model([PICTURE], [tensor("y", ["batch", WIDTH, None, None])])


def recommender(*, stacks):
    """Six tables of different lengths, whose rows are stacked or joined after those of a dense layer."""
    net = Builder("recommender")
    rows = [net.dense("dense", 13, 8, "bottom")]
    for number in range(6):
        ids = net.op("Gather", ["ids", net.ints(f"column{number}", number)], f"ids{number}", axis=1)
        rows.append(net.op("Gather", [net.weight(f"table{number}", (20 + number, 8), 1), ids], f"row{number}"))
    if stacks:
        rows = [net.op("Unsqueeze", [row, net.ints(f"{row}_axis", [1])], f"{row}_stacked") for row in rows]
    net.dense(net.op("Flatten", [net.op("Concat", rows, "all", axis=1)], "flat"), 56, 4, "y")
    inputs = [tensor("dense", ["batch", 13]), tensor("ids", ["batch", 6], TensorProto.INT64)]
    return net.model(inputs, [tensor("y", ["batch", 4])])


def determinants():
    """Convolutions around a Det, which no compiler has. The second also reads the first's output, at half the size."""
    net = Builder("determinants")
    half = net.conv("x", 3, 4, "half", 3, 2)
    squares = net.op("Reshape", [net.op("GlobalAveragePool", [half], "means"), net.ints("square", [-1, 2, 2])], "two")
    gains = net.op("Reshape", [net.op("Det", [squares], "det"), net.ints("by_row", [-1, 1, 1, 1])], "gains")
    net.conv(net.op("Add", [half, gains], "raised"), 4, 3, "y")
    return net.model([PICTURE], [tensor("y", ["batch", 3, None, None])])


def detector_with_determinant():
    model = detector(second_stage=True)
    model.graph.node.append(helper.make_node("Det", ["x"], ["det"], name="det"))
    model.graph.output.append(tensor("det", [1, 3]))
    return model
