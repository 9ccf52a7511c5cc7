"""The name and the version under which a model goes in the catalog, where its job gives none."""

import posixpath
import re

from enginetune.api.base import fingerprint

_TIME = r"[-_T]?\d\d(?:[-_:]?\d\d){1,2}(?:\.\d+)?(?:Z|\+\d\d:?\d\d)?"
_DATE = rf"20[23]\d(?:[-_.]?(?:0[1-9]|1[0-2])[-_.]?[0-3]\d(?:{_TIME})?|[-_]?W\d\d|[-_][0-5]\d)"
_NUMBER = r"\d+(?:[-_.]\d+)*"
_COUNTED = "v|ver|version|rev|release|date|dt|week|run|epoch|step|checkpoint|ckpt|model"
_VERSION = re.compile(
    rf"(?:(?:{_COUNTED})[-_=]?v?|\w+=)?(?:{_DATE}|{_NUMBER}(?:[-_.]?(?:rc|alpha|beta|dev|post)[-_.]?\d*)?)|v{_NUMBER}[a-z]",
    re.IGNORECASE,
)
_ORDERED = re.compile(rf"(?:{_COUNTED}|rc|[-_.:=+TWZ\d])+", re.IGNORECASE)
_DATED = re.compile(rf"(?P<first>{_DATE})[-_.]+|[-_.]+v?(?P<last>{_DATE})$", re.IGNORECASE)
# What exporters, model registries and people call the place of any model.
_GENERIC = re.compile(
    r"((onnx|saved|best|final|last|latest|trained|exported|pytorch|torch|tf)[_.-])*model([_.-].*)?|(model|snapshot|checkpoint|version|release|artifact|output|export|weight|run)s?|onnx|exported"
    r"|resolve|main|latest|current|best|last|final|prod|production|staging|fp16|fp32|int8|quantized|optimized"
    r"|(?=.*\d.*\d)[0-9a-f]{7,}|[0-9a-f]{32,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[a-z0-9]+:",
    re.IGNORECASE,
)
_LONGEST_VERSION = 63
_STAGE = re.compile("model|latest|current|best|last|final|prod|production|staging", re.IGNORECASE)
# Hive's folders such as customer=17 are versions only if their key is one of these.
_VERSION_KEY = re.compile(rf"(?:{_COUNTED}|year|month|day|hour)=|[^=]*$", re.IGNORECASE)
_NUMBERED = re.compile(rf"(.+?)[-_.](?:v|ver|version){_NUMBER}", re.IGNORECASE)
_SUFFIX = re.compile(r"\.(onnx|pt2|safetensors|json)$", re.IGNORECASE)
HUB_REF = r"refs/(?:pr/\d+|convert/[\w.-]+)"
"""The revisions on the Hugging Face Hub that have slashes in their names: pull requests and conversions."""
REGISTERED = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[^/@]+)|/(?P<version>\d+))/?")
"""A model in an MLflow registry."""


def is_uri(text: str) -> bool:
    """False for a path on this machine."""
    return "://" in text or text.startswith("models:/")


def is_version(text: str) -> bool:
    """True if the text is a number or a date, such as v1, 2026-52 or checkpoint-500."""
    return _VERSION.fullmatch(text) is not None


def derived_identity(uri: str) -> tuple[str, str | None]:
    """Returns the last part of a path that names something, and the versions or dates in it and below it.

    fraud/v1/model.onnx is fraud at v1, and fraud-2026-12-20.onnx is fraud at that date.
    """
    if registered := REGISTERED.fullmatch(uri):
        return re.sub(r"[^A-Za-z0-9_.]+", "-", registered["name"])[:63].strip("-_.") or "model", registered["version"]
    versions: list[str] = []
    uri = re.sub(rf"^(hf://(?:datasets/)?[^/]+/[^/]+)@{HUB_REF}", r"\1", uri)
    for part in reversed(_SUFFIX.sub("", uri.partition("?")[0]).split("/")):
        name = part.partition("@")[0].split("--")[-1]
        if is_version(name):
            versions.append(re.sub(r"^(.*=|model[-_]?)", "", name))
            continue
        # A repository's name is its identity, even with a date in it.
        dated = None if uri.startswith("hf://") or "--" in part else _DATED.search(name)
        if dated and (dated["last"] or dated.start() == 0):
            name = name.replace(dated[0], "")
            versions.append(dated["first"] or dated["last"])
        if name and not _GENERIC.fullmatch(name):
            break
    else:
        name = "model"
    return name, "-".join(reversed(versions))[:_LONGEST_VERSION] or None


def lineage_of(uri: str) -> str:
    """Returns a key that is equal for two URIs only if they plainly are versions of one model.

    Such URIs differ in nothing but versions, dates, revisions on the Hub, and words such as latest.
    """
    if registered := REGISTERED.fullmatch(uri):
        return fingerprint(["models:", registered["name"]])
    path = re.sub(r"^file://|(?<=://)[^/]*@|\?.*", "", uri)
    path = re.sub(rf"^(hf://(?:datasets/)?[^/]+/[^/@]+)@(?:{HUB_REF}|[^/]+)", r"\1", path)
    path = re.sub(r"/(?:snapshots|resolve)/[^/]+", "", _SUFFIX.sub("", path))
    parts = [
        part if uri.startswith("hf://") else _DATED.sub("", part)
        for part in posixpath.normpath(path).split("/")
        if not (_STAGE.fullmatch(part) or (is_version(part) and _VERSION_KEY.match(part)))
    ]
    return fingerprint([part for part in parts if part.lower() != "model"])


def without_version(name: str) -> str | None:
    """Returns fraud for fraud-v2, and None for a name that does not end in a version."""
    found = _NUMBERED.fullmatch(name)
    return found[1] if found else None


def is_earlier(version: str | None, other: str | None) -> bool:
    """True if a version comes before the other. Only numbers or dates of one form have an order, unlike commits."""
    if not (version and other and _has_order(version) and _has_order(other)):
        return False
    ours, theirs = ([int(number) for number in re.findall(r"\d+", text)] for text in (version, other))
    return re.sub(r"\d+", "0", version) == re.sub(r"\d+", "0", other) and ours < theirs


def _has_order(version: str) -> bool:
    """False for a week without its year, which starts over, and for a date that may begin with the day or month."""
    return bool(_ORDERED.fullmatch(version)) and not re.fullmatch(
        r"(week|w)[-_=]?\d\d?|\D*\d\d?[-_.]?\d\d?[-_.]?20[23]\d", version, re.IGNORECASE
    )
