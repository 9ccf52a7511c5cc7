"""The commands, and the one place where an error becomes a message and an exit status."""

import importlib
import signal
import sys
from typing import Annotated

import typer
from rich.text import Text

import enginetune
from enginetune import logs
from enginetune.api.errors import EnginetuneError, tuner_installed
from enginetune.cli.flags import message_of
from enginetune.cli.help import examples
from enginetune.cli.python.console import err

INTERRUPTED = 130
_MODULES = ("tune", "report", "catalog", "compare", "serve", "export", "refit", "doctor", "pod")
_MODULE_OF = {name: name for name in _MODULES} | {"validate": "tune", "study": "report"}


def build_app(command: str | None = None) -> typer.Typer:
    """Builds the application. If the command is known, only its module is imported, so that it starts quickly."""
    names = [_MODULE_OF[command]] if command in _MODULE_OF else _MODULES
    with tuner_installed():
        modules = [importlib.import_module(f"enginetune.cli.{name}") for name in names]
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(epilog=examples("validate model.onnx", "tune model.onnx --goal throughput", "catalog list"))(_options)
    for module in modules:
        module.register(app)
    return app


def run() -> None:
    logs.for_terminal()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        build_app(*sys.argv[1:2])(prog_name="enginetune")
    except EnginetuneError as error:
        err.print(Text.assemble(("Error: ", "bold red"), message_of(error)), soft_wrap=True)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"enginetune {enginetune.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Find the fastest correct way to run an ONNX model."""
