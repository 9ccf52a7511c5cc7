"""The class `enginetune.Catalog`, and `enginetune.load`, which opens an engine by its folder, its URI or its name."""

import builtins
import functools
import logging
import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path

from enginetune.api.catalog import Entry
from enginetune.api.engine import Comparison
from enginetune.api.errors import BadInputError, EngineNotFoundError, InvalidEngineError
from enginetune.api.messages import argument
from enginetune.api.spec import DNS_LABEL
from enginetune.api.units import to_seconds
from enginetune.catalog import base
from enginetune.catalog import pull as pulling
from enginetune.catalog.cluster import ClusterCatalog
from enginetune.catalog.files import verified
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.leases import leased
from enginetune.catalog.locate import Place, entry_for, fetch_entry, is_location, is_path, origin_of, resolve, stand_for
from enginetune.catalog.prune import Pruning, Removal, delete
from enginetune.catalog.rules.admission import why_held
from enginetune.catalog.rules.listing import Listing, stop_for
from enginetune.catalog.rules.promote import promotion_of
from enginetune.pipelines import engine as loading
from enginetune.pipelines.engine import PipelineEngine
from enginetune.runtime.loading import HERE, Platform
from enginetune.runtime.stored import LocalEngine, Origin, fetch

_CHECK_SECONDS = 6

logger = logging.getLogger(__name__)


