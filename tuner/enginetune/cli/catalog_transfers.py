"""The commands of `enginetune catalog` that copy an engine: pull, push and import."""

from pathlib import Path
from typing import Annotated

import typer

from enginetune.catalog.rules.admission import hold_note
from enginetune.catalog.rules.regression import regression_note
from enginetune.cli import flags, listing
from enginetune.cli.flags import (
    ClusterFlag,
    Context,
    Device,
    EngineOrModel,
    Json,
    Kubeconfig,
    Namespace,
    Runtimes,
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
        group, pull, "catalog pull resnet50 served/", "catalog pull oci://registry.example.com/resnet50:l4 served/"
    )
    add_command(group, push, "catalog push resnet50 oci://registry.example.com/resnet50:l4")
    add_command(group, import_engine, "catalog import unet-gpu-77b0e4aa/ --model-version 2026-52", name="import")


def pull(
    choice: EngineOrModel,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="New, empty, or with an engine to replace.")],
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
    """Copy an engine into a folder and verify it.

    For a model, that is the engine which `resolve` names. Run it again to continue a copy that was cut short.
    """
    with errors_as_json(as_json):
        catalog = flags.catalog(store, cluster, kubeconfig, context, namespace, target)
        engine = catalog.pull(choice, folder, flags.platform(device, runtime))
    if as_json:
        print_json({"name": engine.record.name, "folder": str(engine.folder), "digest": engine.digest})
    else:
        out.print(f"{engine.record.name} is in {engine.folder} ({engine.digest}).", soft_wrap=True)


def push(
    choice: EngineOrModel,
    uri: Annotated[
        str, typer.Argument(metavar="oci://REGISTRY/REPOSITORY[:TAG]", help="The tag defaults to its name.")
    ],
    base: Annotated[str | None, flag("Put it on this image, as KServe needs one with a shell.", "oci://IMAGE")] = None,
    architecture: Annotated[str, typer.Option(metavar="NAME", help="That of the nodes that mount it.")] = "amd64",
    namespace: Namespace = None,
    target: TargetName = None,
    as_json: Json = False,
    store: StoreFlag = None,
    cluster: ClusterFlag = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Copy an engine to an OCI registry, with Docker's credentials.

    It becomes an image with the files under /models, which pull, load and serve take, and a pod can mount.
    """
    with errors_as_json(as_json):
        catalog = flags.catalog(store, cluster, kubeconfig, context, namespace, target)
        pushed = catalog.push(choice, uri, base=base, architecture=architecture)
    if as_json:
        print_json({"uri": pushed})
    else:
        print(pushed)


def import_engine(
    engine: Annotated[str, typer.Argument(metavar="ENGINE", help="Its folder or URI.")],
    model_name: Annotated[str | None, flag("Put it under another model.", "NAME")] = None,
    model_version: Annotated[str | None, flag("Give it this version.", "TEXT")] = None,
    no_promote: Annotated[bool, typer.Option("--no-promote", help="Check it, but do not make it current.")] = False,
    samples: Annotated[str | None, flag("Inputs for the regression check (default: synthetic).", "FILE")] = None,
    into: Annotated[str | None, flag("In a cluster: the store for its files.", "URI")] = None,
    namespace: Annotated[str | None, flag("Put it in another namespace.", "NAME", "--namespace", "-n")] = None,
    target: Annotated[str | None, flag("Put it under another target.", "NAME")] = None,
    as_json: Json = False,
    store: StoreFlag = None,
    cluster: ClusterFlag = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Add an engine from elsewhere, such as a refitted one.

    It is copied to the catalog's store, and becomes current if it passes the regression check on this machine.
    """
    with errors_as_json(as_json):
        catalog = flags.catalog(store, cluster, kubeconfig, context, namespace, target)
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
