"""Benchmark models with what a plain network lacks: a branch, joined channels, many tables, a recurrent layer."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import zoo
from benchmarks.zoo import Case


def unit(channels: int, width: int, kernel: int = 1, stride: int | tuple[int, int] = 1) -> nn.Module:
    convolution = nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.SiLU())


class SplitBlock(nn.Module):
    """Works on one half of its channels, and joins all that it has computed."""

    def __init__(self, channels: int, width: int, depth: int = 1) -> None:
        super().__init__()
        half = width // 2
        self.enter, self.leave = unit(channels, width), unit((2 + depth) * half, width)
        self.blocks = nn.ModuleList(nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """A small one-stage detector: split blocks, a pooling pyramid, a neck and three heads."""

    def __init__(self, _: str) -> None:
        super().__init__()
        stem = unit(3, 32, 3, 2), unit(32, 64, 3, 2), SplitBlock(64, 64)
        self.fine = nn.Sequential(*stem, unit(64, 128, 3, 2), SplitBlock(128, 128, 2))
        self.middle = nn.Sequential(unit(128, 256, 3, 2), SplitBlock(256, 256, 2))
        self.coarse = nn.Sequential(unit(256, 512, 3, 2), SplitBlock(512, 512), unit(512, 256))
        self.pooled, self.up_middle, self.up_fine = unit(1024, 512), SplitBlock(768, 256), SplitBlock(384, 128)
        self.halve_fine, self.halve_middle = unit(128, 128, 3, 2), unit(256, 256, 3, 2)
        self.down_middle, self.down_coarse = SplitBlock(384, 256), SplitBlock(768, 512)
        self.heads = nn.ModuleList(
            nn.Sequential(unit(width, 128, 3), unit(128, 128, 3), nn.Conv2d(128, 84, 1)) for width in (128, 256, 512)
        )

    def forward(self, x: Tensor) -> Tensor:
        middle = self.middle(fine := self.fine(x))
        pools = [self.coarse(middle)]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = self.pooled(torch.cat(pools, 1))
        middle = self.up_middle(torch.cat([functional.interpolate(coarse, scale_factor=2.0), middle], 1))
        fine = self.up_fine(torch.cat([functional.interpolate(middle, scale_factor=2.0), fine], 1))
        middle = self.down_middle(torch.cat([self.halve_fine(fine), middle], 1))
        coarse = self.down_coarse(torch.cat([self.halve_middle(middle), coarse], 1))
        levels = zip(self.heads, (fine, middle, coarse), strict=True)
        return torch.cat([head(level).flatten(2) for head, level in levels], 2).sigmoid()


def dense_layers(*widths: int) -> nn.Module:
    return nn.Sequential(*(part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))


class Recommender(nn.Module):
    """Looks up a row in each of many tables, and scores the products of all pairs of rows."""

    def __init__(self, _: str, tables: int = 26) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(20000, 64) for _ in range(tables))
        self.bottom, self.top = dense_layers(13, 512, 256, 64), dense_layers(64 + (tables + 1) ** 2, 1024, 512, 256)
        self.score = nn.Linear(256, 1)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        x = self.bottom(dense)
        rows = torch.stack([x, *(table(sparse[:, column]) for column, table in enumerate(self.tables))], 1)
        pairs = (rows @ rows.transpose(1, 2)).flatten(1) / 64
        return self.score(self.top(torch.cat([x, pairs], 1))).sigmoid()


class LineReader(nn.Module):
    """Reads a line of text: convolutions, and then an LSTM over the columns."""

    def __init__(self, _: str) -> None:
        super().__init__()
        steps = ((3, 64, 2), (64, 128, 2), (128, 256, 1), (256, 256, (2, 1)), (256, 512, 1), (512, 512, (2, 1)))
        self.body = nn.Sequential(*(unit(channels, width, 3, stride) for channels, width, stride in steps))
        self.lstm, self.head = nn.LSTM(512, 256, 2, bidirectional=True, batch_first=True), nn.Linear(512, 96)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.body(x).mean(2).transpose(1, 2))[0])


def stable_diffusion(_: str) -> nn.Module:
    from diffusers import UNet2DConditionModel

    return zoo.FirstOutput(UNet2DConditionModel(64, cross_attention_dim=768))


def clicks(batch: int) -> dict[str, Tensor]:
    return {"dense": torch.randn(batch, 13), "sparse": torch.randint(0, 20000, (batch, 26))}


DEBERTA = {"vocab_size": 32000, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 6}
DEBERTA |= {"num_attention_heads": 12, "relative_attention": True, "position_buckets": 256}
DEBERTA |= {"pos_att_type": ["p2c", "c2p"], "share_att_key": True, "position_biased_input": False}
CASES = {
    "deberta": Case(zoo.hub_model("DebertaV2Model", "DebertaV2Config", **DEBERTA), zoo.tokens(256), 16),
    "detector": Case(Detector, zoo.images(640), 8),
    "recommender": Case(Recommender, clicks, 2048, trials=8),
    "line-reader": Case(LineReader, lambda batch: {"images": torch.randn(batch, 3, 32, 256)}, 32, trials=8),
    "stable-diffusion": Case(stable_diffusion, zoo.CASES["diffusion-unet"].example, 2),
}
