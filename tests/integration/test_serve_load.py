"""A server under load: batches, overload, swaps and draining."""

import itertools
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from tritonclient.utils import InferenceServerException

import enginetune
from tests.builders import assert_close, eventually, original
from tests.engines import publish, write_engine
from tests.serving import PROTOCOLS, TOKENS_MODEL, as_json, http_request, serving, tensors, tokens

BATCH = 4
INFER = "/v2/models/token_ids/infer"
WEIGHT_BYTES = 48 * 2**20


def holding(folder, *flags):
    """A server that runs only full batches, so that a test decides how long requests wait."""
    return serving(write_engine(folder / "engine", batchSize=BATCH), "--batch-delay=1h", *flags)


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    with holding(tmp_path_factory.mktemp("held")) as server:
        yield server


@pytest.fixture
def pool():
    threads = ThreadPoolExecutor(64)
    yield threads
    threads.shutdown(wait=False)


def send(pool, server, calls):
    protocols = itertools.cycle(PROTOCOLS)
    return [pool.submit(server.infer, next(protocols), inputs) for inputs in calls]


def assert_answered(futures, calls):
    for future, inputs in zip(futures, calls, strict=True):
        assert_close({"y": future.result(60).as_numpy("y")}, original(TOKENS_MODEL, inputs))


def half_sent(server, inputs):
    """A connection whose request lacks the last byte of its body, which is a closing brace."""
    connection = server.connect()
    connection.sendall(http_request(INFER, json.dumps(as_json(inputs)).encode())[:-1])
    return connection


def test_requests_of_both_protocols_share_a_batch_with_those_of_their_length(held, pool):
    before = held.metric("batch_rows_count")
    calls = [tokens(length=length, seed=seed) for seed in range(BATCH) for length in (3, 5, 9)]
    assert_answered(send(pool, held, calls), calls)
    assert held.metric("batch_rows_count") - before == 3


def test_a_bad_request_does_not_fail_its_neighbours(held, pool):
    calls = [tokens(seed=seed) for seed in range(BATCH - 1)]
    bad, *good = send(pool, held, [tokens() | {"input_ids": np.full((1, 3), 1000)}, *calls])
    assert_answered(good, calls)
    with pytest.raises(InferenceServerException, match=r"\[400\] The model cannot run on this request.*idx=1000"):
        bad.result(60)
    assert held.web.get("/v2/health/ready").status_code == 200


def test_a_client_that_leaves_gives_up_its_place(held):
    with half_sent(held, tokens()) as connection:
        connection.sendall(b"}")
        eventually(lambda: held.metric("pending_requests") == 1)
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        held.infer("grpc", tokens(), client_timeout=0.3)
    eventually(lambda: held.metric("pending_requests") == 0)
    assert held.metric("requests_total", outcome="cancelled", protocol="http") == 1


def test_overload_is_refused_at_once_and_sigterm_drains(tmp_path, pool):
    calls = [tokens(seed=seed) for seed in range(2)]
    with holding(tmp_path, "--max-queue=2") as server, half_sent(server, tokens()) as uploading:
        eventually(lambda: server.metric("pending_requests") == 1)
        waiting = send(pool, server, calls)
        eventually(lambda: server.metric("pending_requests") == 3)
        eventually(lambda: server.web.post(INFER, content=b"").status_code == 429)
        for protocol, status in (("http", "429"), ("grpc", "RESOURCE_EXHAUSTED")):
            with pytest.raises(InferenceServerException, match=f"{status}.*queue is full"):
                server.infer(protocol, tokens())
        with half_sent(server, tokens()) as refused:
            assert refused.recv(1000).startswith(b"HTTP/1.1 429"), "it is refused before its body has come"
        assert not any(future.done() for future in waiting)
        assert server.web.get("/v2/health/ready").status_code == 200

        server.process.send_signal(signal.SIGTERM)
        assert_answered(waiting, calls)
        assert [server.web.get(f"/v2/health/{route}").status_code for route in ("live", "ready")] == [200, 503]
        for protocol, status in (("http", "503"), ("grpc", "UNAVAILABLE")):
            with pytest.raises(InferenceServerException, match=f"{status}.*shutting down"):
                server.infer(protocol, tokens())
        uploading.sendall(b"}")
        assert uploading.recv(1000).startswith(b"HTTP/1.1 200")
        assert server.process.wait(60) == 0


