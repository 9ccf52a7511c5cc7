"""Fits a pipeline to the sizes that its engine takes, and finds how its batches may be padded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from enginetune.api.domain import Domain
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import PipelineKind, PipelineSettings, Side
from enginetune.api.signature import Signature, TensorSpec
from enginetune.api.spec import DimRange, Inputs, Traffic
from enginetune.model.encoding.texts import TextEncoder
from enginetune.model.inputs.axes import describe
from enginetune.model.pipeline.parts import NoPipelineError, PipelineParts
from enginetune.model.prepared import Array
from enginetune.model.reference.session import Reference, RunError

# The lengths that are timed for a job without samples: a sentence, or a query with a passage.
_USUAL_TEXT, _USUAL_PAIR = 32, 128
_PROBES = ("a good film", "not", "the plot is very long , a bad film " * 2)
_PROBE_PADDING = 8
_ROUNDING = 1e-3


def check_sizes(settings: PipelineSettings, inputs: Sequence[TensorSpec], dims: Mapping[str, DimRange]) -> None:
    """Refuses images of a size that the model or the job rules out."""
    for axis, size in _image_axes(settings, inputs):
        allowed = DimRange.model_validate(axis) if isinstance(axis, int) else dims.get(axis)
        if allowed and not allowed.min <= size <= allowed.max:
            limit = describe(inputs[0]) if isinstance(axis, int) else spec_field("inputs.dims", axis)
            raise NoPipelineError(f"The model's settings give images a side of {size}, which " + limit + " rules out.")


def with_usual_sizes(job: Inputs, settings: PipelineSettings, inputs: Sequence[TensorSpec]) -> tuple[Inputs, list[str]]:
    """Gives a job without samples the sizes to time, as traffic, which unlike a range refuses nothing."""
    sizes, notes = [dict(_image_axes(settings, inputs))], list[str]()
    if settings.texts:
        usual, axis = (
            _USUAL_PAIR if settings.kind is PipelineKind.RERANKING else _USUAL_TEXT,
            _token_axis(settings, inputs),
        )
        lengths = sorted({min(length, settings.texts.longest) for length in (usual // 2, usual, 2 * usual)})
        sizes = [{axis: length} for length in lengths]
        notes.append(
            f"It is timed on made-up texts of {lengths[0]} to {lengths[-1]} tokens. To tune for your own, give "
            + spec_field("inputs.samples")
            + "."
        )
    named = {*job.dims, *(axis for call in job.traffic or () for axis in call.dims)}
    lacking = [
        {axis: size for axis, size in each.items() if isinstance(axis, str) and axis not in named} for each in sizes
    ]
    if job.samples or not lacking[0]:
        return job, []
    calls = [call.replace(dims=call.dims | each) for call in job.traffic or [Traffic()] for each in lacking]
    return job.replace(traffic=calls), notes


def fitted(
    parts: PipelineParts, signature: Signature, served: Domain, reference: Reference
) -> tuple[PipelineParts, list[str]]:
    """Returns the pipeline with the lengths and the rows that the engine takes, and notes."""
    settings, notes = parts.settings, []
    first = signature.inputs[0].shape[0]
    rows = None if signature.batch_dim else first if isinstance(first, int) else max(signature.dims[first].min, 1)
    for axis, size in _image_axes(settings, signature.inputs):
        if isinstance(axis, str) and not served.sizes[axis].serves(size):
            raise NoPipelineError(f"The model's settings give images a side of {size}, at which it does not run.")
    if texts := settings.texts:
        axis = _token_axis(settings, signature.inputs)
        shortest, most = (axis, axis) if isinstance(axis, int) else (served.sizes[axis].min, served.sizes[axis].max)
        longest = min(texts.longest, most or texts.longest)
        parts = parts.with_texts(shortest=shortest, longest=longest)
        own = f", though its checkpoint says {texts.longest}" if longest < texts.longest else ""
        notes.append(f"The pipeline cuts a text to {longest} tokens{own}.")
        if side := _harmless_side(parts, rows, reference, is_fixed=isinstance(axis, int)):
            parts = parts.with_texts(padding_side=side)
        elif (rows := rows or 1) == 1 and shortest <= 1:
            notes.append("Padding changes the model's answers, so each text runs alone.")
        else:
            raise NoPipelineError(
                f"Padding changes the model's answers, and its calls have {rows} rows of at least {shortest} tokens."
            )
    return replace(parts, settings=parts.settings.replace(rows=rows)), notes


def _harmless_side(parts: PipelineParts, rows: int | None, reference: Reference, *, is_fixed: bool) -> Side | None:
    """Returns a side on which padding leaves a text's answer alone. Engines can trim the right, so that comes first."""
    texts, tokenizer = parts.settings.texts, parts.tokenizer
    assert texts
    assert tokenizer

    def answers(side: Side, padding: int) -> Iterator[Array]:
        for text in _PROBES:
            [count] = encoder.encode([text])[1]
            width = texts.shortest if is_fixed else min(count + padding, texts.longest)
            inputs, _ = encoder.padding(side, width).encode([text] * (rows or 1))
            yield reference.run(inputs)[parts.settings.output][0]

    encoder = TextEncoder(texts, tokenizer)
    sides: tuple[Side, ...] = ("right", "left")
    try:
        alone = np.array(list(answers(texts.padding_side, 0)))
    except RunError as error:
        raise NoPipelineError(f"The model does not run on the tokens of its tokenizer: {error}.") from None
    for side in sides:
        try:
            padded = np.array(list(answers(side, _PROBE_PADDING)))
        except RunError:
            continue
        if np.abs(padded - alone).max() <= _ROUNDING * np.abs(alone).max():
            return side
    return None


def _token_axis(settings: PipelineSettings, inputs: Sequence[TensorSpec]) -> int | str:
    assert settings.texts
    return next(spec.shape[1] for spec in inputs if settings.texts.inputs[spec.name].role == "input_ids")


def _image_axes(settings: PipelineSettings, inputs: Sequence[TensorSpec]) -> list[tuple[int | str, int]]:
    """Returns the axes of an image's channels, height and width, each with the size that the pipeline gives it."""
    if not (images := settings.images):
        return []
    sizes = (*images.size, len(images.scale)) if images.is_channels_last else (len(images.scale), *images.size)
    return list(zip(inputs[0].shape[1:], sizes, strict=True))
