"""The protocol, as the real tritonclient and a plain HTTP client meet it."""

import gzip
import json
import socket
import subprocess

import grpc
import numpy as np
import onnx
import psutil
import pytest
from google.protobuf import json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.builders import assert_close, original
from tests.engines import enginetune, publish, write_engine
from tests.models import Net, tensor
from tests.prometheus import promtool
from tests.serving import COMMAND, PROTOCOLS, TOKENS_MODEL, as_json, serving, tensors, tokens

TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES += ["bool", "float16", "float32", "float64"]
NAME = "[bold]{all} types"
INFER = "/v2/models/token_ids/infer"
LENGTH = "Inference-Header-Content-Length"
both = pytest.mark.parametrize("protocol", PROTOCOLS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_engine(tmp_path_factory.mktemp("serve") / "engine", batchSize=4)
    with serving(folder, "--max-request-size=64Ki", "--max-rows=50") as running:
        yield running


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """Gives back a tensor of each type, and the product of two scalars, of which the job fixed one."""
    net, specs = Net("echo"), {name: (name, ["batch", 2]) for name in TYPES}
    for name in TYPES:
        net.op("Identity", [name], f"same_{name}")
    net.op("Mul", ["scale", "fixed"], "product")
    scalar = ("float32", [])
    sides = {
        "inputs": specs | {"scale": scalar, "fixed": scalar},
        "outputs": {f"same_{name}": spec for name, spec in specs.items()} | {"product": scalar},
    }
    element = onnx.helper.np_dtype_to_tensor_dtype
    model = net.build(*([tensor(n, s, element(np.dtype(t))) for n, (t, s) in side.items()] for side in sides.values()))
    signature = {
        key: [{"name": n, "dtype": t, "shape": s, "batchAxis": 0 if s else None} for n, (t, s) in side.items()]
        for key, side in sides.items()
    }
    folder = write_engine(
        tmp_path_factory.mktemp("echo") / "engine",
        files={"model.onnx": model.SerializeToString()},
        signature=signature | {"batchDim": "batch", "values": {"fixed": 3.0}},
        batchSize=2,
    )
    with serving(folder, "--name", NAME) as running:
        yield running


def extremes():
    def row(name):
        limits = None if name == "bool" else np.finfo(name) if "float" in name else np.iinfo(name)
        return np.array([[limits.min, limits.max] if limits else [False, True]], name)

    return {name: row(name) for name in TYPES} | {"scale": np.array(2, np.float32)}


def assert_echoed(result, product=6):
    for name in TYPES:
        np.testing.assert_array_equal(result.as_numpy(f"same_{name}"), extremes()[name], strict=True)
    np.testing.assert_array_equal(result.as_numpy("product"), np.array(product, np.float32), strict=True)


def test_it_listens_on_loopback_alone(server):
    listening = [each for each in psutil.Process(server.process.pid).net_connections() if each.status == "LISTEN"]
    assert [each.laddr.ip.removeprefix("::ffff:") for each in listening] == ["127.0.0.1"] * 2


@both
def test_health_and_metadata(server, protocol):
    options = {"as_json": True} if protocol == "grpc" else {}
    with server.client(protocol) as client:
        assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("token_ids", "1")) == (
            True,
        ) * 3
        assert client.get_server_metadata(**options)["extensions"] == ["binary_tensor_data"]
        model = client.get_model_metadata("token_ids", **options)
    described = [(t["name"], t["datatype"], [*map(int, t["shape"])]) for t in model["inputs"] + model["outputs"]]
    assert described == [*((name, "INT64", [-1, -1]) for name in tokens()), ("y", "FP32", [-1, 4])]


