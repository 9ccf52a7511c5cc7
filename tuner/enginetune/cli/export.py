"""The command `enginetune export` writes an engine in the form that a model server takes."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import enginetune
from enginetune.api.base import Choice
from enginetune.api.units import format_bytes
from enginetune.cli.flags import Json, errors_as_json, flag, print_json, with_catalog
from enginetune.cli.help import add_command, add_group
from enginetune.cli.python.catalog import Catalog
from enginetune.cli.python.console import err, out


class TritonBackend(Choice):
    """The back end of Triton that runs an export."""

    NATIVE = "native"
    PYTHON = "python"


def register(app: typer.Typer) -> None:
    group = add_group(
        app, "export", "Put an engine into the form that a model server takes.", "export triton ENGINE models/"
    )
    add_command(group, triton, "export triton resnet50-gpu-3fa9c2d1 models/ --name resnet")


@with_catalog()
def triton(
    catalog: Catalog,
    engines: Annotated[
        list[str],
        typer.Argument(metavar="ENGINE...", help="An engine, a model, a folder or a URI. Several: one for each GPU."),
    ],
    repository: Annotated[Path, typer.Argument(metavar="DIR", help="The model repository. It may hold other models.")],
    name: Annotated[str | None, flag("The model's name in Triton (default: that of the tuned model).", "TEXT")] = None,
    backend: Annotated[
        TritonBackend,
        typer.Option(help="native: Triton's own for the engine's runtime. python: the engine itself, as it was tuned."),
    ] = TritonBackend.NATIVE,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export of that name.")] = False,
    as_json: Json = False,
) -> None:
    """Write a model repository for Triton.

    It warns of each tuned setting that Triton cannot express, and refuses an engine whose answers could change.
    `--backend python` takes any engine, with all its settings.
    """
    from enginetune.catalog.export.repository import export

    python = backend is TritonBackend.PYTHON
    with errors_as_json(as_json):
        exported = export([catalog.fetch(engine) for engine in engines], repository, name, force=force, python=python)
    for warning in exported.warnings:
        err.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    if as_json:
        print_json(exported.to_wire())
        return
    needs = f"install that and enginetune {enginetune.__version__} for Triton's Python"
    lines = [
        f"Wrote {exported.folder}. It was tuned and tested with {exported.runtime}: "
        f"{needs if python else 'use a Triton that has it'}."
    ]
    if exported.pool_bytes:
        lines.append(f"Its tensors need {format_bytes(exported.pool_bytes)} of the CUDA memory pool on each GPU.")
    out.print("\n".join([*lines, "", shlex.join(["tritonserver", *exported.server_flags])]), soft_wrap=True)
