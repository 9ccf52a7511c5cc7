"""The back-end contract for ONNX Runtime on the CPU."""

from contextlib import suppress

import pytest

import enginetune
from enginetune.api.spec import DeviceKind
from enginetune.backends.registry import backend
from enginetune.device import host
from enginetune.device.discover import describe
from enginetune.runtime.inspector import Inspector
from tests.backend_contract import BackendContract
from tests.engines import assert_original_outputs, write_engine


class TestDefaults(BackendContract):
    pass


class TestPinned(BackendContract):
    options = {"pin_dimensions": "1", "intra_op_num_threads": "1", "graph_optimization_level": "basic"}


@pytest.mark.parametrize(("here", "entry"), [(["x86_64", "avx2"], "1"), (["x86_64", "avx512_vnni"], None)])
def test_int8_that_was_tuned_with_vnni_gets_exact_sums_on_a_cpu_without(tmp_path, monkeypatch, here, entry):
    monkeypatch.setattr(host, "cpu_flags", lambda: ["x86_64", "avx2", "avx512_vnni"])
    flags = backend("onnxruntime").cpu_flags(describe(DeviceKind.CPU))
    folder = write_engine(tmp_path / "engine", precision="int8", cpu_flags=flags)
    monkeypatch.setattr(host, "cpu_flags", lambda: here)
    with enginetune.load(folder, any_version=True) as engine:
        assert_original_outputs(engine)
        settings, found = Inspector(engine).session._session.get_session_options(), None
        with suppress(RuntimeError):
            found = settings.get_session_config_entry("session.x64quantprecision")
    assert found == entry
