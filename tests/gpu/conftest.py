import pytest

from enginetune.api.errors import EnginetuneError
from enginetune.api.spec import BackendName, DeviceKind
from enginetune.backends.registry import backend
from enginetune.device.discover import describe


@pytest.fixture(autouse=True, scope="session")
def gpu():
    try:
        device = describe(DeviceKind.CUDA)
        backend(BackendName.ONNXRUNTIME).version(device)
    except EnginetuneError as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}")
    return device


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch
