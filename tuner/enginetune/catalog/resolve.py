"""Picks the engine that will load on a platform, or says of each why it will not."""

from collections.abc import Mapping
from dataclasses import dataclass

from enginetune.api.catalog import Entry
from enginetune.api.errors import (
    BackendUnavailableError,
    BadInputError,
    EngineNotFoundError,
    IncompatibleEngineError,
)
from enginetune.api.messages import argument
from enginetune.api.spec import BackendName, DeviceKind, Goal
from enginetune.backends.registry import backend
from enginetune.catalog.rules.admission import hold_note, why_held
from enginetune.catalog.rules.succession import by_slot, foremost, succession
from enginetune.runtime.loading import Platform, mismatch

_MOST_REASONS = 12


@dataclass(frozen=True)
class Resolution:
    """The engine that was picked for a platform."""

    entry: Entry
    passed_over: str | None
    """Why the current engine of its slot was not taken, if it was not."""


def resolve(entries: list[Entry], platform: Platform) -> Resolution:
    """Picks among one model's engines. Current engines come first, then the GPU, then the very same device."""
    _check_one_owner(entries)
    choices, reasons = [], {}
    for slot, group in by_slot(entries).items():
        line = succession(group, slot)
        for entry in sorted(group, key=lambda entry: line.index(entry) if entry in line else len(line)):
            if reason := mismatch(entry.spec, platform) or _why_barred(entry, line):
                reasons[entry.name] = f"{entry.name} {reason}"
            else:
                choices.append(Resolution(entry, reasons.get(line[0].name)))
                break
    if not choices:
        listed = [f"  {reason}" for reason in reasons.values()]
        listed[_MOST_REASONS:] = [f"  ... and {len(listed) - _MOST_REASONS} more"] * (len(listed) > _MOST_REASONS)
        raise IncompatibleEngineError("\n".join([f"No engine of {entries[0].slot.model} can be used:", *listed]))
    return min(choices, key=lambda choice: _preference(choice, platform))


def stand_for(entries: list[Entry], platform: Platform, *, versioned: bool = False) -> Entry:
    """Returns the engine that a model stands for where it need not load: the current one, or the version's."""
    _check_one_owner(entries)
    leaders = [foremost(group) for group in by_slot(entries).values()]
    if not (eligible := [entry for entry in leaders if versioned or not entry.held_back]):
        first = leaders[0]
        raise EngineNotFoundError(f"{first.slot.model} has no current engine. {hold_note(first.name, first.state)}")
    if len(eligible) == 1:
        return eligible[0]
    if loadable := [Resolution(entry, None) for entry in eligible if not mismatch(entry.spec, platform)]:
        return min(loadable, key=lambda choice: _preference(choice, platform)).entry
    targets = ", ".join(sorted(entry.slot.target for entry in eligible))
    raise BadInputError(
        f"{entries[0].slot.model} has engines for the targets {targets}. Choose one with " + argument("target") + "."
    )


def stale(entries: list[Entry], versions: Mapping[BackendName, str]) -> tuple[dict[str, str], set[BackendName]]:
    """Maps each engine that these versions, or else the installed ones, cannot load to the version in question.

    Also gives the back ends whose version is not known.
    """
    found, unknown = {}, set()
    for entry in entries:
        name = entry.spec.backend
        try:
            version = versions.get(name) or backend(name).version(entry.spec.device)
        except BackendUnavailableError:
            unknown.add(name)
            continue
        if not backend(name).runs(entry.spec, version):
            found[entry.name] = version
    return found, unknown


def _check_one_owner(entries: list[Entry]) -> None:
    """Refuses to pick among namespaces. A team could otherwise serve in another's place, by taking its model's name."""
    if len(namespaces := sorted({entry.slot.namespace for entry in entries})) > 1:
        raise BadInputError(
            f"The namespaces {', '.join(namespaces)} each have engines of {entries[0].slot.model}. "
            "Choose one with " + argument("namespace") + "."
        )


def _why_barred(entry: Entry, line: list[Entry]) -> str | None:
    """Says why an engine may not serve. An earlier one may only where the platform is not yet upgraded."""
    if entry not in line:
        return f"is held back, as {why_held(entry.state)}. To accept it: enginetune catalog promote {entry.name}"
    current = line[0]
    if entry is not current and current.state.pinned:
        return f"is not used while {current.name} is pinned."
    if entry.spec.model.digest != current.spec.model.digest:
        return "is of an earlier version of the model."
    return None


def _preference(choice: Resolution, platform: Platform) -> tuple[bool, bool, bool, float, str]:
    spec = choice.entry.spec
    cost = spec.latency_ms.p50 if spec.goal is Goal.LATENCY else -spec.throughput
    elsewhere = platform.device_of(spec.device.kind).name != spec.device.name
    return choice.passed_over is not None, spec.device.kind is DeviceKind.CPU, elsewhere, cost, choice.entry.name
