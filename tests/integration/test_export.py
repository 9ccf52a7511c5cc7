"""`enginetune export triton`. The core of a real Triton server has to accept every configuration."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from enginetune.backends.onnxruntime import options as onnxruntime_options
from tests.engines import FORMAT_1, H100, L4, enginetune, record, write_engine
from tests.models import Net, tensor, write_model
from tests.random_graphs import GraphWriter
from tests.triton_server import load, running_triton

# From "Model Config Options" in the README of triton-inference-server/onnxruntime_backend.
DOCUMENTED_PARAMETERS = {
    "arena_extend_strategy",
    "cudnn_conv_algo_search",
    "gpu_mem_limit",
    "enable_mem_arena",
    "enable_mem_pattern",
    "execution_mode",
    "inter_op_thread_count",
    "intra_op_thread_count",
    "memory.enable_memory_arena_shrinkage",
    "session.use_device_allocator_for_initializers",
}
# From the README of triton-inference-server/openvino_backend.
DOCUMENTED_PARAMETERS |= {
    "ENABLE_BATCH_PADDING",
    "HINT_BF16",
    "INFERENCE_NUM_THREADS",
    "NUM_STREAMS",
    "PERFORMANCE_HINT",
}
# The options of ONNX Runtime's CUDA provider, without those that Triton overwrites with the parameters above.
DOCUMENTED_CUDA_OPTIONS = {
    "cudnn_conv1d_pad_to_nc1d",
    "cudnn_conv_use_max_workspace",
    "fuse_conv_bias",
    "prefer_nhwc",
    "sdpa_kernel",
    "tunable_op_enable",
    "tunable_op_tuning_enable",
    "use_tf32",
}
FOR_INT8 = ("session.x64quantprecision", "session.qdqisint8allowed")
WIDER = {"min": 1, "max": 512, "tunedMin": 2, "tunedMax": 64}
PLAN = {"backend": "tensorrt", "runtimeVersion": "11.4.0.1", "precision": "fp16", "batchSize": 8}


@pytest.fixture(scope="module")
def why_refused(tmp_path_factory):
    """Asks Triton's core. The server has neither a GPU nor the native back ends, so an idle model stands in."""
    repository, numbers = tmp_path_factory.mktemp("models"), itertools.count()

    def ask(original):
        config = schema.ModelConfig()
        config.CopyFrom(original)
        config.name, config.backend, config.default_model_filename = f"model-{next(numbers)}", "python", ""
        config.instance_group[0].kind = schema.ModelInstanceGroup.KIND_CPU
        (repository / config.name / "1").mkdir(parents=True)
        (repository / config.name / "1/model.py").write_text("class TritonPythonModel:\n    def execute(self, _): ...")
        (repository / config.name / "config.pbtxt").write_text(text_format.MessageToString(config))
        return load(server, config.name) and server.log.read_text()  # It stays loaded: Triton can hang in an unload.

    with running_triton(repository, "--model-control-mode=explicit", "--disable-auto-complete-config") as server:
        yield ask


@pytest.fixture
def export(tmp_path, why_refused):
    def run(*variants):
        folders = [write_engine(tmp_path / f"e{i}", f"e{i}", **fields) for i, fields in enumerate(variants)]
        answer = enginetune("export", "triton", *folders, tmp_path / "models", "--json")
        assert answer.status == 0, answer.err
        config = text_format.Parse((tmp_path / "models/token_ids/config.pbtxt").read_text(), schema.ModelConfig())
        assert set(config.parameters) <= DOCUMENTED_PARAMETERS
        assert set(cuda_options(config)) <= DOCUMENTED_CUDA_OPTIONS
        assert why_refused(config) is None
        return config, " ".join(answer.json["warnings"]), answer.json

    return run


def cuda_options(config):
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    return {key: value for each in accelerators if each.name == "cuda" for key, value in each.parameters.items()}


def with_model(model, inputs, outputs, **signature):
    signature |= {"inputs": inputs, "outputs": outputs}
    return {"files": {"model.onnx": model.SerializeToString()}, "signature": signature, "shapes": {}}


def test_batching_instances_and_session_options_carry_over(export, tmp_path):
    options = {"intra_op_num_threads": "2", "graph_optimization_level": "basic", "execution_mode": "parallel"}
    config, warnings, _ = export({"batchSize": 8, "concurrency": 2, "options": options})
    assert (config.backend, config.max_batch_size, config.dynamic_batching.preferred_batch_size) == (
        "onnxruntime",
        8,
        [8],
    )
    assert [(group.count, group.kind) for group in config.instance_group] == [(2, schema.ModelInstanceGroup.KIND_CPU)]
    assert [(i.data_type, i.dims) for i in config.input] == [(schema.TYPE_INT64, [-1])] * 3
    assert [(o.name, o.data_type, o.dims) for o in config.output] == [("y", schema.TYPE_FP32, [4])]
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    assert (parameters, config.optimization.graph.level) == ({"intra_op_thread_count": "2", "execution_mode": "1"}, -1)
    assert not warnings
    assert (tmp_path / "models/token_ids/1/model.onnx").read_bytes() == (FORMAT_1 / "engine/model.onnx").read_bytes()


