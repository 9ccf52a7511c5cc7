"""Builders for test objects, so that a test shows only what differs."""

import atexit
import functools
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

from enginetune.api.figures import Latency, OutputAccuracy
from enginetune.api.spec import DeviceKind, TuningJob, TuningJobSpec
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.device.discover import describe
from enginetune.model.examine import examine_model
from enginetune.model.prepare import prepare_model
from enginetune.tuning.measure.accuracy import AccuracyReport
from enginetune.tuning.measure.messages import Evaluation
from enginetune.tuning.measure.timing import Timing
from tests.models import write_model
from tests.preparing import Preparer

# What the hard models need to be told.
INPUTS = {
    "token_ids": {"dims": {"seq": {"min": 2, "opt": 16, "max": 64}}},
    "multi_dynamic_axes": {"dims": {axis: {"min": 8, "opt": 16, "max": 32} for axis in ("height", "width")}},
    "scalar_inputs": {"values": {"temperature": 0.7, "normalise": True, "k": 3}},
}


def spec(uri="model.onnx", **fields):
    return TuningJobSpec.model_validate({"model": {"uri": str(uri)}, **fields})


def job(uri, name="test", **fields):
    return TuningJob(metadata={"name": name}, spec=spec(uri, **fields))


def quick_job(uri, trials=3, **fields):
    """A job on the CPU that ends after a few trials."""
    return job(uri, **{"budget": {"trials": trials}, "targets": [{"name": "cpu", "device": "cpu"}]} | fields)


@functools.cache
def _prepared(name):
    folder = Path(tempfile.mkdtemp(prefix="enginetune-tests-"))
    atexit.register(shutil.rmtree, folder)
    path = write_model(name, folder)
    (folder / "prepared").mkdir()
    return path, prepare_model(spec(path, inputs=INPUTS.get(name, {})), folder / "prepared")


def tuning_context(name, folder, device=DeviceKind.CPU, **fields):
    """One of the hard models, prepared. `device` is a kind that is present, or the description of any."""
    path, model = _prepared(name)
    return TuningContext(
        model, spec(path, **fields), describe(device) if isinstance(device, DeviceKind) else device, folder
    )


def context_for(model, folder, device, **fields):
    """A graph of the test's own, prepared in this process."""
    prepare = Preparer(folder)
    job = prepare.spec(model, **fields)
    return TuningContext(examine_model(job, prepare.folder(), prepare.folder()), job, device, prepare.folder())


def candidate(precision="fp32", batch_size=1, concurrency=1, backend="onnxruntime", **options):
    return Candidate(
        backend=backend, precision=precision, batch_size=batch_size, concurrency=concurrency, options=options
    )


def timing(ms, rows=1, costs=()):
    return Timing(latency_ms=Latency(p50=ms, p99=1.1 * ms), throughput=1000 * rows / ms, calls=100, costs=costs)


def evaluation(ms, error=0.0, rows=1, precision="fp32", memory=1000):
    accuracy = AccuracyReport(outputs=[OutputAccuracy(name="y", relative_error=error)])
    return Evaluation(precision=precision, accuracy=accuracy, timing=timing(ms, rows), memory_bytes=memory)


def original(path, inputs):
    """The outputs of a model from ONNX Runtime alone."""
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def assert_close(got, expected, tolerance=1e-4):
    assert list(got) == list(expected)
    for name, array in expected.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape), name
        assert np.linalg.norm(got[name].astype(float) - array) <= tolerance * np.linalg.norm(array), name


def eventually(condition, seconds=60):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return value