class Catalog:
    """The tuned engines in a folder, a bucket or a cluster, and which of them are current.

        catalog = enginetune.Catalog("enginetune-output")
        for entry in catalog.list():
            print(entry.name, entry.spec.latency_ms.p50)
        engine = catalog.load("resnet50")

    With no argument it is that of ./enginetune-output if there is one, else the cluster's. `namespace` and `target`
    narrow it. A model goes by its name, by NAME@VERSION, or by the start of its digest.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | None = None,
        *,
        cluster: bool = False,
        kubeconfig: str | None = None,
        context: str | None = None,
        namespace: str | None = None,
        target: str | None = None,
    ) -> None:
        self.place = Place(os.fspath(store) if store else None, cluster, kubeconfig, context)
        self.namespace, self.target = namespace and checked_namespace(namespace, argument("namespace")), target

    def __str__(self) -> str:
        return str(self._opened)

    def list(self, model: str | None = None, *, current: bool = False) -> builtins.list[Entry]:
        """Returns all engines or those of one model, oldest first. With `current`, only those that serve."""
        listing = self.read(model)
        entries, damage = listing.matching(model) if model else listing.entries, listing.damage_of(model)
        if current:
            stop_for(damage)
            currents = listing.currents
            entries = [entry for entry in entries if entry.name in currents]
        for each in damage:
            logger.warning("%s", each.message)
        return sorted(entries, key=lambda entry: (entry.slot, entry.created, entry.state.revision))

    def show(self, name: str) -> Entry:
        """Returns the engine of this name, or the current one of a model."""
        return entry_for(name, self.read(name))

    def resolve(self, model: str, platform: Platform = HERE) -> Entry:
        """Returns the model's engine that loads here, or raises IncompatibleEngineError with the reasons."""
        listing = self.read(model)
        if not listing.matching(model) and listing.named(model):
            raise listing.not_found("model", model, (entry.slot.model for entry in listing.entries))
        return self.choose(model, platform)

    def load(self, engine_or_model: str, *, digest: str | None = None, any_version: bool = False) -> PipelineEngine:
        """Load an engine by its name, or the one of a model that `resolve` gives."""
        entry = self.show(engine_or_model) if any_version else self.choose(engine_or_model, HERE)
        return loading.load(fetch_entry(self._opened, entry).folder, digest=digest, any_version=any_version)

    def fetch(self, engine: str | os.PathLike[str]) -> LocalEngine:
        """Returns the verified files of the engine in a folder, at a URI, of that name, or current for a model."""
        reference = os.fspath(engine)
        if not isinstance(engine, str) or self.is_location(reference):
            return fetch(reference)
        return fetch_entry(self._opened, self.show(reference))

    def is_location(self, reference: str) -> bool:
        """True if a reference is a folder or a URI. In a catalog that was named, a name counts before a folder."""
        if is_path(reference) or self.place == Place():
            return is_location(reference)
        return is_location(reference) and not self._has(reference)

    def pull(self, engine_or_model: str, folder: str | os.PathLike[str], platform: Platform = HERE) -> LocalEngine:
        """Copy an engine into a folder and verify it. It also takes the folder or the URI of an engine."""
        # `pull fraud fraud` must not find the folder of its last pull.
        if self.is_location(engine_or_model) and (
            is_path(engine_or_model) or Path(engine_or_model).resolve() != Path(folder).resolve()
        ):
            return pulling.pull(Origin.at(engine_or_model), None, Path(folder))
        entry = self.choose(engine_or_model, platform)
        with origin_of(self._opened, entry) as origin:
            return pulling.pull(origin, entry.spec.digest, Path(folder))

    def push(
        self, engine: str | os.PathLike[str], uri: str, *, base: str | None = None, architecture: str | None = None
    ) -> str:
        """Copy an engine to oci://REGISTRY/REPOSITORY[:TAG], alone or on a `base` image. Returns its URI by digest."""
        from enginetune.store.oci.image import push
        from enginetune.store.oci.registry import Registry

        Registry(uri)  # A wrong reference fails before a download.
        fetched = self.fetch(engine)
        if isinstance(engine, str) and not self.is_location(engine) and (entry := self.show(engine)).held_back:
            logger.warning("%s is held back, as %s. It is pushed all the same.", entry.name, why_held(entry.state))
        return push(fetched.folder, fetched.record, uri, base, architecture)

    def import_engine(
        self,
        engine: str | os.PathLike[str],
        *,
        model_name: str | None = None,
        model_version: str | None = None,
        promote: bool = True,
        samples: str | os.PathLike[str] | None = None,
        into: str | None = None,
    ) -> Entry:
        """Take in the engine in a folder or at a URI, such as a refitted one. It meets the regression check.

        It goes to this catalog's namespace and target if those are set. In a cluster, `into` names the store.
        """
        from enginetune.catalog.importing import Import
        from enginetune.cli.python.settings import absolute
        from enginetune.tuning.regression.compare import compare
        from enginetune.tuning.regression.inputs import inputs_for

        fetched, catalog = fetch(os.fspath(engine)), self.place.open(create=True)
        if into and isinstance(catalog, StoreCatalog):
            raise BadInputError(
                argument("into") + ": only a cluster's catalog has other stores. Name it as the store instead."
            )

        def side_by_side(before: LocalEngine, after: LocalEngine) -> Comparison:
            calls, probes = inputs_for(after, absolute(samples) if samples else None)
            return compare(before, after, calls, _CHECK_SECONDS, probes=probes)

        where = (self.namespace, self.target, model_name, model_version)
        return Import(catalog, side_by_side, *where, promote, into).run(fetched, str(engine))

    def promote(self, engine_or_model: str, *, rollback: bool = False, unpin: bool = False) -> Entry:
        """Make an engine current and pin it, or go back to a model's earlier one. Returns the one now current.

        A model's name stands for its newest engine, if that has passed the regression check and waits.
        """
        with (catalog := self._opened).locked():
            changes = promotion_of(engine_or_model, listing := self.read(), rollback=rollback, unpin=unpin)
            chosen, state = changes[0]
            # Unpinning a damaged engine is how another gets to replace it.
            if not (unpin and chosen.name in listing.currents):
                store_uri, _, folder = chosen.spec.uri.rpartition("/")
                with catalog.connect(store_uri) as store:
                    verified(store, folder, chosen.spec.digest)
            catalog.change(changes)
        return chosen.replace(state=state)

    def delete(self, engine_or_model: str, *, force: bool = False) -> builtins.list[Removal]:
        """Remove an engine, or all of a model, with their files. A current one goes only with `force`."""
        with self._opened.locked():
            return list(delete(engine_or_model, self.read(), self._opened, force=force))

    def prune(
        self,
        model: str | None = None,
        *,
        keep: int = 1,
        idle: str = "24h",
        sweep: Sequence[str] = (),
        dry_run: bool = False,
    ) -> tuple[builtins.list[Removal], builtins.list[str]]:
        """Remove unused engines and abandoned studies. Returns what went, and why anything else could not."""
        try:
            untouched = timedelta(seconds=to_seconds(idle))
        except (ValueError, OverflowError) as error:
            raise BadInputError(argument("idle") + f": {error}.") from None
        if model and not (listing := self.read(model)).matching(model) and not listing.damage_of(model):
            logger.warning("%s", listing.not_found("model", model, (entry.slot.model for entry in listing.entries)))
        if keep < 0:
            raise BadInputError(argument("keep") + ": give a number of zero or more.")
        if sweep and isinstance(self._opened, StoreCatalog):
            raise BadInputError(
                argument("sweep") + ": only a cluster's catalog has other stores. Name the bucket as the store instead."
            )
        return Pruning(self._opened, self.namespace, model, keep, untouched, dry_run, tuple(sweep), self.target).run()

    def read(self, choice: str | None = None) -> Listing:
        """Reads enough of the catalog to look `choice` up. A large cluster answers far sooner for one model."""
        if choice and isinstance(self._opened, ClusterCatalog):
            listing = self._opened.read(self.namespace, model := choice.partition("@")[0])
            if listing.matching(model):
                return listing.narrowed(self.target)
        return self._opened.read(self.namespace).narrowed(self.target)

    def choose(self, engine_or_model: str, platform: Platform = HERE) -> Entry:
        """Returns the engine of this name, or the one of a model that will load on the platform."""
        listing = self.read(engine_or_model)
        if not listing.matching(engine_or_model) and (named := listing.named(engine_or_model)):
            return named
        candidates = listing.of_model(engine_or_model)
        if "@" in engine_or_model:
            return stand_for(candidates, platform, versioned=True)
        found = resolve(candidates, platform)
        if found.passed_over:
            logger.warning("Taking an earlier engine, since the current one does not load: %s", found.passed_over)
        return found.entry

    def lease(self, entry: Entry) -> AbstractContextManager[object]:
        """Keeps every prune from removing an engine while the block runs."""
        return leased(entry.spec.uri, self._opened.connect)

    @functools.cached_property
    def _opened(self) -> base.CatalogBackend:
        return self.place.open()

    def _has(self, name: str) -> bool:
        listing = self.read()
        return bool(listing.matching(name) or listing.damage_of(name) or listing.named(name))


