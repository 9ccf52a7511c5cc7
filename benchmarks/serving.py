"""Measures the throughput of `enginetune serve` at a fixed p99, with and without batching, and beside Triton.

Triton is the real server from the wheel nvidia-pytriton, which is installed on first use. It runs the same engine,
exported with `--backend python`:

    python -m benchmarks.serving ENGINE_FOLDER --p99 20ms

Each client sends one row at the tuned sizes, and the next when it has the answer. A server's figure in a round is its
highest throughput among the numbers of clients at which p99 is within the limit. The servers take turns at each
number of clients, in an order that rotates, and a ratio compares figures of one round.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import grpc
import numpy as np
import tritonclient.grpc
import tritonclient.http
import uvloop
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

import enginetune
from enginetune.api.units import to_seconds
from enginetune.catalog.export.repository import export
from enginetune.model.prepared import Arrays
from enginetune.runtime.stored import fetch
from enginetune.tuning.regression.inputs import synthetic
from tests.serving import serving, tensors
from tests.triton_server import running_triton

MODEL = "model"
OURS, UNBATCHED, TRITON = "enginetune", "enginetune --no-batching", "Triton"
Addresses = dict[str, str]
Send = Callable[[], Awaitable[object]]


def check_answers(addresses: Addresses, inputs: Arrays, expected: Arrays) -> None:
    for protocol, module in (("http", tritonclient.http), ("grpc", tritonclient.grpc)):
        with module.InferenceServerClient(addresses[protocol]) as client:
            result = client.infer(MODEL, tensors(protocol, inputs))
        for name, array in expected.items():
            np.testing.assert_allclose(result.as_numpy(name), array, atol=1e-4, strict=True)


# Requests are encoded once and answers are not decoded, so that the clients take little of the servers' cores.
@asynccontextmanager
async def over_http(address: str, inputs: Arrays) -> AsyncIterator[Send]:
    body, length = tritonclient.http.InferenceServerClient.generate_request_body(tensors("http", inputs))
    url, headers = f"http://{address}/v2/models/{MODEL}/infer", {"Inference-Header-Content-Length": str(length)}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:

        async def send() -> bytes:
            async with session.post(url, data=body, headers=headers) as response:
                return await response.read()

        yield send


@asynccontextmanager
async def over_grpc(address: str, inputs: Arrays) -> AsyncIterator[Send]:
    request = service_pb2.ModelInferRequest(model_name=MODEL)
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    message = request.SerializeToString()
    async with grpc.aio.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        yield lambda: infer(message)


CONNECT = {"http": over_http, "grpc": over_grpc}


async def turn(send: Send, clients: int, seconds: float) -> tuple[float, float]:
    """Requests a second, and their p99 in seconds."""
    latencies: list[float] = []

    async def client() -> None:
        while (sent := time.perf_counter()) < started + seconds:
            await send()
            latencies.append(time.perf_counter() - sent)

    await asyncio.gather(*(send() for _ in range(clients)))  # Opens the connections.
    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return len(latencies) / (time.perf_counter() - started), float(np.percentile(latencies, 99))


async def race(servers: dict[str, Addresses], protocol: str, inputs: Arrays, args: argparse.Namespace) -> None:
    names = list(servers)
    best = {name: [0.0] * args.rounds for name in names}
    turns = defaultdict(list)
    for index in range(args.rounds):
        for clients in args.clients:
            names = names[1:] + names[:1]
            for name in names:
                async with CONNECT[protocol](servers[name][protocol], inputs) as send:
                    throughput, p99 = await turn(send, clients, args.seconds)
                turns[clients, name].append((throughput, p99))
                if p99 <= args.p99:
                    best[name][index] = max(best[name][index], throughput)
    print(f"\n{protocol}: median requests a second (p99 in ms)\n{'clients':>8}", *(f"{name:>26}" for name in servers))
    for clients in args.clients:
        medians = [np.median(turns[clients, name], axis=0) for name in servers]
        print(f"{clients:>8}", *(f"{f'{rate:.0f} ({1000 * p99:.1f})':>26}" for rate, p99 in medians))
    print(f"At p99 <= {1000 * args.p99:g} ms:", {n: round(statistics.median(best[n])) for n in servers})
    for rival in (UNBATCHED, TRITON):
        ratios = [ours / theirs if theirs else np.inf for ours, theirs in zip(best[OURS], best[rival], strict=True)]
        print(f"  over {rival}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", type=Path, help="the folder of an engine on the CPU")
    parser.add_argument("--p99", type=to_seconds, required=True, help="the limit, such as 20ms")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="the length of a turn")
    args = parser.parse_args()
    with enginetune.load(args.engine) as engine:
        record, inputs = engine.record, synthetic(engine.record)["opt"]
        expected = engine.run(inputs)
    with ExitStack() as stack:
        repository = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        export([fetch(str(args.engine))], repository, MODEL, python=True)
        servers = {
            OURS: stack.enter_context(serving(args.engine, "--name", MODEL)).addresses,
            UNBATCHED: stack.enter_context(serving(args.engine, "--name", MODEL, "--no-batching")).addresses,
            TRITON: stack.enter_context(running_triton(repository)).addresses,
        }
        for addresses in servers.values():
            check_answers(addresses, inputs, expected)
        print(f"{record.name}: batch size {record.batch_size}, concurrency {record.concurrency}")
        for protocol in CONNECT:
            uvloop.run(race(servers, protocol, inputs, args))


if __name__ == "__main__":
    main()
