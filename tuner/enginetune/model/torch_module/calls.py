"""Turns the samples that come with a torch.nn.Module into calls of its `forward`, by the names of its arguments."""

import inspect
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from enginetune.api.errors import InvalidSamplesError
from enginetune.api.messages import spec_field
from enginetune.model.inputs.samples import MOST_SAMPLES
from enginetune.model.sample_formats.arrays import read_sample_files
from enginetune.model.sources import open_source

Call = dict[str, Tensor]

_ADVICE = "Give tensors, tuples of arguments or dicts by the arguments' names in " + spec_field("inputs.samples") + "."


@dataclass(frozen=True)
class ModuleCalls:
    """The samples of a module."""

    calls: list[Call]
    """The tensors that `forward` takes, on the CPU and in the order of its arguments."""
    labels: list[Call]
    """For each call, whatever else its sample has."""
    constants: dict[str, Any]
    """The arguments that are no tensors. They become part of the model."""
    positional: list[str]
    """The arguments that `forward` takes by their place alone."""


def module_calls(module: torch.nn.Module, samples: object, label_names: Iterable[str]) -> ModuleCalls:
    parameters = inspect.signature(module.forward).parameters.values()
    placed = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    known = [*placed, *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)]
    needed = [p.name for p in parameters if p.name in known and p.default is p.empty]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    labels = set(label_names) - set(needed)
    is_double = any(weight.dtype is torch.float64 for weight in module.parameters())
    calls, others, constants, rows, further = [], [], [], 0, list[str]()
    for number, sample in enumerate(_listed(samples)):
        if isinstance(sample, Mapping):
            given = {placed[0] if key == "arr_0" and placed else str(key): value for key, value in sample.items()}
        else:
            values = list(sample) if isinstance(sample, tuple | list) else [sample]
            further = [f"{rest}_{index}" for index in range(len(values) - len(placed))] if rest else []
            # A DataLoader gives the label after the arguments.
            if len(values) > len(names := [*placed, *further, "label"]):
                raise InvalidSamplesError(f"Sample {number} has {len(values)} values, and forward takes {len(placed)}.")
            given = dict(zip(names, values, strict=False))
        if missing := [name for name in needed if name not in given]:
            raise InvalidSamplesError(f"Sample {number} lacks {', '.join(missing)}, which forward takes. " + _ADVICE)
        order = dict.fromkeys([*(name for name in known if name in given), *given])
        taken = [name for name in order if name not in labels and (name in (*known, *further) or takes_any)]
        tensors = {n: _tensor(given[n], n, number, is_double) for n in taken if not _is_constant(given[n])}
        if not tensors:
            raise InvalidSamplesError(
                f"Sample {number} has no tensor that forward takes. " + _ADVICE + " To tune on texts or images, save "
                "the model with save_pretrained, and give that folder in place of the module."
            )
        calls.append(tensors)
        others.append({n: _tensor(given[n], n, number, is_double) for n in given if n in labels})
        constants.append({name: given[name] for name in taken if name not in tensors})
        if constants[-1] != constants[0] or _form(tensors) != _form(calls[0]):
            raise InvalidSamplesError(
                f"Sample {number} differs from the first in which arguments it has, in the rank or type of one, or in "
                "a value that is no tensor. An engine holds one way to call the model, so make them alike."
            )
        if (rows := rows + len(torch.atleast_1d(next(iter(tensors.values()))))) >= MOST_SAMPLES:
            break
    if not calls:
        raise InvalidSamplesError("A module is exported by running it, so it needs samples. " + _ADVICE)
    by_place = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY and p.name in (*calls[0], *constants[0])]
    return ModuleCalls(calls, others, constants[0], [*placed, *further] if further else by_place)


def _listed(samples: object) -> Iterator[Any]:
    """Yields the samples. A tensor, a dict or a tuple alone is one call, whose rows may be many samples."""
    if isinstance(samples, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            found = read_sample_files(open_source(os.fspath(samples), "SAMPLES", Path(folder)), [])
        yield from found if isinstance(found, list) else [found]
    elif isinstance(samples, Tensor | np.ndarray | Mapping | tuple):
        yield samples
    elif isinstance(samples, Iterable | torch.utils.data.Dataset):
        yield from iter(samples)


def _is_constant(value: object) -> bool:
    return isinstance(value, bool | int | float | str | None)


def _tensor(value: Any, name: str, number: int, is_double: bool) -> Tensor:
    try:
        tensor = value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        if isinstance(value, tuple | list) and any(isinstance(each, Tensor) for each in value):
            raise TypeError
    except (TypeError, ValueError, RuntimeError):
        raise InvalidSamplesError(
            f"{name} of sample {number} is a {type(value).__name__}, and an engine takes one tensor for each argument. "
            "Wrap the module in one whose forward takes tensors."
        ) from None
    keeps_type = not tensor.is_floating_point() or (is_double and tensor.dtype is torch.float64)
    return tensor if keeps_type else tensor.float()


def _form(call: Call) -> list[object]:
    return [(name, tensor.ndim, tensor.dtype) for name, tensor in call.items()]