def test_the_routes_that_other_tools_ask_for(server):
    assert server.web.get("/v2/").json() == server.web.get("/v2").json()
    config = json_format.ParseDict(server.web.get("/v2/models/token_ids/config").json(), model_config_pb2.ModelConfig())
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (4, [-1], [4])
    with grpc.insecure_channel(server.addresses["grpc"]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        assert check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
        assert check.future(health_pb2.HealthCheckRequest(service="other")).code() == grpc.StatusCode.NOT_FOUND


@both
@pytest.mark.parametrize("rows", [1, 4, 11])
def test_answers_are_the_originals(server, protocol, rows):
    inputs = tokens(rows, 7)
    result = server.infer(protocol, inputs, request_id="mine", model_version="1")
    assert_close({"y": result.as_numpy("y")}, original(TOKENS_MODEL, inputs))
    assert (result.get_response()["id"] if protocol == "http" else result.get_response().id) == "mine"


@both
def test_every_type_and_scalars_and_a_fixed_input(echo, protocol):
    assert_echoed(echo.infer(protocol, extremes()))
    assert_echoed(echo.infer(protocol, extremes() | {"fixed": np.array([5], np.float32)}), product=10)


def test_every_type_as_json(echo):
    answer = echo.web.post(f"/v2/models/{NAME}/infer", json=as_json(extremes())).json()
    expected = {f"same_{name}": extremes()[name].ravel().tolist() for name in TYPES} | {"product": [6]}
    assert {output["name"]: output["data"] for output in answer["outputs"]} == expected


def test_json_and_binary_tensors_mix(echo):
    arrays = extremes()
    plain = {name: arrays.pop(name) for name in ("int8", "float32")}
    inputs = tensors("http", plain, binary_data=False) + tensors("http", arrays)
    wanted = [PROTOCOLS["http"].InferRequestedOutput(f"same_{name}", binary_data="u" in name) for name in TYPES[:8]]
    with echo.client("http") as client:
        result = client.infer(NAME, inputs, outputs=wanted, request_compression_algorithm="gzip")
    assert ["data" in output for output in result.get_response()["outputs"]] == [True] * 4 + [False] * 4
    for name in TYPES[:8]:
        np.testing.assert_array_equal(result.as_numpy(f"same_{name}"), extremes()[name])


@both
def test_only_the_chosen_outputs_come_back(echo, protocol):
    result = echo.infer(protocol, extremes(), outputs=[PROTOCOLS[protocol].InferRequestedOutput("product")])
    assert (result.as_numpy("product"), result.as_numpy("same_bool")) == (6, None)


def test_grpc_says_where_fp16_values_go(echo):
    fields = {"bool": "bool", "float32": "fp32", "float64": "fp64", "int64": "int64", "uint64": "uint64"}
    request = service_pb2.ModelInferRequest(model_name=NAME)
    for name, array in extremes().items():
        field = fields.get(array.dtype.name) or ("fp32" if name == "float16" else name.rstrip("0123456789"))
        contents = {f"{field}_contents": array.ravel().tolist()}
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape, contents=contents)
    with grpc.insecure_channel(echo.addresses["grpc"]) as channel, pytest.raises(grpc.RpcError) as refusal:
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert "Put those of 'FP16' in raw_input_contents" in refusal.value.details()


def test_grpc_answers_typed_contents_and_refuses_other_messages(server):
    request = service_pb2.ModelInferRequest(model_name="token_ids")
    for name, array in tokens().items():
        request.inputs.add(name=name, datatype="INT64", shape=array.shape, contents={"int64_contents": array.flat})
    with grpc.insecure_channel(server.addresses["grpc"]) as channel:
        (content,) = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request).raw_output_contents
        with pytest.raises(grpc.RpcError, match=r"not a valid inference\.ModelInferRequest"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")
    assert_close({"y": np.frombuffer(content, np.float32)[None]}, original(TOKENS_MODEL, tokens()))


@both
@pytest.mark.parametrize(
    ("inputs", "model", "status", "words"),
    [
        (tokens() | {"input_ids": np.ones((1, 3), np.int32)}, None, 400, "datatype 'INT32'; send it as INT64"),
        (tokens() | {"input_ids": np.ones(3, np.int64)}, None, 400, "has shape [3]; the model takes [batch, seq]"),
        (tokens() | {"ids": np.ones(1)}, None, 400, "'ids' is unknown. The model takes input_ids, token_type_ids"),
        ({"input_ids": tokens()["input_ids"]}, None, 400, "'token_type_ids' is missing"),
        (tokens(length=65), None, 400, "was tuned for 2 to 64"),
        (tokens(), "bert", 404, "no model 'bert'. This server has 'token_ids'"),
        (tokens(rows=51), None, 413, "51 rows, and the limit is 50"),
        (tokens(rows=50, length=64), None, 413, "larger than"),
    ],
    ids=["dtype", "rank", "name", "missing", "range", "model", "rows", "bytes"],
)
def test_bad_input_is_named(server, protocol, inputs, model, status, words):
    codes = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 413: "RESOURCE_EXHAUSTED"}
    with pytest.raises(InferenceServerException) as refusal:
        server.infer(protocol, inputs, model)
    assert refusal.value.status() == (str(status) if protocol == "http" else f"StatusCode.{codes[status]}")
    assert words in refusal.value.message()