def test_a_drain_that_times_out_says_so(tmp_path):
    with holding(tmp_path, "--drain-timeout=100ms") as server, half_sent(server, tokens()):
        eventually(lambda: server.metric("pending_requests") == 1)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 1
        assert "1 requests unanswered, since --drain-timeout has passed" in server.log.read_text()


def heavy_model():
    """The model with a table that grows as it is loaded, so that an engine left in memory would show."""
    model = onnx.load(TOKENS_MODEL)
    (table,) = [each for each in model.graph.initializer if each.name == "word_table"]
    table.name = "words"
    repeats = np.array([WEIGHT_BYTES // len(table.raw_data), 1])
    model.graph.initializer.append(onnx.numpy_helper.from_array(repeats, "repeats"))
    model.graph.node.insert(0, onnx.helper.make_node("Tile", ["words", "repeats"], ["word_table"]))
    return model.SerializeToString()


def test_64_clients_get_the_originals_answers_while_the_engine_is_swapped_twice(store, tmp_path, pool):
    files = {"model.onnx": heavy_model()}
    for name, batch, concurrency in (("first", 8, 1), ("second", 16, 2), ("third", 4, 1)):
        publish(store, name, files=files, batchSize=batch, concurrency=concurrency)
    catalog, stop = enginetune.Catalog(store), threading.Event()
    catalog.promote("first")
    calls = [tokens(rows, length, seed=rows) for rows in (1, 2, 3, 20) for length in (2, 16, 64)]
    cases = [(inputs, original(TOKENS_MODEL, inputs)) for inputs in calls]
    answered_by = [[] for _ in range(64)]

    def client(index):
        protocol = list(PROTOCOLS)[index % 2]
        with server.client(protocol) as connection:
            for inputs, expected in itertools.islice(itertools.cycle(cases), index, None):
                result = connection.infer("token_ids", tensors(protocol, inputs))
                assert_close({"y": result.as_numpy("y")}, expected)
                answer = result.get_response()
                engine = answer["parameters"]["engine"] if index % 2 == 0 else answer.parameters["engine"].string_param
                answered_by[index].append(engine)
                if stop.wait(0.2):
                    return

    def memory_once_all_are_on(name):
        def are_all_on():
            for future in clients:
                assert not future.done(), future.result()
            return all(engines.count(name) >= 4 for engines in answered_by)

        eventually(are_all_on)
        eventually(lambda: len(list((tmp_path / "cache").rglob("model.onnx"))) == 1)
        return sum(process.memory_info().rss for process in server.processes)

    with serving("token_ids", "--follow", "--poll-interval=100ms", "--workers=2") as server:
        clients = [pool.submit(client, index) for index in range(64)]
        try:
            at_first = memory_once_all_are_on("first")
            for name in ("second", "third"):
                catalog.promote(name)
                at_last = memory_once_all_are_on(name)
        finally:
            stop.set()
        assert [future.exception(60) for future in clients] == [None] * 64
        assert at_last - at_first < WEIGHT_BYTES / 2
        assert server.metric("requests_total") == server.metric("requests_total", outcome="ok")
        assert (server.metric("swaps_total"), server.metric("engine_info", engine="third")) == (2, 1)

        # A damaged engine, and then a catalog that is gone, leave the last good engine serving.
        server.process.send_signal(signal.SIGSTOP)
        catalog.promote("first")
        (store / "engines/default/first/model.onnx").write_bytes(b"damaged")
        server.process.send_signal(signal.SIGCONT)
        eventually(lambda: server.metric("follow_errors_total", stage="load"))
        (store / "engines").rename(store / "elsewhere")
        eventually(lambda: server.metric("follow_errors_total", stage="poll"))
        assert server.infer("http", tokens()).get_response()["parameters"] == {"engine": "third"}
        eventually(lambda: "Cannot find the current engine, so third goes on" in server.log.read_text())
        assert "does not have the digest that was tested" in server.log.read_text()

        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert not list((tmp_path / "cache").rglob("model.onnx"))
