"""Keeps a registry in step with a catalog, for servers that have no keys to the store."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from enginetune.api.catalog import Entry
from enginetune.api.errors import EnginetuneError
from enginetune.catalog.base import CatalogBackend
from enginetune.catalog.locate import origin_of
from enginetune.catalog.rules.listing import Listing
from enginetune.runtime.stored import fetch
from enginetune.store.oci.image import push, pushed_manifest
from enginetune.store.oci.registry import Registry


def repository_for(prefix: str, entry: Entry) -> str:
    model = re.sub(r"[^a-z0-9]+", "-", entry.slot.model.lower()).strip("-") or "model"
    return f"{prefix.rstrip('/')}/{entry.slot.namespace}/{model}"


def mirror(
    catalog: CatalogBackend, listing: Listing, prefix: str, base: str | None, is_reachable: Callable[[Entry], bool]
) -> tuple[list[str], list[str]]:
    """Pushes each engine that has been current under its name, and points the tag of each target at its current one.

    Returns the tags that were written, and why any others were not.
    """
    written, problems, currents = [], [each.message for each in listing.damage], listing.currents
    owners: dict[tuple[str, str], str] = {}
    for entry in sorted(filter(is_reachable, listing.entries), key=lambda entry: entry.created):
        if not (entry.name in currents or (entry.state.revision and not entry.held_back)):
            continue
        repository, target = repository_for(prefix, entry), entry.slot.target
        if (owner := owners.setdefault((repository, target), entry.slot.model)) != entry.slot.model:
            problems.append(f"{entry.slot.model} would share {repository} with {owner}. Give it another model.name.")
            continue
        try:
            registry = Registry(repository, pushes=True)
            if not pushed_manifest(registry, entry.name, entry.spec.digest):
                with tempfile.TemporaryDirectory() as cache, origin_of(catalog, entry) as origin:
                    engine = fetch(origin, entry.spec.digest, Path(cache))
                    push(engine.folder, engine.record, f"{repository}:{entry.name}", base)
                written.append(f"{repository}:{entry.name}")
            if entry.name in currents and not pushed_manifest(registry, target, entry.spec.digest):
                registry.put_manifest(target, registry.manifest(entry.name) or b"")
                written.append(f"{repository}:{target}")
        except EnginetuneError as error:
            problems.append(str(error))
    return written, list(dict.fromkeys(problems))
