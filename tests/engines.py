"""Stored engines made from the format-1 fixture, so that a test of the catalog needs no tuning."""

import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import filelock
import numpy as np
import onnxruntime
import pytest

from enginetune.api.catalog import Entry, PromotionState
from enginetune.api.engine import StoredEngine
from enginetune.api.spec import Promotion
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.rules.admission import Arrival, decide
from enginetune.cli import main
from enginetune.runtime.stored import catalog_spec
from enginetune.store.objects import Store, folder_digests
from tests.s3 import CACHE

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")
DELETED_OPTIONS = ("fuse_relu", "spare_wide_kernels", "absorb_biases")
"""Rewrites for ONNX Runtime that only stored work still names."""
H100 = {"kind": "cuda", "name": "NVIDIA H100 80GB HBM3", "computeCapability": "9.0"}
L4 = {"kind": "cuda", "name": "NVIDIA L4", "computeCapability": "8.9"}


def record(name="first", *, namespace="default", target="cpu", ms=1.0, **fields):
    """`ms` is its latency at every shape. Fields have their names in engine.json."""
    latency = {"p50": ms, "p99": 2 * ms}
    usual = {
        "name": name,
        "source": {"namespace": namespace, "job": "job", "target": target},
        "runtimeVersion": onnxruntime.__version__,
        "goal": "latency",
        "latencyMs": latency,
        "throughput": 1000 / ms,
        "shapeLatencyMs": dict.fromkeys(("min", "opt", "max"), latency),
        "comparison": None,
    }
    return StoredEngine.model_validate(json.loads((FORMAT_1 / "engine/engine.json").read_text()) | usual | fields)


def entry(name, *, revision=0, pinned=False, regressed=False, held=None, reuse_key=None, **fields):
    spec = catalog_spec(record(name, **fields), f"s3://bucket/{name}", "sha256:0")
    state = PromotionState(revision=revision, pinned=pinned, regressed=regressed, held=held)
    return Entry(name=name, created="2026-01-01T00:00:00Z", spec=spec, state=state, reuse_key=reuse_key)


def write_engine(folder, name="first", *, files=None, **fields):
    """`files` gives the content of files to add or replace."""
    shutil.copytree(FORMAT_1 / "engine", folder, ignore=shutil.ignore_patterns("engine.json"))
    for file, content in (files or {}).items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(content)
    (folder / "engine.json").write_text(record(name, **fields).replace(files=folder_digests(folder)).to_json())
    return folder


def publish(store, name, *, namespace="default", promote=True, **fields):
    """Adds an engine to the catalog of a folder, which decides on it by its recorded figures."""
    folder = write_engine(store / "engines" / namespace / name, name, namespace=namespace, **fields)
    admit(Store(str(store)), namespace, name, promote=promote)
    return folder


def admit(store, namespace, name, *, promote=True):
    catalog = StoreCatalog(store)
    catalog.announce(new := catalog.read(namespace).named(name))
    catalog.add(decide(catalog.read(namespace), Arrival(new, Promotion.AUTO if promote else Promotion.MANUAL)))


def assert_original_outputs(engine):
    call = json.loads((FORMAT_1 / "call.json").read_text())
    np.testing.assert_allclose(engine.run(call["inputs"])["y"], call["outputs"]["y"], atol=1e-4)


@dataclass(frozen=True)
class Answer:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def enginetune(*arguments):
    """The command line, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["enginetune", *map(str, arguments)]),
        mock.patch("signal.signal"),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as end,
    ):
        main()
    return Answer(end.value.code, out.getvalue(), err.getvalue())


def installed_apart(package, version, *, whole=False):
    """A folder with a release that cannot share the environment. Without it a test is skipped, but in CI it fails."""
    folder = CACHE / "enginetune-tests" / f"{package}-{version}-{sys.implementation.cache_tag}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            command = [
                sys.executable,
                "-m",
                "pip",
                "install",
                "--no-compile",
                "--upgrade",
                f"--target={folder}.partial",
            ]
            command += [] if whole else ["--no-deps"]
            environment = {name: value for name, value in os.environ.items() if name != "PIP_CONSTRAINT"}
            done = subprocess.run([*command, f"{package}=={version}"], capture_output=True, text=True, env=environment)
            if done.returncode:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(
                    f"cannot install {package}: {done.stderr[-300:]}"
                )
            Path(f"{folder}.partial").rename(folder)
    return folder
