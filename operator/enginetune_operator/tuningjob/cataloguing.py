"""Looks a job up in the catalog: an engine to reuse, one to beat, and another image's to compare with."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from enginetune.api.catalog import Slot
from enginetune.api.engine import EngineSource, EngineSpec, ModelIdentity
from enginetune.api.errors import DamagedStateError
from enginetune.api.labels import label_value
from enginetune.api.spec import DeviceKind
from enginetune.api.status import ModelStatus, TargetStatus, brief
from enginetune.catalog.rules.admission import name_conflict, reusable, reuse_key
from enginetune.catalog.rules.listing import Listing
from enginetune.catalog.rules.regression import by_records, regression_note
from enginetune.catalog.rules.succession import current_of
from enginetune_operator.settings import Settings
from enginetune_operator.tuningjob.observed import BatchJob, Observed, is_gpu
from enginetune_operator.tuningjob.stages import Stage
from enginetune_operator.tuningjob.templates import template_of

_PUBLISHING_SECONDS = 120


def informed(stage: Stage, model: ModelStatus | None, catalog: Listing, settings: Settings) -> Stage:
    """Returns a target's stage with what the catalog holds for its model, once that is prepared."""
    if not (stage.target and model and model.name):
        return stage
    metadata = stage.job.metadata
    slot, key = Slot(metadata.namespace, model.name, stage.target.name), _reuse_key(stage, model, settings)
    stage = replace(stage, model=model.name, reuse_key=key)
    try:
        group = catalog.of_slot(slot)
    except DamagedStateError as error:
        return replace(stage, damage=str(error))
    whole = [entry for entry in group if model.stored and model.stored.vouches_for(entry.spec.digest, entry.created)]
    identity = ModelIdentity(name=model.name, version=model.version, digest=model.digest)
    return replace(
        stage,
        reusable_engine=next(iter(reusable(whole, slot, key)), None) if key else None,
        current=current_of(group, slot),
        name_conflict=name_conflict(catalog.entries, source_of(stage), stage.job.spec.model, identity),
    )


def source_of(stage: Stage) -> EngineSource:
    assert stage.target
    return EngineSource(namespace=stage.job.metadata.namespace, job=stage.job.metadata.name, target=stage.target.name)


def identical_job(stage: Stage, observed: Observed) -> BatchJob | None:
    """Returns another TuningJob's batch Job that asks the same of the search, and whose engine is still to come."""

    def is_under_way(job: BatchJob) -> bool:
        if job.failure is not None or job.deleting:
            return False
        # A finished Job stays for its logs, long after its engine may have been pruned.
        made = {(entry.reuse_key, entry.spec.source.job) for entry in observed.catalog.entries}
        is_recent = observed.now - job.completed < _PUBLISHING_SECONDS
        return not job.complete or (is_recent and (job.reuse_key, job.tuning_job) not in made)

    same = (job for job in observed.peers if (job.reuse_key, job.model) == (stage.reuse_key, label_value(stage.model)))
    return next(filter(is_under_way, same), None) if stage.reuse_key else None


def with_images_compared(
    stages: Sequence[Stage], targets: Sequence[TargetStatus], engines: Mapping[str, EngineSpec]
) -> list[TargetStatus]:
    """Notes how each target does against the first that differs from it only in its image."""
    done = [
        (stage.target, status.best.engine)
        for stage, status in zip(stages, targets, strict=True)
        if stage.target and status.best and status.best.engine in engines
    ]
    notes: dict[str, list[str]] = {}
    for (first, first_engine), (second, second_engine) in itertools.combinations(done, 2):
        if first.image != second.image and first == second.replace(name=first.name, image=first.image):
            old, new = engines[first_engine], engines[second_engine]
            found = by_records(
                f"target {first.name} ({old.backend} {old.runtime_version})", old, new, "the images differ"
            )
            notes.setdefault(
                second.name, brief([f"With {new.backend} {new.runtime_version}: {regression_note(found)}"])
            )
    return [
        status.replace(notes=brief([*note, *status.notes]))
        if (note := notes.get(status.name)) and note[0] not in status.notes
        else status
        for status in targets
    ]


def _reuse_key(stage: Stage, model: ModelStatus, settings: Settings) -> str | None:
    assert stage.target
    image = stage.image
    # Without a tag of its own, the name of an image says nothing of the runtimes in it.
    if not model.inputs_digest or image.rpartition("/")[2].partition(":")[2] in ("", "latest"):
        return None
    store = storage.uri if (storage := settings.storage_of(stage.job)) else settings.store_uri
    context = (model.digest, model.inputs_digest, image, _hardware(stage), store)
    return reuse_key(stage.job.spec, stage.target, *context, job=stage.job.metadata.name)


def _hardware(stage: Stage) -> object:
    """Returns what decides the device of a stage's pods. Their memory, priority and such change no engine."""
    pod = template_of([*stage.defaults, stage.placement])["spec"]
    resources = pod["containers"][0].get("resources", {})
    gpus = {n: count for group in ("requests", "limits") for n, count in resources.get(group, {}).items() if is_gpu(n)}
    is_cpu = stage.target and stage.target.device is DeviceKind.CPU
    cores = resources.get("limits", {}).get("cpu") if is_cpu else None
    return gpus, cores, [pod.get(name) for name in ("nodeSelector", "affinity", "resourceClaims")]
