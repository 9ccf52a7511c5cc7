"""A decoder with random weights, in the forms in which people export one, and as a specialist would run it."""

import warnings
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Form:
    layers: int = 2
    width: int = 64
    heads: int = 4
    shared: int = 4
    """The heads of the cache."""
    inner: int = 128
    vocabulary: int = 100
    is_modern: bool = False
    """Whether it has rotary positions, RMS norms and gates, and not a table of positions, layer norms and ReLUs."""
    window: int = 0
    is_masked: bool = False
    """Whether it takes a mask of padding."""
    has_source: bool = False
    """Whether each layer also attends to an encoder's keys and values."""
    layout: str = "heads"
    """Two tensors for each layer (`heads`, `flat`), one for each (`pairs`), or one for all (`stacked`)."""
    positions: int = 1024

    @property
    def size(self):
        return self.width // self.heads

    def caches(self, rows, tokens):
        """Returns the shape of each cache."""
        one = (rows, self.shared, tokens, self.size)
        parts = [f"{layer}.{part}" for layer in range(self.layers) for part in ("key", "value")]
        return {
            "heads": dict.fromkeys(parts, one),
            "flat": dict.fromkeys(parts, (rows, tokens, self.shared * self.size)),
            "pairs": dict.fromkeys(map(str, range(self.layers)), (2, *one)),
            "stacked": {"all": (self.layers, 2, *one)},
        }[self.layout]

    def inputs(self, rows, tokens, past, source):
        """Returns the shape of each input."""
        shapes = {"ids": (rows, tokens)} | {f"past.{name}": shape for name, shape in self.caches(rows, past).items()}
        if self.is_masked:
            shapes["mask"] = (rows, past + tokens if isinstance(past, int) else f"{past} + {tokens}")
        crossed = [f"cross.{layer}.{part}" for layer in range(self.layers * self.has_source) for part in "kv"]
        return shapes | dict.fromkeys(crossed, (rows, self.shared, source, self.size))


SPEECH = Form(layers=24, width=512, heads=16, shared=16, inner=2048, vocabulary=1025)
"""The size of a small speech decoder."""
HALF_BILLION = Form(24, 896, 14, 2, 4864, 151936, is_modern=True)
"""The sizes of Qwen2.5-0.5B, with a head of its own."""


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(width) / 10)

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Block(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, norm = form, RmsNorm if form.is_modern else nn.LayerNorm
        self.norm, self.last_norm = norm(form.width), norm(form.width)
        self.project = nn.Linear(form.width, (form.heads + 2 * form.shared) * form.size)
        self.join, self.down = nn.Linear(form.width, form.width), nn.Linear(form.inner, form.width)
        self.up = nn.Linear(form.width, form.inner, bias=not form.is_modern)
        self.gate = nn.Linear(form.width, form.inner, bias=False) if form.is_modern else None

    def forward(self, x, turn, cached, attend, crossed=()):
        form = self.form
        parts = self.project(self.norm(x)).split([form.width, *[form.shared * form.size] * 2], -1)
        query, key, value = (
            self.heads(part, n) for part, n in zip(parts, (form.heads, form.shared, form.shared), strict=True)
        )
        x = x + self.join(attend(turn(query), *cached(turn(key), value)).transpose(1, 2).flatten(2))
        if crossed:
            asked = self.heads(x, form.heads)
            x = x + attention(asked, *crossed, None).transpose(1, 2).flatten(2)
        normed = self.last_norm(x)
        return x + self.down(
            functional.silu(self.gate(normed)) * self.up(normed) if self.gate else self.up(normed).relu()
        )

    def heads(self, x, count):
        return x.reshape(x.shape[0], x.shape[1], count, self.form.size).transpose(1, 2)


def attention(query, key, value, mask):
    if (group := int(query.shape[1]) // int(key.shape[1])) > 1:
        key, value = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, mask)


class Decoder(nn.Module):
    """Takes the inputs of its form in their order, and gives the last token's logits and the caches."""

    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.form, self.blocks = form, nn.ModuleList(Block(form) for _ in range(form.layers))
        self.tokens, self.head = nn.Embedding(form.vocabulary, form.width), nn.Linear(form.width, form.vocabulary)
        self.positions = None if form.is_modern else nn.Embedding(form.positions, form.width)
        self.norm = RmsNorm(form.width) if form.is_modern else nn.LayerNorm(form.width)
        self.rates = 1e4 ** -(torch.arange(0, form.size, 2) / form.size)

    def logits(self, ids, positions, cached, attend, crossed=()):
        """`positions` has a row for each row of `ids`, or one for all. `cached` appends to a layer's cache."""
        x, half = self.tokens(ids), self.form.size // 2
        angles = torch.cat([positions[:, None, :, None].float() * self.rates] * 2, -1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

        def turn(y):
            return y * cos + torch.cat([-y[..., half:], y[..., :half]], -1) * sin if self.form.is_modern else y

        x = x + self.positions(positions) if self.positions else x
        for n, block in enumerate(self.blocks):
            x = block(x, turn, lambda *new, n=n: cached(n, *new), attend, crossed[2 * n : 2 * n + 2])
        return self.head(self.norm(x[:, -1]))

    def forward(self, ids, *rest):
        form, present = self.form, []
        past, rest = rest[: len(form.caches(1, 1))], rest[len(form.caches(1, 1)) :]
        length = past[0].shape[1 if form.layout == "flat" else -2]
        past = [
            x for each in past for layer in (each if form.layout == "stacked" else [each]) for x in self.apart(layer)
        ]
        seen = torch.arange(length + ids.shape[1])
        positions = seen[None, length:]
        mask = seen <= positions[:, None, :, None]
        if form.window:
            mask = mask & (seen > positions[:, None, :, None] - form.window)
        if form.is_masked:
            padding, *rest = rest
            mask, positions = mask & (padding[:, None, None] > 0), (padding.cumsum(1) - 1).clamp(min=0)[:, length:]
        bias = torch.where(mask, 0.0, torch.finfo(torch.float32).min)

        def cached(layer, *new):
            for before, x in zip(past[2 * layer : 2 * layer + 2], new, strict=True):
                is_flat = form.layout == "flat"
                present.append(torch.cat([before, x.transpose(1, 2).flatten(2) if is_flat else x], -2))
            return [self.blocks[0].heads(x, form.shared) if x.ndim == 3 else x for x in present[-2:]]

        logits = self.logits(ids, positions, cached, lambda *given: attention(*given, bias), rest)
        if form.layout in ("pairs", "stacked"):
            present = [torch.stack(present[n : n + 2]) for n in range(0, len(present), 2)]
        return logits, *([torch.stack(present)] if form.layout == "stacked" else present)

    def apart(self, cache):
        return [cache[0], cache[1]] if cache.ndim == 5 else [cache]


@torch.no_grad()
def export(form, path):
    shapes, axes = form.inputs(2, 3, 5, 7), form.inputs("batch", "tokens", "past", "source")
    inputs = [torch.ones(shape, dtype=torch.long if len(shape) == 2 else torch.float) for shape in shapes.values()]
    outputs = {"logits": ("batch",)} | {f"present.{n}": s for n, s in form.caches("batch", "past + tokens").items()}
    named = {
        name: {n: a for n, a in enumerate(shape) if isinstance(a, str)} for name, shape in (axes | outputs).items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ports = {"input_names": list(shapes), "output_names": list(outputs), "dynamic_axes": named}
        torch.onnx.export(Decoder(form).eval(), tuple(inputs), str(path), dynamo=False, opset_version=17, **ports)
