"""The command `enginetune doctor` checks whether this machine can tune."""

import json
import os
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from enginetune.api.protocol import REQUEST_VARIABLE
from enginetune.api.spec import DeviceKind
from enginetune.cli import flags
from enginetune.cli.help import add_command
from enginetune.cli.python.console import out

if TYPE_CHECKING:
    from enginetune.tuning.doctor.findings import Finding

_STYLES = {"passed": "green", "skipped": "dim", "warning": "yellow", "failed": "bold red"}


def register(app: typer.Typer) -> None:
    add_command(app, doctor, "doctor", "doctor --device cuda --store s3://engines --json")


def doctor(
    device: Annotated[
        DeviceKind | None, flags.flag("cuda fails without a GPU, and cpu ignores one (default: the best).", "KIND")
    ] = None,
    store: Annotated[
        str | None, flags.flag("Also check this store (default in a tuning pod: its own).", "DIR|URI")
    ] = None,
    backend: Annotated[list[str] | None, flags.flag("Check only this back end. Repeatable.", "NAME")] = None,
    timeout: Annotated[
        float,
        typer.Option(min=1, metavar="SECONDS", help="The time after which a back end or the driver counts as hung."),
    ] = 120,
    as_json: flags.Json = False,
) -> None:
    """Check the driver, the store and every back end on this machine."""
    from enginetune.tuning.doctor.diagnose import diagnose

    with flags.errors_as_json(as_json):
        diagnosis = diagnose(device, store or _store_of_pod(), backend, timeout, (lambda _: None) if as_json else _show)
    if as_json:
        flags.print_json(diagnosis.to_wire())
    raise typer.Exit(0 if diagnosis.passed else 1)


def _store_of_pod() -> str | None:
    request: dict[str, str] = json.loads(os.environ.get(REQUEST_VARIABLE, "{}"))
    return request.get("store")


def _show(finding: "Finding") -> None:
    status = (f"{finding.status:8}", _STYLES[finding.status])
    out.print(Text.assemble(status, f" {finding.check:12} {finding.message}"), soft_wrap=True)
    if details := "; ".join(f"{name}: {value}" for name, value in finding.details.items()):
        out.print(f"{'':22}{details}", style="dim", soft_wrap=True)
