"""Inputs on which to compare two engines. An engine holds none, since its samples may be private."""

import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginetune.api.engine import StoredEngine
from enginetune.api.signature import TensorSpec
from enginetune.catalog.rules.regression import SHAPES, sizes_at
from enginetune.model.inputs.axes import shape_at
from enginetune.model.inputs.samples import LABEL, SampleMatcher
from enginetune.model.inputs.synthetic import fixed_value
from enginetune.model.prepared import Array, Arrays, PreparedModel, Purpose
from enginetune.model.sample_formats.arrays import read_sample_files
from enginetune.model.sample_formats.records import LABEL_NAMES
from enginetune.model.sources import open_source
from enginetune.runtime.stored import LocalEngine
from enginetune.store import layout
from enginetune.store.objects import Store
from enginetune.tuning.prepared_store import find_prepared

# One call for each named shape: a single row where rows are independent.
Calls = Mapping[str, Arrays]

_FEWEST_PROBES, _MOST_PROBES = 64, 512
_MOST_PROBE_BYTES = 2**25
_SYNTHETIC_PROBES = 4


@dataclass(frozen=True)
class Probes:
    """Different calls, on which the answers of two engines are compared."""

    calls: Sequence[Arrays]
    real: bool = False
    model: PreparedModel | None = None
    """The prepared model that holds the labelled samples, if the job had any."""
    max_drop: float | None = None
    labels: Sequence[Array] = ()
    """The label of each call, if the calls come from a file of samples and not from a job."""


def inputs_for(engine: LocalEngine, samples: str | None = None) -> tuple[Calls, Probes]:
    """Returns the given samples, else the inputs that the engine was tuned on if they are near, else made-up ones."""
    record = engine.record
    if samples:
        rows = _rows(samples, record)
        labels = [row.pop(LABEL) for row in rows if LABEL in row]
        return {"sample": rows[0]}, Probes(rows, real=True, labels=labels)
    if model := _prepared_for(engine):
        return from_prepared(model), probes_of(model)
    return synthetic(record), Probes([_made_up(record, "opt", seed) for seed in range(_SYNTHETIC_PROBES)])


def from_prepared(model: PreparedModel) -> Calls:
    return {str(point): model.examples(Purpose.HOLDOUT, point)[0].inputs for point in model.info.points}


def probes_of(model: PreparedModel, max_drop: float | None = None) -> Probes:
    """Takes the samples of every purpose, since a rare class may have none among the held-out ones."""
    calls = _enough([example.inputs for purpose in Purpose for example in model.examples(purpose)])
    return Probes(calls, model.info.data == "samples", model, max_drop)


def synthetic(record: StoredEngine) -> Calls:
    opt = sizes_at(record, "opt")
    return {shape: _made_up(record, shape) for shape in SHAPES if shape == "opt" or sizes_at(record, shape) != opt}


def _prepared_for(engine: LocalEngine) -> PreparedModel | None:
    found = layout.ENGINE.split(str(engine.folder.absolute()))
    return find_prepared(Store(found[0]), engine.record) if found else None


def _rows(uri: str, record: StoredEngine) -> list[Arrays]:
    signature, names = record.signature, [spec.name for spec in record.signature.inputs]
    with tempfile.TemporaryDirectory() as folder:
        found = read_sample_files(open_source(uri, "SAMPLES", Path(folder)), names, "the samples' path")
    calls = found if isinstance(found, list) else [found]
    key = next((key for key in calls[0] if key.lower() in LABEL_NAMES and key not in names), None)
    if key and all(key in call and call[key].dtype.kind in "biuf" for call in calls):
        for call in calls:
            call[LABEL] = call[key]
    rows = SampleMatcher(signature.inputs, signature.batch_dim, signature.dims, signature.values).rows(found)
    usual = _made_up(record, "opt")
    return [usual | row for row in _enough(rows)]


def _enough(calls: list[Arrays]) -> list[Arrays]:
    """Picks calls from all over the list, since it may be sorted by class. The smaller they are, the more it takes."""
    size = sum(array.nbytes for array in calls[0].values()) if calls else 0
    count = min(len(calls), _MOST_PROBES, max(_FEWEST_PROBES, _MOST_PROBE_BYTES // (size or 1)))
    return [calls[index * len(calls) // count] for index in range(count)]


def _made_up(record: StoredEngine, shape: str, seed: int = 0) -> Arrays:
    signature = record.signature
    sizes = sizes_at(record, shape) | ({signature.batch_dim: 1} if signature.batch_dim else {})
    draw = np.random.default_rng(seed).random
    return {
        spec.name: fixed_value(spec, signature.values[spec.name], sizes)
        if spec.name in signature.values
        else _harmless(spec, shape_at(spec, sizes), draw)
        for spec in signature.inputs
    }


def _harmless(spec: TensorSpec, shape: tuple[int, ...], draw: Callable[[tuple[int, ...]], Array]) -> Array:
    """Makes up a valid input: ones for masks and lengths, zeros and ones for tokens, and floats between 0 and 1."""
    if np.dtype(spec.dtype).kind == "f":
        return np.asarray(0.05 + 0.9 * draw(shape), spec.dtype)
    is_tokens = len(shape) > 1 and not re.search("mask|len", spec.name, re.IGNORECASE)
    return np.asarray(draw(shape) > 0.5, spec.dtype) if is_tokens else np.ones(shape, spec.dtype)
