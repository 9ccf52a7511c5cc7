"""Settles the sizes of a decoder's calls, and times it as a whole generation does."""

import statistics
from collections.abc import Mapping, Sequence

from enginetune.api.domain import Domain
from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import DecoderSettings
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DimRange, Goal, Traffic, TuningJobSpec
from enginetune.model.decoding import tensors
from enginetune.model.decoding.tensors import PAST_AXIS, SEEN_AXIS, SOURCE_AXIS, TOKENS_AXIS
from enginetune.model.inputs.axes import with_sums
from enginetune.model.pipeline.parts import NoPipelineError

# A prompt is read in pieces of this many tokens, between which the running rows take their steps.
_PIECE = 256
# Checking a longer cache takes minutes on a CPU. Beyond it the original answers, unless the job asks for more.
_LONGEST_TUNED = 2048
_USUAL_ANSWER = 96
# Some steps belong to long texts, in which an engine that copies its cache loses much.
_LONG_STEPS = 0.1
_MOST_ROWS, _BATCH_BYTES = 16, 2**28


def check_job(spec: TuningJobSpec, *, has_source: bool) -> None:
    """Refuses a job that was written for the model's plain tensors."""
    known = [TOKENS_AXIS, PAST_AXIS, *[SOURCE_AXIS] * has_source]
    for name in (*spec.inputs.dims, *(axis for call in spec.inputs.traffic or () for axis in call.dims)):
        if name not in known:
            raise NoPipelineError(f"The job names the axis {name}, and a decoding loop has {', '.join(known)}.")
    for field, value in (("inputs.state", spec.inputs.state), ("inputs.values", spec.inputs.values)):
        if value:
            raise NoPipelineError("A decoding loop does not go with " + spec_field(field) + ".")


def settle_dims(
    given: Mapping[str, DimRange], settings: DecoderSettings, prompt: int, sources: Sequence[int]
) -> dict[str, DimRange]:
    """Returns the range of each axis. A loop needs the smallest sizes, whatever the job says."""
    longest = settings.longest if PAST_AXIS in given else min(settings.longest, _LONGEST_TUNED)
    usual = given[PAST_AXIS].opt if PAST_AXIS in given else prompt + _USUAL_ANSWER // 2
    past = DimRange(min=0, opt=min(usual, longest - 1 if PAST_AXIS in given else longest * 3 // 4), max=longest - 1)
    tokens = DimRange(min=1, opt=1, max=min(given[TOKENS_AXIS].max if TOKENS_AXIS in given else _PIECE, longest))
    seen = DimRange(min=1, opt=past.opt + 1, max=past.max + tokens.max)
    dims = {TOKENS_AXIS: tokens, SEEN_AXIS: seen, PAST_AXIS: past}
    if settings.longest_source:
        source = given[SOURCE_AXIS].opt if SOURCE_AXIS in given else statistics.median_high(sources)
        dims[SOURCE_AXIS] = DimRange(min=1, opt=source, max=settings.longest_source)
    return dims


def served_sizes(dims: Mapping[str, DimRange], longest: int) -> Domain:
    sizes = dict(Domain.of(dims).sizes)
    for axis, most in ((PAST_AXIS, longest - 1), (SEEN_AXIS, longest - 1 + dims[TOKENS_AXIS].max)):
        sizes[axis] = sizes[axis].replace(max=most)
    return Domain(sizes=sizes)


def settle_traffic(spec: TuningJobSpec, dims: Mapping[str, DimRange], prompt: int) -> list[Traffic]:
    """Returns the job's traffic, or else the calls of one generation: its prompt, and steps at several lengths."""
    usual, rows = {name: dim.opt for name, dim in dims.items()}, 1 if spec.objective.goal is Goal.LATENCY else None
    piece, middle = min(prompt, dims[TOKENS_AXIS].max), usual[PAST_AXIS]
    lengths = {min(max(middle + side * _USUAL_ANSWER // 3, 1), dims[PAST_AXIS].max) for side in (-1, 0, 1)}
    calls = spec.inputs.traffic or [
        Traffic(rows=rows, dims={TOKENS_AXIS: piece, PAST_AXIS: 0}, share=prompt / piece),
        *(Traffic(rows=rows, dims={PAST_AXIS: n}, share=_USUAL_ANSWER / len(lengths)) for n in sorted(lengths)),
    ]
    if not spec.inputs.traffic and (long := dims[PAST_AXIS].max // 2) > max(lengths):
        calls = [*calls, Traffic(rows=rows, dims={PAST_AXIS: long}, share=_LONG_STEPS * _USUAL_ANSWER)]
    total, settled = sum(call.share for call in calls), []
    for number, call in enumerate(calls):
        sizes = with_sums(usual | call.dims)
        is_within = all(dim.min <= sizes[name] <= dim.max for name, dim in dims.items())
        if not is_within or sizes[SEEN_AXIS] > dims[PAST_AXIS].max + 1:
            raise InvalidSpecError(
                spec_field("inputs.traffic", number) + f": a call has 1 to {dims[TOKENS_AXIS].max} tokens, and with "
                f"its past up to {dims[PAST_AXIS].max + 1}. Change it, or widen " + spec_field("inputs.dims") + "."
            )
        settled.append(Traffic(rows=call.rows, dims=sizes, share=call.share / total))
    return settled


def row_bytes(inputs: Sequence[TensorSpec], dims: Mapping[str, DimRange]) -> int:
    """Returns the bytes of one row's keys and values at the usual sizes."""
    axis = next((spec.shape[2] for spec in inputs if spec.name.startswith(tensors.CROSS)), 0)
    source = axis if isinstance(axis, int) else dims[axis].opt
    own = dims[PAST_AXIS].opt * tensors.bytes_per_token(inputs, tensors.PAST)
    return own + source * tensors.bytes_per_token(inputs, tensors.CROSS)


def usual_batch_size(bytes_of_a_row: int) -> int:
    return min(_MOST_ROWS, 1 << max((_BATCH_BYTES // bytes_of_a_row).bit_length() - 1, 0))
