"""One job with one spec, and where its work is kept."""

from dataclasses import dataclass
from pathlib import Path

from enginetune.api.base import fingerprint
from enginetune.api.engine import ModelIdentity
from enginetune.api.identity import derived_identity
from enginetune.api.spec import TuningJob
from enginetune.catalog.folder import StoreCatalog
from enginetune.model.prepared import ModelInfo
from enginetune.store import layout
from enginetune.store.objects import Store


@dataclass(frozen=True)
class Run:
    """One job with one spec, and its store."""

    job: TuningJob
    store: Store
    scratch: Path
    """A folder for this process alone. Nothing in it has to survive."""
    uid: str = layout.LOCAL_UID
    """Tells a job from an earlier one of the same name."""
    catalog: StoreCatalog | None = None
    """The catalog of the store. It is absent in a pod, whose engine the operator admits."""

    @property
    def prefix(self) -> str:
        """Holds the prepared models and the studies of every spec that this job has had."""
        return layout.JOB(namespace=self.job.metadata.namespace, job=self.job.metadata.name, uid=self.uid)

    @property
    def key(self) -> str:
        """Changes with every field of the spec that can change the result."""
        spec = self.job.spec
        parts = (spec.model, spec.inputs, spec.objective, spec.accuracy, spec.search, spec.refit, spec.budget)
        return fingerprint(*parts, spec.rerun)

    def model_identity(self, info: ModelInfo) -> ModelIdentity:
        model = self.job.spec.model
        version = model.version or info.version or derived_identity(model.uri)[1]
        return ModelIdentity(name=model.name or info.name, version=version, digest=info.digest)

    def engine_prefix(self, name: str) -> str:
        return layout.ENGINE(namespace=self.job.metadata.namespace, name=name)
