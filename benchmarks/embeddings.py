"""Measures all-MiniLM-L6-v2 on a CPU, from texts to embeddings, beside sentence-transformers, fastembed and Infinity.

    python -m benchmarks.embeddings --rivals RIVALS/bin/python --infinity INFINITY/bin/infinity_emb

RIVALS is an environment with sentence-transformers and fastembed, and INFINITY one with
infinity-emb[server,torch,optimum]. The texts are sentences of Python's language reference, unless --texts names others.
Two engines are tuned on some of them, one at the default limit and one at a mean cosine of 0.99, and all is measured on
the rest. The contestants take turns in an order that rotates, and a ratio compares the figures of one round.
"""

import argparse
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import numpy as np
from huggingface_hub import hf_hub_download

import enginetune
from benchmarks import load

CHECKPOINT, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = {"fp32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
LIMITS = {"default limit": {}, "cosine 0.99": {"metric": "cosine", "max_drop": 0.01}}
REFERENCE = "sentence-transformers fp32"
SAMPLES = 384
OFFLINE = os.environ | {"DO_NOT_TRACK": "1", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

Turn = Callable[[], float]
"""Runs one contestant once, and returns its texts a second."""


def sentences() -> list[str]:
    paragraphs = (each for topic in topics.values() for each in topic.split("\n\n") if each[:1].isalpha())
    found = {one for each in paragraphs for one in re.split(r"(?<=[a-z)]\.) (?=[A-Z])", " ".join(each.split()))}
    return sorted(each for each in found if each.endswith("."))


def tuned(samples: Sequence[str], output: Path, budget: str) -> dict[str, str]:
    job = {"samples": samples, "goal": "throughput", "target": "cpu", "time": budget}
    return {
        f"enginetune, {name}": enginetune.tune(f"hf://{CHECKPOINT}", output=output / name, **job, **limit).best.uri
        for name, limit in LIMITS.items()
    }


def onnx_folder(precision: str, parent: Path) -> str:
    (folder := parent / precision).mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copy(hf_hub_download(EXPORT, name), folder)
    shutil.copy(hf_hub_download(EXPORT, ONNX_FILES[precision]), folder / "model.onnx")
    return str(folder)


@contextmanager
def worker(python: str, folder: Path, *arguments: str) -> Iterator[Callable[[], float]]:
    command = [python, Path(__file__).with_name("embedding_worker.py"), folder, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=OFFLINE) as process:

        def seconds() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        if process.stdout.readline() != "ready\n":
            raise RuntimeError(f"{arguments[0]} did not start.")
        yield seconds


@contextmanager
def infinity(program: str, folder: Path, model: str, *flags: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "v2", f"--model-id={model}", f"--served-model-name={load.MODEL}", "--device=cpu", *flags]
    command += ["--host=127.0.0.1", f"--port={port}", "--url-prefix=/v1", "--log-level=warning", "--no-model-warmup"]
    with subprocess.Popen(command, env=OFFLINE, cwd=folder) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.5)
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def race(title: str, turns: Mapping[str, Turn], cosines: Mapping[str, np.ndarray], rounds: int) -> None:
    names = list(turns)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in np.roll(names, number):
            time.sleep(0.3)  # The threads of the one before stop spinning.
            rates[name].append(turns[name]())
    ours = [name for name in names if name.startswith("enginetune")]
    print(f"\n| {title} | Texts a second | Mean and lowest cosine | {' | '.join(ours)} |\n" + "|---" * 5 + "|")
    for name in names:
        ratios = (np.divide(rates[own], rates[name]) for own in ours)
        cells = ["" if name in ours else f"{np.median(r):.2f}x ({r.min():.2f} to {r.max():.2f})" for r in ratios]
        accuracy = f"{cosines[name].mean():.4f}, {cosines[name].min():.4f}"
        print(f"| {name} | {np.median(rates[name]):.0f} | {accuracy} | {' | '.join(cells)} |", flush=True)


def cosine(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return (found * wanted).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(wanted, axis=1)


def in_process(arguments, engines: Mapping[str, str], exports: Mapping[str, str], count: int, folder: Path):
    """Returns the embeddings of the reference."""
    contestants = {name: (sys.executable, "enginetune", uri) for name, uri in engines.items()} | {
        REFERENCE: (arguments.rivals, "sentence_transformers", CHECKPOINT, "float32"),
        "sentence-transformers bf16": (arguments.rivals, "sentence_transformers", CHECKPOINT, "bfloat16"),
        "fastembed fp32": (arguments.rivals, "fastembed", exports["fp32"], "as given"),
        "fastembed fp32, sorted": (arguments.rivals, "fastembed", exports["fp32"], "sorted"),
        "fastembed int8, sorted": (arguments.rivals, "fastembed", exports["int8"], "sorted"),
    }
    with ExitStack() as stack:
        turns, embeddings = {}, {}
        for name, (python, *own) in contestants.items():
            seconds = stack.enter_context(worker(python, folder, *own))
            seconds()
            turns[name], embeddings[name] = lambda run=seconds: count / run(), np.load(folder / "embeddings.npy")
        cosines = {name: cosine(found, embeddings[REFERENCE]) for name, found in embeddings.items()}
        race("In the process", turns, cosines, arguments.rounds)
    return embeddings[REFERENCE]


def over_http(arguments, engines, exports, texts: Sequence[str], reference: np.ndarray, folder: Path) -> None:
    with ExitStack() as stack:
        addresses = {name: stack.enter_context(load.served(uri))[0] for name, uri in engines.items()}
        rivals = {"Infinity torch": (CHECKPOINT, "--engine=torch", "--no-bettertransformer")} | {
            f"Infinity optimum {precision}": (path, "--engine=optimum", "--pooling-method=mean")
            for precision, path in exports.items()
        }
        for name, settings in rivals.items():
            addresses[name] = stack.enter_context(infinity(arguments.infinity, folder, *settings))
        cosines = {}
        for name, address in addresses.items():
            body = {"model": load.MODEL, "input": texts}
            answer = httpx.post(f"http://{address}/v1/embeddings", json=body, timeout=600, trust_env=False)
            cosines[name] = cosine(np.array([each["embedding"] for each in answer.json()["data"]]), reference)
        for rows, clients in ((1, 1), (1, 64), (32, 4)):
            requests = [load.for_text(texts[start : start + rows]) for start in range(0, len(texts) - rows + 1, rows)]

            def turn(address: str, rows=rows, clients=clients, requests=requests) -> float:
                return rows * load.load(address, requests, clients, arguments.seconds, processes=1).per_second

            turns = {name: lambda address=address, turn=turn: turn(address) for name, address in addresses.items()}
            race(f"HTTP: {clients} clients, {rows} texts a request", turns, cosines, arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rivals", default=sys.executable, help="a Python with sentence-transformers and fastembed")
    parser.add_argument("--infinity", help="the program infinity_emb; without it, nothing is measured over HTTP")
    parser.add_argument("--texts", type=Path, help="a file with one text on each line")
    parser.add_argument("--count", type=int, default=512, help="of the texts that are measured")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of a turn over HTTP")
    parser.add_argument("--time", default="3m", help="for tuning each engine")
    parser.add_argument("--engines", nargs=2, help="two engines that an earlier run has tuned")
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/embeddings"))
    arguments = parser.parse_args()
    lines = arguments.texts.read_text().splitlines() if arguments.texts else sentences()
    random.Random(0).shuffle(lines)
    samples, texts = lines[:SAMPLES], lines[SAMPLES:][: arguments.count]
    engines = (
        {f"enginetune, {name}": uri for name, uri in zip(LIMITS, arguments.engines, strict=True)}
        if arguments.engines
        else tuned(samples, arguments.output, arguments.time)
    )
    for name, uri in engines.items():
        with enginetune.load(uri) as engine:
            record, tokens = engine.record, engine.pipeline.encode(texts).tokens
        print(f"{name}: {record.backend} {record.precision}, batch {record.batch_size} x {record.concurrency}, {uri}")
    print(f"{len(texts)} texts of {tokens.min()} to {tokens.max()} tokens, {tokens.mean():.0f} on average", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary)).joinpath("texts.json").write_text(json.dumps(texts))
        exports = {precision: onnx_folder(precision, folder) for precision in ONNX_FILES}
        reference = in_process(arguments, engines, exports, len(texts), folder)
        if arguments.infinity:
            over_http(arguments, engines, exports, texts, reference, folder)


if __name__ == "__main__":
    main()
