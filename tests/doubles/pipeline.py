"""Runs whole TensorRT jobs on the stand-ins. Those exist in this process only, so the child's work is done here too."""

import warnings
from contextlib import contextmanager, nullcontext

import pytest

from enginetune.child import ChildFailure
from enginetune.tuning import target
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.failures import describe_failure, kind_of
from tests.doubles.switch import stand_in_tensorrt


class InProcess(nullcontext):
    def __init__(self, context):
        super().__init__(self)
        self._evaluator, self.device = Evaluator(context), context.device

    def start(self): ...

    def stop(self): ...

    def renew(self, **_): ...

    def variables(self, **_):
        return nullcontext()

    def ask(self, request, answer, timeout):
        try:
            return getattr(self._evaluator, request.kind)(request)
        except Exception as error:
            raise ChildFailure(describe_failure(error), kind=kind_of(error, self.device.kind)) from error


@contextmanager
def stand_in_pipeline():
    """Gives the stand-in for TensorRT."""
    with pytest.MonkeyPatch.context() as patch, stand_in_tensorrt(on_host=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Specified provider")  # The baseline finds no GPU.
        patch.setattr(target, "Supervisor", InProcess)
        import tensorrt

        yield tensorrt
