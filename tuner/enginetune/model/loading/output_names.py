"""Names the tensors that a PyTorch model returns, as the model itself does."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor


def named_tensors(result: object, taken: Collection[str] = ()) -> dict[str, Tensor]:
    """Returns each tensor under its key or field, with a dot between levels. Others are output, or output_0 and on.

    An output that has the name of an input in `taken` gets the suffix _output, as ONNX has one namespace for both.
    """
    return {f"{name}_output" if name in taken else name: tensor for name, tensor in _leaves(result, "")}


def has_names(result: object) -> bool:
    return bool(_fields(result))


def _leaves(value: object, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path or "output", value
    elif fields := _fields(value):
        for key, item in fields.items():
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}.{index}" if path else f"output_{index}")


def _fields(value: object) -> Mapping[object, object]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {name: getattr(value, name) for name in getattr(value, "_fields", ())}
