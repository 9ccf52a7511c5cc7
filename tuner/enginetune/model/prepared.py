"""A model that is ready to tune: a folder that the prepare stage writes and all later stages read."""

import functools
import hashlib
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from enginetune.api.accuracy import Task
from enginetune.api.base import Record
from enginetune.api.domain import Domain, ValueRange
from enginetune.api.figures import DataKind
from enginetune.api.messages import Text
from enginetune.api.pipeline import ENCODER_FOLDER, SETTINGS_FILE, DecoderSettings, PipelineSettings
from enginetune.api.signature import CallRules, Signature
from enginetune.api.spec import Traffic

Array: TypeAlias = npt.NDArray[Any]
Arrays: TypeAlias = dict[str, Array]

INFO_FILE = "prepared.json"
CALLS_FILE = "calls.json"
MODEL_FILE = "model/model.onnx"
FIXED_NOISE_FILE = "fixed-noise.onnx"
"""The graph of a model with random outputs once its noise is fixed. If it is there, the examples hold its answers."""


class Purpose(StrEnum):
    """The use of a set of examples. No example serves two purposes while there are enough of them."""

    SEARCH = "search"
    HOLDOUT = "holdout"
    CALIBRATION = "calibration"


class ShapePoint(StrEnum):
    """A shape with every dynamic axis at its smallest, usual or largest size."""

    MIN = "min"
    OPT = "opt"
    MAX = "max"


class ExampleKind(StrEnum):
    """A kind of example beyond the three shapes. A model has the kinds that apply to it. Shapes may differ."""

    OWN_SIZES = "own-sizes"
    """The samples, at the sizes at which they were given."""
    TASK = "task"
    """Samples with their labels, and only the outputs that are scored."""
    EDGES = "edges"
    """Padding on either side, fully masked rows, and axes of one name at different sizes."""
    BRANCHES = "branches"
    """Calls in which a flag picks another branch. Their rows cannot be joined with others."""
    FINITE = "finite"
    """Edge cases whose outputs only have to be finite."""
    TRAFFIC = "traffic"
    """One call for each entry of the traffic."""
    NEIGHBOURS = "neighbours"
    """Extreme rows to put beside others. They have no outputs."""
    SWEEP = "sweep"
    """A sample of the outputs' values at each size of the sweep. They have no inputs."""
    EXTREMES = "extremes"
    """One call for each rung of the ladders that lead beyond the samples' values."""
    TIES = "ties"
    """Calls with many equal values, and only the outputs that depend on how those are ranked."""


@dataclass(frozen=True)
class Example:
    """One call of the original model in true fp32: one row if there is a batch_dim, else one whole batch."""

    inputs: Arrays
    outputs: Arrays
    labels: Array | None = None
    """The label of each sample in the call. Any further rows only fill the batch."""


class ModelFacts(Record):
    """Facts about a graph, its subgraphs and functions included. They decide which options can apply."""

    operators: dict[str, int]
    """The count of each operator. Those outside the standard domain read `com.microsoft::FusedGemm`."""
    opset: int
    weight_bytes: int
    architecture: str
    """A digest of the operators and shapes without the weights: equal for fine-tunings of one model."""
    precision: str = "fp32"
    """The precision that the model computes in as given: fp32, fp16, bf16, int8 or fp8."""
    control_flow_node: str | None = None
    """The name of an If, Loop or Scan node, if there is one."""
    unrepeatable_outputs: list[str] = []
    """Outputs that differ between two runs on the same input. Their values are compared with the noise fixed."""
    no_precision_risk: str | None = None
    """The reason why the examples cannot vouch for a reduced precision, if they cannot."""


class ModelInfo(Record):
    """The content of prepared.json."""

    name: str
    version: str | None = None
    """The version that a registry has given the model."""
    digest: str
    signature: Signature
    facts: ModelFacts
    data: DataKind
    points: list[ShapePoint]
    """The shapes that have examples: opt, and min and max where they differ from it."""
    max_batch: int | None = None
    """The largest batch whose tensors stay within the limits on size, if the model has a batch_dim."""
    notes: list[Text] = []
    resized: bool | None = None
    """True if no sample has a tuned size."""
    task: Task | None = None
    """The task, with its output named. Its max_drop is 0 for any limit, so that a study outlasts a change of that."""


class Outline(Record):
    """A summary of one output of the original."""

    shape: list[int]
    size: float
    """The root mean square of its finite values."""
    is_finite: bool


class SweptSize(Record):
    """One size of the sweep."""

    dims: dict[str, int]
    outputs: dict[str, Outline]
    is_beyond: bool = False
    """True if it is longer than the tuned range. These come last, the shortest first."""


class Sweep(Record):
    """The sizes between the three shapes at which engines are checked. Calls are cut from the largest example."""

    sizes: list[SweptSize] = []
    pointers: dict[str, tuple[str, int]] = {}
    """The inputs that hold places on an axis, each with that axis, and with 1 for indices or 0 for lengths."""


class Rung(Record):
    """The values that one extreme example reaches. Each rung of a ladder reaches further than the one before."""

    ladder: int
    low: dict[str, float] = {}
    high: dict[str, float] = {}
    is_top: bool = False


