"""Embeds texts of log-normal lengths with BERT-base on a GPU, against PyTorch that packs their tokens.

    python -m benchmarks.packing

The weights are random, and the texts are token ids. The rival is compiled, in fp16 and in a CUDA graph.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch._inductor.async_compile import shutdown_compile_workers
from torch.nn import functional

import enginetune
from benchmarks import gpu_speed, zoo
from enginetune.api.spec import DeviceKind
from enginetune.device.turns import turn_at

TEXTS, BATCH, LONGEST = 2048, 32, 512
RIVAL_BUDGETS = (4096, 16384)
Texts = list[np.ndarray]


class Embedder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = zoo.build(zoo.CASES["bert-base"]).inner

    def forward(self, *inputs: Tensor) -> Tensor:
        ids, mask = inputs
        return functional.normalize((self.inner(ids, mask)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def texts(count: int, seed: int = 0) -> Texts:
    rng = np.random.default_rng(seed)
    return [rng.integers(1000, 30000, n) for n in np.clip(rng.lognormal(4.3, 0.8, count), 8, LONGEST).astype(int)]


def padded(batch: Texts) -> dict[str, np.ndarray]:
    ids = np.zeros((len(batch), max(map(len, batch))), np.int64)
    for row, text in zip(ids, batch, strict=True):
        row[: len(text)] = text
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}


@torch.no_grad()
def packed_rival(tokens: int) -> Callable[[Texts], np.ndarray]:
    """Puts the texts of a batch into one row of tokens, with an attention that knows where each starts."""
    from torch.nn.attention.varlen import varlen_attn

    bert, rows = Embedder().inner.cuda().half().eval(), tokens // 32
    tables, layers = bert.embeddings, bert.encoder.layer
    projections = [(each.attention.self.query, each.attention.self.key, each.attention.self.value) for each in layers]
    joined = [(torch.cat([p.weight for p in three]), torch.cat([p.bias for p in three])) for three in projections]

    def forward(packed: Tensor, starts: Tensor) -> Tensor:
        ids, positions, owners = packed
        x = tables.word_embeddings(ids) + tables.position_embeddings(positions) + tables.token_type_embeddings.weight[0]
        x = tables.LayerNorm(x)
        for layer, (weight, bias) in zip(layers, joined, strict=True):
            query, key, value = functional.linear(x, weight, bias).view(-1, 3, 12, 64).unbind(1)
            attended, out = varlen_attn(query, key, value, starts, starts, LONGEST, LONGEST), layer.attention.output
            x = out.LayerNorm(x + out.dense(attended.flatten(1)))
            x = layer.output.LayerNorm(x + layer.output.dense(functional.gelu(layer.intermediate.dense(x))))
        return functional.normalize(torch.zeros(rows + 1, 768, device="cuda").index_add(0, owners, x.float())[:rows])

    torch._inductor.config.freezing = True
    compiled = torch.compile(forward, dynamic=False)
    packed, starts = torch.zeros(3, tokens).long().cuda(), torch.zeros(rows + 1).int().cuda()
    for _ in range(3):
        compiled(packed, starts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(packed, starts)

    def run(batch: Texts) -> np.ndarray:
        lengths = np.array([len(text) for text in batch])
        ends, host = lengths.cumsum(), np.zeros((3, tokens), np.int64)
        host[2] = rows
        positions = np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)
        host[:, : ends[-1]] = np.concatenate(batch), positions, np.repeat(np.arange(len(batch)), lengths)
        packed.copy_(torch.from_numpy(host))
        starts.copy_(torch.from_numpy(np.r_[0, ends, [ends[-1]] * (rows - len(batch))].astype(np.int32)))
        graph.replay()
        return result[: len(batch)].cpu().numpy()

    def embed(all_texts: Texts) -> np.ndarray:
        results, batch, used = [], [], 0
        for text in all_texts:
            if used + len(text) > tokens or len(batch) == rows:
                results.append(run(batch))
                batch, used = [], 0
            batch.append(text)
            used += len(text)
        return np.concatenate([*results, run(batch)])

    embed.compiled = compiled  # It holds the frozen weights, which the graph points at.
    return embed


def write_job(folder: Path) -> tuple[Path, Path]:
    model, samples = folder / "embedder" / "model.onnx", folder / "samples"
    zoo.write(Embedder().eval(), zoo.tokens(64)(2), model, dynamo=True, axes=("batch", "sequence"))
    samples.mkdir()
    for number, text in enumerate(texts(120, 1)):
        np.savez(samples / f"{number}.npz", **padded([text]))
    return model, samples


def race(uri: str, rivals: dict[str, Callable[[Texts], np.ndarray]]) -> dict[str, float]:
    """Returns the texts a second of each way, as the median of seven rounds. Padding the texts is timed too."""
    given = texts(TEXTS)
    with enginetune.load(uri) as engine:

        def in_calls_of(rows: int) -> Callable[[Texts], np.ndarray]:
            starts = range(0, TEXTS, rows)
            return lambda _: np.concatenate([engine.run(padded(given[n : n + rows]))["output"] for n in starts])

        ways = {"one call": in_calls_of(TEXTS), f"batches of {BATCH}": in_calls_of(BATCH)} | rivals
        answers, seconds = {}, {name: [] for name in ways}
        for _ in range(7):
            for name, way in ways.items():
                started = time.perf_counter()
                answers[name] = way(given)
                seconds[name].append(time.perf_counter() - started)
        assert not engine.original_calls
    assert all(np.linalg.norm(answer - answers["one call"], axis=1).max() < 0.02 for answer in answers.values())
    return {name: TEXTS / statistics.median(own) for name, own in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/packing"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(1) as pool:
        model, samples = write_job(Path(temporary))
        flags = ["--io=host", "--goal=throughput", f"--samples={samples}", f"--dim=sequence=1:74:{LONGEST}"]
        flags += [f"--trials={arguments.trials}", f"--output={arguments.output / 'store'}"]
        tuned = pool.submit(gpu_speed.tune, "embedder", model, arguments.output, gpu_speed.SECONDS, *flags)
        rivals = {f"PyTorch, {tokens} tokens": packed_rival(tokens) for tokens in RIVAL_BUDGETS}
        result = tuned.result()
    best = result["best"]
    print(best["uri"], best["backend"], best["precision"], best["batchSize"], best["concurrency"], best["options"])
    (arguments.output / "embedder.json").write_text(json.dumps(result, indent=1))
    with turn_at(DeviceKind.CUDA):
        rates = race(best["uri"], rivals)
    for name, rate in rates.items():
        ratios = ", ".join(f"{rate / rates[rival]:.2f}x of {rival}" for rival in rivals if name not in rivals)
        print(f"{name:24} {rate:6.0f} texts a second  {ratios}", flush=True)
    shutdown_compile_workers()


if __name__ == "__main__":
    main()
