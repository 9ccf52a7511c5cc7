"""Every key in a store. Each form is declared once, and both builds keys and parses them."""

import re
import string
from collections.abc import Mapping

_HASH = "[0-9a-f]{16}"
# Any other part is one segment of a path.
_PARTS = {
    "uid": "local|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "key": _HASH,
    "study": f"[a-z0-9-]+-{_HASH}",
    "number": "[0-9]{8,}",
    "attempt": "[0-9a-f]{32}",
    "path": ".+",
}

LOCAL_UID = "local"
"""Stands in for the uid of a TuningJob when a job runs on one machine."""


def is_hash(text: str) -> bool:
    """Returns whether a text can be the `key` part of a form."""
    return re.fullmatch(_HASH, text) is not None


class Form:
    """The form of a key or of a folder's prefix, with its parts in braces."""

    def __init__(self, template: str, ending: str = "") -> None:
        self._template, self._ending = template, ending
        pieces = [(text, part) for text, part, _, _ in string.Formatter().parse(template)]
        self._pattern = re.compile(
            "".join(
                re.escape(text) + (f"(?P<{part}>{_PARTS.get(part, '[^/]+')})" if part else "") for text, part in pieces
            )
        )

    def __truediv__(self, below: str) -> "Form":
        return Form(f"{self._template}/{below}", below)

    def __call__(self, **parts: str) -> str:
        return self._template.format(**parts)

    def within(self, folder: str, **parts: str) -> str:
        """Builds a key from the prefix of its folder, for a form that was declared as `FOLDER / ending`."""
        return f"{folder}/{self._ending.format(**parts)}"

    def parse(self, key: str) -> Mapping[str, str] | None:
        """Returns the parts of a key, or None if it has another form."""
        found = self._pattern.fullmatch(key)
        return found.groupdict() if found else None

    def parse_within(self, folder: str, key: str) -> Mapping[str, str] | None:
        """Returns the parts that `within` would build this key from, or None if there are none."""
        return Form(self._ending).parse(key.removeprefix(f"{folder}/"))

    def split(self, uri: str) -> tuple[str, Mapping[str, str]] | None:
        """Returns the store's root and the key's parts, if a URI or a path ends in a key of this form."""
        found = re.fullmatch(f"(?:(.*)/)?{self._pattern.pattern}/*", uri, re.DOTALL)
        if not found:
            return None
        root = "." if found[1] is None else found[1]
        if root.endswith(":/"):  # What looked like the key's first folder is the name of a bucket or a host.
            return None
        return f"{root}/" if root in ("", "file://") else root, found.groupdict()

    def folder_of(self, key: str) -> str | None:
        """Returns the prefix of the folder of this form that holds the key, if one does."""
        found = self._pattern.match(key)
        return found[0] if found and key[found.end() :].startswith("/") else None

    def listing(self, **parts: str | None) -> str:
        """Returns the deepest folder that holds all keys of this form with these parts."""
        segments = []
        for segment in self._template.split("/"):
            try:
                segments.append(segment.format(**{name: value for name, value in parts.items() if value}))
            except KeyError:
                break
        return "/".join(segments)


ENGINE = Form("engines/{namespace}/{name}")
ENGINE_RECORD = ENGINE / "engine.json"
LEASE = Form("leases/{namespace}/{name}/{server}")
"""An empty object that a server renews while it runs the engine."""

STATE = Form("catalog/{namespace}/{name}.json")
"""An engine's promotion state. A cluster has that in the labels of its Engines."""
CHECK = Form("catalog/{namespace}/checks/{name}.json")
"""An engine's regression check, as stored beside a state that has no checksum."""

MODEL = Form("models/{namespace}/{key}")
"""The one copy of a model that a namespace's jobs share."""
MODEL_MARK = MODEL / "enginetune-model.json"
MODEL_COPY_FILE = MODEL / "{path}"

JOB = Form("jobs/{namespace}/{job}/{uid}")
RUN = JOB / "runs/{key}.json"
RUN_LINKS = JOB / "runs/{key}.links.json"
PREPARED = JOB / "prepared/{key}"
PREPARED_FILE = PREPARED / "{path}"
PARTLY_PREPARED_FILE = JOB / "prepared/{key}.partial/{path}"
"""What a job of release 0.1.0 left behind if it was killed while it prepared."""
STUDY = JOB / "studies/{study}"
JOURNAL_ENTRY = STUDY / "{number}.json"
STAGING = JOB / "publishing/{name}"
STAGING_CHOICE = STAGING / "choice.json"
STAGED_FILE = STAGING / "{attempt}/{path}"

PREPARE_FAILURE = Form("reports/{namespace}/{job}/prepare.html")
TARGET_FAILURE = Form("reports/{namespace}/{job}/targets/{target}.html")

CACHE = Form("caches/{backend}-{key}")
CACHE_FILE = CACHE / "{name}"
HINT = Form("hints/{key}.json")
PROBE = Form("checks/{name}")
"""A key that is written or read only to test the store."""

TENANT = Form("tenants/{tenant}")
"""A tenant's own store within a cluster's. For one whose data is at the top, it has only the SHARED forms."""
TENANT_CACHE = TENANT / "caches/{backend}-{key}"
OWNED = (ENGINE, JOB, LEASE, MODEL, PREPARE_FAILURE)
"""A form for each top folder of a cluster's store that has a folder for each namespace."""
SHARED = (CACHE, HINT, PROBE)
"""A form for each top folder of a cluster's store that has none."""

# These are only in the output folder of `enginetune tune`.
SAMPLES = Form("samples")
MODULE = Form("modules/{name}.onnx")
SCRATCH = Form("scratch/{namespace}.{job}")
JOB_LOCK = Form("scratch/{namespace}.{job}.lock")
REUSE_LOCK = Form("scratch/{namespace}.{key}.work.lock")
CATALOG_LOCK = Form("scratch/catalog.lock")
