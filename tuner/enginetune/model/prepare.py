"""Prepares a model in a process of its own.

A malformed model can crash ONNX or its runtime, or take all memory. That must end in a message, not end the caller.
"""

import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from enginetune.api import errors
from enginetune.api.errors import tuner_installed
from enginetune.api.messages import spec_field
from enginetune.api.spec import TuningJobSpec
from enginetune.child import Child, ChildFailure, FailureKind, notify, remove_if_orphaned
from enginetune.model.loading.recognize import is_exported_program, refuse_other_kinds
from enginetune.model.prepared import PreparedModel

_QUIET = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
# PyTorch's threads would spin while they wait, which makes it many times slower on a busy machine.
_PATIENT = {"OMP_WAIT_POLICY": "PASSIVE"}
_QUIET_SECONDS, _REPEAT_SECONDS = 3.0, 15.0
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGBUS, signal.SIGILL)


class _Progress:
    """Reports each step of a preparation that has become long, and again while one step lasts."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report, self._started = report, time.monotonic()
        self._step, self._due = "starting", _QUIET_SECONDS

    def begin(self, step: str) -> None:
        self._step, self._due = step, _QUIET_SECONDS

    def tick(self) -> None:
        if (seconds := time.monotonic() - self._started) >= self._due:
            self._due = seconds + _REPEAT_SECONDS
            self._report(f"Preparing the model, {seconds:.0f} s so far: {self._step}")


def prepare_model(
    spec: TuningJobSpec, folder: Path, report: Callable[[str], None] = lambda _: None, pipeline_of: Path | None = None
) -> PreparedModel:
    """Fills the empty `folder`, and tells `report` how far it is. The same spec and files give the same bytes.

    `pipeline_of` is the folder of an engine whose pipeline the model gets, in place of its own.
    """
    # The commonest mistake need not wait for a process to start. The child explains any that this passes over.
    with suppress(OSError):
        path = Path(spec.model.uri)
        if path.is_file() and not (is_exported_program(path) or path.with_name("config.json").exists()):
            refuse_other_kinds(path, str(path))
    progress = _Progress(report)
    with (
        tempfile.TemporaryDirectory(prefix="enginetune-prepare-") as scratch,
        closing(Child(_QUIET | _PATIENT)) as child,
    ):
        try:
            request = partial(_examine, spec, folder, Path(scratch), pipeline_of)
            return child.call(request, on_event=progress.begin, watch=progress.tick)
        except ChildFailure as failure:
            raise _explained(failure) from None


def _examine(spec: TuningJobSpec, folder: Path, scratch: Path, pipeline_of: Path | None) -> PreparedModel:
    remove_if_orphaned(scratch)
    with tuner_installed():
        from enginetune.model.examine import examine_model
    return examine_model(spec, folder, scratch, notify, pipeline_of)


def _explained(failure: ChildFailure) -> errors.EnginetuneError:
    if failure.kind is FailureKind.DISK:
        return errors.DiskFullError("The disk filled up while the model was prepared. Free some space and run again.")
    if failure.signal is signal.SIGKILL:
        return errors.EnginetuneError(
            "Preparing the model was killed, most likely for lack of memory. Allow three times the size of "
            "its weights plus 1 GiB, or lower " + spec_field("inputs.dims") + "."
        )
    if failure.out_of_memory:
        return errors.InvalidSpecError(
            "Memory ran out while the model was prepared. Lower " + spec_field("inputs.dims") + ", or allow more."
        )
    if failure.signal in _CRASHES:
        return errors.InvalidModelError(
            f"The model crashed ONNX or its runtime ({failure.signal.name}). Check it with "
            "onnx.checker.check_model, and check "
            + spec_field("inputs.values")
            + " and the samples, such as for a divisor of zero."
        )
    if failure.kind is FailureKind.CRASH:
        return errors.EnginetuneError(f"Preparing the model {failure}. Run it again.")
    return errors.EnginetuneError(
        f"Cannot prepare the model: {failure}. If the model passes onnx.checker.check_model, please report this."
    )
