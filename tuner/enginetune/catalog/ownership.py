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
from enginetune.api.protocol import TENANTS_FOLDER
from enginetune.backends.registry import backend_names
from enginetune.catalog.base import engine_prefix
from enginetune.model.prepared import ExampleKind, ShapePoint
from enginetune.runtime.stored import TRIALS_FILE, engine_file_names, parse_record
from enginetune.store.objects import Listed, Store, bytes_digest

MODEL_MARK = "enginetune-model.json"

_KEY = "[0-9a-f]{16}"
_EXAMPLE_SETS = "|".join([*ShapePoint, *ExampleKind])
_ENGINE_FOLDER = re.compile(r"engines/[^/]+/[a-z0-9.-]+-[0-9a-f]{8}(?=/)")
_JOB_FOLDER = re.compile(r"jobs/[^/]+/[^/]+/(local|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})(?=/)")
_JOURNAL_ENTRY = re.compile(rf"studies/[a-z0-9-]+-{_KEY}/[0-9]{{8}}\.json")
_POINTER = re.compile(rf"runs/{_KEY}\.json")
_LINKS = re.compile(rf"runs/{_KEY}\.links\.json")
_PREPARED = re.compile(
    rf"prepared/{_KEY}(\.partial)?/((prepared|calls)\.json|[a-z]+-({_EXAMPLE_SETS})\.npz"
    r"|model/(model\.onnx|weights\.bin))"
)
_MODEL_FOLDER = re.compile(rf"models/[^/]+/{_KEY}(?=/)")
_JOB_FILES = (
    _JOURNAL_ENTRY,
    _POINTER,
    _LINKS,
    _PREPARED,
    re.compile(r"publishing/[a-z0-9.-]+-[0-9a-f]{8}/(choice\.json|[0-9a-f]{32}/.+)"),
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


def model_prefix(namespace: str, key: str) -> str:
    return f"models/{namespace}/{key}"


def links_key(pointer_key: str) -> str:
    return f"{pointer_key.removesuffix('.json')}.links.json"


def engine_files(store: Store, entry: Entry) -> list[Listed]:
    """The record of a catalogued engine and the files that it lists. None of them, if the record is another's."""
    prefix = engine_prefix(entry.slot.namespace, entry.name)
    content = store.get(f"{prefix}/{ENGINE_FILE}")
    if content is None or bytes_digest(content) != entry.spec.digest:
        return []
    names = {ENGINE_FILE, *parse_record(content, prefix).files}
    return [file for file in store.listing(prefix) if _below(prefix, file) in names]


def job_folders(store: Store, namespace: str | None) -> dict[str, list[Listed]]:
    """Our files in each job's folder, by its prefix: studies, prepared models and what is being published."""
    found = {}
    for prefix, files in _folders(store, "jobs", namespace, _JOB_FOLDER).items():
        ours = [file for file in files if any(form.fullmatch(_below(prefix, file)) for form in _JOB_FILES)]
        if any(_is_pointer(store.get(file.key)) for file in ours if _POINTER.fullmatch(_below(prefix, file))):
            found[prefix] = ours
    return found


def prepared_files(prefix: str, files: list[Listed]) -> list[Listed]:
    """Of a job's files: its examples, and any model that it does not share."""
    return [file for file in files if _PREPARED.fullmatch(_below(prefix, file))]


def shared_models(store: Store, namespace: str | None) -> dict[str, list[Listed]]:
    """Our files in each folder of a model, by its prefix."""
    found = {}
    for prefix, files in _folders(store, "models", namespace, _MODEL_FOLDER).items():
        with suppress(ValueError):
            if mark := store.get_record(f"{prefix}/{MODEL_MARK}", ModelMark):
                found[prefix] = [file for file in files if _below(prefix, file) in (MODEL_MARK, *mark.files)]
    return found


def models_used_by(store: Store, prefix: str, files: list[Listed]) -> set[str]:
    """The prefixes of the shared models that a job's runs name."""
    contents = (store.get(file.key) for file in files if _LINKS.fullmatch(_below(prefix, file)))
    keys = (JobLinks.model_validate_json(content, extra="ignore").model for content in contents if content)
    return {model_prefix(prefix.split("/")[1], key) for key in keys if key}


def cache_folders(store: Store) -> dict[str, list[Listed]]:
    """The files in which back ends keep compiled programs and timings, by their folder's prefix."""
    form = re.compile(rf"({TENANTS_FOLDER}/[^/]+/)?caches/({'|'.join(backend_names())})-{_KEY}(?=/[^/]+$)")
    return _folders(store, "caches", None, form) | _folders(store, TENANTS_FOLDER, None, form)


def unfinished_engines(store: Store, namespace: str | None, jobs: dict[str, list[Listed]]) -> dict[str, list[Listed]]:
    """Our files in each folder of an engine whose publishing or removal was cut short. `jobs` is from job_folders."""
    found, names = {}, engine_file_names()
    for prefix, files in _folders(store, "engines", namespace, _ENGINE_FOLDER).items():
        if any(_below(prefix, file) == ENGINE_FILE for file in files):
            continue
        ours = [file for file in files if _below(prefix, file) in names]
        if ours and (_holds_trials(store, prefix) or _is_named_by_a_study(store, prefix, jobs)):
            found[prefix] = ours
    return found


def _is_pointer(content: bytes | None) -> bool:
    return re.fullmatch(rf'\{{\s*"prepared": "{_KEY}"\s*\}}'.encode(), content or b"") is not None


def _holds_trials(store: Store, prefix: str) -> bool:
    from enginetune.tuning.search.trial import Trial

    with suppress(ValueError):
        Trial.model_validate_json((store.get(f"{prefix}/{TRIALS_FILE}") or b"").partition(b"\n")[0], extra="ignore")
        return True
    return False


def _is_named_by_a_study(store: Store, prefix: str, jobs: dict[str, list[Listed]]) -> bool:
    """Each trial in a journal has the name of the engine that its run is to publish."""
    _, namespace, name = prefix.split("/")
    mention = json.dumps({"run": name})[1:-1].encode()
    return any(
        mention in (store.get(file.key) or b"")
        for job, files in jobs.items()
        if job.startswith(f"jobs/{namespace}/{name.partition('-')[0]}")
        for file in files
        if _JOURNAL_ENTRY.fullmatch(_below(job, file))
    )


def _folders(store: Store, top: str, namespace: str | None, form: re.Pattern[str]) -> dict[str, list[Listed]]:
    folders = defaultdict(list)
    for file in store.listing(f"{top}/{namespace}" if namespace else top):
        if folder := form.match(file.key):
            folders[folder[0]].append(file)
    return folders


def _below(prefix: str, file: Listed) -> str:
    return file.key.removeprefix(f"{prefix}/")
