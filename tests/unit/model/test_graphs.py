"""Graphs as exporters leave them."""

import platform

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

from enginetune.api.errors import InvalidModelError, InvalidSamplesError, InvalidSpecError
from enginetune.model import limits
from enginetune.model.prepare import prepare_model
from enginetune.model.prepared import ExampleKind, Purpose
from enginetune.store.objects import file_digest
from tests.models import Net, merged_decoder, mlp, tensor, two_stage_decoder

X, Y = tensor("x", ["batch", 8]), tensor("y", ["batch", 8])


def single(operator, *constants, output=Y, **attributes):
    n = Net(operator)
    n.op(operator, ["x", *(n.const(f"c{i}", value) for i, value in enumerate(constants))], "y", **attributes)
    return n.build([X], [output])


def test_weights_listed_as_inputs_are_no_inputs(prepare):
    model = mlp("listed")
    model.graph.input.extend(tensor(weight.name, weight.dims) for weight in model.graph.initializer)
    prepared = prepare(model)
    assert [spec.name for spec in prepared.info.signature.inputs] == ["x"]
    assert [value.name for value in onnx.load(prepared.path).graph.input] == ["x"]


def test_every_node_gets_its_own_name(prepare):
    model = mlp("names")
    for node, name in zip(model.graph.node, ["", "Gemm_0", "Gemm_0"], strict=True):
        node.name = name
    names = [node.name for node in onnx.load(prepare(model).path).graph.node]
    assert len(set(names) - {""}) == 3
    assert names[1] == "Gemm_0"


@pytest.mark.parametrize(("opset", "attributes"), [(6, {"broadcast": 1}), (7, {}), (9, {})])
def test_an_old_opset_is_converted_in_a_copy(prepare, opset, attributes):
    model = mlp("old", opset=opset, **attributes)
    model.ir_version = 3
    model.graph.input.extend(tensor(weight.name, weight.dims) for weight in model.graph.initializer)
    if opset == 6:
        # The converter needs fixed shapes to replace the old rules for broadcasting.
        model.graph.input[0].CopyFrom(tensor("x", [1, 64]))
        model.graph.output[0].CopyFrom(tensor("y", [1, 10]))
    prepared = prepare(model)
    assert f"has opset {opset}, so a copy was converted to opset 13" in prepared.info.notes[0]
    example = prepared.examples(Purpose.HOLDOUT)[0]
    [expected] = ort.InferenceSession(mlp("old").SerializeToString()).run(None, example.inputs)
    np.testing.assert_allclose(ort.InferenceSession(prepared.path).run(None, example.inputs)[0], expected, atol=1e-5)


def test_a_conversion_that_changes_the_outputs_is_dropped(prepare):
    n = Net("shrink")
    n.op("Resize", ["x", n.const("scales", [1, 1, 0.6, 0.6])], "y", mode="nearest")
    prepared = prepare(n.build([tensor("x", [1, 1, 4, 4])], [tensor("y", [1, 1, 2, 2])], opset=10))
    assert prepared.info.facts.opset == 10
    assert "keeps its old opset 10" in prepared.info.notes[0]


def test_too_new_an_opset_gives_found_and_supported(prepare):
    model = mlp("new")
    model.opset_import[0].version = 77
    with pytest.raises(InvalidModelError, match=r"has opset 77 of ai.onnx, but ONNX Runtime .* supports up to \d+"):
        prepare(model)


def test_a_custom_operator_is_named_with_its_node(prepare):
    n = Net("custom")
    n.op("DeformConv3D", ["x"], "y", domain="mmdeploy")
    with pytest.raises(InvalidModelError, match="node y uses the custom operator mmdeploy::DeformConv3D"):
        prepare(n.build([X], [Y], domains=["mmdeploy"]))


def test_a_broken_graph_gets_the_runtimes_reason(prepare):
    model = mlp("broken")
    model.graph.node[0].input[0] = "nowhere"
    with pytest.raises(InvalidModelError, match=r"cannot load the model.*nowhere"):
        prepare(model)


def test_text_and_sequences_are_refused_by_name(prepare):
    with pytest.raises(InvalidModelError, match="y is of type string tensor"):
        prepare(single("Cast", to=TensorProto.STRING, output=tensor("y", ["batch", 8], TensorProto.STRING)))
    sequence = helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, ["batch", 8])
    with pytest.raises(InvalidModelError, match="y is of type sequence"):
        prepare(single("SequenceConstruct", output=sequence))


def test_a_model_in_fp16_is_known_as_such(prepare):
    n = Net("half")
    n.op("MatMul", ["x", n.const("w", n.rng.normal(size=(8, 8)), np.float16)], "y")
    info = prepare(n.build(*([tensor(name, ["batch", 8], TensorProto.FLOAT16)] for name in "xy"))).info
    assert (info.facts.precision, info.signature.batch_dim) == ("fp16", "batch")


def test_a_quantized_model_is_known_as_such(prepare):
    n = Net("quantized")
    weight = n.op("DequantizeLinear", [n.const("q", n.rng.integers(-99, 99, (8, 8)), np.int8), n.const("s", 0.1)], "w")
    n.op("MatMul", ["x", weight], "y")
    assert prepare(n.build([X], [Y])).info.facts.precision == "int8"


def test_integer_and_boolean_outputs_keep_their_types(prepare):
    n = Net("labels")
    n.op("ArgMax", ["x"], "label", axis=1, keepdims=0)
    n.op("Greater", ["x", n.const("zero", 0)], "sign")
    outputs = [tensor("label", ["batch"], TensorProto.INT64), tensor("sign", ["batch", 8], TensorProto.BOOL)]
    info = prepare(n.build([X], outputs)).info
    assert [(spec.dtype, spec.batch_axis) for spec in info.signature.outputs] == [("int64", 0), ("bool", 0)]
    assert info.facts.no_precision_risk is None


