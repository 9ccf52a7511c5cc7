"""Runs the calls of several callers as one."""

from collections.abc import Hashable, Sequence

from enginetune.model.inputs.calls import crop, pad_axis, starts_with_content
from enginetune.model.prepared import Arrays
from enginetune.runtime.dispatch import shapes_of, size_of
from enginetune.runtime.engine import Engine
from enginetune.runtime.rows import run_joined


class Joiner:
    """Says which checked calls may share a run of an engine, and runs them together.

    Calls with equal keys may share a run, which is full once their costs add up to `capacity`.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._signature, self._rules = engine, engine.signature, engine.rules
        self.capacity = engine.batch_size

    def key(self, call: Arrays) -> Hashable | None:
        """Returns what the calls of a run must agree on, or None for a call that has to run alone."""
        signature = self._signature
        if signature.batch_dim is None or signature.data_dependent_shapes:
            return None
        size = size_of(signature, shapes_of(call))
        if any(call[s.name].shape[s.batch_axis] != size.rows for s in signature.inputs if s.batch_axis is not None):
            return None
        may_pad = starts_with_content(call, self._rules.empty_values)
        free = {axis for axis in self._rules.padding if self._engine.domain.sizes[axis].is_tuned(size.dims[axis])}
        sizes = [None if may_pad and axis in free else own for axis, own in size.dims.items()]
        return *sizes, *(call[spec.name].tobytes() for spec in signature.inputs if spec.batch_axis is None)

    def cost(self, call: Arrays) -> int:
        """Returns the part of a run that a call takes, in the unit of `capacity`."""
        return size_of(self._signature, shapes_of(call)).rows

    def run(self, calls: Sequence[Arrays], outputs: Sequence[str] | None = None) -> list[Arrays]:
        """Runs calls that have one key, and gives each the answer that it would get alone."""
        signature, padding = self._signature, self._rules.padding
        specs = [spec for spec in signature.outputs if outputs is None or spec.name in outputs]
        sizes = [size_of(signature, shapes_of(call)).dims for call in calls]
        for axis, values in padding.items():
            longest = max(size[axis] for size in sizes)
            calls = [pad_axis(call, signature.inputs, axis, longest, values) for call in calls]
        answers = run_joined(lambda call: self._engine.run(call, outputs), signature.replace(outputs=specs), calls)
        return [crop(answer, specs, {a: size[a] for a in padding}) for answer, size in zip(answers, sizes, strict=True)]
