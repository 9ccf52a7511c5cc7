"""Clients that are large, slow or silent. Each server has a cap on its memory, and sizes itself by that."""

import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc
import numpy as np
import pytest
from PIL import Image
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from tests.builders import eventually
from tests.engines import write_engine
from tests.memory_cap import memory_cap
from tests.pipelines import write_pipeline
from tests.serving import PROTOCOLS, as_json, graph_fields, http_request, serving, write_graph

MIB = 2**20
CAP = 512 * MIB
INFER = "/v2/models/model/infer"
MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"
LOGITS = "(int64[batch, seq] ids) => (float[batch, seq, 8000] logits) { logits = Gather(table, ids) }"
TABLE = np.random.default_rng(0).normal(size=(10, 8000)).astype(np.float32)
SMALL = {"ids": np.ones((1, 2), np.int64)}
both = pytest.mark.parametrize("protocol", PROTOCOLS)


@contextmanager
def capped(*arguments):
    with memory_cap(CAP) as cap, serving(*arguments, prefix=cap.prefix) as server:
        yield server
        assert cap.kills == 0


@contextmanager
def unharmed(server):
    """Liveness answers throughout the block, within the second that Kubernetes allows. No process is lost."""
    done = threading.Event()

    def probe():
        while not done.wait(0.05):
            before = server.processes[0].cpu_times()  # The clock would also count the waits of a busy machine.
            assert server.web.get("/v2/health/live").status_code == 200
            assert server.processes[0].cpu_times().user - before.user < 1

    with ThreadPoolExecutor(1) as pool:
        probing = pool.submit(probe)
        try:
            yield server
        finally:
            done.set()
        probing.result()
    eventually(lambda: server.metric("pending_requests") == server.metric("request_memory_bytes") == 0)
    assert server.metric("restarts_total") == 0


@pytest.fixture(scope="module")
def logits_server(tmp_path_factory):
    with capped(
        write_graph(tmp_path_factory.mktemp("logits"), LOGITS, {"table": TABLE}, 64), "--max-queue=4"
    ) as server:
        yield server


@pytest.fixture
def logits(logits_server):
    with unharmed(logits_server):
        yield logits_server


@pytest.fixture(scope="module")
def slow_server(tmp_path_factory):
    """Each row takes several milliseconds. Its clients have little time to stall."""
    graph = """(float[batch, 1, 1] x) => (float[batch, 1, 1] y) {
        a = Mul(x, square) b = MatMul(a, square) c = MatMul(b, square) axes = Constant<value_ints = [1, 2]>()
        y = ReduceMax(c, axes)
    }"""
    folder = write_graph(tmp_path_factory.mktemp("slow"), graph, {"square": np.eye(512, dtype=np.float32)}, 4)
    with capped(folder, "--idle-timeout=2s") as server:
        yield server


@pytest.fixture
def slow(slow_server):
    with unharmed(slow_server):
        yield slow_server


def assert_small_is_answered(server, protocol="http"):
    np.testing.assert_array_equal(server.infer(protocol, SMALL).as_numpy("logits"), TABLE[SMALL["ids"]])


def rows(count):
    return {"x": np.arange(count, dtype=np.float32).reshape(-1, 1, 1)}


def is_closed(connection):
    with suppress(ConnectionError):
        while connection.recv(MIB):
            pass
    return True


def test_clients_that_stop_reading_are_dropped_before_they_fill_the_memory(logits):
    """Together their answers would take 1.4 GiB."""
    body = as_json({"ids": np.ones((8, 128), np.int64)}) | {"parameters": {"binary_data_output": True}}
    dropped, statuses = logits.metric("requests_total", outcome="cancelled"), set()
    with ExitStack() as stack:
        for _ in range(46):
            (connection := stack.enter_context(logits.connect())).sendall(
                http_request(INFER, json.dumps(body).encode())
            )
            statuses.add(connection.recv(12))
        assert statuses == {b"HTTP/1.1 200", b"HTTP/1.1 429"}
        assert_small_is_answered(logits)
        eventually(lambda: logits.metric("request_memory_bytes") == 0)
        assert logits.metric("requests_total", outcome="cancelled") > dropped


