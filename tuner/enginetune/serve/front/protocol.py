"""The operations of the Open Inference Protocol, which HTTP and gRPC share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import enginetune
from enginetune.api.pipeline import PipelineKind
from enginetune.model.prepared import Arrays
from enginetune.pipelines.pipeline import Pipeline
from enginetune.serve.errors import RequestError, quoted
from enginetune.serve.front import items
from enginetune.serve.front.served import ServedEngine, check_outputs
from enginetune.serve.front.service import VERSION, Service, Ticket
from enginetune.serve.front.tensors import BYTES, Tensor, count_elements, describe, to_array, to_elements

SERVER_METADATA: dict[str, Any] = {
    "name": "enginetune",
    "version": enginetune.__version__,
    "extensions": ["binary_tensor_data"],
}
# The second text of a pair, for a model that may take texts alone.
_TEXT_PAIR = "text_pair"
_ANSWERS = {
    PipelineKind.EMBEDDING: "embeddings",
    PipelineKind.RERANKING: "scores",
    PipelineKind.CLASSIFICATION: "probabilities",
}
# A classifier's further outputs: the likeliest label of each row, and on request those of all columns.
_LABEL, _LABELS = "label", "labels"


def model_metadata(service: Service) -> dict[str, Any]:
    """A pipeline lists its texts or images, since a client such as perf_analyzer sends every input that is listed."""
    engine = service.engine
    if pipeline := engine.pipeline:
        inputs = [{"name": name, "datatype": BYTES, "shape": [-1]} for name in _input_names(pipeline)]
        width = describe(engine.outputs[pipeline.output])["shape"][1:] or [1]
        shape = [-1] if pipeline.kind is PipelineKind.RERANKING else [-1, *width]
        outputs = [{"name": _ANSWERS[pipeline.kind], "datatype": "FP32", "shape": shape}]
        outputs += [{"name": _LABEL, "datatype": BYTES, "shape": [-1]}] if pipeline.labels else []
    else:
        inputs, outputs = ([*map(describe, specs.values())] for specs in (engine.inputs, engine.outputs))
    platform = f"enginetune_{engine.record.backend}"
    return {"name": service.model, "versions": [VERSION], "platform": platform, "inputs": inputs, "outputs": outputs}


def model_config(service: Service) -> dict[str, Any]:
    """The part of Triton's model configuration that its clients read. With a batch size, `dims` lack the first axis."""
    metadata, engine = model_metadata(service), service.engine
    has_rows_first = all(spec.batch_axis == 0 for spec in (*engine.inputs.values(), *engine.outputs.values()))
    batch_size = (
        engine.record.batch_size if has_rows_first and engine.signature.batch_dim and not engine.pipeline else 0
    )

    def tensors(side: str) -> list[dict[str, Any]]:
        return [
            {
                "name": each["name"],
                "data_type": f"TYPE_{each['datatype'].replace(BYTES, 'STRING')}",
                "dims": each["shape"][1:] if batch_size else each["shape"],
            }
            for each in metadata[side]
        ]

    return {
        "name": service.model,
        "platform": metadata["platform"],
        "max_batch_size": batch_size,
        "input": tensors("inputs"),
        "output": tensors("outputs"),
    }


async def infer(ticket: Ticket, tensors: Sequence[Tensor], wanted: Sequence[str], prompt_name: str | None) -> Arrays:
    engine = ticket.engine
    if engine.pipeline and any(tensor.datatype == BYTES for tensor in tensors):
        return await _infer_items(ticket, engine.pipeline, tensors, wanted, prompt_name)
    return await engine.run(_arrays(engine, tensors), wanted, ticket.hold)


def _arrays(engine: ServedEngine, tensors: Sequence[Tensor]) -> Arrays:
    given: Arrays = {}
    for tensor in tensors:
        if tensor.name not in engine.inputs:
            items = f", or {' and '.join(_input_names(engine.pipeline))} as BYTES" if engine.pipeline else ""
            raise RequestError(
                f"The input {quoted(tensor.name)} is unknown. The model takes {', '.join(engine.inputs)}{items}."
            )
        if tensor.name in given:
            raise RequestError(f"The input {tensor.name!r} is given twice. Send each input once.")
        given[tensor.name] = to_array(tensor, engine.inputs[tensor.name])
    return given


def _input_names(pipeline: Pipeline) -> list[str]:
    if pipeline.takes == "images":
        return ["image"]
    return ["query", "text"] if pipeline.kind is PipelineKind.RERANKING else ["text"]


async def _infer_items(
    ticket: Ticket, pipeline: Pipeline, tensors: Sequence[Tensor], wanted: Sequence[str], prompt_name: str | None
) -> Arrays:
    usual = [_ANSWERS[pipeline.kind], *([_LABEL] if pipeline.labels else [])]
    check_outputs(wanted, [*usual, _LABELS] if pipeline.labels else usual)
    columns = [_elements(ticket, pipeline, tensor) for tensor in _ordered(pipeline, tensors)]
    rows = (await items.answer(ticket, columns[0] if len(columns) == 1 else _pairs(*columns), prompt_name)).rows
    outputs = {usual[0]: rows}
    if pipeline.labels:
        labels = np.array(pipeline.labels, object)
        outputs |= {_LABEL: labels[rows.argmax(-1)], _LABELS: labels}
    return {name: outputs[name] for name in wanted or usual}


def _ordered(pipeline: Pipeline, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns one input, whatever its name, or the two sides of pairs."""
    names, by_name = _input_names(pipeline), {tensor.name: tensor for tensor in tensors if tensor.datatype == BYTES}
    if len(tensors) == len(names) == 1:
        return tensors
    pair = [*names, _TEXT_PAIR] if names == ["text"] else names
    if len(tensors) != len(pair) or by_name.keys() != set(pair):
        given = ", ".join(quoted(tensor.name) for tensor in tensors[:4])
        optional = f", and {_TEXT_PAIR} for pairs" if pair != names else ""
        raise RequestError(f"The request has the inputs {given}. Send {' and '.join(names)}{optional}, as BYTES.")
    return [by_name[name] for name in pair]


def _elements(ticket: Ticket, pipeline: Pipeline, tensor: Tensor) -> list[Any]:
    ticket.engine.check_rows(count_elements(tensor))
    elements = to_elements(tensor)
    ticket.hold.grow(sum(map(len, elements)))
    if pipeline.takes == "images":
        return [items.image_of(each, number) if isinstance(each, str) else each for number, each in enumerate(elements)]
    try:
        return [each if isinstance(each, str) else each.decode() for each in elements]
    except UnicodeDecodeError:
        raise RequestError(
            f"Input {quoted(tensor.name)} is not UTF-8. The model takes texts, so encode them so."
        ) from None


def _pairs(firsts: list[str], seconds: list[str]) -> list[tuple[str, str]]:
    if len(firsts) not in (1, len(seconds)):
        raise RequestError(
            f"The first input has {len(firsts)} texts, and the second {len(seconds)}. Give the first one, or as many."
        )
    return list(zip(firsts * len(seconds) if len(firsts) == 1 else firsts, seconds, strict=True))
