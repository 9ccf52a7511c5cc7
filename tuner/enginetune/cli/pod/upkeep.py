"""What the chart's CronJobs run: retention, and pushing promoted engines. Both keep to the default store."""

import logging
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated

import typer

from enginetune import logs
from enginetune.api.catalog import Entry
from enginetune.api.errors import EnginetuneError
from enginetune.api.units import format_bytes, to_seconds
from enginetune.catalog.cluster import ClusterCatalog
from enginetune.catalog.files import store_of
from enginetune.catalog.kube import Api, Login
from enginetune.catalog.prune import Pruning
from enginetune.store.tenant import Tenant

_Store = Annotated[str, typer.Argument(help="The URI of the default store.")]
_Namespaces = Annotated[list[str] | None, typer.Option("--namespace", help="Only these. By default all.")]

log = logging.getLogger(__name__)


def retain(
    store: _Store,
    keep: Annotated[int, typer.Option(help="Earlier engines to keep for a roll-back.")],
    idle: Annotated[str, typer.Option(help="How long anything must be untouched to go.")],
    first_release: Annotated[bool, typer.Option(help="Also remove engines from before there was retention.")] = False,
    namespaces: _Namespaces = None,
) -> None:
    """Prune the cluster's catalog and its store."""
    logs.for_pod()
    catalog, age, problems = ClusterCatalog(Api(Login())), timedelta(seconds=to_seconds(idle)), []

    def may_go(entry: Entry) -> bool:
        is_old = datetime.now(UTC) - datetime.fromisoformat(entry.created) >= age
        return is_old and _is_in(store, entry) and (first_release or not entry.predates_retention)

    for namespace in _scopes(namespaces):
        pruning = Pruning(catalog, namespace, keep=keep, untouched=age, sweep=(store,), may_go=may_go)
        removals, failed = replace(pruning, keep_for=catalog.kept_by_models(namespace)).run()
        problems += failed
        for removal in removals:
            log.info("Removed the %s %s (%s).", removal.kind, removal.name, format_bytes(removal.bytes))
    if problems:
        raise EnginetuneError("\n".join(["Not all could be pruned:", *problems]))


def mirror(
    store: _Store,
    registry: Annotated[str, typer.Argument(help="oci://REGISTRY/PREFIX")],
    base: Annotated[str | None, typer.Option(help="The image to put each engine on.")] = None,
    namespaces: _Namespaces = None,
) -> None:
    """Push the engines that have been promoted, and move the tag of each target."""
    from enginetune.catalog import mirror as mirroring

    logs.for_pod()
    catalog = ClusterCatalog(Api(Login()))
    problems = []
    for namespace in _scopes(namespaces):
        written, failed = mirroring.mirror(catalog, catalog.read(namespace), registry, base, partial(_is_in, store))
        problems += failed
        for tag in written:
            log.info("Pushed %s.", tag)
    if problems:
        raise EnginetuneError("\n".join(["Not all could be pushed:", *problems]))


def _scopes(namespaces: list[str] | None) -> list[str | None]:
    return [*(namespaces or ())] or [None]


def _is_in(store: str, entry: Entry) -> bool:
    return store_of(entry) in (store.rstrip("/"), Tenant(entry.slot.namespace, entry.tenant or "").root(store))
