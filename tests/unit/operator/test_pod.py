"""`enginetune pod`, as a process."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx

from enginetune.api.protocol import FINAL_EXIT_STATUSES, REQUEST_VARIABLE, Progress, Report, Request
from enginetune.api.validation import parse_job
from tests.unit.operator.builders import tuning_job


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def pod(folder, model=None, port=0, setup=""):
    request = Request(
        job=parse_job(tuning_job(model={"uri": model or "unused"})), uid="uid", store=str(folder / "store")
    )
    command = [sys.executable, "-c", f"{setup}\nfrom enginetune.cli import main; main()", "pod", "prepare"]
    command += [f"--port={port}", "--address=127.0.0.1", f"--scratch={folder}", f"--report={folder / 'report'}"]
    env = os.environ | ({REQUEST_VARIABLE: request.to_variable()} if model else {})
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def problem(folder):
    return Report.decode((folder / "report").read_text()).problem


def test_without_a_request_it_points_to_the_right_command(tmp_path):
    with pod(tmp_path) as process:
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 2
    assert "enginetune tune" in problem(tmp_path).message


def test_an_image_that_lacks_an_extra_is_not_tried_again(tmp_path):
    setup = """
from enginetune.api.errors import installed
from enginetune.cli import pod

def prepare_model(*_):
    with installed("This", "enginetune[export]"):
        import a_package_that_the_image_lacks

pod.prepare_model = prepare_model
"""
    with pod(tmp_path, "model.pt2", setup=setup) as process:
        assert "Traceback" not in process.stderr.read()
        assert process.wait() in FINAL_EXIT_STATUSES
    assert problem(tmp_path).reason == "MissingDependency"


def test_it_answers_while_it_works_and_stops_when_told(tmp_path):
    def answer():
        for _ in range(600):
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/progress", trust_env=False)
            time.sleep(0.1)
        raise AssertionError("it never answered")

    port = free_port()
    # A server that accepts the download and then says nothing.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}/model.onnx?signature=hunter2"
        with pod(tmp_path, uri, port) as process:
            assert Progress.model_validate_json(answer().text) == Progress()
            silent.settimeout(120)
            with silent.accept()[0]:
                process.send_signal(signal.SIGTERM)
                assert "hunter2" not in process.stderr.read()
                assert process.wait() == 143
    assert problem(tmp_path).reason == "Interrupted"
