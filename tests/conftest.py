"""Fixtures that several test folders share."""

import os

import pytest
from hypothesis import settings

from tests.s3 import running_s3

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Optimizing the code that calls the kernels, and trying out each instruction set, is most of a tiny model's build.
os.environ.setdefault("AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "O0")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A real S3 server on loopback: `uri` is an empty bucket, and `env` the variables that reach it."""
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def shared_programs(tmp_path, tmp_path_factory, monkeypatch):
    """Gives a test that works in `tmp_path` the compiled programs of all others, as a store would."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root
    (root / "shared").mkdir(exist_ok=True)
    (tmp_path / "shared").symlink_to(root / "shared")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(root / "inductor"))
