"""The command `enginetune compare` prints what the function of that name finds."""

from typing import TYPE_CHECKING, Annotated

import typer

from enginetune.api.engine import CheckResult, Comparison, ShapeChange, StoredEngine
from enginetune.api.errors import IncompatibleEngineError, InconclusiveError, RegressionError
from enginetune.api.spec import Goal
from enginetune.catalog.rules.regression import regression_note
from enginetune.cli.flags import Json, errors_as_json, flag, print_json, with_catalog
from enginetune.cli.help import add_command
from enginetune.cli.listing import described, print_rows
from enginetune.cli.python.catalog import Catalog
from enginetune.cli.python.console import out

if TYPE_CHECKING:
    from enginetune.tuning.regression.compare import LayerChange

_LAYERS = 10
_REFERENCE = "An engine, a model or MODEL@VERSION in the catalog, a folder or a URI."


def register(app: typer.Typer) -> None:
    add_command(app, compare, "compare resnet50 resnet50@2026-52", "compare old/ new/ --tolerance 5")


@with_catalog()
def compare(
    catalog: Catalog,
    first: Annotated[str, typer.Argument(metavar="BEFORE", help=_REFERENCE)],
    second: Annotated[str, typer.Argument(metavar="AFTER", help="The engine that would replace it.")],
    tolerance: Annotated[
        float | None, flag("The slowdown to accept, in percent (default 3, or 5 by recorded figures).", "PERCENT")
    ] = None,
    recorded: Annotated[bool, typer.Option("--recorded", help="Run nothing: compare the recorded figures.")] = False,
    samples: Annotated[
        str | None, flag("Compare their outputs on these inputs, and time them on the first.", "FILE")
    ] = None,
    time: Annotated[str, typer.Option(metavar="DURATION", help="How long to time them.")] = "6s",
    as_json: Json = False,
) -> None:
    """Put two engines through the regression check.

    The engines run side by side if both load here. Otherwise their recorded figures are compared. Exit status:
    0 passed, 4 regressed, 5 inconclusive, 2 not compared or bad input.
    """
    from enginetune.cli.python import comparing

    with errors_as_json(as_json):
        result = comparing.compare(
            first, second, catalog=catalog, samples=samples, time=time, tolerance=tolerance, recorded=recorded
        )
    old, new, found, layers = result.before, result.after, result.comparison, result.layers[:_LAYERS]
    if as_json:
        settings = [{"name": name, "before": a, "after": b} for name, a, b in _settings(old, new) if a != b]
        details = {"differences": settings, "layers": [layer.to_wire() for layer in layers]}
        print_json({"engine": new.name, **found.to_wire(), **details})
    else:
        _print(old, new, found, layers)
    if found.result is CheckResult.NOT_COMPARED:
        raise IncompatibleEngineError(f"{result}. Compare them on a machine where both load.")
    if found.result is CheckResult.INCONCLUSIVE:
        advice = "Raise --time, or use a quieter machine" if found.method == "side-by-side" else "Run them side by side"
        raise InconclusiveError(f"{result}. {advice}.")
    if found.regressed:
        raise RegressionError(f"{result}.")


def _settings(old: StoredEngine, new: StoredEngine) -> list[tuple[str, str, str]]:
    before, after = described(old), described(new)
    return [
        *((name, before[name], after[name]) for name in before),
        *((n, old.options.get(n, "default"), new.options.get(n, "default")) for n in sorted(old.options | new.options)),
    ]


def _print(old: StoredEngine, new: StoredEngine, found: Comparison, layers: "list[LayerChange]") -> None:
    print_rows(
        ["AS TUNED", old.name, new.name], [[name, a, "=" if a == b else b] for name, a, b in _settings(old, new)]
    )
    if found.shapes:
        unit = "MS" if found.goal is Goal.LATENCY else "MS/SAMPLE"
        rows = [
            [c.shape, f"{c.before_ms:g}", f"{c.after_ms:g}", f"{c.speedup:.2f}x", _interval(c)] for c in found.shapes
        ]
        out.print()
        print_rows(["SHAPE", f"BEFORE {unit}", f"AFTER {unit}", "SPEED", "95% INTERVAL"], rows)
    if layers:
        rows = [[c.name, c.operator, _figure(c.before_ms), _figure(c.after_ms), f"{c.change_ms:+.3g}"] for c in layers]
        out.print()
        print_rows(["LAYER, AS PROFILED", "OPERATOR", "BEFORE MS", "AFTER MS", "CHANGE"], rows)
    if found.outputs:
        rows = [[c.name, _figure(c.relative_difference), _figure(c.top1_agreement)] for c in found.outputs]
        out.print()
        print_rows(["OUTPUT", "RELATIVE DIFFERENCE", "TOP-1 AGREEMENT"], rows)
    if found.result is CheckResult.PASSED:
        out.print(f"\n{regression_note(found)}. No regression was found.", soft_wrap=True)


def _interval(change: ShapeChange) -> str:
    return f"{change.low:.2f} to {change.high:.2f}" if change.low and change.high else "-"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"
