"""The messages between the operator and its pods.

A pod has no API token. It gets a request in its environment, shows its progress over HTTP,
and leaves a report as its termination message.
"""

import base64
import zlib
from collections.abc import Iterator
from typing import Self

from enginetune.api.base import Record
from enginetune.api.catalog import Entry
from enginetune.api.engine import EngineSpec
from enginetune.api.errors import EnginetuneError
from enginetune.api.messages import RecordWithMentions, Text, redact
from enginetune.api.spec import TuningJob
from enginetune.api.status import MAX_KEPT_NODES, ModelStatus, TargetOutcome, TargetStatus, brief

REQUEST_VARIABLE = "ENGINETUNE_REQUEST"
METRICS_PORT = 9090
PROGRESS_PATH = "/progress"
VOLUME_FOLDERS = {"pvc": "/mnt/claims", "configmap": "/mnt/configmaps"}
"""Where the volumes that URIs name are mounted, by scheme."""
SCRATCH_FOLDER = "/scratch"
REPORT_FILE = "/dev/termination-log"
MAX_REPORT_BYTES = 4096
MAX_MESSAGE_LENGTH = 900
# A pod that ends with one of these would end the same way again.
FINAL_EXIT_STATUSES = (2, 3)

_MAX_UNPACKED_BYTES = 2**17
_MAX_NODE_NAME_LENGTH = 120
_MAX_REASON_LENGTH = 64


class Request(Record):
    """The job, the store and the target that the operator gives to one pod."""

    job: TuningJob
    uid: str
    """The uid of the TuningJob, which scopes its state in the store."""
    store: str
    store_patience_seconds: float = 300
    target: str | None = None
    """The name of the target to tune. The pod that prepares the model has none."""
    current: Entry | None = None
    """The engine that the target's winner would replace."""
    report_bytes: int = MAX_REPORT_BYTES
    """The room for the report, which the kubelet shares out among the containers of a pod."""

    def to_variable(self) -> str:
        # Without defaults, so that an older tuner can still serve a job that uses no newer field.
        text = self.model_dump_json(exclude_defaults=True)
        # Kubernetes expands $(NAME) in a variable. JSON can spell the sign so that it is not seen.
        return text.replace("$", r"\u0024")


class Problem(RecordWithMentions):
    """The reason why a job or a pod has failed or is waiting."""

    reason: str
    message: Text

    @classmethod
    def of(cls, reason: str, message: str) -> Self:
        """Returns a problem that is safe and short enough to show in a status."""
        text = redact(message)
        if len(text) > MAX_MESSAGE_LENGTH:
            # The fix comes last, so the middle goes.
            half = MAX_MESSAGE_LENGTH // 2 - 3
            text = text[:half] + " ... " + text[-half:]
        return cls(reason=str(reason)[:_MAX_REASON_LENGTH], message=text)

    @classmethod
    def from_error(cls, error: EnginetuneError) -> Self:
        return cls.of(error.reason, str(error))


class Progress(Record):
    """The state of a running pod."""

    target: TargetStatus | None = None
    problem: Problem | None = None
    """The cause of any delay just now."""


class Report(Record):
    """A pod's termination message. It is empty for a worker that had only a share of the search to do."""

    model: ModelStatus | None = None
    target: TargetStatus | None = None
    """The target's status without `best` and `comparison`, which would repeat most of `engine`."""
    engine_name: str | None = None
    engine: EngineSpec | None = None
    problem: Problem | None = None

    @classmethod
    def of_outcome(cls, outcome: TargetOutcome) -> Self:
        name = outcome.status.best.engine if outcome.status.best else None
        return cls(target=outcome.status.replace(best=None, comparison=None), engine_name=name, engine=outcome.engine)

    def encode(self, limit: int = MAX_REPORT_BYTES) -> str:
        """Returns the report in at most `limit` bytes. It drops notes and node names, which the stored engine keeps."""
        for report in self._shorter_and_shorter():
            text = report.to_json()
            if len(text.encode()) > limit:
                text = base64.b85encode(zlib.compress(text.encode(), 9)).decode()
            if len(text.encode()) <= limit:
                return text
        advice = f"The result does not fit the pod's termination message of {limit} bytes. Use fewer sidecars."
        return Report(problem=Problem(reason="ReportTooLarge", message=advice)).to_json()

    @classmethod
    def decode(cls, text: str) -> Self | None:
        """Returns None unless the text is a whole report. A killed container leaves no message, or its runtime's."""
        try:
            if text.startswith("{"):
                return cls.model_validate_json(text, extra="ignore")
            unpacked = zlib.decompressobj().decompress(base64.b85decode(text), _MAX_UNPACKED_BYTES)
            return cls.model_validate_json(unpacked, extra="ignore")
        except (ValueError, zlib.error):
            return None

    def _shorter_and_shorter(self) -> Iterator["Report"]:
        def notes(texts: list[str], count: int) -> list[str]:
            return brief([redact(text) for text in texts])[:count]

        for count in range(MAX_KEPT_NODES, -1, -1):
            model, target, engine = self.model, self.target, self.engine
            nodes = [name[:_MAX_NODE_NAME_LENGTH] for name in engine.kept_nodes[:count]] if engine else []
            yield self.replace(
                model=model and model.replace(notes=notes(model.notes, count)),
                target=target and target.replace(notes=notes(target.notes, count)),
                engine=engine and engine.replace(kept_nodes=nodes),
            )
