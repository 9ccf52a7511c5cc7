"""Jobs on a GPU that ONNX Runtime has no code for. The GPU and TensorRT are stand-ins."""

import json
from unittest import mock

import onnxruntime
import pytest

from enginetune import load
from enginetune.api.errors import UnsupportedGpuError
from enginetune.api.protocol import FINAL_EXIT_STATUSES
from enginetune.backends.onnxruntime import backend as onnxruntime_backend
from enginetune.tuning.local import open_run
from enginetune.tuning.prepare import prepare
from enginetune.tuning.search.trial import Observer
from enginetune.tuning.target import tune_target
from tests.builders import job
from tests.doubles.switch import pretend_gpu, stand_in_tensorrt
from tests.engines import enginetune
from tests.fat_binaries import library_with
from tests.models import write_model


@pytest.fixture
def model(tmp_path, monkeypatch):
    """With the architectures of onnxruntime-gpu 1.32."""
    library = library_with(tmp_path, ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_120a"])
    monkeypatch.setattr(onnxruntime_backend, "_CUDA_PROVIDER", library)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    return write_model("control_cnn", tmp_path)


def test_a_worker_whose_gpu_nothing_supports_fails_for_good_with_each_reason(model, tmp_path):
    asked = job(model, targets=[{"name": "gpu"}], search={"backends": ["onnxruntime", "tensorrt"]})
    with stand_in_tensorrt() as patch, open_run(asked, tmp_path / "out") as run:
        prepare(run)
        pretend_gpu(patch, name="Tesla V100", capability=(7, 0))
        reasons = r"supports Tesla V100\. ONNX Runtime \S+ has no code .* only for sm_75, .* TensorRT \S+ does not"
        with pytest.raises(UnsupportedGpuError, match=reasons) as failure:
            tune_target(run, asked.spec.targets[0], observer=Observer())
    assert failure.value.exit_status in FINAL_EXIT_STATUSES


def test_another_back_end_goes_on_and_the_result_names_its_baseline(model, tmp_path):
    flags = ["--trials=1", "--time=10s", "--backend=onnxruntime,tensorrt", "--store", tmp_path / "out"]
    with stand_in_tensorrt() as patch:
        pretend_gpu(patch, name="NVIDIA B200", capability=(10, 0), mps=True)
        answer = enginetune("tune", model, *flags)
        assert answer.status == 0, answer.err
        (folder,) = (tmp_path / "out").glob("engines/*/*")
        pretend_gpu(patch, name="NVIDIA GB200", capability=(10, 0))
        with mock.patch("enginetune.runtime.loading.logger") as logger:
            load(folder).close()

    assert "built on NVIDIA B200, and TensorRT does not support its plan on NVIDIA GB200" in str(
        logger.warning.call_args
    )
    record = json.loads((folder / "engine.json").read_text())
    assert (record["backend"], record["baselineBackend"]) == ("tensorrt", "tensorrt")
    assert record["speedup"]
    assert "onnxruntime" not in (folder / "trials.jsonl").read_text()
    assert "TensorRT's defaults" in answer.out
    assert "The baseline is the untuned model on TensorRT. ONNX Runtime" in answer.out
    assert "The GPU is shared through MPS" in answer.out
    page = (folder / "report.html").read_text().replace("&#39;", "'")
    assert "TensorRT's defaults" in page
    assert "ONNX Runtime's defaults" not in page
