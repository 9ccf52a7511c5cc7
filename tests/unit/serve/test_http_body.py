"""What a request's body may hold, and what its sender is told if it is wrong."""

import asyncio
import json
import re

import numpy as np
import pytest

from enginetune.api.signature import TensorSpec
from enginetune.serve.board import Board
from enginetune.serve.errors import RequestError
from enginetune.serve.front.memory import Hold, Memory
from enginetune.serve.front.routes import inference_body
from enginetune.serve.front.tensors import DATATYPES, to_array

# Enough that a body's numbers are parsed in steps.
LONG = "x" * 2**16


def hold():
    return Hold(Memory(2**30, Board(1), 0))


def decode(body, length=None):
    return asyncio.run(inference_body.decode(body, length, hold()))


def encode(outputs):
    reply = asyncio.run(inference_body.encode(decode(b'{"inputs": []}'), outputs, "model", "first", hold()))
    return json.loads(b"".join(reply.pieces))["outputs"]


def read(dtype="int8", binary=b"", indent=None, **fields):
    text = json.dumps(
        {"inputs": [{"name": "x", "datatype": DATATYPES[dtype], "shape": [1, 2]} | fields]}, indent=indent
    ).encode()
    (tensor,) = decode(text + binary, str(len(text))).inputs
    return to_array(tensor, TensorSpec(name="x", dtype=dtype, shape=["batch", "seq"]))


def size(count):
    return {"parameters": {"binary_data_size": count}}


def test_data_may_be_flat_nested_or_empty():
    assert read(data=[1, 2]).tolist() == read(data=[[1.0, 2]]).tolist() == [[1, 2]]
    assert read(data=[], shape=[1, 0]).shape == read(shape=[1, 0], **size(0)).shape == (1, 0)


def test_any_byte_but_zero_is_true():
    assert read("bool", b"\0\7", **size(2)).view(np.uint8).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"data": [1, 2, 3]}, "has 3 values, but its shape [1, 2] takes 2"),
        ({"data": [[1], [2]]}, "has 2 x 1 values, but its shape [1, 2] takes 1 x 2"),
        ({"data": [[1], 2]}, "must be numbers"),
        ({"data": ["1", "2"]}, "must be numbers"),
        ({"data": [1, None]}, "must be numbers"),
        ({"data": json.loads("[" * 100 + "1" + "]" * 100)}, "must be numbers"),
        ({"data": [1, 128]}, "do not fit INT8"),
        ({"data": [1, 0.5]}, "do not fit INT8"),
        ({"data": [1, float("nan")]}, "do not fit INT8"),
        ({"data": [1, -1], "dtype": "uint64"}, "do not fit UINT64"),
        ({"data": [1, 2], "dtype": "bool"}, "do not fit BOOL"),
        ({"data": [1, 1e6], "dtype": "float16"}, "do not fit FP16"),
        ({"data": [1, 10**400], "dtype": "float64"}, "do not fit FP64"),
        ({"data": [1, 2], "shape": [-1, 2]}, "give the real size of each axis"),
        ({"data": [], "shape": [2**62, 2**62, 0]}, "too large"),
        ({"data": [1], "shape": [1] * 100}, "has 100 axes; the model takes 2"),
        ({"data": [1, 2], "shape": "1,2"}, "inputs[0].shape: should be a valid array"),
        ({}, "needs either data or the parameter binary_data_size"),
        ({"binary": b"123", **size(3)}, "has 3 bytes, but INT8 of shape [1, 2] takes 2"),
        ({"binary": b"1", **size(2)}, "only 1 bytes are left"),
        ({"binary": b"123", **size(2)}, "1 bytes that belong to no input"),
        ({"parameters": {"shared_memory_region": "a"}}, "shared_memory_region, which this server lacks"),
    ],
)
@pytest.mark.parametrize("note", ["", LONG], ids=["short", "long"])
def test_a_bad_tensor_is_named(fields, words, note):
    with pytest.raises(RequestError, match=re.escape(words)):
        read(**fields, note=note)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("shape", [(1,), (90000,), (300, 1, 200), (1, 3, 2, 9000), (70000, 1), (2, 0)])
@pytest.mark.parametrize("dtype", ["float32", "uint64", "bool"])
def test_long_lists_give_the_values_that_were_sent(dtype, shape, indent):
    values = np.random.default_rng(0).integers(0, 2**64, shape, np.uint64)
    values = values % 2 == 0 if dtype == "bool" else values if dtype == "uint64" else (values / -3e9).astype(dtype)
    found = read(dtype, indent=indent, shape=shape, data=values.tolist(), note=LONG + '"data": [1]')
    np.testing.assert_array_equal(found, values, strict=True)


@pytest.mark.parametrize("data", ["[1 2, 3]", "[1,,2]", "[1,2,]", "[[1],[2,3]]", "[[1,2]3]", "[1[,2]]", "[[1],[]]"])
@pytest.mark.parametrize("shape", [[2], [3], [2, 1], [1, 2]])
def test_a_long_body_with_a_broken_list_is_refused(data, shape):
    text = f'{{"id": "{LONG}", "inputs": [{{"name": "x", "datatype": "INT8", "shape": {shape}, "data": {data}}}]}}'
    with pytest.raises(RequestError):
        decode(text.encode())


def test_texts_in_a_long_body_stay_texts():
    texts = ["[1]", 'a "data": [2], b', LONG]
    (tensor,) = decode(
        json.dumps({"inputs": [{"name": "x", "datatype": "BYTES", "shape": [3], "data": texts}]}).encode()
    ).inputs
    assert tensor.content == texts


@pytest.mark.parametrize(
    ("body", "length", "words"),
    [
        (b"", None, "not valid JSON"),
        (b"\xff\xfe{}", None, "not valid JSON"),
        (b'{"inputs": []}\0\0', None, "give its length in Inference-Header-Content-Length"),
        (b"[]", None, "The body: should be an object"),
        (b'{"x": [1]}', None, "inputs: field required"),
        (b"{}", "-1", "Inference-Header-Content-Length is '-1'"),
    ],
)
def test_a_bad_body_is_named(body, length, words):
    with pytest.raises(RequestError, match=re.escape(words)):
        decode(body, length)


def test_a_byte_order_mark_is_skipped():
    assert decode('{"inputs": [], "id": "a"}'.encode("utf-8-sig")).id == "a"


def test_values_that_json_lacks_survive_and_so_do_long_and_empty_outputs():
    outputs = {"odd": np.array([np.nan, -np.inf], "f"), "long": np.arange(50000), "empty": np.zeros((2, 0))}
    for found, expected in zip(encode(outputs), outputs.values(), strict=True):
        np.testing.assert_array_equal(np.reshape(found["data"], found["shape"]), expected)
