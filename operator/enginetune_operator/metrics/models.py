"""The series that follow from the statuses of TunedModels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from prometheus_client.core import GaugeMetricFamily, Metric

from enginetune_operator.kube.client import Manifest

_MODEL = ("namespace", "tuned_model")
_CONDITIONS = {
    "Ready": "Whether what the spec asks for is current, and serves.",
    "Available": "Whether some engine does.",
    "Stalled": "Whether the model waits for somebody to act.",
}


@dataclass(frozen=True)
class ModelFacts:
    """The little that the series need of a TunedModel."""

    key: tuple[str, str]
    reason: str
    true_conditions: frozenset[str]
    servers: dict[str, int]

    @classmethod
    def of(cls, document: Manifest) -> Self:
        metadata, status = document["metadata"], document.get("status", {})
        conditions = {each["type"]: each for each in status.get("conditions", [])}
        servers = {"all": status.get("replicas", 0), "ready": status.get("readyReplicas", 0)}
        return cls(
            (metadata["namespace"], metadata["name"]),
            conditions.get("Ready", {}).get("reason", "Pending"),
            frozenset(kind for kind, each in conditions.items() if each["status"] == "True"),
            servers if "url" in status else {},
        )


def model_series(models: Sequence[ModelFacts]) -> Iterator[Metric]:
    for kind, meaning in _CONDITIONS.items():
        series = GaugeMetricFamily(f"enginetune_model_{kind.lower()}", meaning, labels=_MODEL)
        for model in models:
            series.add_metric(model.key, kind in model.true_conditions)
        yield series
    status = GaugeMetricFamily("enginetune_model_status", "1, with the reason of Ready.", labels=[*_MODEL, "reason"])
    servers = GaugeMetricFamily(
        "enginetune_model_servers", "All servers, and the ready ones.", labels=[*_MODEL, "state"]
    )
    for model in models:
        status.add_metric([*model.key, model.reason], 1)
        for state, count in model.servers.items():
            servers.add_metric([*model.key, state], count)
    yield from (status, servers)
