"""The code that runs a plan, with stand-ins for TensorRT and for the GPU. tests/gpu has the real ones."""

import pytest

from tests.doubles.switch import stand_in_tensorrt
from tests.tensorrt_contract import SessionContract, TensorRtContract


@pytest.fixture(autouse=True, scope="module")
def library():
    with stand_in_tensorrt(on_host=True):
        yield


class TestDefaults(TensorRtContract):
    pass


class TestCapturedOnTwoStreams(TensorRtContract):
    options = {"pin_dimensions": "1", "enable_cuda_graph": "1", "batch_streams": "2"}


class TestSessions(SessionContract):
    pass
