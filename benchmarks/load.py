"""Measures what `enginetune serve` delivers to many clients, each of which sends one row and waits for its answer.

    python -m benchmarks.load ENGINE --texts sentences.txt --clients 1 128 256     # to /v1/embeddings
    python -m benchmarks.load ENGINE --calls calls.npz -- --workers 4              # binary tensors

A .npz file has one padded batch, whose rows are sent one at a time, cut to the length of `attention_mask`. Requests are
encoded once and answers are not decoded, so a client takes far less CPU time than the server does.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import psutil
import uvloop

from enginetune.serve.front.tensors import DATATYPES

MODEL = "model"
_WARM_UP_SECONDS = 1
_LENGTH = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Result:
    clients: int
    per_second: float
    p50_ms: float
    p99_ms: float
    failures: int
    """Answers with another status than 200. They count in no other figure."""
    client_us: float
    """The CPU time of the clients for each request."""

    def __str__(self) -> str:
        times = f"p50 {self.p50_ms:.2f} ms, p99 {self.p99_ms:.2f} ms"
        return f"{self.clients} clients: {self.per_second:.0f}/s, {times}, {self.failures} failed"


def post(path: str, body: bytes, *headers: str) -> bytes:
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def for_text(text: str | list[str], path: str = "/v1/embeddings", encoding: str = "base64") -> bytes:
    body = {"model": MODEL, "input": text, "encoding_format": encoding}
    return post(path, json.dumps(body).encode(), "Content-Type: application/json")


def for_call(call: Mapping[str, np.ndarray]) -> bytes:
    inputs = [
        {"name": n, "datatype": DATATYPES[a.dtype.name], "shape": a.shape, "parameters": {"binary_data_size": a.nbytes}}
        for n, a in call.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = head + b"".join(array.tobytes() for array in call.values())
    return post(f"/v2/models/{MODEL}/infer", body, f"Inference-Header-Content-Length: {len(head)}")


class _Client(asyncio.Protocol):
    def __init__(self, requests: Iterator[bytes], start: float, end: float) -> None:
        self.requests, self.start, self.end = requests, start, end
        self.latencies, self.failures, self.done = [], 0, asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport
        self.send()

    def send(self):
        self.head, self.missing, self.sent = b"", None, time.monotonic()
        self.transport.write(next(self.requests))

    def data_received(self, data):
        if self.missing is None:
            self.head, found, data = (self.head + data).partition(b"\r\n\r\n")
            if not found:
                return
            self.missing = int(_LENGTH.search(self.head)[1])
        self.missing -= len(data)
        if self.missing:
            return
        now = time.monotonic()
        if self.head[9:12] != b"200":
            self.failures += 1
        elif now >= self.start:
            self.latencies.append((now - self.sent, now <= self.end))
        if now < self.end:
            self.send()
        else:
            self.done.set_result(None)
            self.transport.close()

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(ConnectionError(f"The server closed a connection: {error}"))


def _run_clients(address: str, requests: Sequence[bytes], clients: int, start: float, end: float):
    async def run():
        host, port = address.rsplit(":", 1)
        loop, turns = asyncio.get_running_loop(), itertools.cycle(requests)
        made = [
            await loop.create_connection(lambda: _Client(turns, start, end), host, int(port)) for _ in range(clients)
        ]
        await asyncio.sleep(start - time.monotonic())
        before = time.process_time()
        await asyncio.gather(*(client.done for _, client in made))
        latencies = [each for _, client in made for each in client.latencies]
        return latencies, sum(client.failures for _, client in made), time.process_time() - before

    return uvloop.run(run())


def load(address: str, requests: Sequence[bytes], clients: int, seconds: float = 4, processes: int = 4) -> Result:
    """Sends the requests, again and again, to any HTTP server at HOST:PORT. The first second does not count."""
    processes, start = min(processes, clients), time.monotonic() + _WARM_UP_SECONDS
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        shares = [
            (requests[index::processes] or requests, len(range(index, clients, processes)))
            for index in range(processes)
        ]
        futures = [pool.submit(_run_clients, address, *share, start, start + seconds) for share in shares]
        parts, failures, cpu_seconds = zip(*(future.result() for future in futures), strict=True)
    if not any(parts):
        raise RuntimeError(f"No request was answered, and {sum(failures)} failed.")
    latencies, is_in_time = np.array([each for part in parts for each in part]).T
    p50, p99 = 1000 * np.percentile(latencies, [50, 99])
    return Result(clients, is_in_time.sum() / seconds, p50, p99, sum(failures), 1e6 * sum(cpu_seconds) / len(latencies))


@contextmanager
def served(uri: str, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [
        sys.executable,
        "-m",
        "enginetune",
        "serve",
        str(uri),
        f"--name={MODEL}",
        "--http-port=0",
        "--grpc-port=0",
    ]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (found := re.search(r"HTTP on (\S+),", process.stdout.readline())):
                raise RuntimeError("The server did not start.")
            yield found[1], psutil.Process(process.pid)
        finally:
            process.terminate()


def _totals(address: str, server: psutil.Process) -> np.ndarray:
    """Returns the rows and the batches so far, the time in those, and the CPU seconds of the runner and the fronts."""
    text = httpx.get(f"http://{address}/metrics", trust_env=False).text
    names = ("rows_sum", "rows_count", "duration_seconds_sum")
    totals = [float(re.search(rf"^enginetune_serve_batch_{name}\S* (\S+)", text, re.MULTILINE)[1]) for name in names]
    seconds = {True: 0.0, False: 0.0}
    for process in (server, *server.children()):
        seconds["serve.runner" in " ".join(process.cmdline())] += sum(process.cpu_times()[:2])
    return np.array([*totals, seconds[True], seconds[False]])


def measure(
    uri: str,
    items: Sequence[str | Mapping[str, np.ndarray]],
    clients: Sequence[int] = (1, 128),
    seconds: float = 4,
    processes: int = 4,
    flags: Sequence[str] = (),
) -> list[Result]:
    """Serves an engine, and sends it texts or calls. Prints each result, and where the CPU time went."""
    requests, results = [for_text(item) if isinstance(item, str) else for_call(item) for item in items], []
    with served(uri, *flags) as (address, server):
        for count in clients:
            before = _totals(address, server)
            results.append(result := load(address, requests, count, seconds, processes))
            rows, batches, running, runner, fronts = _totals(address, server) - before
            print(
                f"{result}. A batch: {rows / batches:.1f} rows, {1000 * running / batches:.2f} ms. CPU us a row: "
                f"runner {1e6 * runner / rows:.0f}, fronts {1e6 * fronts / rows:.0f}, clients {result.client_us:.0f}",
                flush=True,
            )
    return results


def rows_of(batch: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    mask, count = batch.get("attention_mask"), len(next(iter(batch.values())))

    def row(array, index):
        is_padded = mask is not None and array.shape[:2] == mask.shape
        return array[index : index + 1, : mask[index].sum()] if is_padded else array[index : index + 1]

    return [{name: row(array, index) for name, array in batch.items()} for index in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", help="an engine's folder, URI or name")
    items = parser.add_mutually_exclusive_group(required=True)
    items.add_argument("--texts", type=Path, help="a file with one text on each line")
    items.add_argument("--calls", type=Path, help="a .npz file with one batch")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--processes", type=int, default=4, help="for the clients")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:end])
    sent = args.texts.read_text().splitlines() if args.texts else rows_of(dict(np.load(args.calls)))
    measure(args.engine, sent, args.clients, args.seconds, args.processes, sys.argv[end + 1 :])


if __name__ == "__main__":
    main()
