"""Exports a PyTorch model to ONNX, and checks the file against PyTorch's own outputs."""

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx_ir.passes import common
from torch import Tensor
from torch.utils import _pytree as pytree

from enginetune.api.errors import InvalidModelError

_MOST_ERROR = 1e-3
_ADVICE = "Export it to ONNX yourself, and name that file"
_OPSET = 18
# PyTorch loads these as native code, or with a plain pickle.
_CODE_IN_ARCHIVES = ("/aotinductor/", "custom_obj", "opaque_obj")


@dataclass(frozen=True)
class Exportable:
    """A PyTorch model, with what exporting and checking it take."""

    model: Any
    run: Callable[..., object]
    calls: Sequence[Mapping[str, Tensor]]
    """The calls to check. The first is also traced, so the others should have other sizes."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The further arguments for torch.onnx.export."""
    notes: Sequence[str] = ()


def export(exportable: Exportable, path: Path, shown: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        program = torch.onnx.export(
            exportable.model, dynamo=True, opset_version=_OPSET, verbose=False, **exportable.arguments
        )
    except Exception as error:  # The exporter wraps its cause in a page of advice.
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise InvalidModelError(f"PyTorch cannot export {shown}: {cause}. {_ADVICE}.") from None
    assert program is not None
    # Stack traces hold paths, and would give the same checkpoint another digest on each machine.
    common.ClearMetadataAndDocStringPass()(program.model)
    ir.save(program.model, path, external_data=f"{path.name}.data")
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    for call in exportable.calls:
        with torch.no_grad():
            expected = [leaf.numpy() for leaf in pytree.tree_leaves(exportable.run(*call.values()))]
        got = session.run(None, dict(zip(names, (tensor.numpy() for tensor in call.values()), strict=True)))
        for port, ours, theirs in zip(session.get_outputs(), got, expected, strict=True):
            if not _agree(ours, theirs):
                raise InvalidModelError(
                    f"The export of {shown} does not give PyTorch's {port.name}, for inputs of the shapes "
                    f"{[list(tensor.shape) for tensor in call.values()]}. {_ADVICE}."
                )


def _agree(ours: np.ndarray[Any, Any], theirs: np.ndarray[Any, Any]) -> bool:
    if ours.shape != theirs.shape:
        return False
    theirs = theirs.astype(float)
    typical = float(np.median(np.abs(theirs[np.isfinite(theirs)]))) if np.isfinite(theirs).any() else 0
    tolerance = _MOST_ERROR * (10 if ours.dtype == np.float16 else 1)
    return bool(np.allclose(ours, theirs, tolerance, tolerance * max(typical, 0.01), equal_nan=True))


def from_archive(file: Path, shown: str) -> Exportable:
    """Loads an archive that torch.export.save wrote."""
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"  # It holds even where PyTorch's own code asks for otherwise.
    try:
        with zipfile.ZipFile(file) as archive:
            if code := [name for name in archive.namelist() if any(part in name for part in _CODE_IN_ARCHIVES)]:
                raise ValueError(f"it holds {code[0]}, which is code or a pickle, and is never loaded")
        with file.open("rb") as stream:
            program = torch.export.load(stream)
        program._guards_code = []  # Python source, which building the module would run.
        arguments, keywords = program.example_inputs
        leaves, tree = pytree.tree_flatten((arguments, keywords))
        module = program.module()
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise InvalidModelError(
            f"Cannot load {shown}: {cause}. Save it with torch.export.save of PyTorch {torch.__version__}, with "
            "example inputs that are plain tensors."
        ) from None

    def run(*tensors: Tensor) -> object:
        given = iter(tensors)
        arguments, keywords = pytree.tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], tree)
        return module(*arguments, **keywords)

    example = {str(index): leaf.detach() for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    torch.manual_seed(0)
    # An example is often all zeros, on which much would agree.
    varied = {name: x + torch.rand_like(x) if x.is_floating_point() else x for name, x in example.items()}
    return Exportable(program, run, [example, varied])
