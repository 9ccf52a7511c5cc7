"""Keeps a child process while it is healthy, and replaces it after a crash, a hang or a CUDA error."""

import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self, TypeVar

import psutil

from enginetune.api.base import Record
from enginetune.api.errors import CandidateError, DiskFullError
from enginetune.api.redact import redact
from enginetune.api.units import format_bytes
from enginetune.backends.context import TuningContext
from enginetune.device.host import memory_limit
from enginetune.tuning.measure import task_metrics
from enginetune.tuning.measure.failures import FailureKind
from enginetune.tuning.measure.messages import Reply, Setup

R = TypeVar("R", bound=Record)

_POLL_SECONDS = 0.1
_LOG_BYTES = 4000
# Under cgroup v2 the kernel ends every process of a container that runs out of memory, so act before it does.
_MEMORY_SHARE = 0.92
_MEMORY_SHARE_WITH_SPARE = 0.7


class ChildFailure(CandidateError):  # noqa: N818
    """A request that got no result."""

    def __init__(self, message: str, log: str = "", kind: FailureKind = FailureKind.RUNTIME) -> None:
        super().__init__(message)
        self.log, self.kind = log, kind
        self.step: str | None = None
        """What the child was doing, if it said."""

    @property
    def timed_out(self) -> bool:
        return self.kind is FailureKind.TIMEOUT

    @property
    def out_of_memory(self) -> bool:
        return self.kind is FailureKind.MEMORY


class Supervisor:
    """Runs requests in a child process, and watches its time and its memory."""

    def __init__(
        self, context: TuningContext, on_timing: Callable[[bool], None] = lambda _: None, *, is_spare: bool = False
    ) -> None:
        """A spare child reports no progress, and is the first to go when all our processes run short of memory."""
        self._setup = Setup(
            model=context.model.folder,
            spec=context.spec,
            device=context.device,
            folder=context.folder,
            functions=task_metrics.functions,
        )
        self._on_timing = on_timing
        self._report = (lambda _: None) if is_spare else context.report
        self.device = context.device
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = None
        self._standby: subprocess.Popen[bytes] | None = None
        self._variables = {"OPENBLAS_NUM_THREADS": "1"}
        self._is_spare = is_spare
        self._memory = (_MEMORY_SHARE_WITH_SPARE if is_spare else _MEMORY_SHARE) * memory_limit()
        self._step: str | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> subprocess.Popen[bytes]:
        """Start the child if there is none. Asking does so too; this lets it import while the caller does more."""
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process, self._standby = self._standby or self._spawn(), None
            self._send(self._setup)
        return self._process

    def ask(self, request: Record, answer: type[R], timeout: float) -> R:
        """Raises ChildFailure if the child reports an error, dies, or takes longer than `timeout` seconds."""
        process = self.start()
        log_start, self._step = os.fstat(self._log.fileno()).st_size, None
        try:
            self._send(request)
            reply = self._receive(process, timeout)
        except ChildFailure as failure:
            self.stop()
            failure.log, failure.step = self._log_since(log_start), self._step
            raise
        except BaseException:
            self.stop()
            raise
        finally:
            self._timing(False)
        if reply.kind is FailureKind.DISK:
            raise DiskFullError(
                f"The disk that holds {self._setup.folder} is full. Free some space and run again: the study resumes."
            )
        if reply.error is not None:
            if reply.kind is not FailureKind.REFUSED:
                self.stop()
            error = ChildFailure(redact(reply.error), self._log_since(log_start), reply.kind or FailureKind.RUNTIME)
            error.step = self._step
            raise error
        return answer.model_validate(reply.result)

    @contextmanager
    def variables(self, **variables: str) -> Iterator[None]:
        """Have the requests in this block answered by a child with these in its environment."""
        usual, self._variables = self._variables, self._variables | variables
        self._stop_all()
        try:
            yield
        finally:
            self._variables = usual
            self._stop_all()

    def stop(self) -> None:
        """End the child, and any compiler that it has started. The next request gets a fresh one."""
        process, self._process = self._process, None
        _end(process)

    def renew(self, *, another_may_follow: bool) -> None:
        """Start a fresh child. The one after it then imports meanwhile, but is frozen while anything is timed."""
        self.stop()
        self.start()
        self._standby = self._spawn() if another_may_follow else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_all()
        self._log.close()

    def _stop_all(self) -> None:
        self.stop()
        standby, self._standby = self._standby, None
        _end(standby)

    def _spawn(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            # -P: a numpy.py in the user's folder is not ours to import.
            [sys.executable, "-P", "-X", "faulthandler", "-m", "enginetune.tuning.measure.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env=os.environ | self._variables,
            process_group=0,  # Ctrl-C is for the parent to act on.
        )

    def _timing(self, has_begun: bool) -> None:
        if self._standby:
            self._standby.send_signal(signal.SIGSTOP if has_begun else signal.SIGCONT)
        self._on_timing(has_begun)

    def _send(self, message: Record) -> None:
        assert self._process
        assert self._process.stdin
        line = f"{message.to_json()}\n".encode()
        with suppress(BrokenPipeError):  # Its death shows when the answer is read.
            while line:
                line = line[self._process.stdin.write(line) :]

    def _receive(self, process: subprocess.Popen[bytes], timeout: float) -> Reply:
        assert process.stdout
        deadline, pending = time.monotonic() + timeout, b""
        while True:
            while b"\n" in pending:
                line, pending = pending.split(b"\n", 1)
                reply = Reply.model_validate_json(line)
                if reply.progress is not None:
                    self._report(reply.progress)
                elif reply.timing is not None:
                    self._timing(reply.timing)
                elif reply.step is not None:
                    self._step = reply.step or None
                else:
                    return reply
            if time.monotonic() > deadline:
                raise ChildFailure(f"hung: no answer after {timeout:.0f} s", kind=FailureKind.TIMEOUT)
            if select.select([process.stdout], [], [], _POLL_SECONDS)[0]:
                if not (chunk := process.stdout.read(1 << 16)):
                    raise self._death(process.wait())
                pending += chunk
            elif (used := self._memory_in_use(process.pid)) > self._memory:
                raise ChildFailure(f"ran out of host memory at {format_bytes(used)}", kind=FailureKind.MEMORY)

    def _memory_in_use(self, child: int) -> int:
        own = [child, self._standby.pid] if self._standby else [child]
        others = [each.pid for each in psutil.Process().children(recursive=True)] if self._is_spare else own
        return sum(map(_private_memory, (os.getpid(), *others)))

    def _death(self, status: int) -> ChildFailure:
        if status == -signal.SIGKILL:
            return ChildFailure("was killed, most likely because memory ran out", kind=FailureKind.MEMORY)
        if status < 0:
            return ChildFailure(f"crashed with {signal.Signals(-status).name}")
        last_words = self._log_since(0).strip().rpartition("\n")[2][:300]
        return ChildFailure(f"crashed with exit status {status}: {last_words}")

    def _log_since(self, start: int) -> str:
        start = max(start, os.fstat(self._log.fileno()).st_size - _LOG_BYTES)
        return redact(os.pread(self._log.fileno(), _LOG_BYTES, start).decode(errors="replace"))


def _end(process: subprocess.Popen[bytes] | None) -> None:
    if process:
        with process, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _private_memory(pid: int) -> int:
    """Without mapped files, which the kernel can drop."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))
