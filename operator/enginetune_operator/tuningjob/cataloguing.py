"""Looks a job up in the catalog: an engine to reuse, one to beat, and another image's to compare with."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from enginetune.api.catalog import Entry, Slot
from enginetune.api.engine import Comparison, EngineSpec
from enginetune.api.labels import label_value
from enginetune.api.protocol import Report
from enginetune.api.status import ModelStatus, TargetStatus, brief
from enginetune.catalog.rules.admission import reuse_note, work_key
from enginetune.catalog.rules.regression import by_records, regression_note
from enginetune.catalog.rules.succession import current_of, reusable
from enginetune_operator.settings import Settings
from enginetune_operator.tuningjob.observed import BatchJob, Observed
from enginetune_operator.tuningjob.stages import Stage
from enginetune_operator.tuningjob.templates import template_of

_PUBLISHING_SECONDS = 120


def informed(stage: Stage, model: ModelStatus | None, catalog: list[Entry], settings: Settings) -> Stage:
    if not (stage.target and model and model.name):
        return stage
    slot, work = Slot(stage.job.metadata.namespace, model.name, stage.target.name), _work(stage, model, settings)
    whole = [entry for entry in catalog if model.stored and model.stored.vouches_for(entry.spec.digest, entry.created)]
    reusable_engine = reusable(whole, slot, work) if work else None
    return replace(
        stage, model=model.name, work=work, reusable_engine=reusable_engine, current=current_of(catalog, slot)
    )


def twin_of(stage: Stage, observed: Observed) -> BatchJob | None:
    """Another TuningJob's batch Job that does the same work, and whose engine is still to come."""

    def is_under_way(job: BatchJob) -> bool:
        if job.failure is not None or job.deleting:
            return False
        # A finished Job stays for its logs, long after its engine may have been pruned.
        published = any(e.work == job.work and e.spec.source.job == job.tuning_job for e in observed.catalog)
        return not job.complete or (not published and observed.now - job.completed < _PUBLISHING_SECONDS)

    work = (stage.work, label_value(stage.model))
    return next(
        (job for job in observed.peers if stage.work and (job.work, job.model) == work and is_under_way(job)), None
    )


def reuse_report(reusable_engine: Entry, *, takes_over: bool) -> Report:
    """What a pod would have reported. The earlier comparison counts only while it decides something."""
    spec = reusable_engine.spec
    status = TargetStatus(
        name=spec.source.target,
        baseline=spec.baseline,
        held=None if takes_over else reusable_engine.standing.held,
        reused_from=spec.source.job,
        notes=[reuse_note(spec.source.job)],
    )
    report = Report(target=status, engine_name=reusable_engine.name, engine=spec.replace(comparison=None))
    return judged(report, spec.comparison if reusable_engine.held_back else None)


def judged(report: Report, comparison: Comparison | None) -> Report:
    """With the comparison that decided, which is not the pod's if the current engine has changed meanwhile."""
    assert report.engine
    assert report.target
    if comparison == (outdated := report.engine.comparison):
        return report
    notes = [note for note in report.target.notes if not outdated or [note] != brief([regression_note(outdated)])]
    notes = brief([regression_note(comparison), *notes]) if comparison else notes
    return report.replace(
        engine=report.engine.replace(comparison=comparison), target=report.target.replace(notes=notes)
    )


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


def _work(stage: Stage, model: ModelStatus, settings: Settings) -> str | None:
    assert stage.target
    image: str = template_of([*stage.defaults, stage.placement])["spec"]["containers"][0].get("image", "")
    # Without a tag of its own, the name of an image says nothing of the runtimes in it.
    if not model.inputs_digest or image.rpartition("/")[2].partition(":")[2] in ("", "latest"):
        return None
    store = storage.uri if (storage := settings.storage_of(stage.job)) else settings.store_uri
    context = (model.digest, model.inputs_digest, image, stage.defaults, store)
    return work_key(stage.job.spec, stage.target, *context, job=stage.job.metadata.name)
