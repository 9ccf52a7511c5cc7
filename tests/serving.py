"""Runs `enginetune serve` on loopback, and calls it with tritonclient.

The server is always a process of its own: its gRPC schema and tritonclient's cannot share one.
"""

import re
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import onnx
import psutil
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from enginetune.api.signature import Signature
from enginetune.model.inputs.declared import tensor_spec
from tests.engines import FORMAT_1, write_engine
from tests.prometheus import samples

PROTOCOLS = {"http": tritonclient.http, "grpc": tritonclient.grpc}
COMMAND = [sys.executable, "-m", "enginetune", "serve"]
TOKENS_MODEL = FORMAT_1 / "engine/model.onnx"


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    model: str
    addresses: dict[str, str]
    log: Path
    web: httpx.Client

    @property
    def processes(self):
        return [supervisor := psutil.Process(self.process.pid), *supervisor.children()]

    def child(self, module):
        """The child process that runs `runner` or `front`."""
        return next(each for each in self.processes[1:] if f"serve.{module}" in " ".join(each.cmdline()))

    def connect(self, protocol="http"):
        host, port = self.addresses[protocol].split(":")
        return socket.create_connection((host, int(port)), 60)

    @contextmanager
    def client(self, protocol):
        with closing(PROTOCOLS[protocol].InferenceServerClient(self.addresses[protocol])) as client:
            yield client

    def infer(self, protocol, inputs, model=None, **options):
        with self.client(protocol) as client:
            return client.infer(model or self.model, tensors(protocol, inputs), **options)

    def metric(self, name, **labels):
        return sum(samples(self.web.get("/metrics").text, f"enginetune_serve_{name}", **labels))


@contextmanager
def serving(*arguments, prefix=(), **options):
    """`prefix` goes before the command. The options are those of the HTTP client."""
    command = [*prefix, *COMMAND, "--http-port=0", "--grpc-port=0", *map(str, arguments)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            found = re.fullmatch(r"Serving \S+ as (.*): (HTTPS?) on (\S+), gRPC on (\S+)\n", process.stdout.readline())
            assert found, Path(log.name).read_text()
            with httpx.Client(base_url=f"{found[2]}://{found[3]}", trust_env=False, timeout=60, **options) as web:
                yield Server(process, found[1], {"http": found[3], "grpc": found[4]}, Path(log.name), web)
        finally:
            process.kill()
            print(Path(log.name).read_text(), file=sys.stderr)  # For the report of a failed test.


def graph_fields(graph, weights=None, batch_size=1, **signature):
    """The fields of an engine of the model `model`, for a graph in ONNX's text form. An axis `seq` may be 1 to 512."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> model {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in (weights or {}).items())
    inputs, outputs = (
        [spec.replace(batch_axis=spec.shape.index("batch")) if "batch" in spec.shape else spec for spec in specs]
        for specs in (map(tensor_spec, model.graph.input), map(tensor_spec, model.graph.output))
    )
    axes = {axis for spec in inputs for axis in spec.shape}
    dims = {"seq": {"min": 1, "opt": 8, "max": 512}} if "seq" in axes else {}
    usual = {"inputs": inputs, "outputs": outputs, "dims": dims, "batch_dim": "batch" if "batch" in axes else None}
    return {
        "files": {"model.onnx": model.SerializeToString()},
        "model": {"name": "model", "digest": "sha256:0"},
        "signature": Signature(**usual | signature).to_wire(),
        "shapes": dims,
        "batchSize": batch_size,
    }


def write_graph(folder, graph, weights=None, batch_size=1, **signature):
    return write_engine(folder / "engine", **graph_fields(graph, weights, batch_size, **signature))


def http_request(path, body, length=None, **headers):
    lines = [f"POST {path} HTTP/1.1", "Host: server", f"Content-Length: {length or len(body)}"]
    return "\r\n".join([*lines, *(f"{name}: {value}" for name, value in headers.items()), "", ""]).encode() + body


def tensors(protocol, arrays, **options):
    make = PROTOCOLS[protocol].InferInput
    return [
        make(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, **options)
        for name, array in arrays.items()
    ]


def tokens(rows=1, length=3, seed=0):
    ids = np.random.default_rng(seed).integers(0, 100, (rows, length))
    return {"input_ids": ids, "token_type_ids": ids % 2, "attention_mask": np.ones_like(ids)}


def as_json(arrays):
    return {
        "inputs": [
            {"name": name, "datatype": np_to_triton_dtype(a.dtype), "shape": list(a.shape), "data": a.ravel().tolist()}
            for name, a in arrays.items()
        ]
    }