def checked_namespace(name: str, field: str = "NAMESPACE") -> str:
    if not re.fullmatch(DNS_LABEL, name):
        raise BadInputError(field + ": give a short name of lower-case letters, digits and dashes.")
    return name


def load(uri: str | os.PathLike[str], *, digest: str | None = None, any_version: bool = False) -> PipelineEngine:
    """Load an engine with its tuned settings.

        engine = enginetune.load("resnet50")
        engine = enginetune.load("oci://registry.example.com/models/resnet50:h100")

    It takes a folder, a file://, s3://, gs://, az:// or oci:// URI, or the name of a model or an engine in the catalog
    of ./enginetune-output, or else of the cluster. For another catalog, see `Catalog.load`.

    Every file is checked against its digest, and `digest` pins engine.json itself. The device and the runtime must
    be those that it was tuned for. `any_version` tries another version of the runtime, on which it was not tested.
    """
    if not isinstance(uri, str) or is_location(uri):
        return loading.load(uri, digest=digest, any_version=any_version)
    try:
        return Catalog().load(uri, digest=digest, any_version=any_version)
    except EngineNotFoundError as error:
        what = f"{uri} has no engine.json" if os.path.lexists(uri) else f"There is no folder {uri}"
        raise InvalidEngineError(f"{what}. {error}") from None
