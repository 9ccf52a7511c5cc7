"""Asks TensorRT about a model before the search. A process of its own does that, as a builder takes GPU memory."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from enginetune.api.base import Record
from enginetune.api.errors import BackendUnavailableError, CandidateError, LackingNodesError
from enginetune.api.validation import suggestion
from enginetune.backends.context import TuningContext
from enginetune.backends.options.option import DEFAULT
from enginetune.backends.tensorrt import library
from enginetune.backends.tensorrt.network import Network, new_builder
from enginetune.child import ChildFailure, run_in_child

_SECONDS = 300
# There are over 200 knobs, and each costs a build. These come from NVIDIA's examples, and a job can name any other.
# Each has the operator without which it is not tried.
_SEARCHED_KNOBS = {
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
    """One setting of the compiler inside TensorRT 11. A build route sets some, each written `-knob=value`."""

    default: str
    values: tuple[str, ...]
    """The values that the knob takes, or none if it takes any number or text."""


def _read_knobs(document: str) -> dict[str, Knob]:
    """Parses the JSON of `all_build_routes`, in which the values of a knob read `-knob=[on|off]` or `-knob=int`."""
    knobs = {}
    for entry in json.loads(document or "{}").get("tuner_options", []):
        listed = re.search(r"=\[([^\]]*\|[^\]]*)\]", entry.get("allowed_values", ""))
        values = tuple(value.strip() for value in listed[1].split("|")) if listed else ()
        knobs[entry["option"]] = Knob(default=str(entry.get("default_value", "")), values=values)
    return knobs


def worth_trying(knobs: Mapping[str, Knob], operators: Mapping[str, int]) -> Iterator[str]:
    """Yields routes that differ from the default in one knob."""
    for name, operator in _SEARCHED_KNOBS.items():
        if name in knobs and (operator is None or operator in operators):
            yield from (f"{name}={value}" for value in knobs[name].values if value != knobs[name].default)


def problem_with(route: str, knobs: Mapping[str, Knob]) -> str | None:
    """Returns what is wrong with a route, or None. TensorRT itself would ignore a wrong value in silence."""
    for setting in [] if route == DEFAULT else route.split():
        name, _, value = setting.partition("=")
        if name not in knobs:
            return f"there is no knob {name}; {suggestion(name, knobs)}"
        if knobs[name].values and value not in knobs[name].values:
            return f"{name} takes one of {', '.join(knobs[name].values)}."
    return None


class ModelSurvey(Record):
    """The findings of parsing a model with TensorRT."""

    shape_inputs: list[str] = []
    """Inputs whose values decide shapes. They are read on the host."""
    knobs: dict[str, Knob] = {}
    lacking: str | None = None
    """The parser's complaint about some nodes, at which a build has to cut the graph."""


def survey_of(context: TuningContext) -> ModelSurvey:
    return survey(context.model.path, context.model.info.digest)


@functools.cache
def survey(model: Path, digest: str) -> ModelSurvey:
    """Raises BackendUnavailableError if TensorRT can take no part of the model. The digest only keys the cache."""
    try:
        return run_in_child(functools.partial(_parse, model), _SECONDS)
    except ChildFailure as failure:
        raise BackendUnavailableError(f"TensorRT could not read the model: {failure}") from None


def _parse(model: Path) -> ModelSurvey:
    try:
        network = Network(model)
    except LackingNodesError as error:
        return ModelSurvey(knobs=_knobs_of(new_builder()), lacking=str(error))
    except CandidateError as error:
        raise BackendUnavailableError(str(error)) from None
    return ModelSurvey(
        shape_inputs=[tensor.name for tensor in network.inputs if tensor.is_shape_tensor],
        knobs=_knobs_of(network.builder),
    )


def _knobs_of(builder: library.trt.Builder) -> dict[str, Knob]:
    return _read_knobs(library.all_build_routes(builder.create_builder_config()))
