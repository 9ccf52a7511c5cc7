"""Fetches the report of an engine, or the latest of each target of a job. No model file is downloaded."""

from dataclasses import dataclass
from pathlib import Path

from enginetune.api.catalog import Entry
from enginetune.api.errors import BadInputError
from enginetune.api.validation import suggestion
from enginetune.catalog.base import Catalog
from enginetune.catalog.locate import DEFAULT_OUTPUT, Place, entry_for, is_location, origin_of
from enginetune.runtime.stored import REPORT_FILE, Origin
from enginetune.store import layout
from enginetune.tuning.report import failures
from enginetune.tuning.report.failures import JobPart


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
    entries = (listing := catalog.read(namespace)).entries
    if named := listing.named(reference):
        return [_of_entry(catalog, named)]

    own = sorted((entry for entry in entries if entry.spec.source.job == reference), key=lambda entry: entry.created)
    engines = {JobPart(entry.spec.source.namespace, reference, entry.spec.source.target): entry for entry in own}
    failed, others = _failures(catalog, own, namespace, reference)
    if not engines and not failed and (listing.matching(reference) or listing.damage_of(reference)):
        return [_of_entry(catalog, entry_for(reference, listing.narrowed(target)))]
    if not engines and not failed:
        known = [*others, *(name for entry in entries for name in (entry.name, entry.spec.source.job))]
        raise listing.not_found("engine or finished job", reference, known)
    parts = _choose([*engines, *failed], reference, target)
    return [failed[part] if part in failed else _of_entry(catalog, engines[part]) for part in parts]


def _choose(parts: list[JobPart], job: str, target: str | None) -> list[JobPart]:
    if len(namespaces := sorted({part.namespace for part in parts})) > 1:
        raise BadInputError(f"There is a job named {job} in {' and '.join(namespaces)}. Choose one with --namespace.")
    # A run that could not prepare its model reached no target, so all else is from earlier runs.
    if unprepared := [part for part in parts if part.target is None]:
        return unprepared
    if chosen := sorted({part for part in parts if target in (None, part.target)}):
        return chosen
    known = [part.target or "" for part in parts]
    raise BadInputError(f"{job} has no report for a target named {target!r}; {suggestion(target or '', known)}")


def _failures(
    catalog: Catalog, own: list[Entry], namespace: str | None, job: str
) -> tuple[dict[JobPart, Found], list[str]]:
    """Returns the job's failures and all jobs that have any, from its latest engine's store or else the usual one."""
    roots = [split[0] for entry in own[-1:] if (split := layout.ENGINE.split(entry.spec.uri))]
    found, jobs = {}, []
    for root in roots or catalog.stores():
        with catalog.connect(root) as store:
            for part in failures.failed_parts(store, namespace):
                jobs.append(part.job)
                if part.job == job and (content := failures.read_failure(store, part)):
                    about = f"target {part.target} failed" if part.target else "the model could not be prepared"
                    found[part] = Found(f"{job}-{part.target or 'prepare'}", about, content)
    return found, jobs


def _of_entry(catalog: Catalog, entry: Entry) -> Found:
    with origin_of(catalog, entry) as origin:
        return _of_engine(origin, entry.spec.digest)


def _of_engine(origin: Origin, digest: str | None = None) -> Found:
    record, _ = origin.read(digest)
    return Found(record.name, f"the engine of target {record.source.target}", origin.read_file(record, REPORT_FILE))