def test_grpc_clients_that_stop_reading_cannot_fill_the_memory(logits):
    request = service_pb2.ModelInferRequest(model_name="model", raw_input_contents=[bytes(8 * 8 * 96)])
    request.inputs.add(name="ids", datatype="INT64", shape=[8, 96])
    refused = logits.metric("requests_total", outcome="overloaded")
    with grpc.insecure_channel(logits.addresses["grpc"], [("grpc.http2.bdp_probe", 0)]) as channel:
        calls = []
        for _ in range(46):
            before = logits.metric("requests_total")
            calls.append(channel.unary_stream(MODEL_INFER)(request.SerializeToString()))
            eventually(lambda before=before: logits.metric("requests_total") > before)
        assert logits.metric("requests_total", outcome="overloaded") >= refused + 40
        assert_small_is_answered(logits, "grpc")


@both
def test_a_small_request_for_a_huge_answer_is_refused_before_it_runs(logits, protocol):
    runs = logits.metric("batch_rows_count")
    with pytest.raises(InferenceServerException, match=r"with its answer would take 7\.8 GiB.*--request-memory"):
        logits.infer(protocol, {"ids": np.ones((1024, 128), np.int64)})
    assert logits.metric("batch_rows_count") == runs


@both
def test_a_large_answer_that_fits_comes_whole(logits, protocol):
    ids = np.random.default_rng(0).integers(0, 10, (7, 100))
    np.testing.assert_array_equal(logits.infer(protocol, {"ids": ids}).as_numpy("logits"), TABLE[ids])


def test_short_rows_are_not_padded_to_an_answer_that_is_too_large(tmp_path):
    """Joined, the 64 rows would take 640 MiB."""
    fields = graph_fields(LOGITS, {"table": TABLE}, 64) | {"calls": {"padding": {"seq": {"ids": 0}}}}
    calls = [{"ids": np.ones(shape, np.int64)} for shape in ((1, 320), (63, 1))]
    with (
        capped(write_engine(tmp_path / "engine", **fields), "--batch-delay=2s") as server,
        ThreadPoolExecutor() as pool,
    ):
        for call, answer in zip(calls, pool.map(server.infer, PROTOCOLS, calls), strict=True):
            np.testing.assert_array_equal(answer.as_numpy("logits"), TABLE[call["ids"]])


def test_an_answer_that_is_too_large_as_json_is_refused(logits):
    answer = logits.web.post(INFER, json=as_json({"ids": np.ones((8, 128), np.int64)}))
    assert (answer.status_code, answer.json()["error"][:18]) == (413, "The answer as JSON")


def test_grpc_reads_only_a_few_large_messages_at_a_time(logits):
    """Together they would take 1 GiB."""
    message = service_pb2.ModelInferRequest(
        model_name="model", raw_input_contents=[bytes(16 * MIB)]
    ).SerializeToString()
    with grpc.insecure_channel(logits.addresses["grpc"]) as channel:
        calls = [channel.unary_unary(MODEL_INFER).future(message) for _ in range(64)]
        codes = {call.code() for call in calls}
    assert codes - {grpc.StatusCode.RESOURCE_EXHAUSTED} == {grpc.StatusCode.INVALID_ARGUMENT}


def test_a_grpc_message_that_would_swell_in_parsing_is_refused(logits):
    empty_inputs = service_pb2.ModelInferRequest(inputs=[{}]).SerializeToString() * 8 * MIB
    with grpc.insecure_channel(logits.addresses["grpc"]) as channel:
        assert "--request-memory" in channel.unary_unary(MODEL_INFER).future(empty_inputs).details()


