"""Exports a torch.nn.Module in the caller's process, with the names of its arguments and of its outputs."""

import copy
import json
import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from enginetune.api.errors import InvalidModelError, InvalidSamplesError, in_one_line
from enginetune.api.spec import DimRange
from enginetune.model.loading.export import export, resized, varied
from enginetune.model.loading.export_check import BATCH, Exportable
from enginetune.model.loading.fetch import LIMITS_KEY
from enginetune.model.loading.output_names import named_tensors
from enginetune.model.prepared import Arrays
from enginetune.model.torch_module.calls import Call, ModuleCalls, module_calls

Axes = list[tuple[str, int]]
"""Axes of one size, each as an input's name and an index."""

# PyTorch would take a size of 1 for a constant.
_TRACED_ROWS = 2


class _Tensors(torch.nn.Module):
    """A wrapper that makes a module take and give tuples, as an ONNX graph does."""

    def __init__(self, model: torch.nn.Module, samples: ModuleCalls) -> None:
        super().__init__()
        self.model, self._names = model, list(samples.calls[0])
        self._constants, self._positional = samples.constants, samples.positional

    def named(self, call: Call) -> dict[str, Tensor]:
        given = self._constants | call
        by_place = [given.pop(name) for name in self._positional]
        return named_tensors(self.model(*by_place, **given), self._names)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(dict(zip(self._names, tensors, strict=True))).values())

    def fault(self, call: Call) -> Exception | None:
        try:
            with torch.no_grad():
                self.named({name: tensor.clone() for name, tensor in call.items()})
        except Exception as error:  # A model refuses a size with an error of any type.
            return error
        return None


