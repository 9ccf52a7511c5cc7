"""Makes a copy of a model with perturbed weights, which shows where they end up and what a refit must answer."""

import shutil
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginetune.api.spec import Precision
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.registry import BASELINE, backend
from enginetune.graph.stages import save
from enginetune.model.prepared import (
    INFO_FILE,
    MODEL_FILE,
    Example,
    PreparedModel,
    Purpose,
    write_examples,
)

_CHANGE = 0.1
_EXAMPLES = 3


def make_perturbed(model: PreparedModel, names: Collection[str], folder: Path) -> PreparedModel:
    if not (folder / INFO_FILE).exists():
        shutil.rmtree(folder, ignore_errors=True)
        _write_model(model, names, (folder / MODEL_FILE).parent)
        _write_examples(model, folder)
        (folder / INFO_FILE).write_text(model.info.to_json())
    return PreparedModel.open(folder)


def _write_model(model: PreparedModel, names: Collection[str], folder: Path) -> None:
    graph, random = ir.load(model.path), np.random.default_rng(0)
    for name in names:
        value = graph.graph.initializers[name]
        assert value.const_value is not None
        old = value.const_value.numpy()
        noise = random.uniform(-1, 1, old.shape).astype(np.float32)
        # A factor keeps signs, such as that of a variance. Zeros, as in a LoRA that is not trained yet, need a term.
        new = old * (1 + _CHANGE * noise) if old.any() else _CHANGE**2 * np.abs(noise)
        value.const_value = ir.tensor(new.astype(old.dtype), name=name)
    folder.mkdir(parents=True)
    save(graph, folder)


def _write_examples(model: PreparedModel, folder: Path) -> None:
    exact = Candidate(backend=BASELINE, precision=Precision.FP32, batch_size=1)
    session = backend(exact.backend).load_host((folder / MODEL_FILE).parent, exact)
    for purpose in (Purpose.SEARCH, Purpose.HOLDOUT):
        for point in model.info.points:
            inputs = [example.inputs for example in model.examples(purpose, point)[:_EXAMPLES]]
            write_examples(folder, model.info.signature, purpose, point, [Example(i, session.run(i)) for i in inputs])