def test_57_mib_of_json_are_answered_or_refused_in_bounded_memory(tmp_path):
    def body(value, count):
        head = b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, %d], "data": [' % count
        return head + (value + b",") * (count - 1) + b"7]}]}"

    graph = "(float[batch, seq] x) => (float[1, 1] y) { y = ReduceMax(x) }"
    folder = write_graph(tmp_path, graph, dims={"seq": {"min": 1, "opt": 1, "max": 10**9}})
    with capped(folder, "--max-request-size=64Mi") as server, unharmed(server):
        assert server.web.post(INFER, content=body(b"0.12345", 57 * MIB // 8)).json()["outputs"][0]["data"] == [7]
        for swelling in (body(b"1", 57 * MIB // 2), b'{"inputs": [], "other": [%b0]}' % (b"{}," * 19 * MIB)):
            assert server.web.post(INFER, content=swelling).status_code == 413


def test_texts_and_images_that_would_swell_are_refused(tmp_path):
    with capped(write_pipeline(tmp_path / "texts")) as server, unharmed(server):
        assert (
            server.web.post("/v1/embeddings", json={"input": "good film " * MIB}).json()["usage"]["total_tokens"] == 64
        )
        answer = server.web.post("/v1/embeddings", json={"input": " " * 15 * MIB + "film"})
        assert (answer.status_code, answer.json()["error"]["message"][:24]) == (413, "Text 0 has only 2 tokens")
    Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "PNG")
    with (
        capped(write_pipeline(tmp_path / "images", "classification", images=True)) as server,
        unharmed(server),
        pytest.raises(InferenceServerException, match="Decoding an image would take 927"),
    ):
        server.infer("grpc", {"image": np.array([file.getvalue()], object)})


@both
def test_a_large_request_shares_its_lane(slow, protocol):
    before = slow.metric("batch_rows_sum")
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(slow.infer, protocol, rows(256))
        eventually(lambda: slow.metric("batch_rows_sum") > before)
        assert slow.infer(protocol, rows(2)).as_numpy("y").ravel().tolist() == [0, 1]
        assert slow.metric("batch_rows_sum") - before < 256
        np.testing.assert_array_equal(large.result().as_numpy("y"), rows(256)["x"])


@both
def test_the_work_of_a_client_that_has_left_stops(slow, protocol):
    before = slow.metric("batch_rows_sum")
    if protocol == "http":
        with slow.connect() as connection:
            connection.sendall(http_request(INFER, json.dumps(as_json(rows(2048))).encode()))
            eventually(lambda: slow.metric("batch_rows_sum") > before)
    else:
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            slow.infer(protocol, rows(2048), client_timeout=0.5)
    eventually(lambda: slow.metric("pending_requests") == 0)
    slow.infer(protocol, rows(1))
    stopped_at = slow.metric("batch_rows_sum")
    time.sleep(0.5)
    assert before < slow.metric("batch_rows_sum") == stopped_at < before + 2048


def test_stalled_uploads_keep_nobody_out(logits):
    with ExitStack() as stack:
        for _ in range(256):
            stack.enter_context(logits.connect()).sendall(http_request(INFER, b" " * 1000, 8 * MIB))
        eventually(lambda: logits.metric("pending_requests") == 256)
        for protocol in PROTOCOLS:
            assert_small_is_answered(logits, protocol)


def test_stalled_uploads_that_hold_much_memory_are_dropped(logits):
    """Together they would take 1 GiB."""
    with ExitStack() as stack:
        for _ in range(128):
            with suppress(ConnectionError):
                stack.enter_context(logits.connect()).sendall(http_request(INFER, bytes(8 * MIB), 9 * MIB))
        assert_small_is_answered(logits)
        eventually(lambda: logits.metric("request_memory_bytes") < 64 * MIB)


def test_stalled_grpc_calls_keep_nobody_out(logits):
    done = threading.Event()
    with grpc.insecure_channel(logits.addresses["grpc"]) as channel:
        try:
            calls = [channel.stream_unary(MODEL_INFER).future(iter(done.wait, True)) for _ in range(256)]
            eventually(lambda: logits.metric("pending_requests") + sum(call.done() for call in calls) >= 256)
            for protocol in PROTOCOLS:
                assert_small_is_answered(logits, protocol)
            eventually(lambda: sum(call.done() for call in calls) > 250)
        finally:
            done.set()


def test_silent_connections_are_closed(slow):
    whole = http_request(INFER, json.dumps(as_json(rows(1))).encode())
    with ExitStack() as stack:
        *others, uploading = [stack.enter_context(slow.connect()) for _ in range(4)]
        for connection, sent in zip([*others, uploading], [b"", whole[:20], whole, whole[:-1]], strict=True):
            connection.sendall(sent)
        others.append(stack.enter_context(slow.connect("grpc")))
        assert b"The body stopped after" in uploading.recv(1000)
        assert all(map(is_closed, [*others, uploading]))


def test_too_many_connections_cost_the_oldest_and_not_the_newest(logits_server):
    with ExitStack() as stack:
        oldest, *_ = [stack.enter_context(logits_server.connect()) for _ in range(1100)]
        assert_small_is_answered(logits_server)
        oldest.settimeout(5)
        assert oldest.recv(1) == b""
