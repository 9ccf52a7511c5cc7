"""The settings of the whole installation, as the chart renders them."""

from pathlib import Path
from typing import Self

from pydantic import Field

from enginetune.api.base import Record
from enginetune.api.placement import Placement
from enginetune.api.spec import Storage, TuningJob
from enginetune.api.units import Duration
from enginetune.store.tenant import Tenant


class Limits(Record):
    """How much the jobs of one namespace may take. What is absent has no limit."""

    budget_time: Duration | None = None
    workers: int | None = None
    """The most workers of one job, over all its targets."""
    running_jobs: int | None = None
    """The most jobs that prepare or tune at a time."""
    gpus: int | None = None
    """The most GPUs that all its jobs ask for at a time."""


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


class Gateway(Record):
    """The gateway before the default store, which gives each tenant keys to its own data alone."""

    endpoint: str
    secret: str
    """The name of the Secret with the installation's keys."""
    makes_secret: bool = True
    reader_secret: str
    """The name of the Secret for a namespace's servers and people."""
    secret_key: str = Field(default="", repr=False)
    """The installation's secret key, as it was when the operator started."""


class Learning(Record):
    """How cautiously TunedModels follow their traffic."""

    window: Duration = "1h"
    min_calls: int = 500
    """A window lasts until it has this many calls."""
    pause: Duration = "24h"
    """The least time between two mixes of one model."""


class Settings(Record):
    """The content of the operator's settings file."""

    namespace: str = "enginetune"
    """The namespace of the installation."""
    namespaces: list[str] = []
    """The namespaces that the operator looks after. An empty list means all."""
    store_uri: str
    store_credentials: Path | None = None
    """A mounted Secret with the keys of a default store that is not the bundled one."""
    gateway: Gateway | None = None
    keys_digest: str = ""
    """Stands for the keys that jobs are given."""
    tenant: Tenant = Tenant("")
    """Whom these settings are for, once `for_tenant` has made them."""
    namespace_stores: dict[str, Storage] = {}
    """The stores that some namespaces use in place of the default one."""
    store_patience_seconds: int = 300
    retries: int = 3
    image_pull_policy: str = "IfNotPresent"
    export_image: str | None = None
    """Takes the place of the image that prepares, for a model that is not an ONNX file."""
    user_id: int | None = 65532
    """The user and the group of the pods. None leaves them to the cluster, as OpenShift wants."""
    upgrades_at_once: int = 3
    """How many TunedModels are tuned again for a new image at a time."""
    prices: dict[str, float] = {}
    """The price of an hour on each device, by a pattern for its name."""
    learn_traffic: Learning = Learning()
    policy: Policy = Policy()
    pods: PodDefaults

    def serves(self, namespace: str) -> bool:
        return not self.namespaces or namespace in self.namespaces

    def for_tenant(self, tenant: Tenant) -> Self:
        """Returns the settings with the tenant's part of each store in place of the whole."""
        own = self.namespace_stores.get(tenant.namespace)
        stores = {tenant.namespace: own.replace(uri=tenant.root(own.uri))} if own else {}
        return self.replace(tenant=tenant, store_uri=tenant.root(self.store_uri), namespace_stores=stores)

    def storage_of(self, job: TuningJob) -> Storage | None:
        """Returns the store of a job, or None for the default one."""
        return job.spec.storage or self.namespace_stores.get(job.metadata.namespace)
