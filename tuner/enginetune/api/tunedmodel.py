"""The TunedModel resource, which keeps one model tuned for the hardware that a cluster has."""

from pydantic import Field

from enginetune.api.base import Record
from enginetune.api.engine import EngineSpec
from enginetune.api.figures import Speedup
from enginetune.api.messages import rendered, spec_field
from enginetune.api.placement import Resources
from enginetune.api.spec import SecretRef, Traffic, TuningJobSpec
from enginetune.api.status import Condition
from enginetune.api.units import Duration


class Serving(Record):
    """A Deployment and a Service of the TunedModel's name, which serve its current engine."""

    replicas: int = Field(default=1, ge=0, lt=2**31)
    """The number of servers. `kubectl scale` and autoscalers set it."""
    target: str | None = Field(default=None, max_length=32)
    """The target whose engine serves, on that target's hardware. Needed only where there are several."""
    learn_traffic: bool = False
    """Tune again when the calls that arrive differ in size from those that were tuned for."""
    resources: Resources | None = None
    """Defaults to the target's, with as much memory as two engines need."""
    api_key_secret_ref: SecretRef | None = None
    """A Secret whose key `keys` has one API key on each line. A request then needs one of them."""


class TunedModelSpec(Record):
    """Keeps a model tuned: it is to a TuningJob what a Deployment is to a Pod."""

    template: TuningJobSpec
    """The spec of its jobs. Without targets, there is one for each GPU type and MIG profile among the nodes.
    model.name defaults to the name of the TunedModel."""
    node_selector: dict[str, str] = {}
    """Labels that a node must have to count, and to run the jobs."""
    check_interval: Duration | None = None
    """How often to look for new weights at the model's URI, such as 24h. Never, if absent."""
    pinned_version: str | None = Field(default=None, min_length=1, max_length=71)
    """The model.version that serves, or the start of its digest with sha256:. It must have passed its check."""
    accept_regression: str | None = Field(default=None, min_length=1, max_length=253)
    """The one version that may serve although it failed the check. It also takes a digest, or an engine's name."""
    serving: Serving | None = None
    keep: int = Field(default=2, ge=0, le=100)
    """How many earlier engines retention keeps for each target."""


class GpuType(Record):
    """A kind of GPU among the nodes, and how a pod asks for it."""

    node_selector: dict[str, str]
    """The labels that its nodes have."""
    resource: str | None = None
    """The resource of a MIG profile. Absent for nvidia.com/gpu."""


class TunedTarget(Record):
    """What serves on one kind of hardware, and the job that is to improve on it."""

    name: str
    """The name of the target."""
    current: str | None = None
    """The name of the current engine."""
    version: str | None = None
    """The model.version of the current engine."""
    speedup: Speedup | None = None
    """The current engine's gain over the untuned model."""
    job: str | None = None
    """The latest TuningJob."""
    reason: str | None = None
    """Why the target is not up to date, in one word."""
    message: str | None = None
    """The cause and the fix, in a sentence."""
    gpu: GpuType | None = None
    engine: EngineSpec | None = None


class WeightsCheck(Record):
    """The last check of the model's URI for new weights."""

    time: str
    """The time at which the check began."""
    run: str
    """A digest of the template that was checked."""
    digest: str | None = None
    """The digest of the weights that the check found."""
    message: str | None = None
    """The reason why the check found no weights."""


class ServedEngine(Record):
    """An engine that servers run, and what they need for it."""

    name: str
    """The name of the engine."""
    version: str | None = None
    """Its model.version."""
    uri: str
    """Its folder in the store."""
    digest: str
    """The digest of its engine.json."""
    image: str
    """An image that has its runtime."""
    memory_bytes: int
    """The memory that it took when it was tuned."""


class Offer(Record):
    """An engine that the servers are trying."""

    engine: str
    """The name of the engine."""
    time: str
    """When they were told of it."""


class Refusal(Record):
    """An engine that did not prove itself on live calls."""

    engine: str
    """The name of the engine."""
    message: str
    """What a server found."""


class ServingStatus(Record):
    """The servers of a TunedModel."""

    target: str
    """The target whose engines they run."""
    engine: ServedEngine | None = None
    offer: Offer | None = None
    refused: Refusal | None = None


class LearnedTraffic(Record):
    """The sizes of the calls that the servers got, which take the place of the template's inputs.traffic."""

    time: str
    """When they were learned."""
    inputs: str
    """A digest of the template's inputs at that time. Other inputs end this mix."""
    mix: list[Traffic]
    """The sizes, and their shares."""


class TunedModelStatus(Record):
    """A team's view of the catalog, for one model."""

    observed_generation: int | None = None
    """The generation of the spec that this status is about."""
    conditions: list[Condition] = []
    """Ready: what the spec asks for is current, and serves. Available: some engine does. Reconciling and Stalled."""
    model: str | None = None
    """The model's name in the catalog."""
    targets: list[TunedTarget] = []
    """One entry for each target, including GPU types that no node has just now."""
    weights: WeightsCheck | None = None
    url: str | None = None
    """The servers' address in the cluster. gRPC is on port 8001."""
    replicas: int | None = None
    """The number of servers."""
    ready_replicas: int | None = None
    """How many of them take requests."""
    selector: str | None = None
    """The labels of their pods, for an autoscaler."""
    serving: ServingStatus | None = None
    traffic: LearnedTraffic | None = None


def in_template(text: str) -> str:
    """Returns a message about a job, with each field named by its place in a TunedModel."""
    return rendered(text, lambda m: spec_field("template", *m.path[1:], example=m.example) if m.is_of_job else None)
