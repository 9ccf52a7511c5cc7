"""Finds the catalog that a user's words name, and in it the engine that will load, or says of each why it will not."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from enginetune.api.catalog import Entry
from enginetune.api.engine import ENGINE_FILE
from enginetune.api.errors import BackendUnavailableError, BadInputError, EngineNotFoundError, IncompatibleEngineError
from enginetune.api.messages import argument, joined
from enginetune.api.spec import BackendName, DeviceKind, Goal
from enginetune.backends.registry import backend
from enginetune.catalog.base import CatalogBackend
from enginetune.catalog.cluster import ClusterCatalog
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.kube import Api, Login
from enginetune.catalog.rules.admission import hold_note, why_held
from enginetune.catalog.rules.listing import Listing
from enginetune.catalog.rules.succession import by_slot, foremost, succession
from enginetune.runtime.loading import HERE, Platform, mismatch
from enginetune.runtime.stored import RETRY_TIMEOUT_SECONDS, LocalEngine, Origin, catalog_spec, fetch
from enginetune.store import layout
from enginetune.store.connect import local_path
from enginetune.store.objects import Store, bytes_digest

DEFAULT_OUTPUT = "enginetune-output"
_MOST_REASONS = 12
_LINK_SECONDS = 120


@dataclass(frozen=True)
class Place:
    """The choice of a catalog. With nothing set: that of ./enginetune-output if there is one, else the cluster's."""

    store: str | None = None
    cluster: bool = False
    kubeconfig: str | None = None
    context: str | None = None

    def open(self, *, create: bool = False) -> CatalogBackend:
        """Opens the catalog. With `create`, a folder that is to get its first engine need not exist."""
        login = Login(self.kubeconfig, self.context)
        wants_cluster = self.cluster or self.kubeconfig or self.context
        if self.store and wants_cluster:
            cluster_arguments = (argument(name) for name in ("cluster", "kubeconfig", "context") if getattr(self, name))
            raise BadInputError(
                "Name one catalog: " + argument("store") + " does not go with " + joined(", ", cluster_arguments) + "."
            )
        if create and (self.store or not (wants_cluster or login.file or login.in_pod)):
            Store(self.store or DEFAULT_OUTPUT)
            return _store_catalog(self.store or DEFAULT_OUTPUT)
        if self.store or (not wants_cluster and Path(DEFAULT_OUTPUT, layout.ENGINE.listing()).is_dir()):
            return _store_catalog(self.store or DEFAULT_OUTPUT)
        if not (wants_cluster or login.file or login.in_pod):
            raise EngineNotFoundError(
                f"There is no catalog here: ./{DEFAULT_OUTPUT} has no engines, and there is no kubeconfig. "
                "Set " + argument("store") + " to the output of a job, or name a " + argument("kubeconfig") + "."
            )
        return ClusterCatalog(Api(login))


def entry_for(reference: str, listing: Listing) -> Entry:
    """Returns the engine of this name, or the one that a model's name stands for."""
    return listing.named(reference) or stand_for(listing.of_model(reference), HERE, versioned="@" in reference)


def is_location(reference: str) -> bool:
    """True for a path or a URI, which needs no catalog. A folder that is named after a model does not hide it."""
    return is_path(reference) or Path(reference[:255], ENGINE_FILE).is_file()


def is_path(reference: str) -> bool:
    """True if the text can be nothing but a path or a URI."""
    return "/" in reference or reference.startswith((".", "~")) or reference == ENGINE_FILE


def entry_at(uri: str) -> Entry:
    """Returns the entry of an engine outside any catalog. Only its record is read."""
    if (folder := local_path(uri)) and os.environ.get("MODEL_INIT_MODE") == "async":
        _wait_for(folder)
    origin = Origin.at(uri)
    record, content = origin.read()
    return Entry(name=record.name, created=record.created, spec=catalog_spec(record, origin.uri, bytes_digest(content)))


def fetch_entry(catalog: CatalogBackend, entry: Entry) -> LocalEngine:
    with origin_of(catalog, entry) as origin:
        return fetch(origin, entry.spec.digest)


@contextmanager
def origin_of(catalog: CatalogBackend, entry: Entry) -> Iterator[Origin]:
    with catalog.connect(entry.spec.uri) as store:
        yield Origin(entry.spec.uri, None if store.folder else store)


def _wait_for(folder: Path) -> None:
    """Waits for a folder that KServe has announced. A container beside ours links it there when that has started."""
    deadline = time.monotonic() + _LINK_SECONDS
    while not os.access(folder, os.F_OK) and time.monotonic() < deadline:
        time.sleep(0.1)


