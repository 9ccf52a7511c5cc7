"""Finds the report of an engine, or the latest of each target of a job. No model file is downloaded.

The report of a failed run stays until the same part of a job of that name succeeds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from enginetune.api.catalog import Entry
from enginetune.api.errors import BadInputError, DamagedStateError
from enginetune.api.messages import redact
from enginetune.api.validation import suggestion
from enginetune.catalog.base import CatalogBackend
from enginetune.catalog.locate import DEFAULT_OUTPUT, Place, entry_for, is_location, origin_of
from enginetune.catalog.rules.admission import why_held
from enginetune.runtime.stored import REPORT_FILE, Origin
from enginetune.store import layout
from enginetune.store.objects import Store, bytes_digest

_SEAL = b"<!-- sha256:"


class JobPart(NamedTuple):
    """The part of a job that can fail: preparing its model, or one of its targets."""

    namespace: str
    job: str
    target: str | None
    """The target's name, or None for the part that prepares the model."""

    @property
    def failure_key(self) -> str:
        form = layout.TARGET_FAILURE if self.target else layout.PREPARE_FAILURE
        return form(**self._asdict())


def sealed(page: bytes) -> bytes:
    """Returns a failure's report as it is stored: after a comment that holds its digest."""
    return f"<!-- {bytes_digest(page)} -->\n".encode() + page


def read_failure(store: Store, part: JobPart) -> bytes | None:
    """Returns the report of a part's failure, if there is one. Those of 0.2.0 and earlier have no digest."""
    content = store.get(part.failure_key)
    if content is None or not _SEAL.startswith(content[: len(_SEAL)]):
        return content
    if sealed(page := content.partition(b"\n")[2]) != content:
        raise DamagedStateError(
            f"The report of a failure, {redact(store.uri_of(part.failure_key))}, is damaged. "
            "Run the job again for a new one, or delete the file."
        )
    return page


def failed_parts(store: Store, namespace: str | None) -> Iterator[JobPart]:
    for key in store.sizes(layout.PREPARE_FAILURE.listing(namespace=namespace)):
        if found := layout.PREPARE_FAILURE.parse(key) or layout.TARGET_FAILURE.parse(key):
            yield JobPart(found["namespace"], found["job"], found.get("target"))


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
    catalog: CatalogBackend, own: list[Entry], namespace: str | None, job: str
) -> tuple[dict[JobPart, Found], list[str]]:
    """Returns the job's failures and all jobs that have any, from its latest engine's store or else the usual one."""
    roots = [split[0] for entry in own[-1:] if (split := layout.ENGINE.split(entry.spec.uri))]
    found, jobs = {}, []
    for root in roots or catalog.stores(namespace):
        with catalog.connect(root) as store:
            for part in failed_parts(store, namespace):
                jobs.append(part.job)
                if part.job == job and (content := read_failure(store, part)):
                    about = f"target {part.target} failed" if part.target else "the model could not be prepared"
                    found[part] = Found(f"{job}-{part.target or 'prepare'}", about, content)
    return found, jobs


def _of_entry(catalog: CatalogBackend, entry: Entry) -> Found:
    with origin_of(catalog, entry) as origin:
        found = _of_engine(origin, entry.spec.digest)
    # The page tells of the day on which the engine was published.
    is_held = entry.held_back and not entry.state.is_unknown
    return replace(found, about=f"{found.about}, now held back as {why_held(entry.state)}") if is_held else found


def _of_engine(origin: Origin, digest: str | None = None) -> Found:
    record, _ = origin.read(digest)
    return Found(record.name, f"the engine of target {record.source.target}", origin.read_file(record, REPORT_FILE))
