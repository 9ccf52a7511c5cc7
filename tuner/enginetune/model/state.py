"""Matches a job's inputs.state with the model's inputs and outputs."""

import re
from collections.abc import Mapping

from enginetune.api.errors import InvalidSpecError
from enginetune.api.signature import Signature
from enginetune.api.validation import suggestion
from enginetune.model.inputs.axes import describe


def settle_state(given: Mapping[str, str], signature: Signature) -> dict[str, str]:
    """Maps the name of each input of the state to the output that feeds it."""
    inputs, outputs = ({spec.name: spec for spec in specs} for specs in (signature.inputs, signature.outputs))
    found = {}
    for pattern, source in given.items():
        field = f"spec.inputs.state.{pattern}"
        start, star, end = pattern.partition("*")
        matcher = re.compile(f"{re.escape(start)}({'.*' if star else ''}){re.escape(end)}")
        if not (matches := list(filter(None, map(matcher.fullmatch, inputs)))):
            raise InvalidSpecError(f"{field}: the model has no such input; {suggestion(pattern, inputs)}")
        for match in matches:
            fed, name = inputs[match[0]], source.replace("*", match[1], 1) if star else source
            if name not in outputs:
                raise InvalidSpecError(f"{field}: the model has no output {name}; {suggestion(name, outputs)}")
            pairs = zip(fed.shape, (output := outputs[name]).shape, strict=False)
            is_unlike = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
            if is_unlike or (fed.dtype, len(fed.shape)) != (output.dtype, len(output.shape)):
                raise InvalidSpecError(
                    f"{field}: the output {describe(output)} cannot feed the input {describe(fed)}. "
                    "Name an output of the same type and shape."
                )
            found[fed.name] = name
    return found
