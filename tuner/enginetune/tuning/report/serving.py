"""Says in words which calls an engine answers, for the report and for the summary in a terminal."""

from enginetune.api.domain import Domain, ServedSizes, ValueRange, size_range

_MOST_INPUTS = 4


def served_calls(domain: Domain) -> list[str]:
    """Returns a line for each axis, and for each other kind of call that the original model answers."""
    lines = [_sizes(axis, sizes) for axis, sizes in domain.sizes.items()] or ["every shape that the model takes"]
    if values := [f"{name} {_values(each)}{_spread(each)}" for name, each in domain.values.items()]:
        more = f" and {len(values) - _MOST_INPUTS} more inputs" if len(values) > _MOST_INPUTS else ""
        lines.append(f"any values; tuned for {', '.join(values[:_MOST_INPUTS])}{more}")
    if domain.own_rows:
        lines.append(f"any rows of {', '.join(domain.own_rows)}; tuned for as many as the other inputs have")
    return [*lines, *["other calls get the original model's answer, at its speed"] * domain.needs_original]


def _sizes(axis: str, sizes: ServedSizes) -> str:
    tuned = f"; tuned for {size_range(sizes.tuned_min, sizes.tuned_max)}" if sizes.needs_original else ""
    return f"{axis}: {sizes}{tuned}"


def _spread(values: ValueRange) -> str:
    return f" (a row's RMS around {values.centre or 0:.4g} up to {values.spread:.4g})" if values.spread else ""


def _values(values: ValueRange) -> str:
    if values.min is None:
        return "that is finite" if values.max is None else f"up to {values.max:.4g}"
    return f"from {values.min:.4g}" + ("" if values.max is None else f" to {values.max:.4g}")
