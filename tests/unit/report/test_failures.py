import socket
import time

import pytest

from enginetune.api.errors import LimitsNotMetError
from enginetune.store.objects import Store
from enginetune.tuning import reporting
from enginetune.tuning.run import Run
from tests.builders import job
from tests.s3 import KEYS
from tests.unit.report.stories import GPU, engine, text_of, trials

REPORT = "reports/default/test/targets/gpu.html"


@pytest.fixture
def run(tmp_path):
    return Run(job("model.onnx"), Store(str(tmp_path)), tmp_path)


def fail(run, error):
    def work():
        with reporting.failure_reported(run, "gpu"):
            raise error

    with pytest.raises(type(error)) as raised:
        work()
    assert raised.value is error


@pytest.mark.parametrize(("error", "words"), [(LimitsNotMetError("Slow."), "Slow."), (KeyError(1), "InternalError")])
def test_a_failure_leaves_a_report_until_the_target_succeeds(run, error, words):
    fail(run, error)
    assert words in text_of(run.store.get(REPORT).decode(), "verdict")
    with reporting.failure_reported(run, "gpu"):
        pass
    assert run.store.get(REPORT) is None


def test_the_report_of_a_failure_shows_the_device_and_the_trials_so_far(run):
    reporting.report_failure(run, "gpu", LimitsNotMetError("Slow."), GPU, tried := trials(run.job.spec))
    page = run.store.get(REPORT).decode()
    assert GPU.name in page
    assert all(f"{name}={value}" in page for trial in tried for name, value in trial.candidate.options.items())


def test_an_interruption_is_no_failure(run):
    fail(run, KeyboardInterrupt())
    assert run.store.get(REPORT) is None


def test_a_store_that_refuses_the_report_does_not_hide_the_error(run):
    run.store.put("reports", b"a file in the folder's place")
    fail(run, LimitsNotMetError("Slow."))


def test_a_silent_store_does_not_hold_the_error_up(tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "_STORE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        for name, value in (KEYS | {"AWS_ENDPOINT": endpoint, "AWS_REGION": "us-east-1"}).items():
            monkeypatch.setenv(name, value)
        started = time.monotonic()
        fail(Run(job("model.onnx"), Store("s3://tests"), tmp_path), LimitsNotMetError("Slow."))
        assert time.monotonic() - started < 50  # One request alone would wait for 60 s.


def test_a_fault_in_the_page_does_not_cost_the_engine(run, monkeypatch):
    monkeypatch.setattr(reporting, "render", lambda _: 1 / 0)
    page = reporting.engine_report(run, engine("<b>"), [])
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
