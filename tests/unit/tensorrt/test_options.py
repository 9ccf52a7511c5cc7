"""What the TensorRT back end decides without TensorRT."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from enginetune.api.errors import BackendUnavailableError, InvalidSpecError
from enginetune.api.figures import DeviceInfo
from enginetune.backends.registry import backend
from enginetune.backends.tensorrt.sparsity import has_sparse_weights
from enginetune.tuning.search.space_builder import check_options
from tests.builders import spec
from tests.doubles.switch import unloaded_tensorrt
from tests.models import Net, tensor
from tests.tensorrt_releases import H100, RTX_GPU

TENSORRT = backend("tensorrt")
T4 = DeviceInfo(kind="cuda", name="Tesla T4", compute_capability="7.5")


def check(**options):
    check_options(spec(search={"options": {"tensorrt": options}}))


def test_a_job_may_name_these():
    check(
        workspace=["1Gi", "default"], max_aux_streams=[0, 7], build_route=["-a:b=1 -c_d=off"], version_compatible=[True]
    )
    with pytest.raises(InvalidSpecError, match="did you mean builder_optimization_level"):
        check(builder_optimisation_level=[5])


@pytest.mark.parametrize(
    ("option", "value", "advice"),
    [
        ("builder_optimization_level", 6, "one of 0, 1, 2, 3, 4, 5"),
        ("workspace", "lots", "a size, such as"),
        ("workspace", "99999999999Ti", "a size, such as"),
        ("max_aux_streams", -1, "a number from 0"),
        ("shape_input_headroom", 0, "a number from 1"),
        ("build_route", "slice_fusion off", "-knob=value"),
        ("hardware_compatibility_level", "ampere", "ampere_plus"),
    ],
)
def test_a_wrong_value_is_refused_with_advice(option, value, advice):
    with pytest.raises(InvalidSpecError, match=f"tensorrt.{option}: .*{advice}"):
        check(**{option: [value]})


def test_neither_the_registry_nor_a_cpu_imports_tensorrt():
    script = """
import sys
from enginetune.api.figures import DeviceInfo
from enginetune.tuning.search.space_builder import runtime_versions
print(list(runtime_versions(DeviceInfo(kind="cpu", name="any"))), [m for m in sys.modules if m.startswith("tensorrt")])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['onnxruntime', 'openvino'] []\n"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", r"TensorRT is not installed. Install enginetune\[gpu,tensorrt\]"),
        ("raise ImportError('libnvinfer.so.11: no such file')", r"installed but does not load \(libnvinfer.so.11"),
        ("__version__ = '10.3.0'; Builder = object", "TensorRT 10.3.0 is too old"),
    ],
)
def test_a_missing_broken_or_old_tensorrt_says_so(tmp_path, source, reason):
    (tmp_path / "tensorrt.py").write_text(source)
    with unloaded_tensorrt() as patch:
        patch.syspath_prepend(tmp_path)
        for other in ("tensorrt_bindings", "tensorrt_rtx", "tensorrt_rtx_bindings"):
            patch.setitem(sys.modules, other, None)
        with pytest.raises(BackendUnavailableError, match=reason):
            TENSORRT.version(H100)


@pytest.mark.parametrize(
    ("built", "compatible", "installed", "runs"),
    [
        ("11.4.0.106", "0", "11.4.0.106", True),
        ("11.4.0.106", "0", "11.4.1.2", False),
        ("10.16.1.11", "1", "11.4.0.106", True),
        ("11.10.0.1", "1", "11.4.0.106", False),
        ("10.16.1.11", "1", "rtx-1.7.1.116", False),
        ("rtx-1.6.1.120", "0", "rtx-1.7.1.116", False),
    ],
)
def test_a_plan_runs_on_its_own_release_or_if_compatible_a_later_one(built, compatible, installed, runs):
    engine = SimpleNamespace(runtime_version=built, options={"version_compatible": compatible})
    assert TENSORRT.runs(engine, installed) is runs


@pytest.mark.parametrize(("level", "gpus"), [("none", [H100]), ("ampere_plus", [H100, RTX_GPU])])
def test_hardware_compatibility_widens_the_gpus(level, gpus):
    engine = SimpleNamespace(device=H100, options={"hardware_compatibility_level": level})
    assert [gpu for gpu in (H100, RTX_GPU, T4) if not TENSORRT.why_not_on(engine, gpu)] == gpus
    assert ("8.0 and later" in TENSORRT.why_not_on(engine, T4)) is (level == "ampere_plus")


@pytest.mark.parametrize(
    ("version", "level", "name", "warns"),
    [
        ("11.4.0.106", "none", H100.name, False),
        ("11.4.0.106", "none", "NVIDIA H200", True),
        ("11.4.0.106", "same_compute_capability", "NVIDIA H200", False),
        ("rtx-1.7.1.116", "none", "NVIDIA H200", False),
    ],
)
def test_another_model_of_gpu_gets_a_warning_unless_the_plan_is_for_it(version, level, name, warns):
    engine = SimpleNamespace(device=H100, runtime_version=version, options={"hardware_compatibility_level": level})
    assert bool(TENSORRT.caveat(engine, H100.replace(name=name))) is warns


@pytest.mark.parametrize(
    ("operator", "attributes", "shape", "inputs_axis"),
    [("MatMul", {}, (8, 8), 0), ("Gemm", {"transB": 1}, (8, 8), 1), ("Conv", {}, (8, 8, 1, 1), 1)],
)
def test_only_weights_pruned_along_their_input_channels_are_sparse(tmp_path, operator, attributes, shape, inputs_axis):
    found = []
    for axis in (inputs_axis, 1 - inputs_axis):
        net = Net("sparse")
        net.op(operator, ["x", net.const("w", np.indices(shape)[axis] % 2)], "y", **attributes)
        onnx.save(net.build([tensor("x", shape)], [tensor("y", shape)]), tmp_path / "model.onnx")
        found.append(has_sparse_weights(tmp_path / "model.onnx"))
    assert found == [True, False]
