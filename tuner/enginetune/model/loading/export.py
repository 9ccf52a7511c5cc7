"""Exports a PyTorch model to ONNX, and checks the file against PyTorch's own outputs."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor
from torch.utils import _pytree as pytree

from enginetune.api.errors import InvalidModelError
from enginetune.api.spec import DimRange
from enginetune.model.loading.export_check import EXPORT_YOURSELF, Exportable, ExportCheck, Shapes
from enginetune.model.loading.output_names import has_names, named_tensors
from enginetune.model.loading.parameters import note_parameters

_OPSET = 18
# PyTorch loads these as native code, or with a plain pickle.
_CODE_IN_ARCHIVES = ("/aotinductor/", "custom_obj", "opaque_obj")


def export(
    exportable: Exportable, path: Path, shown: str, dims: Mapping[str, DimRange], *, for_refit: bool = False
) -> dict[str, int]:
    """Writes the checked export. Returns the largest size of each axis that PyTorch limits and the file does not."""
    program = save_onnx(exportable.model, path, shown, exportable.owner if for_refit else None, **exportable.arguments)
    return ExportCheck(exportable, program, path, dims).run(shown)


def save_onnx(model: Any, path: Path, shown: str, owner: Any = None, **arguments: Any) -> Any:
    """Writes an export that nothing has checked yet, and returns the exporter's program.

    It notes the names that its weights have in the module `owner`, if that is given.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        program = torch.onnx.export(model, dynamo=True, opset_version=_OPSET, verbose=False, **arguments)
    except Exception as error:  # The exporter wraps its cause in a page of advice.
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise InvalidModelError(f"PyTorch cannot export {shown}: {cause}. {EXPORT_YOURSELF}.") from None
    assert program is not None
    # Stack traces hold paths, and would give the same checkpoint another digest on each machine.
    common.ClearMetadataAndDocStringPass()(program.model)
    if owner is not None:
        named = owner.named_parameters(remove_duplicate=False)
        note_parameters(
            program.model, {name: each.detach().numpy() for name, each in named if each.dtype != torch.bfloat16}
        )
    ir.save(program.model, path, external_data=f"{path.name}.data")
    return program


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
        return [leaf for leaf in pytree.tree_leaves(module(*arguments, **keywords)) if leaf is not None]

    example = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]

    def draw(shapes: Shapes) -> list[Tensor]:
        return [varied(tensor, shape) for tensor, shape in zip(example, shapes, strict=True)]

    # Without these, an output would be named after the last operator that it went through.
    result = pytree.tree_unflatten([torch.empty(0)] * program.call_spec.out_spec.num_leaves, program.call_spec.out_spec)
    names = list(named_tensors(result, program.graph_signature.user_inputs)) if has_names(result) else []
    kept = (
        name for name, own in zip(names, program.graph_signature.user_outputs, strict=False) if isinstance(own, str)
    )
    return Exportable(program, run, example, draw, {"output_names": list(kept)} if names else {}, owner=module)


def varied(example: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Returns an example at another shape. Floats get noise, since an example is often all zeros."""
    example = resized(example, shape)
    return example + torch.rand_like(example) if example.is_floating_point() else example.clone()


def resized(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Crops or repeats a tensor to a shape."""
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor
