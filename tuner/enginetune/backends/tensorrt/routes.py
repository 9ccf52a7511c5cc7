"""Build routes: settings of the compiler inside TensorRT 11, written `-knob=value`."""

import json
import re
from collections.abc import Iterator, Mapping

from enginetune.api.base import Record
from enginetune.api.validation import suggestion
from enginetune.backends.options.values import DEFAULT

# There are over 200, and each costs a build. These come from NVIDIA's examples of tuning, and a job can name any other.
# Each has the operator without which it is not tried.
_SEARCHED = {
    "-kgen:codegen:cuda_tile": None,
    "-kgen:tiling": None,
    "-slice_fusion": None,
    "-copy_ppg": None,
    "-reshape_ppg": None,
    "-transpose_ppg": None,
    "-match_ragged_mha": "Softmax",
    "-conv_use_long_w": "Conv",
}


class Knob(Record):
    """One setting of TensorRT's compiler."""

    default: str
    values: tuple[str, ...]
    """Empty if it takes any number or text."""


def read_knobs(document: str) -> dict[str, Knob]:
    """From the JSON of `all_build_routes`, in which the values of a knob read `-knob=[on|off]` or `-knob=int`."""
    knobs = {}
    for entry in json.loads(document or "{}").get("tuner_options", []):
        listed = re.search(r"=\[([^\]]*\|[^\]]*)\]", entry.get("allowed_values", ""))
        values = tuple(value.strip() for value in listed[1].split("|")) if listed else ()
        knobs[entry["option"]] = Knob(default=str(entry.get("default_value", "")), values=values)
    return knobs


def worth_trying(knobs: Mapping[str, Knob], operators: Mapping[str, int]) -> Iterator[str]:
    """Routes that differ from the default in one knob."""
    for name, operator in _SEARCHED.items():
        if name in knobs and (operator is None or operator in operators):
            yield from (f"{name}={value}" for value in knobs[name].values if value != knobs[name].default)


def problem_with(route: str, knobs: Mapping[str, Knob]) -> str | None:
    """TensorRT would take a wrong value in silence, and build as if it had not been given."""
    for setting in [] if route == DEFAULT else route.split():
        name, _, value = setting.partition("=")
        if name not in knobs:
            return f"there is no knob {name}; {suggestion(name, knobs)}"
        if knobs[name].values and value not in knobs[name].values:
            return f"{name} takes one of {', '.join(knobs[name].values)}."
    return None
