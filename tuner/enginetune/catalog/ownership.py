"""Tells the files that enginetune wrote from a user's own, in a store that may hold both.

A file counts as ours only if it has a name that we give, in a folder that one of our records vouches for. A familiar
top folder such as `jobs/` proves nothing. The rules need no marker, so they hold for stores of every release.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress

from enginetune.api.base import Record
from enginetune.api.catalog import Entry
from enginetune.api.engine import ENGINE_FILE
from enginetune.api.pipeline import ENCODER_FOLDER, PIPELINE_FILES
from enginetune.backends.registry import backend_names
from enginetune.catalog.files import prefix_of
from enginetune.catalog.folder import is_announcement
from enginetune.runtime.stored import TRIALS_FILE, is_engine_file, parse_record
from enginetune.store import layout
from enginetune.store.objects import Listed, Store, bytes_digest
from enginetune.store.tenant import Tenant

_ENGINE_NAME = re.compile(r"[a-z0-9.-]+-[0-9a-f]{8}")
_PREPARED_PATH = re.compile(
    rf"({ENCODER_FOLDER}/)?"
    r"((prepared|calls)\.json|(search|holdout|calibration)-[a-z_-]+\.npz|model/(model\.onnx|weights\.bin))"
)


class ModelMark(Record):
    """Vouches for the files of a model that the jobs of a namespace share."""

    files: list[str]


class JobLinks(Record):
    """What a run uses besides its prepared folder. It is apart from the pointer, which the first release reads too."""

    study: str | None = None
    """What names its studies, if that is not the prepared folder's name."""
    model: str | None = None
    """The key of the shared model, if the prepared folder has none of its own."""


def tenants_in(store: Store, namespace: str | None) -> list[Tenant]:
    """Returns the tenants that have a store of their own within this one."""
    tenants = (Tenant.named(folder.rpartition("/")[2]) for folder in store.folders(layout.TENANT.listing()))
    return [tenant for tenant in tenants if tenant and tenant.id and namespace in (None, tenant.namespace)]


def engine_files(store: Store, entry: Entry) -> list[Listed]:
    """Returns the record of an engine and the files that it lists, or none of them if the record is another's."""
    prefix = prefix_of(entry)
    content = store.get(f"{prefix}/{ENGINE_FILE}")
    if content is None or bytes_digest(content) != entry.spec.digest:
        return []
    names = {ENGINE_FILE, *parse_record(content, prefix).files}
    return [file for file in store.listing(prefix) if _below(prefix, file) in names]


def deletion_order(key: str) -> tuple[int, int]:
    """Orders a deletion so that, if it is cut short, what is left does not look whole but is still known as ours."""
    if layout.ENGINE_RECORD.parse(key):
        return 0, 0
    if layout.RUN.parse(key) or layout.MODEL_MARK.parse(key) or key.endswith(f"/{TRIALS_FILE}"):
        return 2, 0
    entry = layout.JOURNAL_ENTRY.parse(key)
    return 1, -int(entry["number"]) if entry else 0  # A journal with a gap counts as damaged.


def job_folders(store: Store, namespace: str | None) -> dict[str, list[Listed]]:
    """Returns our files in each job's folder, by its prefix: studies, prepared models and what is being published."""
    found = {}
    for prefix, files in _folders(store, layout.JOB, namespace).items():
        ours = [file for file in files if _is_of_a_job(file.key)]
        if any(_is_pointer(store.get(file.key)) for file in ours if layout.RUN.parse(file.key)):
            found[prefix] = ours
    return found


def prepared_files(files: list[Listed]) -> list[Listed]:
    """Returns those of a job's files that hold its examples, or a model that it does not share."""
    return [file for file in files if _is_prepared(file.key)]


def shared_models(store: Store, namespace: str | None) -> dict[str, list[Listed]]:
    """Returns our files in each folder of a model, by its prefix."""
    found = {}
    for prefix, files in _folders(store, layout.MODEL, namespace).items():
        if mark := store.get_readable(key := layout.MODEL_MARK.within(prefix), ModelMark):
            found[prefix] = [file for file in files if file.key == key or _below(prefix, file) in mark.files]
    return found


