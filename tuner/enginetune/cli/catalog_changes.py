"""The commands of `enginetune catalog` that change what it holds: promote, prune and delete."""

from typing import Annotated

import typer

from enginetune.api.errors import EnginetuneError
from enginetune.cli import flags, listing
from enginetune.cli.flags import (
    AnyModel,
    ClusterFlag,
    Context,
    EngineOrModel,
    Json,
    Kubeconfig,
    Namespace,
    StoreFlag,
    TargetName,
    errors_as_json,
    flag,
    print_json,
)
from enginetune.cli.help import add_command
from enginetune.cli.python.console import out


def register(group: typer.Typer) -> None:
    add_command(
        group,
        promote,
        "catalog promote resnet50",
        "catalog promote resnet50@2026-52",
        "catalog promote resnet50 --rollback",
    )
    add_command(group, prune, "catalog prune --dry-run", "catalog prune --keep 2 --cluster --sweep s3://team-bucket")
    add_command(group, delete, "catalog delete resnet50-gpu-3fa9c2d1", "catalog delete resnet50 --force")


def promote(
    choice: EngineOrModel,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Go back to the engine that was current before.")
    ] = False,
    unpin: Annotated[
        bool, typer.Option("--unpin", help="Let the next engine that passes the regression check take over.")
    ] = False,
    namespace: Namespace = None,
    target: TargetName = None,
    as_json: Json = False,
    store: StoreFlag = None,
    cluster: ClusterFlag = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Make an engine current and pin it, or roll back.

    A model stands for its newest engine, if that has passed the regression check. An engine or a version that you name
    is promoted whatever the check said. A second roll-back in a row changes nothing.
    """
    with errors_as_json(as_json):
        catalog = flags.catalog(store, cluster, kubeconfig, context, namespace, target)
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


def prune(
    model: AnyModel = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    keep: Annotated[int, typer.Option(min=0, metavar="COUNT", help="Earlier engines to keep for a roll-back.")] = 1,
    idle: Annotated[str | None, flag("How long a study must be untouched to go (default 24h).", "DURATION")] = None,
    sweep: Annotated[
        list[str] | None, flag("In a cluster: also clear abandoned studies from this bucket.", "URI")
    ] = None,
    namespace: Namespace = None,
    as_json: Json = False,
    store: StoreFlag = None,
    cluster: ClusterFlag = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Remove unused engines and abandoned studies, with their files.

    Current, pinned and served engines stay, with those to roll back to or that wait for a decision, and every
    file that enginetune did not write.
    """
    with errors_as_json(as_json):
        catalog = flags.catalog(store, cluster, kubeconfig, context, namespace)
        removals, problems = catalog.prune(model, keep=keep, idle=idle or "24h", sweep=sweep or (), dry_run=dry_run)
    if as_json:
        print_json({"dryRun": dry_run, "removed": [removal.to_wire() for removal in removals]})
    else:
        listing.print_removals(removals, str(catalog), dry_run)
    if problems:
        raise EnginetuneError("\n".join(["Not all could be pruned:", *problems]))


def delete(
    choice: Annotated[str, typer.Argument(metavar="ENGINE|MODEL", help="An engine, MODEL@VERSION, or all of a model.")],
    force: Annotated[bool, typer.Option("--force", help="Delete it even if it is current, served or damaged.")] = False,
    namespace: Namespace = None,
    target: TargetName = None,
    as_json: Json = False,
    store: StoreFlag = None,
    cluster: ClusterFlag = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Remove an engine with its files.

    If it was current, the one before it takes over.
    """
    with errors_as_json(as_json):
        catalog = flags.catalog(store, cluster, kubeconfig, context, namespace, target)
        removals = catalog.delete(choice, force=force)
    if as_json:
        print_json({"removed": [removal.to_wire() for removal in removals]})
    else:
        listing.print_removals(removals, str(catalog), dry_run=False)
