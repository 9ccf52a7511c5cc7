"""The benchmarks' models as PyTorch modules with random weights, and their export to ONNX."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

TOKENS = 128


@dataclass(frozen=True)
class Model:
    inputs: tuple[str, ...]
    gigaflops: float
    """Of one sample, counting a multiply-add as two."""
    layers: int = 0
    hidden: int = 0
    heads: int = 12


MODELS = {
    "resnet50": Model(("images",), 8.2),
    "bert-base": Model(("input_ids", "attention_mask"), 22.3, layers=12, hidden=768),
    "bert-mini": Model(("input_ids", "attention_mask"), 1.9, layers=4, hidden=384),
}


class Encoder(torch.nn.Module):
    def __init__(self, model: Model, attention: str) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": model.hidden, "intermediate_size": 4 * model.hidden, "num_hidden_layers": model.layers}
        self.bert = BertModel(BertConfig(attn_implementation=attention, **sizes), add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def build(name: str, attention: str = "eager") -> torch.nn.Module:
    torch.manual_seed(0)
    if name == "resnet50":
        from torchvision.models import resnet50

        module = resnet50()
    else:
        module = Encoder(MODELS[name], attention)
    with torch.no_grad():  # Biases start at zero, and an exporter would merge or drop them.
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter += 0.02 * torch.randn_like(parameter)
    return module.eval()


def example(name: str, batch: int) -> dict[str, torch.Tensor]:
    torch.manual_seed(1)
    if name == "resnet50":
        return {"images": torch.randn(batch, 3, 224, 224)}
    mask = torch.ones(batch, TOKENS, dtype=torch.int64)
    mask[0, -8:] = 0
    return {"input_ids": torch.randint(0, 30000, (batch, TOKENS)), "attention_mask": mask}


def dims(name: str) -> dict[str, int]:
    return {} if name == "resnet50" else {"sequence": TOKENS}


def export(name: str, path: Path) -> None:
    inputs = MODELS[name].inputs
    axes = {0: "batch"} if name == "resnet50" else {0: "batch", 1: "sequence"}
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            build(name),
            tuple(example(name, 2).values()),
            path,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes=dict.fromkeys([*inputs, "output"], axes),
            opset_version=17,
            dynamo=False,
        )
