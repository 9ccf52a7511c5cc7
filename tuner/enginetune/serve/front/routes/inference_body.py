"""The bodies of HTTP inference requests and responses: JSON, then any tensors of the binary extension."""

from codecs import BOM_UTF8
from dataclasses import dataclass
from typing import Annotated, Any, NotRequired

import numpy as np
from pydantic import Field, StrictBool, StrictInt, TypeAdapter, ValidationError
from pydantic_core import to_json
from typing_extensions import TypedDict

from enginetune.model.prepared import Arrays
from enginetune.serve.errors import RequestError, quoted
from enginetune.serve.front.memory import Hold
from enginetune.serve.front.routes import large_json
from enginetune.serve.front.routes.http import Reply
from enginetune.serve.front.service import VERSION
from enginetune.serve.front.tensors import Tensor, check_parameters, datatype_of, to_bytes

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"


class _Parameters(TypedDict, total=False):
    binary_data_size: Annotated[StrictInt, Field(ge=0)]
    binary_data: StrictBool
    binary_data_output: StrictBool
    prompt_name: str
    classification: Any
    shared_memory_region: Any


class _Input(TypedDict):
    name: str
    datatype: str
    shape: Annotated[list[Annotated[StrictInt, Field(gt=-(2**63), lt=2**63)]], Field(fail_fast=True)]
    data: NotRequired[Any]
    parameters: NotRequired[_Parameters | None]


class _Output(TypedDict):
    name: str
    parameters: NotRequired[_Parameters | None]


class _Request(TypedDict):
    inputs: Annotated[list[_Input], Field(fail_fast=True)]
    outputs: NotRequired[Annotated[list[_Output], Field(fail_fast=True)] | None]
    id: NotRequired[str | None]
    parameters: NotRequired[_Parameters | None]


_REQUEST = TypeAdapter(_Request)


@dataclass(frozen=True, slots=True)
class InferRequest:
    """An inference request."""

    id: str | None
    inputs: list[Tensor]
    outputs: dict[str, bool]
    """The outputs that the request names, and for each whether it wants bytes. Naming none asks for all."""
    wants_bytes: bool
    """Whether the request wants bytes for the outputs that it does not name."""
    prompt_name: str | None


async def decode(body: bytes, json_length: str | None, hold: Hold) -> InferRequest:
    """Parses a request's body. `json_length` is the value of the header that says where the JSON ends."""
    end = len(body) if json_length is None else _json_end(json_length, len(body))
    text, numbers = await large_json.set_numbers_aside(body[:end])
    large_json.charge(text, hold)
    document = _parse(text.removeprefix(BOM_UTF8), has_header=json_length is not None)
    inputs, rest = [], memoryview(body)[end:]
    for given in document["inputs"]:
        name, parameters, data = given["name"], given.get("parameters") or {}, given.get("data")
        check_parameters(name, parameters)
        size = parameters.get("binary_data_size")
        if (size is None) == (data is None):
            raise RequestError(f"Input {quoted(name)} needs either data or the parameter binary_data_size, not both.")
        if size is None:
            content: memoryview | list[Any] = data if isinstance(data, list) else [data]
        elif size <= len(rest):
            content, rest = rest[:size], rest[size:]
        else:
            raise RequestError(
                f"Input {quoted(name)} has binary_data_size {size}, but only {len(rest)} bytes are left in the body. "
                f"Send each input's bytes after the JSON, and the JSON's length in {JSON_LENGTH_HEADER}."
            )
        tensor = Tensor(name, given["datatype"], given["shape"], content)
        if numbers and isinstance(data, str) and data in numbers:
            tensor = tensor._replace(content=await large_json.parse_numbers(numbers[data], tensor, hold))
        inputs.append(tensor)
    if len(rest):
        raise RequestError(f"The body ends with {len(rest)} bytes that belong to no input. Check binary_data_size.")
    options, outputs = document.get("parameters") or {}, {}
    wants_bytes = options.get("binary_data_output", False)
    for output in document.get("outputs") or ():
        check_parameters(output["name"], parameters := output.get("parameters") or {})
        outputs[output["name"]] = parameters.get("binary_data", wants_bytes)
    return InferRequest(document.get("id"), inputs, outputs, wants_bytes, options.get("prompt_name"))


async def encode(request: InferRequest, outputs: Arrays, model: str, engine: str, hold: Hold) -> Reply:
    document = {"model_name": model, "model_version": VERSION, "parameters": {"engine": engine}}
    if request.id is not None:
        document["id"] = request.id
    text, binary = [to_json(document)[:-1], b',"outputs":['], []
    for name, array in outputs.items():
        output: dict[str, Any] = {"name": name, "datatype": datatype_of(array), "shape": array.shape}
        if request.outputs.get(name, request.wants_bytes):
            binary.append(content := to_bytes(array))
            text += to_json(output | {"parameters": {"binary_data_size": len(content)}}), b","
        else:
            values = await large_json.write_list(array.ravel(), np.ndarray.tolist, hold)
            text += to_json(output)[:-1], b',"data":', *values, b"}", b","
    text[-1] = b"]}"
    if not binary:
        return Reply(text)
    return Reply([*text, *binary], {JSON_LENGTH_HEADER: str(sum(map(len, text)))})


def _json_end(header: str, body_length: int) -> int:
    if header.isdecimal() and len(header) < 20 and int(header) <= body_length:
        return int(header)
    raise RequestError(
        f"{JSON_LENGTH_HEADER} is {quoted(header)}, and the body has {body_length} bytes. "
        "Set it to the length in bytes of the JSON at the start of the body."
    )


def _parse(text: bytes, *, has_header: bool) -> _Request:
    try:
        return _REQUEST.validate_json(text)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    if problem["type"] == "json_invalid":
        fix = "Check it against" if has_header else "If binary tensors follow it, give its length in"
        raise RequestError(f"The body is not valid JSON: {problem['ctx']['error']}. {fix} {JSON_LENGTH_HEADER}.")
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    raise RequestError(
        f"{where.lstrip('.') or 'The body'}: {problem['msg'].removeprefix('Input ').lower()}. "
        'A request is {"inputs": [{"name": ..., "datatype": ..., "shape": [...], "data": [...]}]}.'
    )
