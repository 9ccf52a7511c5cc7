"""Computes the examples that the accuracy check compares with, and judges what they can prove."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from enginetune.api.errors import BadInputError, InvalidSamplesError, InvalidSpecError
from enginetune.api.messages import joined, spec_field
from enginetune.api.spec import DimRange
from enginetune.api.units import format_bytes
from enginetune.model import limits
from enginetune.model.inputs.axes import shape_at, sizes_at, with_sums
from enginetune.model.inputs.feed import MOST_EXAMPLES, Feed
from enginetune.model.inputs.meaning import Kind
from enginetune.model.prepared import Arrays, Example, Purpose, ShapePoint
from enginetune.model.reference.distance import distance
from enginetune.model.reference.session import Reference, RunError

_FILE_BYTES = 128 * 2**20
_FILE_COST = 3 * 2**30
_PROBE_COST = 2**28
_LEAST_SPREAD = 1e-3
SAME_ANSWER = 1e-5
"""Two runs that differ by no more than this have only summed in another order."""


def first_example(reference: Reference, feed: Feed, sizes: Mapping[str, int]) -> tuple[Feed, Example]:
    """Returns one example and the feed that gave it. Made-up floats become positive if the model needs that."""
    if not feed.samples:
        calls = (feed.call(Purpose.SEARCH, number, sizes) for number in range(2))
        try:
            suits = all(np.isfinite(output).all() for call in calls for output in reference.run(call).values())
        except RunError:
            suits = False
        feed = feed if suits else replace(feed, positive=True)
    return feed, _compute(reference, feed, Purpose.SEARCH, sizes, 1)[0]


def make_examples(
    reference: Reference, feed: Feed, purpose: Purpose, point: ShapePoint, sizes: Mapping[str, int], first: Example
) -> list[Example]:
    """Computes as many examples as are cheap, judged by `first`.

    The number must not depend on time, or two runs would differ.
    """
    wanted = 4 if point is not ShapePoint.OPT else 16
    if feed.samples:
        calls = len(feed.pool(purpose)) // (sizes[feed.batch] if feed.batch else 1)
        wanted = max(min(calls, MOST_EXAMPLES if point is ShapePoint.OPT else 4), 3)
    growth = _growth(feed, sizes, first)
    count = min(wanted, affordable(reference, first, max(wanted / 16, 0.25) / max(growth, 1e-9)))
    fewest = 3 if point is ShapePoint.OPT else 2
    if is_slow(reference, feed, sizes, first) and purpose is not Purpose.CALIBRATION:
        fewest -= 1
    return _compute(reference, feed, purpose, sizes, max(count, fewest))


def cost_at(reference: Reference, feed: Feed, sizes: Mapping[str, int], first: Example) -> float:
    """Estimates the bytes that the nodes write in a run at these sizes."""
    return reference.bytes_written * _growth(feed, sizes, first)


def is_slow(reference: Reference, feed: Feed, sizes: Mapping[str, int], first: Example) -> bool:
    """True if a run at these sizes takes a second or more on a few cores."""
    return cost_at(reference, feed, sizes, first) > _FILE_COST


def _growth(feed: Feed, sizes: Mapping[str, int], first: Example) -> float:
    values = sum(math.prod(shape_at(spec, sizes)) for spec in feed.inputs)
    return values / (sum(array.size for array in first.inputs.values()) or 1)


def probe_sizes(reference: Reference, feed: Feed, dims: Mapping[str, DimRange], first: Example) -> dict[str, int]:
    """Returns the sizes at which to probe how the model behaves: the usual ones, or smaller ones if those cost much."""
    usual = sizes = sizes_at(dims, ShapePoint.OPT, feed.batch)
    while cost_at(reference, feed, sizes, first) > _PROBE_COST:
        halved = {name: _halved(sizes[name], dim) for name, dim in dims.items() if name != feed.batch}
        if (smaller := with_sums(sizes | halved)) == sizes:
            break
        sizes = smaller
    try:
        return sizes if sizes == usual or reference.run(feed.call(Purpose.SEARCH, 0, sizes)) else usual
    except RunError:
        return usual


def _halved(size: int, dim: DimRange) -> int:
    """Returns about half of a size, in the steps that the range suggests. An axis of 1 would hide what it mixes."""
    step = math.gcd(dim.min, dim.opt, dim.max) or 1
    return max(size // 2 // step * step, dim.min, min(size, 2 * step))


def example_at(reference: Reference, feed: Feed, purpose: Purpose, sizes: Mapping[str, int]) -> Example:
    return _compute(reference, feed, purpose, sizes, 1)[0]


def affordable(reference: Reference, like: Example, share: float = 1) -> int:
    """Returns how many examples like this one fit in a share of the bytes and the cost that one set may take."""
    size = sum(array.nbytes for array in (*like.inputs.values(), *like.outputs.values()))
    return int(min(_FILE_BYTES / max(size, 1), _FILE_COST / reference.bytes_written) * share)


def unrepeatable_outputs(reference: Reference, call: Arrays, random: Collection[str]) -> list[str]:
    """Lists the outputs that differ from run to run.

    `random` are the tensors that a random operator reaches, whose noise a setting may turn off.
    """
    outputs = reference.run(call)
    repeats = [reference.run_again(call) for _ in range(2 if random else 1)]
    return [
        name
        for name, output in outputs.items()
        # A small output can repeat by chance.
        if (name in random and output.size < 64) or any(distance(each[name], output) > SAME_ANSWER for each in repeats)
    ]


def why_uninformative(
    examples: Sequence[Example], varying: Collection[str], ignored: Collection[str] = ()
) -> str | None:
    """Says why these examples cannot tell a right engine from a wrong one, if they cannot.

    The outputs in `varying` should depend on the inputs, and those in `ignored` have nothing to show.
    """
    flaws, shown = {}, {name: output for name, output in examples[0].outputs.items() if name not in ignored}
    for name, first in shown.items():
        outputs = [example.outputs[name] for example in examples]
        if not any(np.isfinite(output).any() for output in outputs):
            flaws[name] = "infinite" if any(output.size for output in outputs) else "empty"
        elif all(distance(output, first) < _LEAST_SPREAD for output in outputs):
            flaws[name] = "the same"
    for name, flaw in flaws.items():
        # A label or a count may well be the same each time, as long as other outputs show the arithmetic.
        minor = flaw == "the same" and examples[0].outputs[name].dtype.kind != "f"
        if len(flaws) == len(shown) or (name in varying and not minor):
            return f"the output {name} is {flaw} for every example"
    return None


def _compute(reference: Reference, feed: Feed, purpose: Purpose, sizes: Mapping[str, int], count: int) -> list[Example]:
    """Computes examples. A call whose reference holds NaN proves nothing, and is passed over."""
    examples: list[Example] = []
    spoilt = None
    for number in range(count + 8):
        inputs = feed.call(purpose, number, sizes)
        try:
            outputs = reference.run(inputs)
        except RunError as error:
            raise _does_not_run(str(error), feed, sizes) from None
        for name, output in outputs.items():
            if output.nbytes > limits.MAX_TENSOR_BYTES:
                raise InvalidSpecError(
                    f"The output {name} takes {format_bytes(output.nbytes)}{_at(sizes)}, and the limit for a tensor "
                    f"is {format_bytes(limits.MAX_TENSOR_BYTES)}. Lower " + spec_field("inputs.dims") + "."
                )
        if with_nan := [name for name, output in outputs.items() if np.isnan(output).any()]:
            spoilt = with_nan[0]
            continue
        examples.append(Example(inputs, outputs))
        if len(examples) == count:
            break
    if not examples:
        data, verb = ("the samples", "Check") if feed.samples else ("synthetic data", "Give real inputs in")
        raise InvalidSamplesError(
            f"On {data}{_at(sizes)}, the original model's output {spoilt} holds NaN, so no engine could be checked "
            f"against it. {verb} " + spec_field("inputs.samples") + ", and check " + spec_field("inputs.values") + "."
        )
    return examples


def _does_not_run(cause: str, feed: Feed, sizes: Mapping[str, int]) -> BadInputError:
    fields = [spec_field("inputs.dims")] if set(sizes) - {feed.batch} else []
    if settings := [
        name for name, meaning in feed.meanings.items() if meaning.kind is Kind.SETTING or name in feed.values
    ]:
        fields.append(spec_field("inputs.values") + f" ({', '.join(settings[:8])})")
    if feed.samples:
        advice = "Check " + joined(" and ", ["the samples", *fields])
        return InvalidSamplesError(f"The original model fails on the samples{_at(sizes)}: {cause}. " + advice + ".")
    advice = "Check " + joined(" and ", fields) + ", or give" if fields else "Give"
    return InvalidSpecError(
        f"The original model fails on synthetic data{_at(sizes)}: {cause}. "
        + advice
        + " real inputs in "
        + spec_field("inputs.samples")
        + "."
    )


def _at(sizes: Mapping[str, int]) -> str:
    return f" at {', '.join(f'{name}={size}' for name, size in sizes.items())}" if sizes else ""
