"""Runs a real Triton server on loopback. It is that of the wheel nvidia-pytriton, whose only back end is Python's."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

import enginetune
from tests.builders import eventually
from tests.engines import installed_apart
from tests.s3 import free_ports
from tests.serving import Server


@contextmanager
def running_triton(repository, *flags):
    wheel = installed_apart("nvidia-pytriton", "0.7.0")
    home = wheel / "pytriton/tritonserver"
    libraries = [sysconfig.get_config_var("LIBDIR"), wheel / "nvidia_pytriton.libs", home / "lib"]
    ports = dict(zip(("http", "grpc"), free_ports(2), strict=True))
    addresses = {protocol: f"127.0.0.1:{port}" for protocol, port in ports.items()}
    with tempfile.TemporaryDirectory() as scratch:
        backends, log = Path(scratch, "backends"), Path(scratch, "log")
        variables = {
            "PATH": os.pathsep.join([str(_python_with_our_packages(Path(scratch, "venv"))), os.environ["PATH"]]),
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        }
        shutil.copytree(home / "backends", backends)
        stubs = home / "python_backend_stubs" / sysconfig.get_python_version()
        shutil.copy(stubs / "triton_python_backend_stub", backends / "python")
        command = [home / "bin/tritonserver", f"--model-repository={repository}", f"--backend-directory={backends}"]
        command += ["--allow-metrics=false", "--log-info=false", "--exit-timeout-secs=5", *flags]
        for protocol, port in ports.items():
            command += [f"--{protocol}-address=127.0.0.1", f"--{protocol}-port={port}"]
        with (
            log.open("w") as output,
            subprocess.Popen(
                command, env=os.environ | variables, stdout=output, stderr=output, process_group=0
            ) as process,
            httpx.Client(base_url=f"http://{addresses['http']}", trust_env=False, timeout=300) as web,
        ):
            try:
                eventually(lambda: _is_ready(process, web), 300)
                yield Server(process, "model", addresses, log, web)
            finally:
                process.terminate()  # Unlike a kill, this ends its Python processes and frees their shared memory.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(30)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                print(log.read_text(), file=sys.stderr)  # For the report of a failed test.


def load(server, model):
    """Load a model into a server that has --model-control-mode=explicit. Returns why it was refused, if it was."""
    answer = server.web.post(f"/v2/repository/models/{model}/load")
    return None if answer.is_success else answer.json()["error"]


def _python_with_our_packages(folder):
    """Triton ignores PYTHONPATH, and takes the environment of the first python3 on PATH."""
    venv.create(folder, symlinks=True)
    paths = [str(Path(enginetune.__file__).parents[1]), sysconfig.get_path("purelib")]
    Path(sysconfig.get_path("purelib", "venv", {"base": folder}), "ours.pth").write_text("\n".join(paths))
    return folder / "bin"


def _is_ready(process, web):
    assert process.poll() is None, "Triton did not start"
    try:
        return web.get("/v2/health/ready").is_success
    except httpx.TransportError:
        return False
