"""Shows the operator and Prometheus how the pod is doing."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from typing import TYPE_CHECKING

from prometheus_client import MetricsHandler

from enginetune.api.protocol import PROGRESS_PATH, Problem, Progress
from enginetune.api.status import TargetStatus
from enginetune.cli.pod.metrics import WorkerMetrics

if TYPE_CHECKING:
    from enginetune.tuning.search.trial import Trial

log = logging.getLogger(__name__)


class PodState:
    """The progress of a pod. The work and the watch on the store write it, and the server reads it."""

    def __init__(self, job: str, target: str | None) -> None:
        self.target: TargetStatus | None = None
        self.problem: Problem | None = None
        self.metrics = WorkerMetrics(job, target, lambda: self.target.best_so_far if self.target else None)

    def trial(self, trial: "Trial") -> None:
        self.metrics.count(trial)
        figures = trial.evaluation
        result = f"{figures.timing.latency_ms.p50:g} ms" if figures and not trial.reason else trial.reason
        fields = {"trial": trial.number, "outcome": trial.outcome.value}
        log.info("Trial %d %s: %s: %s", trial.number, trial.outcome, trial.candidate, result, extra=fields)


@contextmanager
def serving(state: PodState, address: str, port: int) -> Iterator[None]:
    class Handler(MetricsHandler):
        registry = state.metrics.registry
        timeout = 10

        def do_GET(self) -> None:  # noqa: N802
            if self.path != PROGRESS_PATH:
                super().do_GET()
                return
            body = Progress(target=state.target, problem=state.problem).to_json().encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    class Server(ThreadingHTTPServer):
        # A pod's address may be of either family.
        address_family = socket.AF_INET6 if not address and socket.has_dualstack_ipv6() else socket.AF_INET

        def handle_error(self, request: object, client_address: object) -> None:
            log.debug("A reader of the progress hung up.", exc_info=True)

    try:
        server = Server((address, port), Handler)
    except OSError as error:
        log.warning("Cannot serve progress on port %d (%s). The result will be reported all the same.", port, error)
        yield
        return
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
