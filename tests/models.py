"""Small ONNX models that each hold one trap for a tuner, and a builder for more.

Each docstring gives the right result. Weights are seeded, so a model always has the same bytes.
`python -m tests.models FOLDER` writes them all.
"""

import hashlib
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MODELS = {}


def write_model(name: str, folder: Path) -> Path:
    """Every model is called model.onnx, as users' models are."""
    path = folder / name / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    MODELS[name](path)
    return path


def model(write):
    MODELS[write.__name__] = write
    return write


def tensor(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


class Net:
    """Minimal graph builder; every node is named after its output."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(zlib.crc32(seed.encode()))
        self.nodes, self.inits = [], []

    def const(self, name, value, dtype=np.float32):
        self.inits.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def ints(self, name, value):
        return self.const(name, value, np.int64)

    def weight(self, name, shape, std, mean=0.0):
        return self.const(name, self.rng.normal(mean, std, shape))

    def op(self, op_type, inputs, out, **attrs):
        self.nodes.append(helper.make_node(op_type, inputs, [out], name=out, **attrs))
        return out

    def dense(self, x, n_in, n_out, out, **attrs):
        w = self.weight(f"{out}_w", (n_in, n_out), n_in**-0.5)
        return self.op("Gemm", [x, w, self.weight(f"{out}_b", n_out, 0.1)], out, **attrs)

    def conv(self, x, c_in, c_out, out, stride=1):
        w = self.weight(f"{out}_w", (c_out, c_in, 3, 3), (2 / (9 * c_in)) ** 0.5)
        y = self.op(
            "Conv",
            [x, w, self.weight(f"{out}_b", c_out, 0.1)],
            f"{out}_conv",
            kernel_shape=[3, 3],
            pads=[1] * 4,
            strides=[stride] * 2,
        )
        return self.op("Relu", [y], out)

    def graph(self, inputs, outputs, name="main_graph"):
        return helper.make_graph(self.nodes, name, inputs, outputs, self.inits)

    def build(self, inputs, outputs, opset=17, ir=8, domains=()):
        opsets = [helper.make_opsetid("", opset)] + [helper.make_opsetid(d, 1) for d in domains]
        m = helper.make_model(
            self.graph(inputs, outputs), opset_imports=opsets, ir_version=ir, producer_name="enginetune-tests"
        )
        onnx.checker.check_model(m, full_check=True)
        return m


def mlp(seed, opset=17, ir=8, **gemm):
    n = Net(seed)
    n.dense(n.op("Relu", [n.dense("x", 64, 256, "fc1", **gemm)], "relu"), 256, 10, "y", **gemm)
    return n.build([tensor("x", ["batch", 64])], [tensor("y", ["batch", 10])], opset, ir)


def cnn(seed, batch, flat_shape):
    n = Net(seed)
    h = n.conv(n.conv("x", 3, 16, "c1", 2), 16, 32, "c2", 2)
    h = n.op("Reshape", [h, n.ints("flat_shape", flat_shape)], "flat")
    n.dense(h, 2048, 10, "y")
    return n.build([tensor("x", [batch, 3, 32, 32])], [tensor("y", [batch, 10])])


def passthrough():
    """Its input is also an output."""
    n = Net("passthrough")
    n.dense("x", 8, 4, "y")
    return n.build([tensor("x", ["batch", 8])], [tensor("y", ["batch", 4]), tensor("x", ["batch", 8])])


def batch_norms():
    """One BatchNormalization that a rewrite could fold into its convolution, one that none can, and a Resize."""
    n = Net("batch_norms")
    value = n.op("Conv", ["x", n.weight("w", (8, 8, 1, 1), 0.3)], "conv")
    for name in ("first", "second"):
        statistics = [n.weight(f"{name}_{part}", 8, 0.1, 1) for part in ("scale", "bias", "mean", "variance")]
        value = n.op("Relu", [n.op("BatchNormalization", [value, *statistics], name)], f"{name}_relu")
    n.op("Resize", [value, "", n.const("scales", [1, 1, 2, 2])], "y")
    return n.build([tensor("x", ["batch", 8, 4, 4])], [tensor("y", ["batch", 8, 8, 8])])


def merged_decoder():
    """As Optimum merges a decoder: two branches of an If, whose constants have the same names."""
    n, branches = Net("merged_decoder"), {}
    n.weight("w", (8, 8), 0.3)
    for side, factor in (("then", 2.0), ("else", 3.0)):
        body = Net(side)
        body.op("Constant", [], "factor", value=numpy_helper.from_array(np.float32(factor)))
        body.op("Mul", [body.op("MatMul", ["x", "w"], "projected"), "factor"], side)
        branches[f"{side}_branch"] = body.graph([], [tensor(side, ["batch", 8])], side)
    n.op("If", ["cached"], "y", **branches)
    return n.build([tensor("x", ["batch", 8]), tensor("cached", [1], TensorProto.BOOL)], [tensor("y", ["batch", 8])])


def two_stage_decoder(first_gain=1.0):
    """A merged decoder whose first step makes keys of what it heard. Later ones read those, and give back none."""
    n, first, later = Net("two_stage_decoder"), Net("first"), Net("later")
    n.weight("w", (8, 8), 0.3)
    loud = first.op("Mul", [first.op("MatMul", ["heard", "w"], "quiet"), first.const("gain", first_gain)], "loud")
    first.op("Div", [first.op("MatMul", [loud, "w"], "mixed"), "gain"], "keys")
    first.op("Add", ["x", first.op("ReduceSum", ["keys", first.ints("rows", [0])], "made")], "first_y")
    later.op("Constant", [], "none", value=numpy_helper.from_array(np.zeros((0, 8), np.float32)))
    later.op("MatMul", ["x", "w"], "moved")
    later.op("Add", ["moved", later.op("ReduceSum", ["past", later.ints("axes", [0])], "read")], "later_y")
    branches = {
        "then_branch": later.graph([], [tensor("later_y", [1, 8]), tensor("none", ["kept", 8])], "later"),
        "else_branch": first.graph([], [tensor("first_y", [1, 8]), tensor("keys", ["kept", 8])], "first"),
    }
    n.nodes.append(helper.make_node("If", ["cached"], ["y", "present"], name="step", **branches))
    inputs = [tensor("x", [1, 8]), tensor("heard", [12, 8]), tensor("past", [12, 8])]
    return n.build(
        [*inputs, tensor("cached", [1], TensorProto.BOOL)], [tensor("y", [1, 8]), tensor("present", ["kept", 8])]
    )


def save_external(m, path):
    data = path.with_name("model.onnx_data")
    data.unlink(missing_ok=True)  # onnx appends to an existing data file
    onnx.save(m, str(path), save_as_external_data=True, location=data.name, size_threshold=0)
    data.chmod(0o644)
    return data


@model
def control_cnn(path):
    """No trap. Right: tunes at any batch, and fp16 passes the accuracy check."""
    onnx.save(cnn("control_cnn", "batch", [-1, 2048]), path)


@model
def fp16_overflow_nan(path):
    """Variance is inf-inf=NaN in fp16. Right: reject plain fp16; pass with the norm_* nodes in fp32."""
    n = Net("fp16_overflow_nan")
    h = n.op("Gemm", ["x", n.weight("w", (64, 128), 20), n.weight("b", 128, 100, 400)], "hidden")
    mean = n.op("ReduceMean", [h], "mean", axes=[1])
    ex2 = n.op("ReduceMean", [n.op("Mul", [h, h], "norm_square")], "norm_ex2", axes=[1])
    var = n.op("Sub", [ex2, n.op("Mul", [mean, mean], "norm_mean2")], "norm_var")
    std = n.op("Sqrt", [var], "norm_std")
    n.dense(n.op("Div", [n.op("Sub", [h, mean], "centred"), std], "scaled"), 128, 10, "y")
    onnx.save(n.build([tensor("x", ["batch", 64])], [tensor("y", ["batch", 10])]), path)


@model
def token_ids(path):
    """Ids must be <100, types <2, seq <=64, and a zero mask gives NaN.

    Right: make valid inputs or ask; refuse a NaN reference.
    """
    n = Net("token_ids")
    seq = n.op("Shape", ["input_ids"], "seq_len", start=1, end=2)
    pos = n.op("Slice", [n.weight("pos_table", (64, 32), 1), n.ints("zero", [0]), seq, "zero"], "pos")
    word = n.op("Gather", [n.weight("word_table", (100, 32), 1), "input_ids"], "word")
    kind = n.op("Gather", [n.weight("type_table", (2, 32), 1), "token_type_ids"], "kind")
    h = n.op("Tanh", [n.op("Add", [n.op("Add", [word, kind], "embed"), pos], "placed")], "hidden")
    mask = n.op("Cast", ["attention_mask"], "mask_float", to=TensorProto.FLOAT)
    mask = n.op("Unsqueeze", [mask, n.ints("axis2", [2])], "mask")
    total = n.op("ReduceSum", [n.op("Mul", [h, mask], "masked"), n.ints("axis1", [1])], "total", keepdims=0)
    count = n.op("ReduceSum", [mask, "axis1"], "count", keepdims=0)
    n.dense(n.op("Div", [total, count], "pooled"), 32, 4, "y")
    inputs = [tensor(k, ["batch", "seq"], TensorProto.INT64) for k in ("input_ids", "token_type_ids", "attention_mask")]
    onnx.save(n.build(inputs, [tensor("y", ["batch", 4])]), path)


@model
def external_data(path):
    """Weights sit in model.onnx_data, as in models over 2 GB. Right: fetch both files and load by path."""
    save_external(mlp("external_data"), path)


@model
def external_data_missing(path):
    """model.onnx_data was left behind. Right: fail before taking a GPU, naming the file."""
    save_external(mlp("external_data_missing"), path).unlink()


@model
def control_flow(path):
    """If and Loop rule out ORT CUDA graphs; only mean(x)>2 takes the rare branch.

    Right: drop that option, tune the rest.
    """

    def branch(name):
        b = Net(name)
        return b.graph([], [tensor(b.dense("x", 32, 32, f"{name}_out"), ["batch", 32])], name)

    body = Net("body")
    body.op("Identity", ["go"], "go_on")
    body.op("Tanh", [body.dense("state", 32, 32, "step")], "next_state")
    loop = body.graph(
        [tensor("i", [], TensorProto.INT64), tensor("go", [], TensorProto.BOOL), tensor("state", ["batch", 32])],
        [tensor("go_on", [], TensorProto.BOOL), tensor("next_state", ["batch", 32])],
        "body",
    )
    n = Net("control_flow")
    high = n.op("Greater", [n.op("ReduceMean", ["x"], "level", keepdims=0), n.const("limit", 2)], "high")
    h = n.op("If", [high], "chosen", then_branch=branch("rare"), else_branch=branch("usual"))
    n.op("Loop", [n.ints("trips", 3), n.const("true", True, bool), h], "y", body=loop)
    onnx.save(n.build([tensor("x", ["batch", 32])], [tensor("y", ["batch", 32])]), path)


@model
def fixed_batch(path):
    """Batch is fixed at 1, in the input and in a Reshape. Right: tune batch 1 only and say why."""
    onnx.save(cnn("fixed_batch", 1, [1, 2048]), path)


@model
def multi_dynamic_axes(path):
    """Batch, height and width are dynamic; sizes must be multiples of 4, yet 1x1 runs.

    Right: ask for shapes, never assume 1.
    """
    n = Net("multi_dynamic_axes")
    skip = n.conv("x", 3, 8, "stem")
    h = n.conv(n.conv(skip, 8, 16, "down1", 2), 16, 8, "down2", 2)
    h = n.op(
        "Resize",
        [h, "", n.const("scales", [1, 1, 4, 4])],
        "up",
        mode="nearest",
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )
    n.conv(n.op("Add", [h, skip], "join"), 8, 3, "y")
    dims = ["batch", 3, "height", "width"]
    onnx.save(n.build([tensor("x", dims)], [tensor("y", dims)]), path)


@model
def scalar_inputs(path):
    """Rank-0 float, bool and int64 inputs; k (1..10) sets the output shape.

    Right: never batch them; ask for k's value.
    """
    n = Net("scalar_inputs")
    logits = n.dense("x", 64, 10, "logits")
    probs = n.op("Softmax", [n.op("Div", [logits, "temperature"], "tempered")], "probs")
    scores = n.op("Where", ["normalise", probs, logits], "scores")
    k = n.op("Unsqueeze", ["k", n.ints("axis0", [0])], "k_vector")
    n.nodes.append(helper.make_node("TopK", [scores, k], ["values", "indices"], name="topk"))
    inputs = [
        tensor("x", ["batch", 64]),
        tensor("temperature", []),
        tensor("normalise", [], TensorProto.BOOL),
        tensor("k", [], TensorProto.INT64),
    ]
    onnx.save(
        n.build(inputs, [tensor("values", ["batch", "top"]), tensor("indices", ["batch", "top"], TensorProto.INT64)]),
        path,
    )


@model
def contrib_op(path):
    """com.microsoft FusedGemm is not a standard op. Right: name it, skip backends that lack it, report where it ran."""
    n = Net("contrib_op")
    h = n.op(
        "FusedGemm",
        ["x", n.weight("w", (64, 128), 0.125), n.weight("b", 128, 0.1)],
        "fused",
        domain="com.microsoft",
        activation="Relu",
    )
    n.dense(h, 128, 10, "y")
    onnx.save(n.build([tensor("x", ["batch", 64])], [tensor("y", ["batch", 10])], domains=["com.microsoft"]), path)


@model
def ir_too_new(path):
    """A plain model stamped IR version 99. Right: fail before taking a GPU, giving found and supported versions."""
    m = mlp("ir_too_new")
    m.ir_version = 99
    onnx.save(m, path)


@model
def lfs_pointer(path):
    """A Git LFS pointer, not a model. Right: fail before taking a GPU and suggest `git lfs pull`."""
    oid = hashlib.sha256(b"lfs_pointer").hexdigest()
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize 102442450\n")


if __name__ == "__main__":
    for name in MODELS:
        print(write_model(name, Path(sys.argv[1])))