@pytest.mark.parametrize("name", [option.name for option in onnxruntime_options.ALL if option.name not in FOR_INT8])
def test_every_option_is_expressed_or_warned_of(export, name):
    value = {"graph_optimization_level": "extended", "execution_mode": "parallel"}.get(name, "2")
    config, warnings, _ = export({"device": H100, "precision": "tf32", "options": {name: value}})
    expressed = bool(config.parameters or cuda_options(config) or config.optimization.graph.level)
    assert expressed != (f"cannot express {name}={value}" in warnings)


def test_true_fp32_turns_tf32_off_and_cuda_graphs_stay_off(export):
    config, warnings, _ = export({"device": H100, "options": {"prefer_nhwc": "1", "enable_cuda_graph": "1"}})
    assert cuda_options(config) == {"prefer_nhwc": "1", "use_tf32": "0"}
    assert "cannot express enable_cuda_graph=1" in warnings


def test_the_pool_holds_the_largest_tensors_of_all_calls_in_flight(export):
    _, _, result = export({"device": H100, "batchSize": 32768, "concurrency": 2})
    needed = 2 * 2 * 32768 * (3 * 64 * 8 + 4 * 4)
    assert result["poolBytes"] == needed
    assert f"--cuda-memory-pool-byte-size=0:{needed}" in result["serverFlags"]


def test_the_configuration_follows_the_rewritten_graph(export, why_refused):
    odd, net = 'x "\\\n} é', Net("pinned")
    net.op("Mul", [odd, "scale"], "y")
    half = onnx.TensorProto.FLOAT16
    model = net.build([tensor(odd, [4, 3], half), tensor("scale", [], half)], [tensor("y", [4, 3], half)])
    rows = {"dtype": "float32", "shape": ["batch", 3], "batchAxis": 0}
    inputs = [{"name": odd, **rows}, {"name": "scale", "dtype": "float32", "shape": []}]
    fields = with_model(model, inputs, [{"name": "y", **rows}], batchDim="batch", values={"scale": 0.5})
    config, warnings, _ = export(fields | {"batchSize": 4, "options": {"pin_dimensions": "1", "narrow_io": "1"}})
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)
    described = [(i.name, i.data_type, i.dims, i.HasField("reshape")) for i in config.input]
    assert described == [(odd, schema.TYPE_FP16, [4, 3], False), ("scale", schema.TYPE_FP16, [1], False)]
    assert all(words in warnings for words in ("pin_dimensions=0", "are FP16", "scale=0.5"))
    config.input[1].reshape.SetInParent()
    assert "cannot have empty reshape" in why_refused(config)


def rows_of(name, *axes, dtype="float32"):
    return {"name": name, "dtype": dtype, "shape": ["batch", *axes], "batchAxis": 0}


@pytest.mark.parametrize(("level", "dims"), [("all", [6]), ("disabled", [-1])])
def test_outputs_have_the_shapes_that_the_session_infers(export, level, dims):
    net = Net("inferred")
    repeats = net.op("Abs", [net.ints("negative", [-1, -2])], "repeats")
    net.op("Concat", ["x", "x"], "twice", axis=1)
    net.op(
        "Reshape",
        ["twice", net.op("Mul", [net.op("Sub", [repeats, net.ints("one", 1)], "less"), net.ints("six", 6)], "shape")],
        "y",
    )
    model = net.build([tensor("x", ["batch", 3])], [tensor("y", ["batch", "width"])])
    fields = with_model(model, [rows_of("x", 3)], [rows_of("y", "?")], batchDim="batch")
    config, _, _ = export(fields | {"options": {"graph_optimization_level": level}})
    assert (config.max_batch_size > 0, config.output[0].dims) == (True, dims)


def test_a_graph_that_no_cpu_opens_keeps_the_files_shapes_with_a_warning(export):
    net = Net("bf16")
    net.op("Cast", [net.op("Sin", [net.op("Cast", ["x"], "narrow", to=onnx.TensorProto.BFLOAT16)], "sine")], "y", to=1)
    model = net.build([tensor("x", ["batch"])], [tensor("y", ["batch"])], opset=22, ir=10)
    config, warnings, _ = export(with_model(model, [rows_of("x")], [rows_of("y")], batchDim="batch") | {"device": H100})
    assert (config.output[0].dims, config.output[0].HasField("reshape")) == ([1], True)
    assert "shapes are not checked" in warnings


