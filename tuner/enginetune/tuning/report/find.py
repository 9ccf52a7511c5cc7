"""Fetches the report of an engine, or the latest of each target of a job. No model file is downloaded."""

from dataclasses import dataclass
from pathlib import Path

from enginetune.api.catalog import Entry
from enginetune.api.errors import BadInputError
from enginetune.api.validation import suggestion
from enginetune.catalog.base import Catalog, not_found, of_model
from enginetune.catalog.locate import DEFAULT_OUTPUT, Place, entry_for, is_location, origin_of
from enginetune.runtime.stored import REPORT_FILE, Origin
from enginetune.store import layout
from enginetune.store.connect import local_path
from enginetune.store.objects import bytes_digest
from enginetune.tuning.report import failures
from enginetune.tuning.report.failures import Stage


@dataclass(frozen=True)
class Found:
    """A report that was found, with a name to save it under."""

    name: str
    """A name that can be part of a file's name."""
    about: str
    content: bytes


def find_reports(reference: str, place: Place, namespace: str | None, target: str | None) -> list[Found]:
    if is_location(reference):
        return [_of_engine(Origin.at(reference))]
    if place == Place() and Path(DEFAULT_OUTPUT, layout.PREPARE_FAILURE.listing()).is_dir():
        place = Place(store=DEFAULT_OUTPUT)  # A folder with nothing but failures does not count as a catalog.
    catalog = place.open()
    entries = catalog.entries(namespace)
    if named := [entry for entry in entries if entry.name == reference]:
        return [_of_entry(catalog, named[0])]

    own = sorted((entry for entry in entries if entry.spec.source.job == reference), key=lambda entry: entry.created)
    engines = {Stage(entry.spec.source.namespace, reference, entry.spec.source.target): entry for entry in own}
    failed, others = _failures(catalog, own, namespace, reference)
    if not engines and not failed and of_model(entries, reference):
        narrowed = [entry for entry in entries if target in (None, entry.slot.target)]
        return [_of_entry(catalog, entry_for(reference, narrowed, catalog))]
    if not engines and not failed:
        known = [*others, *(name for entry in entries for name in (entry.name, entry.spec.source.job))]
        raise not_found("engine or finished job", reference, known, catalog)
    stages = _choose([*engines, *failed], reference, target)
    return [failed[stage] if stage in failed else _of_entry(catalog, engines[stage]) for stage in stages]


def _choose(stages: list[Stage], job: str, target: str | None) -> list[Stage]:
    if len(namespaces := sorted({stage.namespace for stage in stages})) > 1:
        raise BadInputError(f"There is a job named {job} in {' and '.join(namespaces)}. Choose one with --namespace.")
    # A run that could not prepare its model reached no target, so all else is from earlier runs.
    if unprepared := [stage for stage in stages if stage.target is None]:
        return unprepared
    if chosen := sorted({stage for stage in stages if target in (None, stage.target)}):
        return chosen
    known = [stage.target or "" for stage in stages]
    raise BadInputError(f"{job} has no report for a target named {target!r}; {suggestion(target or '', known)}")


def _failures(
    catalog: Catalog, own: list[Entry], namespace: str | None, job: str
) -> tuple[dict[Stage, Found], list[str]]:
    """Returns the job's failures and all jobs that have any, from its latest engine's store or else the usual one."""
    roots = [split[0] for entry in own[-1:] if (split := layout.ENGINE.split(entry.spec.uri))]
    found, jobs = {}, []
    for root in roots or catalog.stores():
        with catalog.connect(root) as store:
            for stage in failures.failed_stages(store, namespace):
                jobs.append(stage.job)
                if stage.job == job and (content := failures.read_failure(store, stage)):
                    about = f"target {stage.target} failed" if stage.target else "the model could not be prepared"
                    found[stage] = Found(f"{job}-{stage.target or 'prepare'}", about, content)
    return found, jobs


def _of_entry(catalog: Catalog, entry: Entry) -> Found:
    with origin_of(catalog, entry) as origin:
        return _of_engine(origin, entry.spec.digest)


def _of_engine(origin: Origin, digest: str | None = None) -> Found:
    record, _ = origin.read(digest)
    if origin.store:
        content = origin.store.get(REPORT_FILE)
    else:
        path = (local_path(origin.uri) or Path()) / REPORT_FILE
        content = path.read_bytes() if path.is_file() else None
    if content is None:
        raise origin.missing(REPORT_FILE)
    if bytes_digest(content) != record.files.get(REPORT_FILE):
        raise origin.damaged(REPORT_FILE)
    return Found(record.name, f"the engine of target {record.source.target}", content)
