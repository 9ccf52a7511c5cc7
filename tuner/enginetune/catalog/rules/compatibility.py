"""Finds the calls that one engine serves and its successor would refuse, or answer in another form."""

import math
from collections.abc import Iterator

from enginetune.api.engine import EngineDescription, EngineSpec, StoredEngine
from enginetune.api.signature import Signature, TensorSpec, interface_of


def breaking_changes(before: EngineDescription, after: EngineDescription) -> list[str] | None:
    """Returns what callers of `before` would trip over, or None if the two descriptions hold too little to tell."""
    if isinstance(before, StoredEngine) and isinstance(after, StoredEngine):
        return list(dict.fromkeys(_by_signatures(before.signature, after.signature)))
    problems = [
        _narrower(axis, (old.min, old.max), (new.min, new.max))
        for axis, old in before.shapes.items()
        if (new := after.shapes.get(axis)) and not new.min <= old.min <= old.max <= new.max
    ]
    if problems or before.model.digest == after.model.digest:
        return problems
    interfaces = {_interface(before), _interface(after)}
    if None in interfaces or (len(interfaces) == 1 and before.shapes.keys() != after.shapes.keys()):
        return None
    return [] if len(interfaces) == 1 else ["its inputs or outputs are not the same"]


def _interface(engine: EngineDescription) -> str | None:
    if isinstance(engine, StoredEngine):
        return interface_of(engine.signature)
    return engine.interface if isinstance(engine, EngineSpec) else None


def _by_signatures(before: Signature, after: Signature) -> Iterator[str]:
    for kind, olds, news in (("input", before.inputs, after.inputs), ("output", before.outputs, after.outputs)):
        old, new = ({spec.name: spec for spec in specs} for specs in (olds, news))
        yield from (f"it lacks the {kind} {name}" for name in old if name not in new)
        yield from (f"it has a further {kind}, {name}" for name in new if name not in old)
        for first, second in ((spec, new[name]) for name, spec in old.items() if name in new):
            if _differ(first, second):
                yield f"its {kind} {first.name} is {second.form}, not {first.form}"
            elif kind == "input":
                yield from _narrower_axes(first, before, second, after)
    needed = before.values.keys() - after.values.keys()
    yield from (f"its input {spec.name} can no longer be left out" for spec in after.inputs if spec.name in needed)


def _differ(old: TensorSpec, new: TensorSpec) -> bool:
    if (old.dtype, len(old.shape)) != (new.dtype, len(new.shape)):
        return True
    sizes = (pair for axis, pair in enumerate(zip(old.shape, new.shape, strict=True)) if axis != new.batch_axis)
    return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)


def _narrower_axes(old: TensorSpec, before: Signature, new: TensorSpec, after: Signature) -> Iterator[str]:
    for axis, size in enumerate(old.shape):
        was, now = _served(old, axis, before), _served(new, axis, after)
        if not now[0] <= was[0] <= was[1] <= now[1]:
            yield _narrower(size if isinstance(size, str) else f"axis {axis} of {old.name}", was, now)


def _served(spec: TensorSpec, axis: int, signature: Signature) -> tuple[int, float]:
    size = spec.shape[axis]
    if isinstance(size, int) and axis != spec.batch_axis:
        return size, size
    sizes = None if axis == spec.batch_axis else signature.dims.get(str(size))
    return (sizes.min, sizes.max) if sizes else (1, math.inf)


def _narrower(axis: str, was: tuple[int, float], now: tuple[int, float]) -> str:
    def text(low: int, high: float) -> str:
        return "any size" if high == math.inf else str(low) if low == high else f"{low} to {high}"

    return f"it serves {axis} at {text(*now)}, not at {text(*was)}"
