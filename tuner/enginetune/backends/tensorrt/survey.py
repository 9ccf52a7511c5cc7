"""Asks TensorRT about a model before the search. A process of its own does that, as a builder takes GPU memory."""

import functools
from pathlib import Path

from enginetune.api.base import Record
from enginetune.api.errors import BackendUnavailableError, CandidateError, InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.spec import BackendName
from enginetune.backends.context import TuningContext
from enginetune.backends.tensorrt import library, options
from enginetune.backends.tensorrt.network import Network
from enginetune.backends.tensorrt.routes import Knob, problem_with, read_knobs
from enginetune.child import ChildFailure, run_in_child

_SECONDS = 300


class Survey(Record):
    """The findings of parsing a model with TensorRT."""

    shape_inputs: list[str] = []
    """Inputs whose values decide shapes. They are read on the host."""
    knobs: dict[str, Knob] = {}


def check_job(context: TuningContext) -> None:
    """Refuses a model that TensorRT cannot parse, and options that the installed release lacks."""
    named = context.spec.search.options.get(BackendName.TENSORRT, {})
    for option in options.ALL:
        if option.name in library.IGNORED and {option.takes.parse(v) for v in named.get(option.name, [])} - {
            option.default
        }:
            raise BackendUnavailableError(
                f"{library.TITLE} does not support {option.name}. Leave it out of "
                + spec_field("search.options", "tensorrt")
                + "."
            )
    knobs = survey_of(context).knobs
    for route in named.get(options.BUILD_ROUTE.name, []):
        if problem := problem_with(route, knobs):
            raise InvalidSpecError(spec_field("search.options", "tensorrt", options.BUILD_ROUTE.name) + f": {problem}")


def survey_of(context: TuningContext) -> Survey:
    return survey(context.model.path, context.model.info.digest)


@functools.cache
def survey(model: Path, digest: str) -> Survey:
    """Raises BackendUnavailableError if TensorRT cannot take the model. The digest only keys the cache."""
    try:
        return run_in_child(functools.partial(_parse, model), _SECONDS)
    except ChildFailure as failure:
        raise BackendUnavailableError(f"TensorRT could not read the model: {failure}") from None


def _parse(model: Path) -> Survey:
    try:
        network = Network(model)
    except CandidateError as error:
        raise BackendUnavailableError(str(error)) from None
    return Survey(
        shape_inputs=[tensor.name for tensor in network.inputs if tensor.is_shape_tensor],
        knobs=read_knobs(library.all_build_routes(network.builder.create_builder_config())),
    )
