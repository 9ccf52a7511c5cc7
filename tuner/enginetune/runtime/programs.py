"""The programs of an engine that has several: the parts of a graph that was cut, and the original model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from enginetune.api.base import Record
from enginetune.api.domain import Domain
from enginetune.api.engine import Program
from enginetune.api.errors import OutsideDomainError
from enginetune.api.figures import LayerTime
from enginetune.api.signature import Signature
from enginetune.api.spec import Precision
from enginetune.backends.base import LoadRequest, Profiling, Span, fits
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.shared import CUDA_GRAPH
from enginetune.backends.registry import BASELINE, backend, exact_options
from enginetune.model.prepared import Arrays

PROGRAMS_FILE = "programs.json"
ORIGINAL_FOLDER = "original"


def part_folder(number: int | str) -> str:
    return f"part-{number}"


class Part(Record):
    """A part of a graph. The engine's back end has compiled it, or else ONNX Runtime runs it."""

    is_compiled: bool
    outputs: list[str]
    spans: dict[str, list[Span]] = {}
    """The sizes that a compiled part takes, for each axis of each input."""
    is_capturable: bool = False
    """Whether it can run in a CUDA graph."""

    def request(self, whole: LoadRequest, folder: Path) -> LoadRequest:
        candidate = whole.candidate
        if not self.is_compiled:
            precision = Precision.FP32 if candidate.precision is Precision.FP32 else Precision.TF32
            options = {CUDA_GRAPH.name: "1"} if self.is_capturable else exact_options()
            candidate = Candidate(backend=BASELINE, precision=precision, batch_size=1, options=options)
        return LoadRequest(folder, candidate, draft=whole.draft and self.is_compiled, profile=whole.profile)

    def check(self, tensors: Mapping[str, Any]) -> None:
        if not all(fits(tensors[name].shape, spans) for name, spans in self.spans.items()):
            raise OutsideDomainError("A part of the engine was not built for the sizes of this call.")


class Programs(Record):
    """The content of programs.json. An engine without that file is one program, which takes every call."""

    parts: list[Part] = []
    """The parts in the order in which they run. It is empty if the graph is whole."""
    has_original: bool = False
    """Whether the original model is there to answer the calls that no other program takes."""
    graph_is_original: bool = False
    """Whether the engine's own ONNX file is the original model, which then has no folder of its own."""
    original_as_written: bool = False
    """Whether the original runs without ONNX Runtime's rewrites, since those change its answers."""
    domain: Domain | None = None
    """The calls that the engine answers. Without it, those are the signature's sizes, with any values."""
    assumed: list[str] = []
    """The inputs that the programs take to have the values which the job fixed."""
    notes: list[str] = []
    summary: list[Program] = []

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = folder / PROGRAMS_FILE
        return cls.model_validate_json(file.read_bytes(), extra="ignore") if file.is_file() else cls()

    def requests(self, whole: LoadRequest) -> list[LoadRequest]:
        return [part.request(whole, whole.folder / part_folder(number)) for number, part in enumerate(self.parts)]


class Chain:
    """The sessions of a graph's parts, which together stand in for one session."""

    def __init__(self, parts: Sequence[Part], sessions: Sequence[Any], signature: Signature) -> None:
        self._parts, self._sessions = parts, sessions
        self._outputs = [spec.name for spec in signature.outputs]
        # An input arrives in the type in which the parts read it, if they agree on one.
        wanted = [session.input_types for session in sessions]
        self.input_types: Mapping[str, np.dtype[Any]] = {
            spec.name: types.pop()
            if len(types := {each.get(spec.name) for each in wanted} - {None}) == 1
            else np.dtype(spec.dtype)
            for spec in signature.inputs
        }

    def layer_times(self) -> list[LayerTime]:
        return [layer for each in self._sessions if isinstance(each, Profiling) for layer in each.layer_times()]


class HostChain(Chain):
    """The parts of a graph on the CPU."""

    def __init__(self, programs: Programs, whole: LoadRequest, signature: Signature) -> None:
        sessions = [backend(each.candidate.backend).load_host(each) for each in programs.requests(whole)]
        super().__init__(programs.parts, sessions, signature)

    def run(self, inputs: Arrays) -> Arrays:
        arrays = dict(inputs)
        for part, session in zip(self._parts, self._sessions, strict=True):
            part.check(arrays)
            arrays |= session.run({n: arrays[n].astype(dtype, copy=False) for n, dtype in session.input_types.items()})
        return {name: arrays[name] for name in self._outputs}