@both
@pytest.mark.parametrize(("name", "classes", "words"), [("z", 0, "The model gives y"), ("y", 2, "classification")])
def test_an_output_that_cannot_be_given_is_refused(server, protocol, name, classes, words):
    with pytest.raises(InferenceServerException, match=words):
        server.infer(protocol, tokens(), outputs=[PROTOCOLS[protocol].InferRequestedOutput(name, class_count=classes)])


@pytest.mark.parametrize(
    ("method", "path", "content", "headers", "status", "words"),
    [
        ("POST", INFER, b"{'inputs': []}", {}, 400, "not valid JSON"),
        ("POST", INFER, b"{}", {LENGTH: "3"}, 400, "the body has 2 bytes"),
        ("POST", INFER, json.dumps({"inputs": 2 * as_json(tokens())["inputs"]}), {}, 400, "given twice"),
        ("POST", INFER, gzip.compress(b" " * 10**6), {"Content-Encoding": "gzip"}, 413, "--max-request-size"),
        ("POST", INFER, [b" " * 10**4] * 7, {}, 413, "--max-request-size"),
        ("POST", INFER, b"plain", {"Content-Encoding": "gzip"}, 400, "Content-Encoding"),
        ("GET", INFER, None, {}, 405, f"POST to {INFER}"),
        ("POST", "/predict", b"{}", {}, 404, f"POST to {INFER}"),
        ("GET", "/v2/models/token_ids/versions/2", None, {}, 404, "no version '2'"),
    ],
    ids=["json", "length", "twice", "inflated", "chunked", "encoding", "method", "route", "version"],
)
def test_bad_http_is_named(server, method, path, content, headers, status, words):
    answer = server.web.request(method, path, content=content, headers=headers | {"Connection": "close"})
    assert answer.status_code == status
    assert words in answer.json()["error"]


def test_requests_are_counted_and_promtool_accepts_the_metrics(server):
    def counts():
        return [server.metric("requests_total", protocol="grpc", outcome=outcome) for outcome in ("ok", "not_found")]

    before = counts()
    server.infer("grpc", tokens())
    with pytest.raises(InferenceServerException):
        server.infer("grpc", tokens(), "other")
    assert counts() == [count + 1 for count in before]
    promtool("check", "metrics", stdin=server.web.get("/metrics").text)


def test_a_port_in_use_is_named_before_the_engine_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [*COMMAND, "./absent", "--http-port=0", f"--grpc-port={port}"]
        done = subprocess.run(command, capture_output=True, text=True)
    message = f"Error: Cannot listen on 127.0.0.1:{port}: Address already in use. Choose another --grpc-port.\n"
    assert (done.returncode, done.stderr) == (2, message)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--http-port=70000", "--http-port: give a number from 0 to 65535"),
        ("--max-queue=0", "--max-queue: give more than zero"),
        ("--max-request-size=big", "--max-request-size: 'big' is not a size"),
        ("--request-memory=1Ki", "--request-memory: give at least 1.0 MiB"),
        ("--poll-interval=10", "--poll-interval: '10' is not a duration"),
        ("--name=a/b", "--name: 'a/b' cannot be part of a URL's path"),
        ("--follow", "the engine first never changes. Name its model, token_ids"),
    ],
)
def test_bad_flags_are_named(store, flag, words):
    publish(store, "first")
    answer = enginetune("serve", "first", flag)
    assert answer.status == 2
    assert words in answer.err