def models_used_by(store: Store, namespace: str, files: list[Listed]) -> set[str]:
    """Returns the prefixes of the shared models that a job's runs name."""
    links = (store.get_readable(file.key, JobLinks) for file in files if layout.RUN_LINKS.parse(file.key))
    return {layout.MODEL(namespace=namespace, key=each.model) for each in links if each and each.model}


def cache_folders(store: Store) -> dict[str, list[Listed]]:
    """Returns the files in which back ends keep compiled programs and timings, by their folder's prefix."""
    return {
        prefix: [file for file in files if "/" not in _below(prefix, file)]
        for form in (layout.CACHE, layout.TENANT_CACHE)
        for prefix, files in _folders(store, form, None).items()
        if "." not in (form.parse(prefix) or {}).get("tenant", "")  # A tenant with an id is a store of its own.
        if (form.parse(prefix) or {})["backend"] in backend_names()
    }


def unfinished_engines(store: Store, namespace: str | None, jobs: dict[str, list[Listed]]) -> dict[str, list[Listed]]:
    """Returns our files in each folder of an engine whose publishing or removal was cut short."""
    found = {}
    for prefix, files in _folders(store, layout.ENGINE, namespace).items():
        place = layout.ENGINE.parse(prefix) or {}
        if not _ENGINE_NAME.fullmatch(place["name"]) or any(layout.ENGINE_RECORD.parse(file.key) for file in files):
            continue
        ours = [file for file in files if is_engine_file(_below(prefix, file))]
        if ours and (
            is_announcement(store.get(layout.STATE(**place)))
            or _holds_trials(store, prefix)
            or _is_in_a_study(store, jobs, **place)
        ):
            found[prefix] = ours
    return found


def lone_states(store: Store, namespace: str | None) -> dict[str, Listed]:
    """Returns the state files of engines that were announced and never arrived, by the engine's prefix."""
    states = store.listing(layout.STATE.listing(namespace=namespace))
    return {
        layout.ENGINE(**place): file
        for file in states
        if (place := layout.STATE.parse(file.key))
        and not store.sizes(layout.ENGINE(**place))
        and is_announcement(store.get(file.key))
    }


def _is_of_a_job(key: str) -> bool:
    forms = (layout.RUN, layout.RUN_LINKS, layout.JOURNAL_ENTRY, layout.STAGING_CHOICE, layout.STAGED_FILE)
    return any(form.parse(key) for form in forms) or _is_prepared(key)


def _is_prepared(key: str) -> bool:
    parts = layout.PREPARED_FILE.parse(key) or layout.PARTLY_PREPARED_FILE.parse(key)
    return bool(parts and (parts["path"] in PIPELINE_FILES or _PREPARED_PATH.fullmatch(parts["path"])))


def _is_pointer(content: bytes | None) -> bool:
    return re.fullmatch(rb'\{\s*"prepared": "[0-9a-f]{16}"\s*\}', content or b"") is not None


def _holds_trials(store: Store, prefix: str) -> bool:
    with suppress(ValueError):
        first = json.loads((store.get(f"{prefix}/{TRIALS_FILE}") or b"").partition(b"\n")[0])
        return isinstance(first, dict) and {"number", "candidate", "outcome"} <= first.keys()
    return False


def _is_in_a_study(store: Store, jobs: dict[str, list[Listed]], namespace: str, name: str) -> bool:
    """True if a journal names the engine. Each trial has the name of the engine that its run is to publish."""
    mention = json.dumps({"run": name})[1:-1].encode()
    return any(
        mention in (store.get(file.key) or b"")
        for files in jobs.values()
        for file in files
        if (entry := layout.JOURNAL_ENTRY.parse(file.key))
        and entry["namespace"] == namespace
        and entry["job"].startswith(name.partition("-")[0])
    )


def _folders(store: Store, form: layout.Form, namespace: str | None) -> dict[str, list[Listed]]:
    folders = defaultdict(list)
    for file in store.listing(form.listing(namespace=namespace)):
        if folder := form.folder_of(file.key):
            folders[folder].append(file)
    return folders


def _below(prefix: str, file: Listed) -> str:
    return file.key.removeprefix(f"{prefix}/")