def test_values_that_decide_a_shape_end_batching(export):
    signature = record().signature.replace(data_dependent_shapes=True).to_wire()
    config, warnings, _ = export({"batchSize": 8, "signature": signature})
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)
    assert "values decide an output's shape" in warnings


def test_the_options_that_triton_would_overwrite_are_its_parameters(export):
    options = {"cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested", "gpu_mem_limit": "9"}
    config, _, _ = export({"device": H100, "options": options})
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    assert parameters == {"cudnn_conv_algo_search": "1", "arena_extend_strategy": "1", "gpu_mem_limit": "9"}


def test_openvino_is_told_to_take_batches_that_are_not_full(export):
    config, _, _ = export({"backend": "openvino", "precision": "bf16", "batchSize": 8})
    assert (config.max_batch_size, config.parameters["ENABLE_BATCH_PADDING"].string_value) == (8, "YES")
    assert config.parameters["HINT_BF16"].string_value == "YES"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        *(({"precision": "int8", "options": {name: "1"}}, "without VNNI") for name in FOR_INT8),
        ({"backend": "openvino"}, "in bf16"),
        ({"backend": "openvino", "precision": "int8"}, "in bf16"),
        ({"backend": "openvino", "precision": "bf16", "keptNodes": ["first"]}, "in bf16"),
        ({"serves": {"values": {"input_ids": {"max": 9}}}}, "no guard on the values of input_ids"),
        ({"serves": {"sizes": {"seq": WIDER}}}, "where seq is 2 to 64"),
        ({"programs": [{"backend": "onnxruntime"}, {"backend": "onnxruntime", "isOriginal": True}]}, "original model"),
    ],
)
def test_what_could_change_the_answers_is_refused_with_the_way_out(tmp_path, fields, words):
    command = ["export", "triton", write_engine(tmp_path / "engine", **fields), tmp_path / "models"]
    answer = enginetune(*command)
    assert (answer.status, (tmp_path / "models").exists()) == (2, False)
    assert all(each in " ".join(answer.err.split()) for each in (words, "--backend python"))
    assert enginetune(*command, "--backend", "python").status == 0


def test_bounds_at_which_the_check_merely_ended_are_named_and_no_reason_to_refuse(export):
    _, warnings, _ = export({"serves": {"values": {"input_ids": {"min": -900, "max": 900, "isFar": True}}}})
    assert "keep input_ids within what was checked: -900 to 900" in warnings


@pytest.mark.parametrize("cause", ["TopK", "attention"])
def test_what_openvino_gets_wrong_is_not_left_to_triton(tmp_path, cause):
    g = GraphWriter()
    if cause == "TopK":
        g.add("TopK", "x", g.constant([1]), out=["best", "place"])
    else:
        g.add("Softmax", g.add("MatMul", "x", g.add("Transpose", "x")), out="best")
    graph = g.model([("x", onnx.TensorProto.FLOAT, [1, 4])], [("best", onnx.TensorProto.FLOAT, [1, 1])])
    files = {"model.onnx": graph.SerializeToString()}
    folder = write_engine(tmp_path / "engine", backend="openvino", precision="bf16", files=files)
    answer = enginetune("export", "triton", folder, tmp_path / "models")
    assert (answer.status, cause in answer.err) == (2, True)


def test_a_plan_needs_no_guard_on_its_sizes(export):
    _, warnings, _ = export(PLAN | {"device": H100, "files": {"model.plan": b""}, "serves": {"sizes": {"seq": WIDER}}})
    assert "seq only at 2 to 64" in warnings


def test_a_plan_takes_float64_as_float32(export):
    signature = {"inputs": [rows_of("x", 3, dtype="float64")], "outputs": [rows_of("y", 3)], "batchDim": "batch"}
    config, warnings, _ = export(PLAN | {"device": H100, "files": {"model.plan": b""}, "signature": signature})
    assert config.input[0].data_type == schema.TYPE_FP32
    assert "FP32 where the original has FP64, so clients convert: x" in warnings


@pytest.mark.parametrize(
    ("change", "shape", "message"),
    [
        ({}, [], "refuses x, which has no axes"),
        ({}, [2, 0], "refuses x, which has an axis of size 0"),
        ({"backend": "inductor"}, [2], "no back end for Inductor"),
    ],
)
def test_what_a_native_back_end_cannot_load_is_refused_with_the_way_out(tmp_path, change, shape, message):
    signature = {"inputs": [{"name": "x", "dtype": "float32", "shape": shape}], "outputs": [rows_of("y", 3)]}
    folder = write_engine(tmp_path / "a", **PLAN | change, device=H100, files={"model.plan": b""}, signature=signature)
    answer = enginetune("export", "triton", folder, tmp_path / "models")
    assert answer.status == 2
    assert all(words in " ".join(answer.err.split()) for words in (message, "--backend python"))


