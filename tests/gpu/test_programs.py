"""Engines of several programs on a GPU, where the parts share a stream and keep their CUDA graphs."""

import pytest

from enginetune.api.spec import DeviceKind
from tests.gpu.test_inductor import CAPTURED
from tests.integration import test_programs

pytestmark = pytest.mark.usefixtures("shared_programs")


class TestPrograms(test_programs.TestPrograms):
    device, precision, tolerance, options = DeviceKind.CUDA, "fp16", 0.01, CAPTURED
