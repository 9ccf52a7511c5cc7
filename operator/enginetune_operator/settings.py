"""The settings of the whole installation, as the chart renders them."""

from pathlib import Path

from enginetune.api.base import Record
from enginetune.api.placement import Placement
from enginetune.api.spec import Storage, TuningJob
from enginetune.api.units import Duration


class Limits(Record):
    """How much the jobs of one namespace may take. What is absent has no limit."""

    budget_time: Duration | None = None
    workers: int | None = None
    """The most workers of one job, over all its targets."""
    running_jobs: int | None = None


class Policy(Record):
    """The limits on what the author of a job may ask for. The lists hold patterns with *."""

    images: list[str] = ["*"]
    service_accounts: list[str] = []
    priority_classes: list[str] = ["*"]
    allow_privileged: bool = False
    allow_host_paths: bool = False
    allow_host_network: bool = False
    limits: Limits = Limits()
    namespace_limits: dict[str, Limits] = {}

    def limits_of(self, namespace: str) -> Limits:
        own = self.namespace_limits.get(namespace, Limits())
        return self.limits.replace(**{name: value for name, value in own if value is not None})


class PodDefaults(Record):
    """A pod gets `all`, then its own group, then what its job says."""

    all: Placement = Placement()
    prepare: Placement
    cpu: Placement
    cuda: Placement


class Settings(Record):
    """The content of the operator's settings file."""

    namespaces: list[str] = []
    """The namespaces that the operator looks after. An empty list means all."""
    store_uri: str
    store_credentials: Path | None = None
    """A mounted Secret with the keys of the default store."""
    keys_digest: str = ""
    """Stands for what that Secret held when the operator started."""
    reader_secret: str | None = None
    """The name of the Secret for a namespace's servers. Only the bundled store has keys for each namespace."""
    namespace_stores: dict[str, Storage] = {}
    """The stores that some namespaces use in place of the default one."""
    store_patience_seconds: int = 300
    retries: int = 3
    image_pull_policy: str = "IfNotPresent"
    upgrades_at_once: int = 3
    """How many TunedModels are tuned again for a new image at a time."""
    prices: dict[str, float] = {}
    """The price of an hour on each device, by a pattern for its name."""
    policy: Policy = Policy()
    pods: PodDefaults

    def storage_of(self, job: TuningJob) -> Storage | None:
        """Returns the store of a job, or None for the default one."""
        return job.spec.storage or self.namespace_stores.get(job.metadata.namespace)
