"""An engine in another container, as KServe has it for oci://: behind a link to /proc/PID/root that comes late."""

import hashlib
import json
import os
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

import enginetune
from enginetune.cli.serve import source_of
from tests.builders import original
from tests.catalogs import catalog
from tests.engines import write_engine
from tests.serving import TOKENS_MODEL, serving, tokens

MODELCAR = """mount -t tmpfs tmpfs "$1" && cp -r "$0"/. "$1" && echo mounted || exit
sleep "$3" && ln -s "/proc/$$/root$1" "$2" && sleep infinity"""


@contextmanager
def modelcar(folder, delay):
    """Gives the link. The engine's weights are in a file of their own, which ONNX Runtime looks for by itself."""
    engine, image, link = write_engine(folder / "engine"), folder / "models", folder / "link"
    onnx.save(
        onnx.load(TOKENS_MODEL),
        engine / "model.onnx",
        save_as_external_data=True,
        location="weights.bin",
        size_threshold=64,
    )
    record = json.loads((engine / "engine.json").read_text())
    for name in ("model.onnx", "weights.bin"):
        record["files"][name] = f"sha256:{hashlib.sha256((engine / name).read_bytes()).hexdigest()}"
    (engine / "engine.json").write_text(json.dumps(record))
    image.mkdir()  # Here it stays empty.
    command = ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--mount", "sh", "-c", MODELCAR]
    with subprocess.Popen(
        [*command, engine, image, link, str(delay)], stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        if not process.stdout.readline():
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the right to make a mount namespace")
        try:
            yield link
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(autouse=True)
def announced(store, monkeypatch):
    monkeypatch.setenv("MODEL_INIT_MODE", "async")


def test_it_is_served(tmp_path):
    with modelcar(tmp_path, delay=0) as link, serving(link) as server:
        answer = server.infer("http", tokens()).as_numpy("y")
    np.testing.assert_allclose(answer, original(TOKENS_MODEL, tokens())["y"], atol=1e-4)


def test_a_late_link_is_waited_for_and_can_be_loaded_and_pulled(tmp_path):
    with modelcar(tmp_path, delay=1) as link:
        assert not link.exists()
        assert source_of(str(link), enginetune.Catalog(), follow=False).current().startswith("sha256:")
        with enginetune.load(link) as engine:
            np.testing.assert_allclose(engine.run(tokens())["y"], original(TOKENS_MODEL, tokens())["y"], atol=1e-4)
        assert catalog("pull", link, "copy").status == 0
    assert (tmp_path / "copy/weights.bin").stat().st_size > 0
