"""The gRPC messages of an inference request and its response."""

import numpy as np
from open_inference.grpc import protocol

from enginetune.model.prepared import Arrays
from enginetune.serve.errors import RequestError, quoted
from enginetune.serve.front.memory import Hold
from enginetune.serve.front.service import VERSION
from enginetune.serve.front.tensors import Tensor, check_parameters, datatype_of, to_bytes

# The field that holds each datatype's values, where a request does not send bytes. FP16 has none.
_FIELDS = {f"{sign}INT{bits}": f"{sign.lower()}int_contents" for sign in ("", "U") for bits in (8, 16, 32)}
_FIELDS |= {each: f"{each.lower()}_contents" for each in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")}
_TYPES = {f"{name}_contents": name for name in ("bool", "int64", "uint64")}
_TYPES |= {"int_contents": "int32", "uint_contents": "uint32", "fp32_contents": "float32", "fp64_contents": "float64"}
# One byte of a message can become a number of 8, in a list that grows by doubling. Raw contents stay as they are.
_GROWTH_IN_PARSING, _SMALL_BYTES, _MOST_FIELDS = 24, 2**12, 2**13
_LENGTH_DELIMITED = 2
_RAW_INPUT = protocol.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_RAW_OUTPUT = protocol.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED


def parse(content: bytes, hold: Hold) -> protocol.ModelInferRequest:
    raw = _raw_bytes(content) if len(content) > _SMALL_BYTES else 0
    hold.grow(2 * raw + _GROWTH_IN_PARSING * (len(content) - raw))
    return protocol.ModelInferRequest.FromString(content)


def _raw_bytes(content: bytes) -> int:
    """Returns how much of a message is raw contents. Each field of this type is a tag, a length, and those bytes."""
    place = raw = 0
    for _ in range(_MOST_FIELDS):
        if place >= len(content) or (tag := content[place]) & 0x87 != _LENGTH_DELIMITED:
            break
        length = 0
        for shift, byte in enumerate(content[place + 1 : place + 6]):
            length, place = length | (byte & 0x7F) << 7 * shift, place + 1
            if byte < 0x80:
                break
        place += 1 + length
        raw += length if tag == _RAW_INPUT and place <= len(content) else 0
    return raw


def inputs_of(request: protocol.ModelInferRequest) -> list[Tensor]:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise RequestError(
            f"The request has {len(request.inputs)} inputs, but {len(raw)} raw_input_contents. Give one for each."
        )
    tensors = []
    for index, given in enumerate(request.inputs):
        check_parameters(given.name, given.parameters)
        filled = given.contents.ListFields() if given.HasField("contents") else []
        if raw and filled:
            raise RequestError(f"Input {quoted(given.name)} has both contents and raw_input_contents. Give only one.")
        field = _FIELDS.get(given.datatype)
        if wrong := [found.name for found, _ in filled if found.name != field]:
            raise RequestError(
                f"Input {quoted(given.name)} has its values in {wrong[0]}. "
                f"Put those of {quoted(given.datatype)} in {field or 'raw_input_contents'}."
            )
        values = filled[0][1] if filled else []
        content = raw[index] if raw else np.array(values, _TYPES[field]) if field in _TYPES else list(values)
        tensors.append(Tensor(given.name, given.datatype, given.shape, content))
    return tensors


def response(request: protocol.ModelInferRequest, outputs: Arrays, engine: str, hold: Hold) -> bytes:
    """Appends the outputs as fields of their own, since the library would copy them three times."""
    head = protocol.ModelInferResponse(model_name=request.model_name, model_version=VERSION, id=request.id)
    head.parameters["engine"].string_param = engine
    fields: list[bytes | memoryview] = []
    for name, array in outputs.items():
        head.outputs.add(name=name, datatype=datatype_of(array), shape=array.shape)
        content = to_bytes(array)
        fields += bytes([_RAW_OUTPUT, *_varint(len(content))]), content
    hold.grow(sum(map(len, fields)), "The answer")
    return b"".join([head.SerializeToString(), *fields])


def _varint(number: int) -> list[int]:
    return [number] if number < 0x80 else [number & 0x7F | 0x80, *_varint(number >> 7)]
