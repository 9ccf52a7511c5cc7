"""The commands of `enginetune catalog`. Each calls the Python API's Catalog, and prints its answer."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from enginetune.api.errors import BadInputError, EnginetuneError
from enginetune.catalog.locate import entry_at, stale_engines
from enginetune.catalog.rules.admission import hold_note
from enginetune.catalog.rules.regression import regression_note
from enginetune.cli import admin, flags, listing
from enginetune.cli.flags import (
    AnyModel,
    Device,
    EngineOrModel,
    Json,
    Model,
    Runtimes,
    errors_as_json,
    flag,
    print_json,
    with_catalog,
)
from enginetune.cli.help import add_command, add_group
from enginetune.cli.python.catalog import Catalog
from enginetune.cli.python.console import err, out

logger = logging.getLogger(__name__)


def register(app: typer.Typer) -> None:
    summary = "Find, fetch, promote and prune engines, in a folder or a cluster."
    group = add_group(app, "catalog", summary, "catalog list", "catalog pull resnet50 served/ --cluster")
    add_command(
        group, list_engines, "catalog list --current", "catalog list --stale --runtime onnxruntime=1.33.0", name="list"
    )
    add_command(group, show, "catalog show resnet50-gpu-3fa9c2d1 --json")
    add_command(group, resolve, "catalog resolve resnet50 --device 9.0")
    add_command(
        group, pull, "catalog pull resnet50 served/", "catalog pull oci://registry.example.com/resnet50:l4 served/"
    )
    add_command(group, push, "catalog push resnet50 oci://registry.example.com/resnet50:l4")
    add_command(group, import_engine, "catalog import unet-gpu-77b0e4aa/ --model-version 2026-52", name="import")
    add_command(
        group,
        promote,
        "catalog promote resnet50",
        "catalog promote resnet50@2026-52",
        "catalog promote resnet50 --rollback",
    )
    add_command(group, prune, "catalog prune --dry-run", "catalog prune --keep 2 --cluster --sweep s3://team-bucket")
    add_command(group, delete, "catalog delete resnet50-gpu-3fa9c2d1", "catalog delete resnet50 --force")
    admin.register(group)


@with_catalog()
def list_engines(
    catalog: Catalog,
    model: AnyModel = None,
    current: Annotated[bool, typer.Option("--current", help="Only the current engines.")] = False,
    stale: Annotated[bool, typer.Option("--stale", help="Only those that the runtimes cannot load.")] = False,
    runtime: Runtimes = None,
    as_json: Json = False,
) -> None:
    """List the engines.

    With --stale --runtime, see what an upgrade would leave unloadable.
    """
    with errors_as_json(as_json):
        if runtime and not stale:
            raise BadInputError("--runtime goes with --stale.")
        entries, currents = catalog.list(model, current=current), catalog.read(model).currents
        versions: dict[str, str] = {}
        if stale:
            versions, unknown = stale_engines(entries, flags.platform(None, runtime).versions)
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


@with_catalog()
def show(
    catalog: Catalog,
    engine: Annotated[str, typer.Argument(metavar="ENGINE|MODEL", help="A name in the catalog, a folder or a URI.")],
    as_json: Json = False,
) -> None:
    """Show what is known of one engine."""
    with errors_as_json(as_json):
        if catalog.is_location(engine):
            entry, currents = entry_at(engine), None
        else:
            entry, currents = catalog.show(engine), catalog.read().currents
    if as_json:
        print_json(listing.as_json(entry, currents))
    else:
        listing.print_details(entry, currents)


@with_catalog()
def resolve(
    catalog: Catalog, model: Model, device: Device = None, runtime: Runtimes = None, as_json: Json = False
) -> None:
    """Name the engine that will load here, or say why none will.

    --device and --runtime describe another machine.
    """
    with errors_as_json(as_json):
        entry = catalog.resolve(model, flags.platform(device, runtime))
    if as_json:
        print_json(listing.as_json(entry, catalog.read().currents))
    else:
        print(entry.name)


@with_catalog()
def pull(
    catalog: Catalog,
    choice: EngineOrModel,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="New, empty, or with an engine to replace.")],
    device: Device = None,
    runtime: Runtimes = None,
    as_json: Json = False,
) -> None:
    """Copy an engine into a folder and verify it.

    For a model, that is the engine which `resolve` names. Run it again to continue a copy that was cut short.
    """
    with errors_as_json(as_json):
        engine = catalog.pull(choice, folder, flags.platform(device, runtime))
    if as_json:
        print_json({"name": engine.record.name, "folder": str(engine.folder), "digest": engine.digest})
    else:
        out.print(f"{engine.record.name} is in {engine.folder} ({engine.digest}).", soft_wrap=True)


@with_catalog()
def push(
    catalog: Catalog,
    choice: EngineOrModel,
    uri: Annotated[
        str, typer.Argument(metavar="oci://REGISTRY/REPOSITORY[:TAG]", help="The tag defaults to its name.")
    ],
    base: Annotated[str | None, flag("Put it on this image, as KServe needs one with a shell.", "oci://IMAGE")] = None,
    architecture: Annotated[
        str | None, flag("That of the nodes that mount it (default: where it was tuned).", "NAME")
    ] = None,
    as_json: Json = False,
) -> None:
    """Copy an engine to an OCI registry, with Docker's credentials.

    It becomes an image with the files under /models, which pull, load and serve take, and a pod can mount.
    """
    with errors_as_json(as_json):
        pushed = catalog.push(choice, uri, base=base, architecture=architecture)
    if as_json:
        print_json({"uri": pushed})
    else:
        print(pushed)


@with_catalog(namespace="Put it in another namespace.", target="Put it under another target.")
def import_engine(
    catalog: Catalog,
    engine: Annotated[str, typer.Argument(metavar="ENGINE", help="Its folder or URI.")],
    model_name: Annotated[str | None, flag("Put it under another model.", "NAME")] = None,
    model_version: Annotated[str | None, flag("Give it this version.", "TEXT")] = None,
    no_promote: Annotated[bool, typer.Option("--no-promote", help="Check it, but do not make it current.")] = False,
    samples: Annotated[str | None, flag("Inputs for the regression check (default: synthetic).", "FILE")] = None,
    into: Annotated[str | None, flag("In a cluster: the store for its files.", "URI")] = None,
    as_json: Json = False,
) -> None:
    """Add an engine from elsewhere, such as a refitted one.

    It is copied to the catalog's store, and becomes current if it passes the regression check on this machine.
    """
    with errors_as_json(as_json):
        entry = catalog.import_engine(
            engine,
            model_name=model_name,
            model_version=model_version,
            promote=not no_promote,
            samples=samples,
            into=into,
        )
        currents = catalog.read().currents
    if as_json:
        print_json(listing.as_json(entry, currents))
        return
    lines = [f"{entry.name} is {'current' if entry.name in currents else 'in the catalog'} for {entry.slot}."]
    lines += [f"{regression_note(entry.spec.comparison)}."] if entry.spec.comparison else []
    lines += [hold_note(entry.name, entry.state)] if entry.held_back else []
    out.print("\n".join(lines), soft_wrap=True)


@with_catalog()
def promote(
    catalog: Catalog,
    choice: EngineOrModel,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Go back to the engine that was current before.")
    ] = False,
    unpin: Annotated[
        bool, typer.Option("--unpin", help="Let the next engine that passes the regression check take over.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Make an engine current and pin it, or roll back.

    A model stands for its newest engine, if that has passed the regression check. An engine or a version that you name
    is promoted whatever the check said. A second roll-back in a row changes nothing.
    """
    with errors_as_json(as_json):
        earlier = catalog.read()
        chosen = catalog.promote(choice, rollback=rollback, unpin=unpin)
    if as_json:
        print_json(listing.as_json(chosen, {chosen.name}))
        return
    before = None if earlier.damage_in(chosen.slot) else earlier.current(chosen.slot)
    replaced = f", in place of {before.name}" if before and before.name != chosen.name else ""
    state = "not pinned" if unpin else "pinned"
    out.print(f"{chosen.name} is current and {state} for {chosen.slot}{replaced}.", soft_wrap=True)
    if rollback and not replaced:
        out.print("It was rolled back to already. To go further, promote an earlier engine by name.", soft_wrap=True)


