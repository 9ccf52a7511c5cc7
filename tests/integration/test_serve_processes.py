"""A server's processes: crashes, restarts, swaps, and several fronts."""

import platform
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

import enginetune
from tests.builders import eventually
from tests.engines import publish, write_engine
from tests.serving import graph_fields, serving, write_graph

DIVIDE = "(int64[batch, 2] a, int64[batch, 2] b) => (int64[batch, 2] y) { y = Div(a, b) }"
# It fails on ones, which are what a server warms up with.
PICK = "(int64[batch, 2] a, int64[batch, 2] b) => (int64[batch, 2] y) { y = Gather(table, b) }"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="only there does a division raise a signal")


def divide(server, a, b=1, protocol="http"):
    inputs = {"a": np.full((1, 2), a, np.int64), "b": np.full((1, 2), b, np.int64)}
    return server.infer(protocol, inputs).as_numpy("y")[0, 0]


def health(server):
    return [server.web.get(f"/v2/health/{route}").status_code for route in ("live", "ready")]


@pytest.fixture
def pool():
    threads = ThreadPoolExecutor(8)
    yield threads
    threads.shutdown(wait=False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_graph(tmp_path_factory.mktemp("divide"), DIVIDE, batch_size=4)
    with serving(folder, "--workers=2", "--batch-delay=1s") as running:
        yield running


def test_connections_are_spread_evenly(server):
    def counts():
        ours = {connection.getsockname() for connection in connections}
        fronts = (server.processes[0], server.child("front"))
        return [sum(each.raddr in ours for each in front.net_connections()) for front in fronts]

    with ExitStack() as stack:
        connections = [stack.enter_context(server.connect()) for _ in range(40)]
        eventually(lambda: sum(counts()) == 40 and max(counts()) <= 21)


@on_x86
@pytest.mark.parametrize(("neighbours", "crashes"), [(0, 1), (3, 2)])
def test_a_request_that_crashes_the_runtime_fails_alone(server, pool, neighbours, crashes):
    before = server.metric("restarts_total")
    guilty = pool.submit(divide, server, -(2**63), -1)
    others = [pool.submit(divide, server, 6 * n, 3, ("grpc", "http")[n % 2]) for n in range(neighbours)]
    while not all(future.done() for future in (guilty, *others)):
        assert health(server)[0] == 200
    with pytest.raises(InferenceServerException, match=r"\[500\] .* crashed with SIGFPE on this request"):
        guilty.result()
    assert [future.result() for future in others] == [2 * n for n in range(neighbours)]
    assert (divide(server, 8, 2), health(server)) == (4, [200, 200])
    assert server.metric("restarts_total") - before == crashes


def test_requests_outlast_a_runner_that_is_killed(server, pool):
    (runner := server.child("runner")).suspend()
    waiting = [pool.submit(divide, server, number) for number in range(6)]
    eventually(lambda: server.metric("pending_requests") == 6)
    runner.kill()
    assert [future.result(60) for future in waiting] == list(range(6))


def test_a_front_that_is_killed_is_replaced(server, pool):
    (front := server.child("front")).kill()
    eventually(lambda: not front.is_running() and len(server.processes) == 3)
    eventually(lambda: any(each.status == "LISTEN" for each in server.child("front").net_connections()))
    assert list(pool.map(lambda number: divide(server, number), range(8))) == list(range(8))


def test_an_engine_that_cannot_be_loaded_again_is_not_live_until_it_can(tmp_path):
    with serving(folder := write_graph(tmp_path, DIVIDE)) as server:
        (folder / "model.onnx").rename(tmp_path / "aside")
        server.child("runner").kill()
        with pytest.raises(InferenceServerException, match=r"\[503\] .*cannot be loaded again.*model\.onnx"):
            divide(server, 1)
        assert health(server) == [503, 503]
        (tmp_path / "aside").rename(folder / "model.onnx")
        eventually(lambda: health(server) == [200, 200])
        assert divide(server, 5) == 5

        children = server.processes[1:]
        server.process.send_signal(signal.SIGKILL)
        eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in children))


def test_a_swap_lets_the_old_engine_finish_and_skips_one_that_fails_its_warm_up(store, pool):
    picky = graph_fields(PICK, {"table": np.array([7], np.int64)})
    for name, fields in (("first", graph_fields(DIVIDE, batch_size=4)), ("bad", picky), ("good", graph_fields(DIVIDE))):
        publish(store, name, **fields)
    (catalog := enginetune.Catalog(store)).promote("first")
    with serving("model", "--follow", "--poll-interval=100ms", "--batch-delay=1h") as server:
        waiting = pool.submit(server.infer, "http", dict.fromkeys("ab", np.ones((1, 2), np.int64)))
        eventually(lambda: server.metric("pending_requests") == 1)
        catalog.promote("bad")
        eventually(lambda: "bad failed while warming up" in server.log.read_text())
        catalog.promote("good")
        assert waiting.result(60).get_response()["parameters"] == {"engine": "first"}
        assert (divide(server, 9, 3), server.metric("engine_info", engine="good")) == (3, 1)
        eventually(lambda: len(server.processes) == 2)


def test_a_model_that_refuses_made_up_inputs_is_served_cold(tmp_path):
    with serving(write_graph(tmp_path, PICK, {"table": np.array([7], np.int64)})) as server:
        assert divide(server, 0, 0) == 7
        assert "first is not warmed up" in server.log.read_text()


@pytest.mark.parametrize(
    ("graph", "fields", "flags"),
    [
        (DIVIDE, {}, ["--no-batching"]),
        (DIVIDE, {"data_dependent_shapes": True}, []),
        (DIVIDE.replace("batch", "1"), {}, []),
    ],
    ids=["switched off", "shapes depend on values", "dependent rows"],
)
def test_requests_that_may_not_share_a_batch_wait_for_none(tmp_path, pool, graph, fields, flags):
    folder = write_engine(tmp_path / "engine", **graph_fields(graph, batch_size=4, **fields))
    with serving(folder, "--batch-delay=1h", *flags) as server:
        assert list(pool.map(lambda number: divide(server, number), range(5))) == list(range(5))
        assert server.metric("batch_rows_count") == 5
