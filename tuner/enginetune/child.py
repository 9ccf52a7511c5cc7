"""Runs a function in a child process, so that a crash, a hang or a lack of memory costs only that call.

    survey = run_in_child(partial(read_model, path), timeout=300)

A request is a function of a module, with its arguments bound. It and its answer are pickled over a socket of their
own, so nothing that a runtime prints can corrupt them. Both processes run the same code as the same user.
"""

import copyreg
import errno
import importlib
import math
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import StrEnum
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self, TypeVar

from enginetune.api.errors import CandidateError, DiskFullError, EnginetuneError
from enginetune.api.messages import redact
from enginetune.api.spec import BackendName

T = TypeVar("T")

_POLL_SECONDS = 0.1
_LOG_BYTES = 4000

# Early releases of Python 3.11 pickle an enum by its member's name, and most back ends have no member.
copyreg.pickle(BackendName, lambda name: (BackendName, (name.value,)))


class FailureKind(StrEnum):
    """The kind of a failure, which decides what becomes of the child process and the job."""

    REFUSED = "refused"
    """Our own code refused the request. Only after this kind is the process fit for another."""
    RUNTIME = "runtime"
    """A library raised an error, and may have been left in any state."""
    CRASH = "crash"
    DEVICE = "device"
    """The process can no longer use its GPU."""
    MEMORY = "memory"
    DISK = "disk"
    """The disk is full, which is not the fault of the request that met it."""
    TIMEOUT = "timeout"
    BASELINE = "baseline"
    """The baseline failed beside a winner, which is not the winner's fault."""

    @property
    def spoils_the_rest(self) -> bool:
        """True if nothing more is worth trying in this process."""
        return self in (FailureKind.DEVICE, FailureKind.DISK)


class ChildFailure(CandidateError):  # noqa: N818
    """A request to a child process that got no result."""

    def __init__(
        self, message: str, log: str = "", kind: FailureKind = FailureKind.RUNTIME, fatal: signal.Signals | None = None
    ) -> None:
        super().__init__(message)
        self.log, self.kind = log, kind
        self.signal = fatal
        """The signal that ended the child, if one did."""
        self.step: str | None = None
        """The step that the child had last announced."""

    @property
    def timed_out(self) -> bool:
        return self.kind is FailureKind.TIMEOUT

    @property
    def out_of_memory(self) -> bool:
        return self.kind is FailureKind.MEMORY


