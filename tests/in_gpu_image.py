"""Checks the tuner-gpu image from inside. `make test-gpu-image` runs it with the version, and TENSORRT's value."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import enginetune
from enginetune.api.spec import DeviceKind, TuningJobSpec
from enginetune.backends.context import TuningContext
from enginetune.backends.inductor import library
from enginetune.backends.options.candidate import Candidate
from enginetune.device.discover import describe
from enginetune.model.prepare import prepare_model
from enginetune.tuning.measure.builder import Builder


def check_confinement():
    assert os.getuid() == 65532
    assert os.statvfs("/").f_flag & os.ST_RDONLY


def check_packages(version, with_tensorrt):
    installed = {re.sub(r"[-_]", "-", each.name.lower()): each.version for each in metadata.distributions()}
    pinned = dict(re.findall(r"^([\w-]+)==(\S+)", Path("/constraints.txt").read_text().replace("_", "-"), re.MULTILINE))
    of_nvidia = {name: number for name, number in installed.items() if re.match("nvidia-|cuda-|tensorrt", name)}
    assert "nvidia-cudnn-cu13" in of_nvidia
    assert of_nvidia == {name: pinned.get(name) for name in of_nvidia}
    assert ("tensorrt-cu13-libs" in installed) == with_tensorrt
    assert installed["enginetune"] == enginetune.__version__ == version
    assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    assert torch.version.cuda.startswith("13.")
    library.toolchain(DeviceKind.CUDA)  # Raises an error without the compiler or CUDA's headers.


def check_inductor():
    folder = Path.cwd()
    subprocess.run([sys.executable, "/example/write_model.py", model := folder / "toy.onnx"], check=True)
    spec = TuningJobSpec(model={"uri": str(model)})
    (folder / "prepared").mkdir()
    builder = Builder(TuningContext(prepare_model(spec, folder / "prepared"), spec, describe(DeviceKind.CPU), folder))
    build = builder.build(Candidate(backend="inductor", precision="fp32", batch_size=4))
    inputs = {"features": np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)}
    (expected,) = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, inputs)
    with builder.open(build) as engine:
        np.testing.assert_allclose(engine.run(inputs)["scores"], expected, atol=1e-4)
    print("Inductor compiled an engine, which gave the original's answers.")


if __name__ == "__main__":
    check_confinement()
    check_packages(sys.argv[1], sys.argv[2] == "yes")
    check_inductor()
