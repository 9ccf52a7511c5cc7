"""Runs the doctor's checks, side by side."""

import tempfile
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from enginetune.api.errors import BadInputError, EnginetuneError
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import BackendName, DeviceKind, TuningJobSpec
from enginetune.backends.context import TuningContext
from enginetune.backends.registry import backend, backend_names
from enginetune.device.discover import describe
from enginetune.device.host import memory_limit
from enginetune.model.prepare import prepare_model
from enginetune.store.objects import Store
from enginetune.tuning.doctor.backends import BackendCheck
from enginetune.tuning.doctor.findings import Diagnosis, Finding, Status
from enginetune.tuning.doctor.gpu import check_gpu
from enginetune.tuning.measure.failures import describe_failure
from enginetune.tuning.report.data import installed_versions

_STORE_RETRY_SECONDS = 3
_BYTES_FOR_A_BACKEND = 3 * 2**30  # Room for a runtime, CUDA's libraries and a compiler.
_SCRATCH_FIX = "Set TMPDIR to a writable folder with room. In a pod, mount an emptyDir at /tmp."
# A convolution and a MatMul, so that the model needs both cuDNN and cuBLAS.
_TINY_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[batch, 8, 4, 4] images) => (float[batch, 16] scores) {
    convolved = Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (images, filters)
    rectified = Relu(convolved)
    features = Flatten(rectified)
    scores = MatMul(features, projection)
}
"""
_TINY_WEIGHTS = {"filters": (8, 8, 3, 3), "projection": (128, 16)}


def diagnose(
    kind: DeviceKind | None,
    store: str | None,
    names: list[str] | None,
    seconds: float,
    show: Callable[[Finding], None] = lambda _: None,
) -> Diagnosis:
    """Checks the GPU if there is one, the store, and the named back ends or all. `show` gets each finding in turn."""
    if unknown := [name for name in names or () if name.lower() not in backend_names()]:
        raise BadInputError(f"--backend: no back end is named {unknown[0]}. Give one of {', '.join(backend_names())}.")
    chosen = [BackendName(name) for name in dict.fromkeys(names)] if names else backend_names()
    findings: list[Finding] = []

    def note(finding: Finding) -> None:
        findings.append(finding)
        show(finding)

    device = describe(DeviceKind.CPU)
    if kind is not DeviceKind.CPU:
        gpu = check_gpu(required=kind is DeviceKind.CUDA, seconds=seconds)
        device = gpu.device or device
        for finding in gpu.findings:
            note(finding)
    note(_check_store(store))
    try:
        with tempfile.TemporaryDirectory(prefix="enginetune-doctor-", ignore_cleanup_errors=True) as scratch:
            context = _tiny_context(Path(scratch), device)
            # Its threads, unlike an executor's, do not hold up Ctrl-C. The children end with this process.
            with ThreadPool(min(len(chosen), max(1, memory_limit() // _BYTES_FOR_A_BACKEND))) as pool:
                for finding in pool.imap(lambda name: _check_backend(name, context, seconds), chosen):
                    note(finding)
    except (OSError, EnginetuneError) as error:
        fix = f" {_SCRATCH_FIX}" if isinstance(error, OSError) else ""
        note(Finding(check="tuning", status=Status.FAILED, message=f"{str(error).rstrip('.')}.{fix}"))
    else:
        note(_conclusion(device, findings))
    return Diagnosis(device=device, versions=installed_versions(), findings=findings)


def _check_store(uri: str | None) -> Finding:
    if not uri:
        return Finding(check="store", status=Status.SKIPPED, message="Name one with --store to check it.")
    try:
        store = Store(uri, retry_timeout=_STORE_RETRY_SECONDS)
        store.check()
        store.listing("checks")
    except EnginetuneError as error:
        return Finding(check="store", status=Status.FAILED, message=str(error))
    message = f"{store.uri} writes, reads, lists and deletes, and honours create-if-absent."
    return Finding(check="store", status=Status.PASSED, message=message)


def _tiny_context(folder: Path, device: DeviceInfo) -> TuningContext:
    model, random = onnx.parser.parse_model(_TINY_MODEL), np.random.default_rng(0)
    for name, shape in _TINY_WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.1, shape).astype("f4"), name))
    onnx.save(model, path := folder / "tiny.onnx")
    spec = TuningJobSpec.model_validate({"model": {"uri": str(path)}})
    (folder / "prepared").mkdir()
    return TuningContext(prepare_model(spec, folder / "prepared"), spec, device, folder)


def _check_backend(name: BackendName, context: TuningContext, seconds: float) -> Finding:
    """Checks a back end on the GPU if it can use one, and otherwise on the CPU."""
    try:
        runtime = backend(name)
    except Exception as error:  # A plug-in's import can raise anything.
        message = f"It does not import: {describe_failure(error)}. Reinstall or remove the package that brings it."
        return Finding(check=name, status=Status.FAILED, message=message)
    device = context.device if context.device.kind in runtime.devices else describe(DeviceKind.CPU)
    if device.kind not in runtime.devices:
        return Finding(check=name, status=Status.SKIPPED, message=f"{runtime.title} runs only on an NVIDIA GPU.")
    own = TuningContext(context.model, context.spec, device, context.folder / f"backend-{name}")
    return BackendCheck(runtime, own, seconds).run()


def _conclusion(device: DeviceInfo, findings: list[Finding]) -> Finding:
    working = [f.check for f in findings if f.status is Status.PASSED and f.details.get("device") == device.kind]
    if not working:
        message = (
            f"No back end that was checked works on {device.name}. Mend one of those above, or use another device."
        )
        return Finding(check="tuning", status=Status.FAILED, message=message)
    return Finding(check="tuning", status=Status.PASSED, message=f"{device.name} can run {', '.join(working)}.")
