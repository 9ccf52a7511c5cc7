"""Formats the help pages, with whole summaries, plain usage lines, sections and examples."""

from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand


class Command(TyperCommand):
    """A command whose arguments are shown by their metavars alone, without braces and Python's types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if isinstance(each, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            if isinstance(each, TyperArgument):
                sections.setdefault("Arguments", []).append((str(each.metavar), each.help or ""))
            elif row := each.get_help_record(ctx):
                sections.setdefault(getattr(each, "rich_help_panel", None) or "Options", []).append(row)
        for title in sorted(sections, key=lambda title: title != "Arguments"):
            with formatter.section(title):
                formatter.write_dl(sections[title])


def examples(*commands: str) -> str:
    """Returns the end of a help page. The \\b keeps it from being wrapped."""
    return "\n".join(["\b", "Examples:" if len(commands) > 1 else "Example:", *(f"  enginetune {c}" for c in commands)])


def add_command(app: typer.Typer, function: Callable[..., None], *commands: str, name: str | None = None) -> None:
    """Adds a command with its examples. The first line of its docstring is its summary, which is never cut."""
    summary = (function.__doc__ or "").splitlines()[0]
    app.command(name, cls=Command, short_help=summary, epilog=examples(*commands))(function)


def add_group(app: typer.Typer, name: str, summary: str, *commands: str) -> typer.Typer:
    group = typer.Typer(no_args_is_help=True)
    app.add_typer(group, name=name, help=summary, short_help=summary, epilog=examples(*commands))
    return group
