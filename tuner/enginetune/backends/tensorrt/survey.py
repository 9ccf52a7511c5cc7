"""Asks TensorRT about a model before the search. A process of its own does that, as a builder takes GPU memory."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from enginetune.api.base import Record
from enginetune.api.errors import BackendUnavailableError, CandidateError, InvalidSpecError
from enginetune.api.spec import BackendName
from enginetune.backends.context import TuningContext
from enginetune.backends.tensorrt import library, options
from enginetune.backends.tensorrt.network import Network
from enginetune.backends.tensorrt.routes import Knob, problem_with, read_knobs

_SECONDS = 300


class Survey(Record):
    """The findings of parsing a model with TensorRT."""

    refusal: str | None = None
    """Why TensorRT cannot take the model."""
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
                f"{library.TITLE} does not support {option.name}. Leave it out of spec.search.options.tensorrt."
            )
    knobs = survey_of(context).knobs
    for route in named.get(options.BUILD_ROUTE.name, []):
        if problem := problem_with(route, knobs):
            raise InvalidSpecError(f"spec.search.options.tensorrt.{options.BUILD_ROUTE.name}: {problem}")


def survey_of(context: TuningContext) -> Survey:
    return survey(context.model.path, context.model.info.digest)


@functools.cache
def survey(model: Path, digest: str) -> Survey:
    """Raises BackendUnavailableError if TensorRT cannot take the model. The digest only keys the cache."""
    command = [sys.executable, "-P", "-m", __name__, str(model)]
    try:
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise BackendUnavailableError(f"TensorRT had not read the model after {_SECONDS} s") from None
    if not ended.stdout:
        last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise BackendUnavailableError(f"TensorRT crashed reading the model (status {ended.returncode}) {last_words}")
    found = Survey.model_validate_json(ended.stdout)
    if found.refusal:
        raise BackendUnavailableError(found.refusal)
    return found


def _look(model: Path) -> Survey:
    try:
        network = Network(model)
    except CandidateError as error:
        return Survey(refusal=str(error))
    return Survey(
        shape_inputs=[tensor.name for tensor in network.inputs if tensor.is_shape_tensor],
        knobs=read_knobs(library.all_build_routes(network.builder.create_builder_config())),
    )


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # The parser prints to standard output.
        answer.write(_look(Path(sys.argv[1])).to_json())
