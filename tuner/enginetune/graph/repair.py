"""Precision repair: finding the few nodes that must stay in higher precision."""

from enginetune.api.base import fingerprint
from enginetune.graph.recipe import NARROW_IO, PIN_DIMENSIONS, Recipe


def repair_family(recipe: Recipe) -> str:
    """Equal for recipes whose nodes have the same names and errors, so that one repair serves them all."""
    options = {name: value for name, value in recipe.options.items() if value != "0"}
    for name in (PIN_DIMENSIONS, NARROW_IO):
        options.pop(name, None)
    return fingerprint(recipe.device, recipe.portable, recipe.precision, options)
