"""The code that runs a plan, with stand-ins for TensorRT and for the GPU. tests/gpu has the real ones."""

import importlib

import pytest

from enginetune.backends.onnxruntime import backend as onnxruntime
from tests.doubles.host_session import HostSession
from tests.doubles.switch import stand_in_tensorrt
from tests.tensorrt_contract import PartsContract, SessionContract, TensorRtContract


@pytest.fixture(autouse=True, scope="module")
def library():
    with stand_in_tensorrt(on_host=True):
        yield


@pytest.fixture(autouse=True)
def onnxruntime_on_host(monkeypatch):
    monkeypatch.setattr(onnxruntime, "CudaSession", HostSession)


class TestDefaults(TensorRtContract):
    pass


class TestCapturedOnTwoStreams(TensorRtContract):
    options = {"pin_dimensions": "1", "enable_cuda_graph": "1", "batch_streams": "2"}


class TestParts(PartsContract):
    pass


class TestSessions(SessionContract):
    pass


def test_tensorrts_warnings_are_logged_as_warnings(caplog):
    log = importlib.import_module("enginetune.backends.tensorrt.log")
    log.LOG.log(log.trt.ILogger.Severity.WARNING, "Using an engine plan file across different models of devices")
    assert [record.levelname for record in caplog.records if "different models" in record.message] == ["WARNING"]
