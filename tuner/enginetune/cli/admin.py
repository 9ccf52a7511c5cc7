"""The commands of `enginetune catalog` for an administrator: tenants, keys and backups."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from enginetune.api.errors import BadInputError
from enginetune.cli import listing
from enginetune.cli.flags import Json, errors_as_json, flag, print_json, with_catalog
from enginetune.cli.help import add_command
from enginetune.cli.python.catalog import Catalog, checked_namespace
from enginetune.cli.python.console import out

if TYPE_CHECKING:
    from enginetune.catalog.admin.backup import Summary
    from enginetune.catalog.admin.installation import Installation

_Namespace = Annotated[str, typer.Argument(metavar="NAMESPACE", help="The name of a namespace.")]
_Installation = Annotated[str | None, flag("The chart's namespace, if it is installed twice.", "NAMESPACE")]
_Backup = Annotated[str, typer.Argument(metavar="DIR|URI", help="The backup's folder, here or in a bucket.")]


def register(group: typer.Typer) -> None:
    add_command(group, purge, "catalog purge team-a --dry-run", "catalog purge team-a --cluster --yes")
    add_command(group, adopt, "catalog adopt team-a")
    add_command(group, backup, "catalog backup backups/monday")
    add_command(group, restore, "catalog restore backups/monday")
    add_command(group, rotate_keys, "catalog rotate-keys", "catalog rotate-keys --finish", name="rotate-keys")


@with_catalog(namespace=None, target=None)
def purge(
    catalog: Catalog,
    name: _Namespace,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also if the namespace exists, and the data is its own.")
    ] = False,
    installation: _Installation = None,
    as_json: Json = False,
) -> None:
    """Remove all that a deleted namespace has left.

    That is its engines, studies, samples, models, reports and caches. It lists them first, and asks.
    """
    from enginetune.catalog.admin.tenants import purge_of

    with errors_as_json(as_json):
        plan = purge_of(catalog.place.open(), checked_namespace(name), installation, force=force)
        if not as_json:
            listing.print_removals(plan.removals, f"the namespace {name}", dry_run=True, verb="purge")
        if plan.removals and not dry_run:
            if not yes and (as_json or not sys.stdin.isatty() or not typer.confirm("Remove all of this for good?")):
                raise BadInputError("Nothing was removed. To remove it without a question, add --yes.")
            plan.run()
    if as_json:
        print_json({"dryRun": dry_run, "removed": [removal.to_wire() for removal in plan.removals]})
    elif plan.removals and not dry_run:
        out.print("All of it is removed.")


@with_catalog(namespace=None, target=None)
def adopt(
    catalog: Catalog,
    name: _Namespace,
    earlier: Annotated[str | None, flag("Which one, if there were several.", "TENANT", "--from")] = None,
    installation: _Installation = None,
    as_json: Json = False,
) -> None:
    """Give a namespace the data of an earlier one of its name.

    A namespace that is created again starts empty, since it may be another team's.
    """
    from enginetune.catalog.admin import tenants

    with errors_as_json(as_json):
        tenant = tenants.adopt(_installed(catalog, installation), checked_namespace(name), earlier)
    if as_json:
        print_json({"namespace": name, "tenant": str(tenant)})
    else:
        out.print(f"{name} now has the engines and studies of {tenant}. Restart its servers.", soft_wrap=True)


@with_catalog(namespace=None, target=None)
def backup(catalog: Catalog, place: _Backup, installation: _Installation = None, as_json: Json = False) -> None:
    """Save a cluster's Engines, jobs and store.

    Jobs may run meanwhile. The backup holds every team's models and samples, but no keys.
    """
    from enginetune.catalog.admin.backup import back_up

    with errors_as_json(as_json):
        _print("Saved", back_up(_installed(catalog, installation), place), as_json)


@with_catalog(namespace=None, target=None)
def restore(catalog: Catalog, place: _Backup, installation: _Installation = None, as_json: Json = False) -> None:
    """Put back the Engines and the files that a cluster has lost.

    Nothing is replaced. Afterwards, apply the jobs from Git or from the backup's jobs.json.
    """
    from enginetune.catalog.admin import backup as backups

    with errors_as_json(as_json):
        _print("Restored", backups.restore(_installed(catalog, installation), place), as_json)


@with_catalog(namespace=None, target=None)
def rotate_keys(
    catalog: Catalog,
    finish: Annotated[bool, typer.Option("--finish", help="End the keys from before the rotation.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Finish even though jobs or servers have them.")] = False,
    installation: _Installation = None,
    as_json: Json = False,
) -> None:
    """Replace the keys to a cluster's store.

    Jobs and servers that are running go on with their old keys, until you finish the rotation.
    """
    from enginetune.catalog.admin import keys

    with errors_as_json(as_json):
        if force and not finish:
            raise BadInputError("--force goes with --finish.")
        installed = _installed(catalog, installation)
        if finish:
            keys.finish(installed, force=force)
        else:
            keys.rotate(installed)
        holders = keys.holders_of_old_keys(installed)
    if as_json:
        print_json({"finished": finish, "withOldKeys": holders})
    elif finish:
        out.print("The old keys no longer work.")
    else:
        waiting = f"When these have ended or restarted: {', '.join(holders)}, end" if holders else "Now end"
        out.print(f"The keys are new. {waiting} the old ones: enginetune catalog rotate-keys --finish", soft_wrap=True)


def _installed(catalog: Catalog, namespace: str | None) -> "Installation":
    from enginetune.catalog.admin.installation import Installation

    return Installation.of(replace(catalog.place, cluster=not catalog.place.store).open(), namespace)


def _print(verb: str, summary: "Summary", as_json: bool) -> None:
    if as_json:
        print_json({"engines": summary.engines, "files": summary.files, "notes": summary.notes})
    else:
        lines = [f"{verb} {summary.engines} Engines and {summary.files} files.", *summary.notes]
        out.print("\n".join(lines), soft_wrap=True)