def export_module(
    module: torch.nn.Module,
    samples: object,
    path: Path,
    dims: Mapping[str, DimRange],
    label_names: Iterable[str],
    *,
    for_refit: bool = False,
) -> list[Arrays]:
    """Writes the module's checked export, and returns the samples as arrays by name. The module stays as it was."""
    module = unwrapped(module)
    shown, given = type(module).__name__, module_calls(module, samples, label_names)
    with _leaving_no_trace():
        model = _Tensors(_copy_for_export(module), given).eval()
        given = _with_rows(model, given, shown)
        axes = _dynamic_axes(model, given.calls, dims)
        example = _example(given.calls, axes)
        with torch.no_grad():
            outputs = list(model.named({name: tensor.clone() for name, tensor in example.items()}))
        if not outputs:
            raise InvalidModelError(f"{shown} returns no tensor. Wrap it in a module that returns its tensors.")
        shapes = tuple(
            {index: axis for axis, group in axes.items() for own, index in group if own == name} for name in example
        )
        tensors = list(example.values())
        arguments = {"args": tuple(tensors), "input_names": list(example), "output_names": outputs}
        exportable = Exportable(
            model,
            model,
            tensors,
            lambda sizes: list(map(varied, tensors, sizes)),
            arguments | ({"dynamic_shapes": (shapes,)} if axes else {}),
            owner=model.model,
        )
        longest = export(exportable, path, shown, dims, for_refit=for_refit)
    if longest:
        exported = onnx.load(path, load_external_data=False)
        exported.metadata_props.add(key=LIMITS_KEY, value=json.dumps(longest))
        path.write_bytes(exported.SerializeToString())
    pairs = zip(given.calls, given.labels, strict=True)
    return [{name: tensor.numpy() for name, tensor in (call | labels).items()} for call, labels in pairs]


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Keeps the caller's random numbers as they are, and the exporter's remarks out of their notebook."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def unwrapped(module: Any) -> Any:
    """Returns the module inside torch.compile or a wrapper for several GPUs."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def _copy_for_export(module: torch.nn.Module) -> torch.nn.Module:
    """Returns a copy on the CPU and in fp32, where the reference is computed. It shares the weights that are so."""

    def moved(tensor: Tensor) -> Tensor:
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        own = tensor.detach().to("cpu", torch.float32 if is_narrow else tensor.dtype)
        return torch.nn.Parameter(own, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else own.clone()

    kept = (value for each in module.modules() for value in vars(each).values() if isinstance(value, Tensor))
    try:
        return copy.deepcopy(module, {id(t): moved(t) for t in (*module.parameters(), *module.buffers(), *kept)})
    except Exception as error:  # A module may hold anything, such as an open file.
        raise InvalidModelError(
            f"Cannot copy {type(module).__name__} to the CPU: {in_one_line(error)}. Save it with torch.export.save, "
            "and name that file."
        ) from error


def _with_rows(model: _Tensors, samples: ModuleCalls, shown: str) -> ModuleCalls:
    """Gives the samples an axis of rows, if the module takes several rows only with one more axis than they have."""
    first = samples.calls[0]
    if all(tensor.ndim for tensor in first.values()) and not _takes_rows(model, first):
        calls, labels = (
            [{name: tensor[None] for name, tensor in each.items()} for each in side]
            for side in (samples.calls, samples.labels)
        )
        if _takes_rows(model, calls[0]):
            return replace(samples, calls=calls, labels=labels)
    if not _takes_rows(model, first) and (error := model.fault(first)):
        forms = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in first.items())
        raise InvalidSamplesError(
            f"{shown} does not run on the first sample ({forms}), in fp32 on the CPU: {in_one_line(error).rstrip('.')}."
        ) from error
    return samples


def _takes_rows(model: _Tensors, call: Call) -> bool:
    rows = _row_axes([call])
    return bool(rows) and not any(model.fault(_sized(call, rows, size)) for size in (_TRACED_ROWS, _TRACED_ROWS + 1))


def _row_axes(calls: list[Call]) -> Axes:
    """Returns the first axis of each input that has as many rows as the first one with any."""
    names = [name for name, tensor in calls[0].items() if tensor.ndim]
    return [(name, 0) for name in names if all(len(call[name]) == len(call[names[0]]) for call in calls)]


def _dynamic_axes(model: _Tensors, calls: list[Call], named: Collection[str]) -> dict[str, Axes]:
    """Returns the batch, each axis that varies in the samples or that the job names, and the length of tokens."""
    rows = _row_axes(calls) if _takes_rows(model, calls[0]) else []
    groups: dict[object, Axes] = defaultdict(list)
    for name, tensor in calls[0].items():
        seen = Counter[tuple[int, ...]]()  # The sides of pictures that are all square are still two axes.
        for index in (index for index in range(tensor.ndim) if (name, index) not in rows):
            seen[sizes := tuple(call[name].shape[index] for call in calls)] += 1
            groups[sizes, seen[sizes]].append((name, index))
    found = {BATCH: rows} if rows else {}
    few = _sized(calls[0], rows, _TRACED_ROWS)
    for group in groups.values():
        names, (name, index) = [f"{name}_dim{index}" for name, index in group], group[0]
        lengths = {call[name].shape[index] for call in calls}
        is_tokens = any(few[name].dtype in (torch.int32, torch.int64) for name, _ in group)
        asked = [each for each in names if each in named]
        if asked or len(lengths) > 1 or (is_tokens and not model.fault(_sized(few, group, max(max(lengths) - 1, 2)))):
            found[(asked or names)[0]] = group
    return found


def _example(calls: list[Call], axes: Mapping[str, Axes]) -> Call:
    """Returns the call to trace: one of the usual size, with two rows."""
    by_size = sorted(calls, key=lambda call: sum(tensor.shape[1:].numel() for tensor in call.values()))
    example = by_size[len(by_size) // 2]
    for axis, group in axes.items():
        own = example[group[0][0]].shape[group[0][1]]
        example = _sized(example, group, _TRACED_ROWS if axis == BATCH else max(own, 2))
    return {name: tensor.clone() for name, tensor in example.items()}


def _sized(call: Call, axes: Axes, size: int) -> Call:
    """Crops or repeats a call along some axes."""
    return {
        name: resized(tensor, tuple(size if (name, index) in axes else own for index, own in enumerate(tensor.shape)))
        for name, tensor in call.items()
    }
