"""A following server tries live calls on a new engine before it switches, and counts the sizes of its calls."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

import enginetune
from enginetune.api.serving import ServerReport
from tests import engines
from tests.builders import eventually
from tests.engines import write_engine
from tests.serving import as_json, graph_fields, serving

FORM = "(int32[batch, seq] x) => (float[batch, seq] y)"
PLAIN = "{ y = Cast<to=1>(x) }"
LIVE = {"x": np.array([[-(2**31), 5, 7]], np.int32)}
SLOW = "".join(f"m{n + 1} = MatMul(m{n}, w) " for n in range(12))
GRAPHS = {
    "same": "{ z = Identity(x) y = Cast<to=1>(z) }",
    "negated": "{ f = Cast<to=1>(x) y = Neg(f) }",
    "nan": "{ f = Cast<to=1>(x) y = Sqrt(f) }",
    "failing": "{ y = Gather(table, x) }",
    "crashing": "{ one = Constant<value=int32{1}>() s = Sign(x) d = Min(s, one) q = Div(x, d) y = Cast<to=1>(q) }",
    "slow": "{ f = Cast<to=1>(x) r = ReduceMax<keepdims=0>(f) m0 = Add(w, r) "
    + SLOW
    + "s = ReduceMax<keepdims=0>(m12) y = Add(f, s) }",
}
WEIGHTS = {"failing": {"table": np.zeros(4, np.float32)}, "slow": {"w": np.zeros((512, 512), np.float32)}}


def write(folder, name, graph=PLAIN, weights="sha256:0", day=1):
    fields = graph_fields(FORM + graph, WEIGHTS.get(name)) | {"model": {"name": "model", "digest": weights}}
    write_engine(folder / name, **fields, name=name, created=f"2026-12-{day:02}T00:00:00Z")
    (link := folder / "next").symlink_to(name)
    return link.replace(folder / "engine")


def report(server):
    return ServerReport.model_validate_json(server.web.get("/status").content)


@contextmanager
def under_load(server):
    """Yields the answers so far. No request may fail."""
    done, answers = threading.Event(), []

    def send():
        while not done.wait(0.005):
            answer = server.web.post("/v2/models/model/infer", json=as_json(LIVE)).raise_for_status()
            answers.append(answer.json()["outputs"][0]["data"][1])

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            eventually(lambda: answers)
            yield answers
        finally:
            done.set()
        sending.result()


def test_only_an_engine_that_does_as_well_on_live_calls_gets_any(tmp_path):
    with serving(write(tmp_path, "first"), "--follow", "--poll-interval=50ms") as server, under_load(server) as answers:
        for name, weights, words in [
            ("negated", "sha256:0", "with the same weights, it answered"),
            ("nan", "sha256:1", "not finite"),
            ("failing", "sha256:1", "failed on a live call"),
            ("crashing", "sha256:1", "SIGFPE"),
            ("slow", "sha256:0", "times as long"),
        ]:
            refusals = server.metric("follow_errors_total", stage="proof")
            write(tmp_path, name, GRAPHS[name], weights, day=2)
            eventually(lambda refusals=refusals: server.metric("follow_errors_total", stage="proof") > refusals)
            assert words in eventually(lambda: report(server).setback).message
        assert (set(answers), report(server).engine, server.metric("follow_errors_total")) == ({5}, "first", 5)

        write(tmp_path, "same", GRAPHS["same"], day=3)
        eventually(lambda: report(server).engine == "same")
        write(tmp_path, "retrained", GRAPHS["negated"], "sha256:2", day=4)
        eventually(lambda: answers[-1] == -5)
        write(tmp_path, "slow-again", GRAPHS["slow"].replace("w", "table"), day=5)
        assert not eventually(lambda: report(server).setback).is_refusal
        (tmp_path / "next").symlink_to("slow")
        (tmp_path / "next").replace(tmp_path / "engine")
        eventually(lambda: report(server).engine == "slow")
        assert not report(server).setback


def test_a_job_takes_its_traffic_from_all_fronts_of_a_server(tmp_path):
    folder = write(tmp_path, "first")
    with serving(folder, "--workers=2") as server:
        url = str(server.web.base_url)
        unused = engines.enginetune("validate", folder / "model.onnx", "--traffic-from", url)
        assert (unused.status, "--traffic-from" in unused.err, "no call yet" in unused.err) == (2, True, True)
        for number in range(20):
            inputs = {"x": np.ones((2, 290 + number) if number % 4 else (1, 8), np.int32)}
            httpx.post(f"{url}/v2/models/model/infer", json=as_json(inputs), trust_env=False).raise_for_status()
        found = enginetune.validate(folder / "model.onnx", traffic_from=url)
    mix = [(each.rows, each.dims["seq"], each.share) for each in found.job.spec.inputs.traffic]
    assert (mix[0], mix[-1][:2], found.signature.dims["seq"].max) == ((1, 8, 0.25), (2, 309), 309)
    with pytest.raises(enginetune.EnginetuneError, match=r"traffic_from.*Give the HTTP address"):
        enginetune.validate(folder / "model.onnx", traffic_from=url)


def test_a_server_that_is_leaving_still_answers_and_ends_its_connections(tmp_path):
    with serving(write(tmp_path, "first"), "--shutdown-delay=3s") as server:

        def ask():
            return server.web.post("/v2/models/model/infer", json=as_json(LIVE)).raise_for_status()

        assert "Connection" not in ask().headers
        server.process.terminate()
        eventually(lambda: ask().headers.get("Connection") == "close")
        assert server.process.wait(60) == 0