@with_catalog(target=None)
def prune(
    catalog: Catalog,
    model: AnyModel = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    keep: Annotated[int, typer.Option(min=0, metavar="COUNT", help="Earlier engines to keep for a roll-back.")] = 1,
    idle: Annotated[str | None, flag("How long a study must be untouched to go (default 24h).", "DURATION")] = None,
    sweep: Annotated[
        list[str] | None, flag("In a cluster: also clear abandoned studies from this bucket.", "URI")
    ] = None,
    as_json: Json = False,
) -> None:
    """Remove unused engines and abandoned studies, with their files.

    Current, pinned and served engines stay, with those to roll back to or that wait for a decision, and every
    file that enginetune did not write.
    """
    with errors_as_json(as_json):
        removals, problems = catalog.prune(model, keep=keep, idle=idle or "24h", sweep=sweep or (), dry_run=dry_run)
    if as_json:
        print_json({"dryRun": dry_run, "removed": [removal.to_wire() for removal in removals]})
    else:
        listing.print_removals(removals, str(catalog), dry_run)
    if problems:
        raise EnginetuneError("\n".join(["Not all could be pruned:", *problems]))


@with_catalog()
def delete(
    catalog: Catalog,
    choice: Annotated[str, typer.Argument(metavar="ENGINE|MODEL", help="An engine, MODEL@VERSION, or all of a model.")],
    force: Annotated[bool, typer.Option("--force", help="Delete it even if it is current, served or damaged.")] = False,
    as_json: Json = False,
) -> None:
    """Remove an engine with its files.

    If it was current, the one before it takes over.
    """
    with errors_as_json(as_json):
        removals = catalog.delete(choice, force=force)
    if as_json:
        print_json({"removed": [removal.to_wire() for removal in removals]})
    else:
        listing.print_removals(removals, str(catalog), dry_run=False)
