"""The command `enginetune refit` copies an engine with new weights."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from enginetune.api.accuracy import AccuracyLimits
from enginetune.cli import flags
from enginetune.cli.flags import with_catalog
from enginetune.cli.help import add_command
from enginetune.cli.python.catalog import Catalog
from enginetune.cli.python.console import out
from enginetune.cli.python.settings import absolute

_DEFAULT_LIMITS = AccuracyLimits()


def register(app: typer.Typer) -> None:
    add_command(app, refit, "refit unet-gpu-3fa9c2d1 merged.safetensors --output engines/")


@with_catalog()
def refit(
    catalog: Catalog,
    engine: Annotated[str, typer.Argument(metavar="ENGINE", help="A folder, a URI, or an engine or a model.")],
    weights: Annotated[
        Path,
        typer.Argument(metavar="WEIGHTS", help="A .safetensors file, or a whole .onnx model with the new weights."),
    ],
    output: Annotated[Path, typer.Option(metavar="DIR", help="Gets the new engine's folder.")] = Path(),
    samples: Annotated[
        str | None, flags.flag("Real inputs, to check the result against an ONNX model.", "FILE")
    ] = None,
    max_relative_error: Annotated[
        float, typer.Option(min=1e-12, metavar="NUMBER", help="The limit of that check.")
    ] = _DEFAULT_LIMITS.max_relative_error,
) -> None:
    """Copy a refittable engine with new weights, without building it again."""
    from enginetune.tuning.refit import refit_stored

    folder, record = refit_stored(
        catalog.fetch(engine),
        weights,
        output,
        samples=samples and absolute(samples),
        limits=AccuracyLimits(max_relative_error=max_relative_error),
    )
    if record.accuracy:
        out.print(f"Checked against {weights}: {record.accuracy}", soft_wrap=True)
    for note in record.notes:
        out.print(f"Note: {note}", style="dim", soft_wrap=True)
    out.print(f"engine = enginetune.load({str(folder)!r})", soft_wrap=True)
    out.print(
        f"To put it in the catalog: {shlex.join(['enginetune', 'catalog', 'import', str(folder)])}", soft_wrap=True
    )
