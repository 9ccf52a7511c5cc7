"""Merges scheduling settings into one pod template."""

from collections.abc import Iterable
from typing import Any

from enginetune.api.placement import Placement
from enginetune_operator.kube.client import Manifest
from enginetune_operator.tuningjob.observed import TUNER

# Merged field by field, two of these could make one that neither author meant, or that is not valid.
_REPLACED_WHOLE = ("resources", "affinity", "seccompProfile")


def template_of(placements: Iterable[Placement]) -> Manifest:
    """Merges placements, of which a later one wins. All containers but the tuner become sidecars."""
    template: Manifest = {"metadata": {}, "spec": {"containers": [{"name": TUNER}]}}
    for placement in placements:
        fields = placement.model_dump(mode="json", exclude_none=True, include=set(Placement.model_fields))
        template = merge(template, _with_native_sidecars(fields.pop("podTemplate", {})))
        tuner = {"name": TUNER} | {name: fields.pop(name) for name in ("image", "resources") if name in fields}
        template = merge(template, {"spec": fields | {"containers": [tuner]}})
    return template


def merge(base: Any, over: Any) -> Any:
    """Merges mappings, and joins lists. An item with a name takes the place of its namesake."""
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {
            key: value if key in _REPLACED_WHOLE else merge(base.get(key), value) for key, value in over.items()
        }
    if isinstance(base, list) and isinstance(over, list):
        earlier = {_identity(item): item for item in base}
        # Only the tuner is merged: a job must not slip its own command into a sidecar that the chart trusts.
        later = {(key := _identity(item)): merge(earlier.get(key), item) if _is_tuner(item) else item for item in over}
        return list((earlier | later).values())
    return over


def _identity(item: object) -> str:
    if isinstance(item, dict):
        return repr(item.get("mountPath") or item.get("name") or sorted(item.items()))
    return repr(item)


def _is_tuner(item: object) -> bool:
    return isinstance(item, dict) and item.get("name") == TUNER


def _with_native_sidecars(template: Manifest) -> Manifest:
    """Makes other containers native sidecars, which end with the tuner. Otherwise they would hold the GPU for ever."""
    spec = template.get("spec", {})
    containers = spec.get("containers", [])
    sidecars = [container | {"restartPolicy": "Always"} for container in containers if not _is_tuner(container)]
    arranged = {
        "containers": [container for container in containers if _is_tuner(container)],
        "initContainers": [*spec.get("initContainers", []), *sidecars],
    }
    return template | {"spec": spec | arranged}