def is_disk_full(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, DiskFullError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return True
        error = error.__cause__
    return False


@dataclass(frozen=True)
class _Returned:
    value: Any


@dataclass(frozen=True)
class Raised:
    """An error in parts, since pickle would call its constructor with the wrong arguments."""

    cls: type[EnginetuneError]
    args: tuple[object, ...]
    attributes: dict[str, object]

    @classmethod
    def of(cls, error: Exception) -> Self:
        if not isinstance(error, EnginetuneError):
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {str(error)[:400]}"
            kind = FailureKind.MEMORY if isinstance(error, MemoryError) else FailureKind.RUNTIME
            error = ChildFailure(text, kind=FailureKind.DISK if is_disk_full(error) else kind)
        return cls(type(error), tuple(redact(a) if isinstance(a, str) else a for a in error.args), vars(error))

    def rebuilt(self) -> EnginetuneError:
        error = self.cls.__new__(self.cls, *self.args)
        vars(error).update(self.attributes)
        return error


def command_for(function: Callable[[], object]) -> list[str]:
    """Returns the command that calls a function of a module in a new interpreter."""
    name = function.__name__
    # -P: a numpy.py in the user's folder is not ours to import.
    return [sys.executable, "-P", "-X", "faulthandler", "-c", f"from {function.__module__} import {name}; {name}()"]


def failure_of(status: int, last_words: str = "") -> ChildFailure:
    """Explains the exit status of a child that should not have ended."""
    if status >= 0:
        words = f": {last_words}" if last_words else ""
        return ChildFailure(f"crashed with exit status {status}{words}", kind=FailureKind.CRASH)
    if (fatal := signal.Signals(-status)) is signal.SIGKILL:
        return ChildFailure("was killed, most likely because memory ran out", kind=FailureKind.MEMORY, fatal=fatal)
    return ChildFailure(f"crashed with {fatal.name}", kind=FailureKind.CRASH, fatal=fatal)


class Child:
    """A child process that answers requests in turn. It leads a process group, which ends when its parent does."""

    def __init__(self, variables: Mapping[str, str] | None = None, preload: str = __name__) -> None:
        """Starts the process with `variables` added to its environment. It imports `preload` while it waits."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = Pipe()
        self._sender: threading.Thread | None = None
        with theirs:
            self._process = subprocess.Popen(
                [*command_for(_serve), str(theirs.fileno()), preload],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(variables or {})},
                process_group=0,  # Ctrl-C is for the parent to act on.
            )
        self.pid = self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(
        self,
        request: Callable[[], T],
        timeout: float = math.inf,
        on_event: Callable[[Any], None] = lambda _: None,
        watch: Callable[[], None] = lambda: None,
    ) -> T:
        """Returns what `request` returns in the child, or raises the EnginetuneError that it raises there.

        Any other error, the child's death and a timeout raise ChildFailure. `on_event` gets what the child passes to
        `notify`. `watch` is called ten times a second while the child is silent, and may raise to give up.
        """
        log_start, deadline = os.fstat(self._log.fileno()).st_size, time.monotonic() + timeout
        # A child that is stuck reads nothing, and a large request would then block past the deadline.
        self._sender = threading.Thread(target=self._send, args=[pickle.dumps(request)], daemon=True)
        self._sender.start()
        try:
            while time.monotonic() < deadline:
                if not self._connection.poll(_POLL_SECONDS) and self.is_alive:
                    watch()
                elif isinstance(message := self._receive(), _Returned):
                    answer: T = message.value
                    return answer
                elif isinstance(message, Raised):
                    raise message.rebuilt()
                else:
                    on_event(message)
            raise ChildFailure(f"hung: no answer after {timeout:.0f} s", kind=FailureKind.TIMEOUT)
        except ChildFailure as failure:
            failure.log = self._log_since(log_start)
            raise

    def send_signal(self, number: signal.Signals) -> None:
        """Signals the child and all that it has started, such as compilers."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def close(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._process.wait()
        if self._sender:
            self._sender.join()
        self._connection.close()
        self._log.close()

    def _send(self, request: bytes) -> None:
        with suppress(OSError):  # The child's death shows when the answer is read.
            self._connection.send_bytes(request)

    def _receive(self) -> object:
        with suppress(EOFError, OSError):
            if self._connection.poll():  # A process that a dead child had forked may hold the socket open.
                return self._connection.recv()
        raise failure_of(self._process.wait(), self._log_since(0).strip().rpartition("\n")[2][:300])

    def _log_since(self, start: int) -> str:
        start = max(start, os.fstat(self._log.fileno()).st_size - _LOG_BYTES)
        return redact(os.pread(self._log.fileno(), _LOG_BYTES, start).decode(errors="replace"))


def run_in_child(request: Callable[[], T], timeout: float = math.inf, variables: Mapping[str, str] | None = None) -> T:
    """Answers one request in a process of its own, as `Child.call` does."""
    with closing(Child(variables)) as child:
        return child.call(request, timeout)


# The rest runs in the child.

_parent: Connection
_sending = threading.Lock()
_scratch: list[Path] = []


def notify(event: object) -> None:
    """Passes `event` to the parent's `on_event`. Any thread may call this."""
    with _sending:
        _parent.send(event)


def remove_if_orphaned(folder: Path) -> None:
    """Has the child remove `folder` if the parent is killed, and so cannot remove it."""
    _scratch.append(folder)


def die_first() -> None:
    """Asks the kernel to end this process when memory runs out, and to spare its parent."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _serve() -> None:
    global _parent
    _parent = Connection(int(sys.argv[1]))
    os.set_inheritable(_parent.fileno(), False)
    die_first()
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    importlib.import_module(sys.argv[2])
    while True:
        try:
            notify(_Returned(pickle.loads(requests.get())()))
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
            notify(Raised.of(error))


def _listen(requests: queue.SimpleQueue[bytes]) -> None:
    """Queues the requests until the socket closes, which it does however the parent ends, even by SIGKILL."""
    with suppress(EOFError, OSError):
        while True:
            requests.put(_parent.recv_bytes())
    for folder in _scratch:
        shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
