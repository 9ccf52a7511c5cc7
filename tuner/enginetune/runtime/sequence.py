"""A run of calls that hand a state on, such as a decoder's cache."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from enginetune.api.errors import InvalidInputsError
from enginetune.api.messages import spec_field
from enginetune.api.signature import Signature, TensorSpec
from enginetune.device.tensor import is_on_gpu
from enginetune.model.decoding.choice import Scores
from enginetune.model.decoding.tensors import LOGITS
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.inputs import InputChecker, as_names, as_type

Step = Callable[[Mapping[str, Any], Sequence[str], Arrays, Collection[str]], tuple[dict[str, Any], Arrays]]
"""A call from inputs, the outputs to return, a state and the outputs to keep, to those two sets of outputs."""


class Steps:
    """Fills the inputs of `inputs.state` in each call from the outputs of the one before. For one thread at a time."""

    def __init__(self, step: Step, checker: InputChecker, signature: Signature, feeds: Mapping[str, str]) -> None:
        self._step, self._checker, self._signature, self.feeds = step, checker, signature, feeds
        self._kept = dict.fromkeys(feeds.values())
        self.others = [spec.name for spec in signature.outputs if spec.name not in self._kept]
        self.state: Arrays = {}
        """The inputs that the next call is given, by name. On a GPU they are there, in the tuned graph's types."""

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """Returns the chosen outputs, by default all but the state. A call that fails leaves the state as it was.

        The first call starts from an empty cache, or from zeros where the state has a fixed size. An input that the
        caller passes takes the place of its state.
        """
        state = self.completed(self.state, inputs := self._checker.check_form(inputs))
        answer, kept = self._step(inputs, self.others if outputs is None else as_names(outputs), state, self._kept)
        self.state = state | fed_state(self.feeds, {**state, **inputs}, kept, [*inputs.values(), *answer.values()])
        return answer

    def scores(self, inputs: Mapping[str, Any], meanwhile: Callable[[], object]) -> Sequence[Scores]:
        """Runs a step of a pipeline's decoder, and returns each row's scores for its next token.

        `meanwhile` is called at least once: while a GPU computes if that can be, and else first.
        """
        meanwhile()
        return list(self.run(inputs, [LOGITS])[LOGITS])

    def completed(self, state: Arrays, inputs: Mapping[str, Any]) -> Arrays:
        """Returns a state with the first value of each part that neither it nor the inputs have."""
        if not (missing := self.feeds.keys() - state.keys() - inputs.keys()):
            return state
        known = {name: value for name, value in state.items() if name not in self.feeds} | dict(inputs)
        return state | {spec.name: self._first(spec, known) for spec in self._signature.inputs if spec.name in missing}

    def _first(self, spec: TensorSpec, inputs: Mapping[str, Any]) -> Array:
        specs = [each for each in self._signature.inputs if each.name in inputs]
        shapes = (_shape(each, inputs[each.name]) for each in specs)
        given = (zip(each.shape, shape, strict=False) for each, shape in zip(specs, shapes, strict=True))
        sizes = {axis: size for axes in given for axis, size in axes if isinstance(axis, str)}
        for axis in spec.shape:
            if isinstance(axis, str) and axis not in sizes:
                dim = self._signature.dims.get(axis)
                if dim and dim.min and not dim.is_fixed:
                    raise InvalidInputsError(
                        f"The first call has no {spec.name!r}, and this engine needs {axis} to be at least {dim.min}. "
                        "Pass it, or tune again with a min of 0 in " + spec_field("inputs.dims", axis) + "."
                    )
                sizes[axis] = dim.min if dim else 1
        return np.zeros([sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape], spec.dtype)


def fed_state(feeds: Mapping[str, str], call: Arrays, outputs: Arrays, theirs: Sequence[Any]) -> Arrays:
    """Returns the state after a call. `theirs` are the values that the caller holds."""
    # An encoder's keys are computed in the first call alone, and come back empty from the later ones.
    return {name: _apart(outputs[own] if outputs[own].size else call[name], theirs) for name, own in feeds.items()}


def _apart(value: Any, theirs: Sequence[Any]) -> Any:
    """Returns a part of the state, which is copied if the caller could change it through one of their own values."""
    if type(value) is not np.ndarray:
        is_theirs = any(value is each for each in theirs) and not is_on_gpu(value)
        return np.asarray(value).copy() if is_theirs else value
    on_host = (each for each in theirs if type(each) is np.ndarray or not is_on_gpu(each))
    return value.copy() if any(np.may_share_memory(value, each) for each in on_host) else value


def _shape(spec: TensorSpec, value: Any) -> Sequence[int]:
    return tuple((value if hasattr(value, "shape") else as_type(spec.name, value, np.dtype(spec.dtype))).shape)
