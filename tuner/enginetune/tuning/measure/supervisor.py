"""Keeps a child process while it is healthy, and replaces it after a crash, a hang or a CUDA error."""

import functools
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

import psutil

from enginetune.api.base import Record
from enginetune.api.errors import DiskFullError
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import TuningJobSpec
from enginetune.api.units import format_bytes
from enginetune.backends.context import TuningContext
from enginetune.child import Child, ChildFailure, FailureKind, notify
from enginetune.device.host import memory_limit
from enginetune.model.prepared import PreparedModel
from enginetune.tuning.measure import task_metrics
from enginetune.tuning.measure.failures import describe_failure, kind_of
from enginetune.tuning.measure.messages import EvaluatorRequest

if TYPE_CHECKING:
    from enginetune.tuning.measure.evaluator import Evaluator

R = TypeVar("R", bound=Record)

# Under cgroup v2 the kernel ends every process of a container that runs out of memory, so act before it does.
_MEMORY_SHARE = 0.92


class _Setup(Record):
    """The part of a TuningContext that a child needs to make its own."""

    model: Path
    spec: TuningJobSpec
    device: DeviceInfo
    folder: Path
    functions: dict[str, str]
    """The metrics that the parent was given as callables."""


class _Event(Record):
    """News from the child on the way to an answer. One field is set."""

    progress: str | None = None
    timing: bool | None = None
    """True when the child begins to time, and False when it ends. It wants the machine quiet in between."""
    step: str | None = None
    """The step that the child has begun, on which a crash is blamed. It is empty between steps."""


class Supervisor:
    """Runs requests in a child process, and watches its time and its memory."""

    def __init__(self, context: TuningContext) -> None:
        self._setup = _Setup(
            model=context.model.folder,
            spec=context.spec,
            device=context.device,
            folder=context.folder,
            functions=task_metrics.functions,
        )
        self._report = context.report
        self.device = context.device
        self._child: Child | None = None
        self._standby: Child | None = None
        self._variables = {"OPENBLAS_NUM_THREADS": "1"}
        self._memory = _MEMORY_SHARE * memory_limit()
        self._step: str | None = None

    @property
    def pid(self) -> int | None:
        return child.pid if (child := self._child) else None

    def start(self) -> Child:
        """Starts the child if there is none. Asking does so too; this lets it import while the caller does more."""
        if self._child is None or not self._child.is_alive:
            self.stop()
            self._child, self._standby = self._standby or self._spawn(), None
        return self._child

    def ask(self, request: EvaluatorRequest, answer: type[R], timeout: float) -> R:
        """Raises ChildFailure if the child reports an error, dies, or takes longer than `timeout` seconds."""
        child, self._step = self.start(), None
        try:
            call = functools.partial(_answer, self._setup, request)
            result = child.call(call, timeout, self._on_event, self._check_memory)
        except ChildFailure as failure:
            failure.step = self._step
            if failure.kind is not FailureKind.REFUSED:
                self.stop()
            if failure.kind is FailureKind.DISK:
                fix = "Free some space and run again: the study resumes."
                raise DiskFullError(f"The disk that holds {self._setup.folder} is full. {fix}") from None
            raise
        except BaseException:
            self.stop()
            raise
        finally:
            self._timing(False)
        assert isinstance(result, answer)
        return result

    @contextmanager
    def variables(self, **variables: str) -> Iterator[None]:
        """Has the requests in this block answered by a child with these variables in its environment."""
        usual, self._variables = self._variables, self._variables | variables
        self._stop_all()
        try:
            yield
        finally:
            self._variables = usual
            self._stop_all()

    def stop(self) -> None:
        """Ends the child, and any compiler that it has started. The next request gets a fresh one."""
        child, self._child = self._child, None
        if child:
            child.close()

    def renew(self, *, another_may_follow: bool) -> None:
        """Starts a fresh child. The one after it then imports meanwhile, but is frozen while anything is timed."""
        self.stop()
        self.start()
        self._standby = self._spawn() if another_may_follow else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_all()

    def _stop_all(self) -> None:
        self.stop()
        self._child, self._standby = self._standby, None
        self.stop()

    def _spawn(self) -> Child:
        return Child(self._variables, preload="enginetune.tuning.measure.evaluator")

    def _on_event(self, event: _Event) -> None:
        if event.progress is not None:
            self._report(event.progress)
        elif event.timing is not None:
            self._timing(event.timing)
        else:
            self._step = event.step or None

    def _timing(self, has_begun: bool) -> None:
        if self._standby:
            self._standby.send_signal(signal.SIGSTOP if has_begun else signal.SIGCONT)

    def _check_memory(self) -> None:
        children = [child.pid for child in (self._child, self._standby) if child]
        if (used := sum(map(_private_memory, (os.getpid(), *children)))) > self._memory:
            raise ChildFailure(f"ran out of host memory at {format_bytes(used)}", kind=FailureKind.MEMORY)


def _private_memory(pid: int) -> int:
    """Returns the resident memory of a process without its mapped files, which the kernel can drop."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


# The rest runs in the child.


def _answer(setup: _Setup, request: EvaluatorRequest) -> object:
    try:
        return getattr(_evaluator(setup.to_json()), request.kind)(request)
    except Exception as error:
        raise ChildFailure(describe_failure(error), kind=kind_of(error, setup.device.kind)) from error


@functools.cache
def _evaluator(setup_json: str) -> "Evaluator":
    from enginetune.tuning.measure.evaluator import Evaluator

    setup = _Setup.model_validate_json(setup_json)
    task_metrics.functions.update(setup.functions)
    model = PreparedModel.open(setup.model)
    context = TuningContext(model, setup.spec, setup.device, setup.folder, lambda text: notify(_Event(progress=text)))
    return Evaluator(context, _quiet, lambda step: notify(_Event(step=step)))


@contextmanager
def _quiet() -> Iterator[None]:
    notify(_Event(timing=True))
    yield
    notify(_Event(timing=False))
