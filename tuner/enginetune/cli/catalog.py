"""`enginetune catalog`, and its commands that only read."""

import logging
from typing import Annotated

import typer

from enginetune.api.errors import BadInputError
from enginetune.catalog import resolve as resolving
from enginetune.catalog.locate import entry_at
from enginetune.cli import catalog_changes as changes
from enginetune.cli import catalog_transfers as transfers
from enginetune.cli import flags, listing
from enginetune.cli.flags import (
    AnyModel,
    ClusterFlag,
    Context,
    Device,
    Json,
    Kubeconfig,
    Model,
    Namespace,
    Runtimes,
    StoreFlag,
    TargetName,
    errors_as_json,
    print_json,
)
from enginetune.cli.help import add_command, add_group
from enginetune.cli.python.console import err

logger = logging.getLogger(__name__)


def register(app: typer.Typer) -> None:
    summary = "Find, fetch, promote and prune engines, in a folder or a cluster."
    group = add_group(app, "catalog", summary, "catalog list", "catalog pull resnet50 served/ --cluster")
    add_command(
        group, list_engines, "catalog list --current", "catalog list --stale --runtime onnxruntime=1.33.0", name="list"
    )
    add_command(group, show, "catalog show resnet50-gpu-3fa9c2d1 --json")
    add_command(group, resolve, "catalog resolve resnet50 --device 9.0")
    transfers.register(group)
    changes.register(group)


def list_engines(
    model: AnyModel = None,
    namespace: Namespace = None,
    target: TargetName = None,
    current: Annotated[bool, typer.Option("--current", help="Only the current engines.")] = False,
    stale: Annotated[bool, typer.Option("--stale", help="Only those that the runtimes cannot load.")] = False,
    runtime: Runtimes = None,
    as_json: Json = False,
    store: StoreFlag = None,
    cluster: ClusterFlag = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """List the engines.

    With --stale --runtime, see what an upgrade would leave unloadable.
    """
    with errors_as_json(as_json):
        if runtime and not stale:
            raise BadInputError("--runtime goes with --stale.")
        catalog = flags.catalog(store, cluster, kubeconfig, context, namespace, target)
        entries, currents = catalog.list(model, current=current), catalog.read(model).currents
        versions: dict[str, str] = {}
        if stale:
            versions, unknown = resolving.stale(entries, flags.platform(None, runtime).versions)
            entries = [entry for entry in entries if entry.name in versions]
            for name in sorted(unknown):
                logger.warning(
                    "%s engines were not checked, as it cannot run here. Add --runtime %s=VERSION.", name, name
                )
    if as_json:
        print_json([listing.as_json(entry, currents, versions.get(entry.name)) for entry in entries])
    elif entries:
        listing.print_table(entries, currents, versions)
    else:
        err.print(f"No {'stale ' if stale else ''}engines found in {catalog}.", soft_wrap=True)


def show(
    engine: Annotated[str, typer.Argument(metavar="ENGINE|MODEL", help="A name in the catalog, a folder or a URI.")],
    namespace: Namespace = None,
    target: TargetName = None,
    as_json: Json = False,
    store: StoreFlag = None,
    cluster: ClusterFlag = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show what is known of one engine."""
    with errors_as_json(as_json):
        catalog = flags.catalog(store, cluster, kubeconfig, context, namespace, target)
        if catalog.is_location(engine):
            entry, currents = entry_at(engine), None
        else:
            entry, currents = catalog.show(engine), catalog.read().currents
    if as_json:
        print_json(listing.as_json(entry, currents))
    else:
        listing.print_details(entry, currents)


def resolve(
    model: Model,
    namespace: Namespace = None,
    target: TargetName = None,
    device: Device = None,
    runtime: Runtimes = None,
    as_json: Json = False,
    store: StoreFlag = None,
    cluster: ClusterFlag = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Name the engine that will load here, or say why none will.

    --device and --runtime describe another machine.
    """
    with errors_as_json(as_json):
        catalog = flags.catalog(store, cluster, kubeconfig, context, namespace, target)
        entry = catalog.resolve(model, flags.platform(device, runtime))
    if as_json:
        print_json(listing.as_json(entry, catalog.read().currents))
    else:
        print(entry.name)
