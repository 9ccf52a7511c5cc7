"""The child process: answers requests from standard input until that closes."""

import os
import queue
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter

from enginetune.api.base import Record
from enginetune.backends.context import TuningContext
from enginetune.model.prepared import PreparedModel
from enginetune.tuning.measure import task_metrics
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.failures import describe_failure, kind_of
from enginetune.tuning.measure.messages import Reply, Request, Setup


def main() -> None:
    # Runtimes print to standard output, so replies get a descriptor of their own and all else goes to the log.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with suppress(OSError):  # When memory runs out, the kernel should end this process and spare the search.
        Path("/proc/self/oom_score_adj").write_text("1000")
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(lines,), daemon=True).start()

    sending = threading.Lock()

    def send(reply: Reply) -> None:
        with sending:  # A builder reports from threads of its own.
            print(reply.to_json(), file=replies, flush=True)

    @contextmanager
    def quiet() -> Iterator[None]:
        send(Reply(timing=True))
        yield
        send(Reply(timing=False))

    setup = Setup.model_validate_json(lines.get())
    task_metrics.functions.update(setup.functions)
    model = PreparedModel.open(setup.model)
    context = TuningContext(model, setup.spec, setup.device, setup.folder, lambda text: send(Reply(progress=text)))
    evaluator = Evaluator(context, quiet, lambda step: send(Reply(step=step)))
    requests: TypeAdapter[Request] = TypeAdapter(Request)
    while True:
        request = requests.validate_json(lines.get())
        try:
            result: Record = getattr(evaluator, request.kind)(request)
            send(Reply(result=result.to_wire()))
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
            send(Reply(error=describe_failure(error), kind=kind_of(error, setup.device.kind)))


def _listen(lines: queue.SimpleQueue[str]) -> None:
    for line in sys.stdin:
        lines.put(line)
    os._exit(0)  # The parent is gone, even if it was killed: free the device at once.


if __name__ == "__main__":
    main()