def test_external_weights_travel_with_the_model(export, tmp_path):
    path = write_model("external_data", tmp_path)
    inputs, outputs = ([{"name": n, "dtype": "float32", "shape": ["batch", 1], "batchAxis": 0}] for n in "xy")
    files = {file.name: file.read_bytes() for file in path.parent.iterdir()}
    export({"files": files, "signature": {"inputs": inputs, "outputs": outputs, "batchDim": "batch"}})
    session = onnxruntime.InferenceSession(tmp_path / "models/token_ids/1/model.onnx/model.onnx")
    assert session.run(None, {"x": np.ones((2, 64), np.float32)})[0].shape == (2, 10)


def test_plans_for_several_gpus_share_one_model(export, tmp_path):
    plans = [PLAN | {"device": gpu, "files": {"model.plan": gpu["name"].encode()}} for gpu in (H100, L4)]
    config, warnings, _ = export(plans[0] | {"options": {"enable_cuda_graph": "1"}}, plans[1])
    for gpu in (H100, L4):
        file = tmp_path / "models/token_ids/1" / config.cc_model_filenames[gpu["computeCapability"]]
        assert file.read_text() == gpu["name"]
    assert (config.backend, config.input[0].dims, config.optimization.cuda.graphs) == ("tensorrt", [-1], True)
    graphs = [(spec.batch_size, spec.input["input_ids"].dim) for spec in config.optimization.cuda.graph_spec]
    assert graphs == [(8, [16]), (8, [2]), (8, [64])]
    assert (config.max_batch_size, config.dynamic_batching.preferred_batch_size) == (8, [8])
    assert "e1 was tuned with another" in warnings


def test_each_variant_of_a_plan_gets_a_cuda_graph(export):
    variants = [{"rows": 1, "dims": {"seq": 32}}, {"rows": 8, "dims": {"seq": 16}}]
    fields = {
        "options": {"enable_cuda_graph": "1"},
        "calls": {"variants": variants, "padding": {"seq": {"input_ids": 0}}},
    }
    config, warnings, _ = export(PLAN | {"device": H100, "files": {"model.plan": b"plan"}} | fields)
    graphs = [(spec.batch_size, spec.input["input_ids"].dim) for spec in config.optimization.cuda.graph_spec]
    assert graphs == [(8, [16]), (8, [2]), (8, [64]), (1, [32])]
    assert "does not pad seq" in warnings


def test_a_pinned_plan_takes_whole_batches_only(export):
    options = {"pin_dimensions": "1", "enable_cuda_graph": "1"}
    config, warnings, _ = export(PLAN | {"device": H100, "files": {"model.plan": b"plan"}, "options": options})
    graph = config.optimization.cuda.graph_spec[0]
    assert (config.max_batch_size, config.input[0].dims) == (0, [8, -1])
    assert (graph.batch_size, graph.input["input_ids"].dim) == (0, [8, 16])
    assert "tensorrt.pin_dimensions=0" in warnings


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": H100}, "one compute capability"),
        ({"batchSize": 4}, "differ in the batch size"),
        ({"runtimeVersion": "10.16.1.11"}, "differ in the version"),
        ({"backend": "onnxruntime"}, "Only the plans of one back end"),
        ({"files": {"model.plan": b"", "refit.safetensors": b""}}, "would serve the old ones"),
    ],
)
def test_engines_that_cannot_share_a_model_are_refused(tmp_path, change, message):
    plan = PLAN | {"files": {"model.plan": b""}}
    first = write_engine(tmp_path / "a", "a", **plan, device=H100)
    second = write_engine(tmp_path / "b", "b", **(plan | {"device": L4} | change))
    answer = enginetune("export", "triton", first, second, tmp_path / "models")
    assert (answer.status, (tmp_path / "models").exists()) == (2, False)
    assert message in answer.err


def test_an_export_replaces_only_an_export_and_only_when_told_to(tmp_path):
    command = ["export", "triton", FORMAT_1 / "engine", tmp_path]
    assert [enginetune(*command, *flags).status for flags in ([], [], ["--force"])] == [0, 2, 0]
    (tmp_path / "notes").mkdir()
    assert [enginetune(*command, "--force", "--name", name).status for name in ("notes", "../up")] == [2, 2]
    (tmp_path / "notes/config.pbtxt").write_text('name: "notes"')
    (tmp_path / "token_ids/2").mkdir()
    assert [enginetune(*command, "--force", "--name", name).status for name in ("notes", "token_ids")] == [2, 2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "token_ids"]
