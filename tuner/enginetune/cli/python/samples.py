"""Writes samples that a program holds into files, since a job names its samples by a URI."""

import hashlib
import io
import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from enginetune.api.errors import InvalidSamplesError
from enginetune.model.inputs.samples import MOST_SAMPLES
from enginetune.model.prepared import arrays_digest

Sample = Mapping[str, Any] | str


def saved(samples: Iterable[Sample], parent: Path) -> Path:
    """The place is named after the content, so that the same samples resume the same job."""
    # A stream may have no end.
    given = [samples] if isinstance(samples, Mapping) else list(itertools.islice(samples, MOST_SAMPLES))
    calls = [{"text": sample} if isinstance(sample, str) else sample for sample in given]
    if wrong := [number for number, call in enumerate(calls) if not isinstance(call, Mapping)]:
        raise InvalidSamplesError(f"samples: item {wrong[0]} is neither text nor a dict of inputs by name.")
    if not calls:
        raise InvalidSamplesError("samples: there are none. An iterator can be read only once.")
    arrays = [{name: _array(number, name, value) for name, value in call.items()} for number, call in enumerate(calls)]
    name = hashlib.sha256(repr(list(calls[0])).encode() + b"".join(map(arrays_digest, arrays))).hexdigest()[:16]
    if all(array.dtype.kind == "U" or not array.ndim for array in arrays[0].values()):
        lines = (json.dumps({key: array.tolist() for key, array in call.items()}) + "\n" for call in arrays)
        files = {f"{name}.jsonl": "".join(lines).encode()}
    elif isinstance(samples, Mapping):
        files = {f"{name}.npz": _npz(arrays[0])}
    else:
        files = {f"{name}/{number:04}.npz": _npz(call) for number, call in enumerate(arrays)}
    for path, content in files.items():
        (parent / path).parent.mkdir(parents=True, exist_ok=True)
        (parent / path).write_bytes(content)
    return parent / Path(next(iter(files))).parts[0]


def _array(number: int, name: str, value: Any) -> np.ndarray[Any, Any]:
    try:
        if (array := np.asarray(value)).dtype.kind in "biufU":
            return array
        cause = f"it is a {type(value).__name__}"
    except (TypeError, ValueError, RuntimeError) as error:
        cause = str(error)
    raise InvalidSamplesError(f"samples: {name!r} of item {number} is neither text nor an array on the host: {cause}.")


def _npz(arrays: Mapping[str, Any]) -> bytes:
    np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
    return content.getvalue()
