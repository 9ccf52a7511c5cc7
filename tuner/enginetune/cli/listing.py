"""The catalog's tables, and the same as JSON."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from enginetune.api.catalog import Entry
from enginetune.api.engine import EngineDescription
from enginetune.api.messages import redact
from enginetune.api.units import format_bytes
from enginetune.catalog.rules.admission import why_held
from enginetune.catalog.rules.regression import regression_note
from enginetune.cli.python.console import out

if TYPE_CHECKING:
    from enginetune.catalog.prune import Removal

_UNLIMITED = 10_000


def as_json(entry: Entry, currents: set[str] | None, stale_on: str | None = None) -> dict[str, Any]:
    """Returns an entry as JSON. `currents` is None for an engine outside any catalog."""
    state = (
        {} if currents is None else {"current": entry.name in currents, **entry.state.replace(retired=None).to_wire()}
    )
    staleness = {"staleOn": stale_on} if stale_on else {}
    return {"name": entry.name, "created": entry.created, **state, **staleness, **entry.spec.to_wire()}


def print_rows(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints one line for each row however narrow the terminal, as kubectl does, so that names can be copied."""
    table = Table(*headings, box=None, pad_edge=False, padding=(0, 1))
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=_UNLIMITED).print(table)


def print_table(entries: list[Entry], currents: set[str], stale_on: Mapping[str, str]) -> None:
    headings = ["NAME", "STATE", "NAMESPACE", "MODEL", "TARGET", "RUNTIME", "PRECISION", "BATCH", "P50 MS", "SPEEDUP"]
    rows = []
    for entry in entries:
        spec, speedup = entry.spec, f"{entry.spec.speedup.value:.2f}x" if entry.spec.speedup else "-"
        figures = [str(spec.precision), str(spec.batch_size), f"{spec.latency_ms.p50:g}", speedup]
        row = [entry.name, _state(entry, currents), *entry.slot, f"{spec.backend} {spec.runtime_version}", *figures]
        check = spec.comparison.result.value if spec.comparison else "-"
        rows.append(
            [*row, spec.model.version or "-", check, spec.device.name, *([stale_on[entry.name]] if stale_on else [])]
        )
    print_rows([*headings, "VERSION", "CHECK", "DEVICE", *(["STALE ON"] if stale_on else [])], rows)


def print_details(entry: Entry, currents: set[str] | None) -> None:
    spec = entry.spec
    facts = {"Name": entry.name, "Created": entry.created}
    facts |= {} if currents is None else {"State": _state(entry, currents)}
    facts |= {"Held back": f"as {why_held(entry.state)}"} if entry.held_back else {}
    facts |= {"Check": regression_note(spec.comparison)} if spec.comparison else {}
    facts |= {"Job": f"{spec.source.namespace}/{spec.source.job}, target {spec.source.target}"}
    facts |= described(spec) | {"Options": " ".join(f"{k}={v}" for k, v in spec.options.items()) or "defaults"}
    facts |= {"URI": redact(spec.uri), "Digest": spec.digest}
    out.print("\n".join(f"{name:<12}{value}" for name, value in facts.items()), soft_wrap=True)


def described(engine: EngineDescription) -> dict[str, str]:
    speedup, capability = engine.speedup, engine.device.compute_capability
    shapes = [f"{axis} {sizes.min}:{sizes.opt}:{sizes.max}" for axis, sizes in engine.shapes.items()]
    return {
        "Model": f"{engine.model.name} ({engine.model.digest[:19]})",
        "Version": engine.model.version or "-",
        "Device": engine.device.name + (f" ({capability})" if capability else ""),
        "Runtime": f"{engine.backend} {engine.runtime_version}",
        "Goal": str(engine.goal),
        "Precision": f"{engine.precision}" + (f", {engine.kept_node_count} nodes kept" * bool(engine.kept_node_count)),
        "Batch": str(engine.batch_size),
        "Calls": str(engine.concurrency),
        "Shapes": ", ".join(shapes) or "fixed",
        "Latency": f"p50 {engine.latency_ms.p50:g} ms, p99 {engine.latency_ms.p99:g} ms",
        "Throughput": f"{engine.throughput:,.6g} samples/s",
        "Speed-up": f"{speedup.value:.2f}x (95%: {speedup.low:.2f} to {speedup.high:.2f})" if speedup else "-",
        "Error": f"{accuracy.relative_error:.2g} (data: {accuracy.data})"
        if (accuracy := engine.accuracy) and accuracy.relative_error is not None
        else "not checked",
        "Memory": format_bytes(engine.peak_memory_bytes),
    }


def print_removals(removals: "list[Removal]", where: str, dry_run: bool, verb: str = "prune") -> None:
    if not removals:
        out.print(f"Nothing to {verb} in {where}.", soft_wrap=True)
        return
    print_rows(["KIND", "NAME", "SIZE"], [[r.kind, r.name, format_bytes(r.bytes)] for r in removals])
    total = format_bytes(sum(removal.bytes for removal in removals))
    out.print(f"{'Would free' if dry_run else 'Freed'} {total} in {where}.", soft_wrap=True)


def _state(entry: Entry, currents: set[str]) -> str:
    if entry.state.is_unknown:
        return "unknown"
    words = {"current": entry.name in currents, "pinned": entry.state.pinned, "held-back": entry.held_back}
    return ",".join(word for word, holds in words.items() if holds) or "-"
