"""A TuningJob as the batch Jobs that it takes: one that prepares the model, and one for each target."""

import re
from dataclasses import dataclass

from enginetune.api.base import fingerprint
from enginetune.api.catalog import Entry
from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import redact, spec_field
from enginetune.api.placement import Lifecycle, Placement
from enginetune.api.protocol import VOLUME_FOLDERS
from enginetune.api.spec import Budget, DeviceKind, Target, TuningJob
from enginetune.api.units import to_seconds
from enginetune_operator.settings import Settings
from enginetune_operator.tuningjob.observed import gpus_in
from enginetune_operator.tuningjob.templates import template_of

_DEFAULT_TARGET = Target(name="gpu")
_ONNX_FILE = re.compile(r"\.onnx(@[^/]*|\?.*)?$", re.IGNORECASE)
_VOLUME_URI = re.compile(r"\w+://([a-z0-9]([-a-z0-9.]*[a-z0-9])?)/.")


@dataclass(frozen=True)
class Stage:
    """One batch Job of a TuningJob, which prepares the model or tunes a target."""

    job: TuningJob
    uid: str
    target: Target | None
    """The target to tune, or None for the stage that prepares the model."""
    run: str
    """Changes with every part of the spec that the stage depends on. A result counts only for its own run."""
    defaults: tuple[Placement, ...]
    model: str = ""
    """The model's name in the catalog, once it is prepared."""
    reuse_key: str | None = None
    """A key that is equal for the targets of identical jobs. None until the model is prepared, or if unknown."""
    reusable_engine: Entry | None = None
    """What an identical job has published."""
    current: Entry | None = None
    """The engine that the winner would replace."""
    name_conflict: str | None = None
    """Why the name that was taken from the model's URI may be the wrong one."""
    damage: str | None = None
    """Why the current engine is unknown, if it is."""
    owner_kind: str = "TuningJob"
    needs_limits: bool = False
    """A quota has refused its pods for having none."""

    @property
    def placement(self) -> Placement:
        return self.target or self.job.spec.prepare or Placement()

    @property
    def image(self) -> str:
        return str(template_of([*self.defaults, self.placement])["spec"]["containers"][0].get("image", ""))

    @property
    def path(self) -> str:
        """The field that holds the stage's scheduling settings, for messages."""
        return f"spec.targets[{self.target.name}]" if self.target else "spec.prepare"

    def store_secret(self, keys_digest: str) -> str:
        """Names the Secret for the default store. All runs of a job share it, until a retry or new keys."""
        key = fingerprint(self.uid, self.job.spec.retry, keys_digest)
        return f"{self.job.metadata.name[:40].rstrip('.-')}-{key[:10]}-store"

    @property
    def workers(self) -> int:
        return self.target.workers if self.target else 1

    @property
    def gpus(self) -> int:
        """How many GPUs its workers ask for in all."""
        pod = template_of([*self.defaults, self.placement])["spec"]
        is_given_one = (
            self.target and self.target.device is DeviceKind.CUDA and not gpus_in(pod | {"initContainers": []})
        )
        return self.workers * (gpus_in(pod) + bool(is_given_one))

    @property
    def name(self) -> str:
        """The name of the Job, which leaves room for an index in the host name of a pod."""
        role = self.target.name if self.target else "prepare"
        job = self.job.metadata.name.replace(".", "-")[: 48 - len(role)].rstrip("-")
        return f"{job}-{role}-{self.run}"


def stages_of(job: TuningJob, uid: str, settings: Settings) -> tuple[Stage, list[Stage]]:
    """Returns the stage that prepares, and those that tune."""
    volumes_of(job)
    targets = job.spec.targets or [_DEFAULT_TARGET]
    job = job.replace(spec=job.spec.replace(targets=targets))
    # A target's run leaves out the other targets, so that changing one does not disturb the rest.
    tuning = job.spec.replace(targets=None, **(dict(Lifecycle()) | {"retry": job.spec.retry}))
    pods, limit = settings.pods, settings.policy.limits_of(job.metadata.namespace).budget_time
    # The API server fills in the default, so a job that has it may never have asked for that much.
    if limit and job.spec.budget.time == Budget().time and to_seconds(limit) < job.spec.budget.seconds:
        job = job.replace(spec=job.spec.replace(budget=job.spec.budget.replace(time=limit)))
    # A namespace that adopts another tenant gets another store, in which nothing is prepared.
    tenant = [settings.tenant.id] if settings.tenant.id else []

    def stage(target: Target | None, group: Placement, *identity: object) -> Stage:
        return Stage(job, uid, target, fingerprint(uid, tuning, *identity, *tenant)[:10], (pods.all, group))

    # PyTorch takes gigabytes, which only a model that may have to be exported is worth.
    may_export = settings.export_image and not _ONNX_FILE.search(job.spec.model.uri)
    prepare = pods.prepare.replace(image=settings.export_image) if may_export else pods.prepare
    return stage(None, prepare, targets, job.spec.prepare), [
        stage(target, pods.cuda if target.device is DeviceKind.CUDA else pods.cpu, target) for target in targets
    ]


def volumes_of(job: TuningJob) -> list[tuple[str, str]]:
    """Returns the scheme and the name of each claim or ConfigMap with the model, the samples or the preprocessor."""
    volumes = set()
    inputs = job.spec.inputs
    sources = {"model": job.spec.model, "inputs.samples": inputs.samples, "inputs.preprocessor": inputs.preprocessor}
    for path, source in sources.items():
        if source and (scheme := source.uri.partition("://")[0]) in VOLUME_FOLDERS:
            if not (match := _VOLUME_URI.match(source.uri)):
                form = "pvc://CLAIM/PATH" if scheme == "pvc" else f"{scheme}://NAME/FILE"
                raise InvalidSpecError(
                    spec_field(path, "uri") + f": needs the form {form}, but is {redact(source.uri)}."
                )
            volumes.add((scheme, match[1]))
    return sorted(volumes)