def test_a_shape_that_depends_on_the_data_is_marked(prepare):
    n = Net("nonzero")
    n.op("NonZero", [n.op("Relu", ["x"], "positive")], "y")
    signature = prepare(n.build([X], [tensor("y", [2, "count"], TensorProto.INT64)])).info.signature
    assert (signature.data_dependent_shapes, signature.batch_dim) == (True, None)
    assert signature.outputs[0].shape == [2, "?"]


def test_an_output_shape_left_from_tracing_is_corrected(prepare):
    model = mlp("traced")
    model.graph.output[0].CopyFrom(tensor("y", [1, 10]))
    prepared = prepare(model)
    assert prepared.info.signature.outputs[0].shape == ["batch", 10]
    assert ort.InferenceSession(prepared.path).get_outputs()[0].shape == ["batch", 10]


def noisy():
    n = Net("noisy")
    n.op("Add", [n.dense("x", 8, 8, "steady"), n.op("RandomNormalLike", ["x"], "noise")], "y")
    return n.build([X], [Y, tensor("steady", ["batch", 8])])


def test_random_outputs_are_named_and_rule_out_precision_risks(prepare):
    info = prepare(noisy()).info
    assert info.facts.unrepeatable_outputs == ["y"]
    assert "y differs between two runs" in info.facts.no_precision_risk
    assert any("compared on a copy of each engine whose noise is fixed" in note for note in info.notes)


def test_preparing_twice_gives_the_same_bytes_even_with_random_operators(prepare):
    spec = prepare.spec(noisy())
    folders = [prepare_model(spec, prepare.folder()).folder for _ in range(2)]
    first, second = ({file.name: file_digest(file) for file in folder.rglob("*.*")} for folder in folders)
    assert first == second
    assert {"model.onnx", "search-opt.npz", "prepared.json"} <= set(first)


def empty():
    n = Net("empty")
    found = n.op("Greater", [n.op("Reshape", ["x", n.ints("flat", [-1])], "scores"), n.const("limit", 50)], "found")
    n.op("Compress", ["scores", found], "y")
    return n.build([X], [tensor("y", ["count"]), tensor("scores", ["all"])])


@pytest.mark.parametrize(("model", "flaw"), [(single("Mul", 0), "the same"), (empty(), "empty")], ids=["zero", "empty"])
def test_a_reference_that_proves_nothing_asks_for_samples(prepare, model, flaw):
    info = prepare(model).info
    assert info.facts.no_precision_risk == f"the output y is {flaw} for every example"
    assert "spec.inputs.samples" in info.notes[-1]


def test_samples_that_reach_the_output_lift_that_bar(prepare):
    samples = {"x": np.random.default_rng(0).normal(60, 5, (12, 8))}
    assert prepare(empty(), samples=samples).info.facts.no_precision_risk is None


def test_a_model_that_takes_logarithms_gets_positive_inputs(prepare):
    examples = prepare(single("Log")).examples(Purpose.SEARCH)
    assert len(examples) == 16
    assert all(np.isfinite(example.outputs["y"]).all() for example in examples)


def test_a_reference_of_nan_is_refused(prepare):
    with pytest.raises(InvalidSamplesError, match=r"output y holds NaN.*spec.inputs.samples"):
        prepare(single("Acosh"))


def test_a_loop_without_end_is_stopped(prepare, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RUN_SECONDS", 0.05)
    body = Net("body")
    body.op("Identity", ["go"], "go_on")
    body.op("MatMul", ["state", body.weight("w", (512, 512), 0.01)], "next")
    flags = [tensor(name, [], TensorProto.BOOL) for name in ("go", "go_on")]
    inputs = [tensor("i", [], TensorProto.INT64), flags[0], tensor("state", [64, 512])]
    n = Net("endless")
    n.op(
        "Loop",
        ["", n.const("true", True, bool), "x"],
        "y",
        body=body.graph(inputs, [flags[1], tensor("next", [64, 512])]),
    )
    with pytest.raises(InvalidSpecError, match=r"longer than the limit of 0\.05 s"):
        prepare(n.build([tensor("x", [64, 512])], [tensor("y", [64, 512])]))


def test_an_error_crosses_from_the_child_process_with_its_type(prepare):
    with pytest.raises(InvalidModelError, match="IR version 99"):
        prepare_model(prepare.spec("ir_too_new"), prepare.folder())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps an overflow in integer division")
def test_a_model_that_crashes_the_runtime_gets_a_message(prepare, capfd):
    n = Net("overflow")
    n.op("Div", ["x", "divisor"], "y")
    x, divisor, y = (tensor(name, [4], TensorProto.INT64) for name in ("x", "divisor", "y"))
    spec = prepare.spec(n.build([x, divisor], [y]), values={"x": -(2**63), "divisor": -1})
    with pytest.raises(InvalidModelError, match=r"crashed ONNX or its runtime \(SIGFPE\)"):
        prepare_model(spec, prepare.folder())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("model", "differ"), [(two_stage_decoder, True), (merged_decoder, False)])
def test_outputs_have_no_fixed_shapes_if_a_flag_picks_a_branch_with_others(prepare, model, differ):
    prepared = prepare(model(), values={"cached": True})
    assert prepared.info.signature.data_dependent_shapes is differ
    assert not prepared.info.facts.no_precision_risk
    for purpose in (Purpose.SEARCH, Purpose.HOLDOUT):
        assert [each.inputs["cached"].tolist() for each in prepared.examples_of(purpose, ExampleKind.BRANCHES)] == [
            [False]
        ]
