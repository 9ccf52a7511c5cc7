import os
import subprocess
import sys
import time
from contextlib import suppress

import httpx

from enginetune.api.protocol import REQUEST_VARIABLE, Request
from tests.builders import quick_job
from tests.prometheus import samples
from tests.s3 import KEYS, free_ports


def test_a_worker_that_waits_for_its_store_counts_the_errors(tmp_path):
    port, closed = free_ports(2)
    request = Request(job=quick_job("model.onnx"), uid="uid", store="s3://tests", target="cpu")
    store = KEYS | {"AWS_ENDPOINT": f"http://127.0.0.1:{closed}", "AWS_REGION": "us-east-1"}
    command = [sys.executable, "-m", "enginetune", "pod", "tune", "--address=127.0.0.1", f"--port={port}"]
    command += [f"--scratch={tmp_path}", f"--report={tmp_path / 'report'}"]
    errors, deadline = 0, time.monotonic() + 120
    with subprocess.Popen(command, env=os.environ | store | {REQUEST_VARIABLE: request.to_variable()}) as process:
        try:
            while not errors and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.3)
                with suppress(httpx.TransportError):
                    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
                    [errors] = samples(text, "enginetune_worker_store_errors_total", tuning_job="test", target="cpu")
        finally:
            process.kill()
    assert errors > 0
