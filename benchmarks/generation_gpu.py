"""Tunes decoders with random weights on a GPU, and races whole generations against a specialist's fixed cache.

    python -m benchmarks.generation_gpu tune speech     # or half-billion, or checkpoint
    python -m benchmarks.generation_gpu race speech     # with the GPU to itself

`checkpoint` is a model of Qwen2.5-0.5B's sizes behind `generate`. Its race is of 16 generations at once against one.
Needs enginetune[gpu,inductor,export].
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import enginetune
from benchmarks import transformer

# The model, the prompt's tokens, and the steps.
CASES = {"speech": (transformer.SPEECH, 202, 545), "half-billion": (transformer.HALF_BILLION, 200, 1800)}
QWEN = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
QWEN |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": False}
ROWS = 16


def tune(name, folder, **settings):
    if name == "checkpoint":
        model, fields = save_checkpoint(folder / "qwen"), {"batch_sizes": [ROWS], "dims": {"past": (0, 200, 600)}}
    else:
        form, prompt, steps = CASES[name]
        transformer.export(form, model := folder / "model.onnx")
        middle = prompt + steps // 2
        traffic = [{"dims": {"tokens": prompt, "past": 0}}, {"dims": {"tokens": 1, "past": middle}, "share": steps}]
        dims = {"tokens": (1, 1, 256), "past": (0, middle, prompt + steps)}
        fields = {"dims": dims, "state": {"past.*": "present.*"}, "traffic": traffic}
    status = enginetune.tune(str(model), output=folder / "store", target="gpu", **fields, **settings)
    (folder / "uri").write_text(status.best.uri)
    print(status.to_json())


def save_checkpoint(folder):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**QWEN)).save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = ["<|endoftext|>", *letters, *(f"Ġw{n}" for n in range(QWEN["vocab_size"] - len(letters) - 1))]
    transformers.Qwen2Tokenizer({word: n for n, word in enumerate(words)}, []).save_pretrained(folder)
    return folder


def as_library(query, keys, values, mask):
    """The queries of a group stand in for tokens, so that no head is copied."""
    grouped = query.reshape(1, keys.shape[1], -1, query.shape[3])
    mask = mask.repeat(query.shape[1] // keys.shape[1], 1)
    return functional.scaled_dot_product_attention(grouped, keys, values, mask).reshape(query.shape)


def as_products(query, keys, values, mask):
    grouped = query.reshape(1, keys.shape[1], -1, query.shape[3]) * query.shape[3] ** -0.5
    scores = torch.where(mask.repeat(query.shape[1] // keys.shape[1], 1), grouped @ keys.mT, -torch.inf)
    return (scores.softmax(-1) @ values).reshape(query.shape)


def specialist(name, attend):
    """A cache of fixed size in fp16, a compiled step in a CUDA graph, and the next token chosen on the GPU."""
    form, prompt, steps = CASES[name]
    with torch.device("cuda"):
        model, slots = transformer.Decoder(form).half().eval(), torch.arange(-(-(prompt + steps) // 128) * 128)
        caches = [torch.zeros(shape, dtype=torch.half) for shape in form.caches(1, len(slots)).values()]
        token, place = torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, dtype=torch.long)

    def forward(ids, at):
        def cached(layer, key, value):
            caches[2 * layer][:, :, at], caches[2 * layer + 1][:, :, at] = key, value
            return caches[2 * layer : 2 * layer + 2]

        mask = slots <= at[:, None]
        token.copy_(model.logits(ids, at[None], cached, lambda *given: attend(*given, mask)).argmax(-1, keepdim=True))
        place.copy_(at[-1:] + 1)

    step = torch.compile(forward, dynamic=False, options={"coordinate_descent_tuning": True})
    for _ in range(3):
        step(token, place)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(token, place)

    def generate(ids):
        forward(torch.from_numpy(ids).cuda(), slots[:prompt])
        return [token.item(), *((graph.replay(), token.item())[1] for _ in range(steps - 1))]

    return generate


def generation(sequence, ids, steps):
    """Returns the milliseconds of each call, the prompt's first."""
    times = []
    with sequence as calls:
        for _ in range(steps):
            start = time.perf_counter()
            ids = calls.run({"ids": ids}, ["logits"])["logits"].argmax(-1)[:, None]
            times.append(1e3 * (time.perf_counter() - start))
    return times


