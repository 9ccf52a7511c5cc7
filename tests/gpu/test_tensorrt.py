"""TensorRT's execution code on a GPU: with the installed TensorRT, and with a stand-in for its execution context.

`pytest tests/gpu/test_tensorrt.py -k installed` runs the first kind alone.
"""

from contextlib import nullcontext

import pytest

import enginetune
from enginetune.api.errors import BackendUnavailableError
from enginetune.api.spec import DeviceKind
from tests.backend_contract import images
from tests.builders import assert_close, job, original
from tests.doubles.switch import stand_in_tensorrt
from tests.models import write_model
from tests.refit_contract import RefitContract
from tests.tensorrt_contract import TENSORRT, PartsContract, SessionContract, TensorRtContract


@pytest.fixture(autouse=True, scope="module", params=["installed", "stand_in"])
def library(request, gpu):
    with stand_in_tensorrt() if request.param == "stand_in" else nullcontext():
        try:
            TENSORRT.version(gpu)
        except BackendUnavailableError as error:
            if request.param == "stand_in":
                raise
            pytest.skip(str(error))
        yield


class TestDefaults(TensorRtContract):
    pass


class TestCaptured(TensorRtContract):
    options = {"builder_optimization_level": "5", "enable_cuda_graph": "1"}


class TestTwoStreams(TensorRtContract):
    options = {"pin_dimensions": "1", "enable_cuda_graph": "1", "batch_streams": "2"}


class TestParts(PartsContract):
    pass


class TestSessions(SessionContract):
    @pytest.fixture(params=["fp32", "fp16"])
    def precision(self, request):
        return request.param


class TestRefit(RefitContract):
    backend = "tensorrt"
    device = DeviceKind.CUDA
    options = {"enable_cuda_graph": "1"}


class TestRefitThroughCasts(TestRefit):
    precision = "fp16"


def test_a_job_tries_tensorrt_and_publishes_a_correct_engine(tmp_path):
    model = write_model("control_cnn", tmp_path)
    search = {"backends": ["tensorrt"], "precisions": ["fp32"]}
    tuning = job(model, search=search, budget={"trials": 3, "time": "1m"})
    target = enginetune.tune(tuning, output=tmp_path / "out").targets[0]
    assert target.trials.completed == 3
    with enginetune.load(target.best.uri) as engine:
        assert_close(engine.run(images(5)), original(model, images(5)), tolerance=0.01)
