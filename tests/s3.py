"""Runs SeaweedFS, the chart's own store, on loopback."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from obstore.store import S3Store

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
TOOLS = Path(os.environ.get("K8S_TOOLS", CACHE / "enginetune-e2e/tools"))
KEYS = {"AWS_ACCESS_KEY_ID": "test-key-id", "AWS_SECRET_ACCESS_KEY": "test-secret-key"}
BUCKET = "tests"


@dataclass(frozen=True)
class S3:
    uri: str
    env: dict
    ports: dict


def program(name, package):
    """A program from PATH or from the end-to-end tools. Without it a test is skipped, but in CI it fails."""
    if found := shutil.which(name, path=f"{os.environ['PATH']}:{TOOLS / 'bin'}"):
        return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}: install {package}")
    return None


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def running_s3(folder, volume_mib=256):
    names = [f"{server}.port{kind}" for server in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [program("weed", "seaweedfs from conda-forge"), "-logtostderr", "server", f"-dir={folder}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.iam=false", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-master.electionTimeout=1s", f"-master.volumeSizeLimitMB={volume_mib}"]
    command += ["-volume.max=32", *(f"-{name}={port}" for name, port in ports.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    env = os.environ | KEYS | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with (
        folder.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=folder) as process,
    ):
        try:
            _wait_for_bucket(process, endpoint)
            yield S3(f"s3://{BUCKET}", KEYS | {"AWS_ENDPOINT": endpoint, "AWS_REGION": "us-east-1"}, ports)
        finally:
            process.kill()


def _wait_for_bucket(process, endpoint):
    deadline = time.monotonic() + 120
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    keys = {name.lower(): value for name, value in KEYS.items()}
    client = S3Store(BUCKET, config=keys, endpoint=endpoint, region="us-east-1", client_options={"allow_http": True})
    while True:
        try:
            opener.open(f"{endpoint}/status", timeout=5).close()
            client.put("ready", b"yes")  # SeaweedFS makes a bucket on its first write.
            client.delete("ready")
            return
        except Exception:
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def upload_folder(store, folder, prefix):
    for path in folder.rglob("*"):
        if path.is_file():
            store.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path)