class CallFacts(Record):
    """The content of calls.json. It is apart from prepared.json, whose digest names the studies of every release."""

    traffic: list[Traffic] = []
    """The job's traffic, or else the samples' sizes. Each entry has all its dims, and the shares add up to 1."""
    is_given: bool = False
    """True if the job gave the traffic."""
    lengths: list[int] = []
    """Evenly spaced quantiles of the samples' lengths on the ragged axis, unless the job gave the traffic."""
    rules: CallRules = CallRules()
    takes_ones: bool = False
    """True if inputs of ones give outputs of the usual shapes, so that an engine can warm up without samples."""
    multiples: dict[str, int] | None = None
    """The axes whose sizes the model refuses next to a multiple of some power of two, with that power."""
    served: Domain | None = None
    """The sizes to answer, and the most of them that a program may be built for."""
    sweep: Sweep = Sweep()
    values: dict[str, ValueRange] = {}
    """The range of each input in the examples that engines are checked on."""
    rungs: list[Rung] = []
    fresh_outputs: list[str] | None = None
    """The outputs that change in nearly every run of the search's first example at the usual shape."""


@dataclass(frozen=True)
class PreparedModel:
    """A folder with a checked model, its facts and its examples."""

    folder: Path
    info: ModelInfo

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(folder, ModelInfo.model_validate_json((folder / INFO_FILE).read_bytes()))

    @functools.cached_property
    def calls(self) -> CallFacts:
        """The facts about the model's calls. They are empty for a model that 0.1.0 prepared."""
        file = self.folder / CALLS_FILE
        return CallFacts.model_validate_json(file.read_bytes()) if file.exists() else CallFacts()

    @functools.cached_property
    def pipeline(self) -> PipelineSettings | None:
        file = self.folder / SETTINGS_FILE
        return PipelineSettings.model_validate_json(file.read_bytes()) if file.exists() else None

    @functools.cached_property
    def encoder(self) -> Self | None:
        """The encoder whose keys and values this decoder reads."""
        return self.open(self.folder / ENCODER_FOLDER) if (self.folder / ENCODER_FOLDER).exists() else None

    @property
    def decoder(self) -> DecoderSettings | None:
        """The settings of its decoding loop, if its pipeline has one."""
        return self.pipeline.decoder if self.pipeline else None

    @property
    def served(self) -> Domain:
        return self.calls.served or Domain.of(self.info.signature.dims)

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        """The sizes for which a graph has to stay right. They may reach beyond the signature's, which are timed."""
        sizes = self.served.sizes
        return {name: (dim.min, sizes[name].tuned_max or dim.max) for name, dim in self.info.signature.dims.items()}

    @property
    def path(self) -> Path:
        """The ONNX file: every node and dynamic input axis has its own name, and no weight is an input.

        Its external weights, if any, are the other files in its folder.
        """
        return self.folder / MODEL_FILE

    def examples(self, purpose: Purpose, point: ShapePoint = ShapePoint.OPT) -> list[Example]:
        """Returns at least one example, all with the same input shapes. Calibration has them at opt only."""
        return self._read(purpose, point)

    def examples_of(self, purpose: Purpose, kind: ExampleKind) -> list[Example]:
        """Returns the examples of one kind. The list is empty if that kind does not apply to the model."""
        return self._read(purpose, kind) if examples_file(self.folder, purpose, kind).exists() else []

    def _read(self, purpose: Purpose, point: ShapePoint | ExampleKind) -> list[Example]:
        signature = self.info.signature
        with np.load(examples_file(self.folder, purpose, point), allow_pickle=False) as stored:
            keys = set(stored.files)

            def read(prefix: str, number: int, specs: list[Any]) -> Arrays:
                named = ((spec, f"{prefix}{i}_{number}") for i, spec in enumerate(specs))
                return {spec.name: stored[key].view(spec.dtype) for spec, key in named if key in keys}

            return [
                Example(
                    read("in", number, signature.inputs),
                    read("out", number, signature.outputs),
                    stored[f"labels{number}"] if f"labels{number}" in keys else None,
                )
                for number in range(int(stored["count"]))
            ]


def arrays_digest(arrays: Arrays) -> bytes:
    digest = hashlib.sha256(repr([array.shape for array in arrays.values()]).encode())
    for array in arrays.values():
        digest.update(array.tobytes())
    return digest.digest()


def write_examples(
    folder: Path, signature: Signature, purpose: Purpose, point: ShapePoint | ExampleKind, examples: list[Example]
) -> None:
    # Keyed by position, since a tensor's name may hold anything.
    arrays: Arrays = {"count": np.array(len(examples))}
    for number, example in enumerate(examples):
        for side, specs, own in (("in", signature.inputs, example.inputs), ("out", signature.outputs, example.outputs)):
            arrays |= {f"{side}{i}_{number}": own[spec.name] for i, spec in enumerate(specs) if spec.name in own}
        arrays |= {} if example.labels is None else {f"labels{number}": example.labels}
    np.savez(examples_file(folder, purpose, point), allow_pickle=False, **arrays)


def examples_file(folder: Path, purpose: Purpose, point: ShapePoint | ExampleKind) -> Path:
    return folder / f"{purpose}-{point}.npz"