def untuned(engine, folder, ids, steps):
    """Returns the milliseconds of a generation on ONNX Runtime's defaults, whose cache also stays on the GPU."""
    from enginetune.backends.base import LoadRequest
    from enginetune.backends.options.candidate import Candidate
    from enginetune.runtime.engine import Engine

    request = LoadRequest(folder, Candidate(backend="onnxruntime", precision="tf32", batch_size=1))
    with Engine(request, engine.signature, engine.device, rules=engine.rules) as plain:
        generation(plain.sequence(), ids, 8)
        return sum(generation(plain.sequence(), ids, steps))


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(name, folder, rivals):
    form, prompt, steps = CASES[name]
    ids, found, each = np.random.default_rng(0).integers(0, form.vocabulary, (1, prompt)), {}, []
    with enginetune.load((folder / "uri").read_text()) as engine:
        calls = {"ours": lambda: each.append(generation(engine.sequence(), ids, steps))}
        calls |= {label: lambda rival=rival: rival(ids) for label, rival in rivals.items()}
        rounds = [{label: seconds(call) for label, call in calls.items()} for _ in range(5)]
        found |= {label: 1e3 * statistics.median(own[label] for own in rounds) / steps for label in calls}
        # A step that is slow by its place is slow in every round, and one that the host has delayed is not.
        usual, single = np.median(each, 0)[1:], np.array(each)[:, 1:]
        found |= {"prompt": np.median(each, 0)[0], "median step": np.median(usual), "slowest step": usual.max()}
        found["place of the slowest"] = int(usual.argmax()) + 1
        found["share of single steps over 1.5 medians"] = np.mean(single > 1.5 * np.median(single))
        found["replayed speed-up"] = untuned(engine, folder, ids, steps) / steps / found["ours"]
        found["published speed-up"], found["precision"] = engine.record.speedup.value, engine.record.precision
    print(name, json.dumps(found, indent=1))


def race_crowd(engine):
    """Each of 16 threads makes the same 16 generations, in an order of its own. Then they all make just one."""
    random = np.random.default_rng(0)
    prompts = ["".join(random.choice(list("abcdefgh "), size)) for size in random.integers(8, 120, ROWS)]
    requests = list(zip(prompts, random.integers(150, 450, ROWS).tolist(), strict=True))

    def client(first, count=ROWS):
        return {prompt: engine.generate(prompt, most) for prompt, most in (requests * 2)[first : first + count]}

    alone, together, tokens = {}, [], sum(most for _, most in requests)
    with ThreadPoolExecutor(ROWS) as pool:
        list(pool.map(engine.generate, prompts, [4] * ROWS))
        one = tokens / seconds(lambda: alone.update(client(0)))
        steady = ROWS * tokens / seconds(lambda: together.extend(pool.map(client, range(ROWS))))
        burst = tokens / seconds(lambda: together.extend(pool.map(client, range(ROWS), [1] * ROWS)))
    same = [alone[prompt] == text for texts in together for prompt, text in texts.items()]
    print(f"{engine.record.precision}: {one:.0f} tokens a second alone")
    print(f"{ROWS} at all times: {steady / one:.2f}x. {ROWS} that start together: {burst / one:.2f}x")
    words = len({word for text in alone.values() for word in text.split()})
    print(f"{sum(same)} of {len(same)} texts are those that they are alone. They have {words} different words.")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verb", choices=["tune", "race"])
    parser.add_argument("case", choices=[*CASES, "checkpoint"])
    parser.add_argument("--time", default="360s")
    parser.add_argument("--precisions", nargs="+")
    parser.add_argument("--backends", nargs="+")
    parser.add_argument("--trials", type=int)
    parser.add_argument("--output", type=Path, default=Path("enginetune-output/generation-gpu"))
    arguments = parser.parse_args()
    (folder := arguments.output / arguments.case).mkdir(parents=True, exist_ok=True)
    if arguments.verb == "tune":
        settings = {name: getattr(arguments, name) for name in ("time", "precisions", "backends", "trials")}
        tune(arguments.case, folder, **{name: value for name, value in settings.items() if value})
    elif arguments.case == "checkpoint":
        with enginetune.load((folder / "uri").read_text()) as engine:
            race_crowd(engine)
    else:
        rivals = {each.__name__: specialist(arguments.case, each) for each in (as_library, as_products)}
        race(arguments.case, folder, rivals)


if __name__ == "__main__":
    main()