def _store_catalog(uri: str) -> StoreCatalog:
    if (folder := local_path(uri)) and not folder.is_dir():
        raise BadInputError(f"There is no folder {folder}. Set " + argument("store") + " to the output of a job.")
    return StoreCatalog(Store(uri, retry_timeout=RETRY_TIMEOUT_SECONDS))


@dataclass(frozen=True)
class Resolution:
    """The engine that was picked for a platform."""

    entry: Entry
    passed_over: str | None
    """Why the current engine of its slot was not taken, if it was not."""


def resolve(entries: list[Entry], platform: Platform) -> Resolution:
    """Picks among one model's engines. Current engines come first, then the GPU, then the very same device."""
    _check_one_owner(entries)
    choices, reasons = [], {}
    for slot, group in by_slot(entries).items():
        line = succession(group, slot)
        for entry in sorted(group, key=lambda entry: line.index(entry) if entry in line else len(line)):
            if reason := mismatch(entry.spec, platform) or _why_barred(entry, line):
                reasons[entry.name] = f"{entry.name} {reason}"
            else:
                choices.append(Resolution(entry, reasons.get(line[0].name)))
                break
    if not choices:
        listed = [f"  {reason}" for reason in reasons.values()]
        listed[_MOST_REASONS:] = [f"  ... and {len(listed) - _MOST_REASONS} more"] * (len(listed) > _MOST_REASONS)
        raise IncompatibleEngineError("\n".join([f"No engine of {entries[0].slot.model} can be used:", *listed]))
    return min(choices, key=lambda choice: _preference(choice, platform))


def stand_for(entries: list[Entry], platform: Platform, *, versioned: bool = False) -> Entry:
    """Returns the engine that a model stands for where it need not load: the current one, or the version's."""
    _check_one_owner(entries)
    leaders = [foremost(group) for group in by_slot(entries).values()]
    if not (eligible := [entry for entry in leaders if versioned or not entry.held_back]):
        first = leaders[0]
        raise EngineNotFoundError(f"{first.slot.model} has no current engine. {hold_note(first.name, first.state)}")
    if len(eligible) == 1:
        return eligible[0]
    if loadable := [Resolution(entry, None) for entry in eligible if not mismatch(entry.spec, platform)]:
        return min(loadable, key=lambda choice: _preference(choice, platform)).entry
    targets = ", ".join(sorted(entry.slot.target for entry in eligible))
    raise BadInputError(
        f"{entries[0].slot.model} has engines for the targets {targets}. Choose one with " + argument("target") + "."
    )


def stale_engines(entries: list[Entry], versions: Mapping[BackendName, str]) -> tuple[dict[str, str], set[BackendName]]:
    """Maps each engine that these versions, or else the installed ones, cannot load to the version in question.

    Also gives the back ends whose version is not known.
    """
    found, unknown = {}, set()
    for entry in entries:
        name = entry.spec.backend
        try:
            version = versions.get(name) or backend(name).version(entry.spec.device)
        except BackendUnavailableError:
            unknown.add(name)
            continue
        if not backend(name).runs(entry.spec, version):
            found[entry.name] = version
    return found, unknown


def _check_one_owner(entries: list[Entry]) -> None:
    """Refuses to pick among namespaces. A team could otherwise serve in another's place, by taking its model's name."""
    if len(namespaces := sorted({entry.slot.namespace for entry in entries})) > 1:
        raise BadInputError(
            f"The namespaces {', '.join(namespaces)} each have engines of {entries[0].slot.model}. "
            "Choose one with " + argument("namespace") + "."
        )


def _why_barred(entry: Entry, line: list[Entry]) -> str | None:
    """Says why an engine may not serve. An earlier one may only where the platform is not yet upgraded."""
    if entry not in line:
        return f"is held back, as {why_held(entry.state)}. To accept it: enginetune catalog promote {entry.name}"
    current = line[0]
    if entry is not current and current.state.pinned:
        return f"is not used while {current.name} is pinned."
    if entry.spec.model.digest != current.spec.model.digest:
        return "is of an earlier version of the model."
    return None


def _preference(choice: Resolution, platform: Platform) -> tuple[bool, bool, bool, float, str]:
    spec = choice.entry.spec
    cost = spec.latency_ms.p50 if spec.goal is Goal.LATENCY else -spec.throughput
    elsewhere = platform.device_of(spec.device.kind).name != spec.device.name
    return choice.passed_over is not None, spec.device.kind is DeviceKind.CPU, elsewhere, cost, choice.entry.name
