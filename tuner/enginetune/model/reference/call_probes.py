"""Probes what an engine may do with a call: pad it, refuse its indices, or make one up."""

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from enginetune.api.signature import Ragged, Signature
from enginetune.api.spec import DimRange
from enginetune.model.inputs.axes import terms_of
from enginetune.model.inputs.calls import crop, one_for, pad_axis, starts_with_content
from enginetune.model.inputs.flow import Flow
from enginetune.model.inputs.meaning import Kind, indexed_table
from enginetune.model.inputs.ragged import RaggedRows
from enginetune.model.inputs.synthetic import PADDED_KINDS, Padding, padded
from enginetune.model.prepared import Arrays, Example, Purpose, ShapePoint
from enginetune.model.reference.call_setup import CallSetup
from enginetune.model.reference.distance import distance
from enginetune.model.reference.session import Reference, RunError

# Padding that is really hidden changes only the order of sums.
_ROUNDING = 2e-5
_LARGEST_MULTIPLE = 128


def paddable_axes(reference: Reference, setup: CallSetup, signature: Signature) -> dict[str, dict[str, int]]:
    """Returns the axes whose padding leaves every output alone, with the value to pad each input with."""
    meanings = setup.feed.meanings
    # An index may count from the end of an axis, which padding would move.
    has_pointers = any(
        each.kind is Kind.UNKNOWN or (each.kind is not Kind.LENGTHS and any(isinstance(b, str) for b in each.bounds))
        for each in meanings.values()
    )
    if signature.data_dependent_shapes or setup.unrepeatable or has_pointers:
        return {}
    names = list(setup.dims)
    summed = {part for name in names if (terms := terms_of(name, names)) for part in (name, *terms)}
    found = {}
    for axis, dim in setup.dims.items():
        users = [spec.name for spec in signature.inputs if axis in spec.shape]
        values = {name: int(meanings[name].kind is Kind.PADDING_MASK) for name in users}
        # A model that pools over the axis with no way to tell padding from content can pass a probe only by luck.
        is_told = any(name in users or axis in each.bounds for name, each in setup.feed.padding.items())
        if dim.is_fixed or axis in summed or axis == setup.feed.batch:
            continue
        if (is_told or all(axis in spec.shape for spec in signature.outputs)) and all(
            _is_unchanged(reference, setup, signature, axis, values, step, number)
            for number, step in enumerate(_steps(dim, setup.small[axis]))
        ):
            found[axis] = values
    return found


def _steps(dim: DimRange, size: int) -> list[tuple[int, int]]:
    """Lists sizes to pad from and to.

    Padding shows most in the shortest calls, which are also the cheapest to probe.
    """
    least, long = max(dim.min, 1), min(dim.max, 2 * size)
    near, usual = min(dim.max, max(2 * least, 16)), min(size, long - 1)
    steps = [*[(least, near)] * 3, *[(least + 1, near)] * 3, (max(least, usual // 2), long), (usual, usual + 1)]
    return [(short, longer) for short, longer in steps if least <= short < longer] or [(dim.min, dim.max)]


def _is_unchanged(
    reference: Reference,
    setup: CallSetup,
    signature: Signature,
    axis: str,
    values: Mapping[str, int],
    step: tuple[int, int],
    number: int,
) -> bool:
    call = setup.feed.call(Purpose.SEARCH, number, setup.small | {axis: step[0]})
    if not starts_with_content(call, empty_values(setup)):
        call = padded(call, setup.feed.padding, setup.small | {axis: step[0]}, Padding.NONE)
    expected = _outputs(reference, call)
    got = _outputs(reference, pad_axis(call, signature.inputs, axis, step[1], values))
    if expected is None or got is None or any(got[spec.name].ndim != len(spec.shape) for spec in signature.outputs):
        return False
    got = crop(got, signature.outputs, {axis: step[0]})
    return _are_equal(got, expected)


def _are_equal(got: Arrays | None, expected: Arrays | None) -> bool:
    if got is None or expected is None:
        return False
    # A label that happens to stay the same proves nothing, so some output has to show the arithmetic.
    is_telling = any(output.dtype.kind == "f" and output.any() for output in expected.values())
    return is_telling and all(distance(got[name], output) <= _ROUNDING for name, output in expected.items())


def ragged_axis(
    reference: Reference, setup: CallSetup, signature: Signature, paddable: Collection[str]
) -> Ragged | None:
    """Finds a paddable axis on which a caller's own padding changes no output either, whatever it holds."""
    batch, specs = signature.batch_dim, {spec.name: spec for spec in signature.inputs}
    for axis in paddable if batch else ():
        masks = [
            name
            for name, meaning in setup.feed.padding.items()
            if meaning.kind in PADDED_KINDS and (axis in specs[name].shape or axis in meaning.bounds)
        ]
        is_shown = any(axis in spec.shape or "?" in spec.shape or spec.batch_axis is None for spec in signature.outputs)
        if is_shown or len(masks) != 1 or any(spec.batch_axis for spec in signature.inputs):
            continue
        if specs[masks[0]].shape != [batch, axis][: 1 if setup.feed.meanings[masks[0]].kind is Kind.LENGTHS else 2]:
            continue
        rows = RaggedRows(Ragged(axis=axis, mask=masks[0]), signature.inputs, empty_values(setup)[masks[0]])
        steps = list(enumerate(_steps(setup.dims[axis], setup.small[axis])))
        if all(_ignores_padding(reference, setup, rows, *step, on_left=False) for step in steps):
            shifts = (_ignores_padding(reference, setup, rows, *step, on_left=True) for step in steps)
            return rows.ragged.replace(may_shift=len(specs[masks[0]].shape) == 2 and all(shifts))
    return None


def _ignores_padding(
    reference: Reference, setup: CallSetup, rows: RaggedRows, number: int, step: tuple[int, int], *, on_left: bool
) -> bool:
    """True if a row gives the same outputs trimmed, though its padding holds real content."""
    call = setup.feed.call(Purpose.SEARCH, number, setup.small | {rows.ragged.axis: step[1]})
    call = rows.with_lengths(call, np.array([step[0]]))
    if on_left:
        call[rows.ragged.mask] = call[rows.ragged.mask][:, ::-1].copy()
    trimmed = {name: array.copy() for name, array in rows.trimmed(rows.moved_left(call), step[0]).items()}
    return _are_equal(_outputs(reference, trimmed), _outputs(reference, call))


def multiples(reference: Reference, setup: CallSetup) -> dict[str, int]:
    """Finds the axes that go up in steps, as the height does in a network that halves it and doubles it again."""
    found, smallest = dict[str, int](), setup.sizes(ShapePoint.MIN)
    for axis, dim in setup.dims.items():
        common = math.gcd(dim.min, dim.opt, dim.max, _LARGEST_MULTIPLE)
        if dim.is_fixed or common == 1 or terms_of(axis, list(setup.dims)):
            continue
        steps = [2**power for power in range(common.bit_length())]
        calls = (setup.feed.call(Purpose.SEARCH, 0, smallest | {axis: dim.min + step}) for step in steps)
        step = next((step for step, call in zip(steps, calls, strict=True) if _outputs(reference, call)), 1)
        found |= {axis: step} if step > 1 else {}
    return found


def empty_values(setup: CallSetup) -> dict[str, int]:
    """Returns, for each mask and length, the value that stands for no content."""
    return {name: int(meaning.kind is Kind.PADDING_MASK) for name, meaning in setup.feed.padding.items()}


def index_limits(reference: Reference, setup: CallSetup, flow: Flow) -> dict[str, int]:
    """Returns the size of the table that each input indexes, if the original model refuses indices beyond it."""
    found: dict[str, int] = {}
    for name, array in setup.first.inputs.items():
        if array.dtype.kind == "i" and (limit := indexed_table(name, flow)) and limit <= np.iinfo(array.dtype.name).max:
            wrong = setup.first.inputs | {name: np.full_like(array, limit)}
            found |= {name: limit} if _outputs(reference, wrong) is None else {}
    return found


def takes_ones(
    reference: Reference, signature: Signature, examples: Iterable[Example], limits: Mapping[str, int]
) -> bool:
    """True if inputs of ones give outputs of the same shapes as `examples`.

    Those are one for each end of the ranges and one for the usual sizes, but for those at which a run is slow.
    """

    def has_its_shapes(example: Example) -> bool:
        made_up = {name: np.full_like(a, one_for(name, limits)) for name, a in example.inputs.items()}
        fixed = {name: example.inputs[name] for name in signature.values}
        outputs = _outputs(reference, made_up | fixed)
        return outputs is not None and all(outputs[name].shape == own.shape for name, own in example.outputs.items())

    return not signature.data_dependent_shapes and all(map(has_its_shapes, examples))


def _outputs(reference: Reference, call: Arrays) -> Arrays | None:
    try:
        return reference.run(call)
    except RunError:
        return None
