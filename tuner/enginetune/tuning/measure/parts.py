"""Builds a graph in parts: the back end compiles what it can, and ONNX Runtime gets the nodes that it lacks."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginetune.api.base import fingerprint
from enginetune.api.engine import Program
from enginetune.api.errors import CandidateError, LackingNodesError, OutsideDomainError
from enginetune.api.signature import CallRules, Signature, TensorSpec
from enginetune.api.spec import DeviceKind, DimRange, Precision
from enginetune.backends.base import BuildRequest, LoadRequest, Span
from enginetune.backends.options.shared import CUDA_GRAPH, STREAMS
from enginetune.backends.registry import BASELINE, backend
from enginetune.graph.cache import StepCache
from enginetune.graph.cut import Cut, GraphPart
from enginetune.graph.ir.edit import subgraphs
from enginetune.graph.passes.normalize import infer_types
from enginetune.graph.recipe import MODEL_FILE
from enginetune.graph.stages import save
from enginetune.model.prepared import Arrays, Example, PreparedModel, Purpose, ShapePoint, write_examples
from enginetune.runtime.lanes import open_lanes
from enginetune.runtime.programs import PROGRAMS_FILE, Part, Programs, part_folder

# A size that the data decides, such as a number of boxes, is compiled for up to this many times the largest seen.
_HEADROOM, _LEAST_ROOM = 8, 1024


def programs_of(request: BuildRequest, folder: Path, **fields: object) -> Programs:
    """Describes what a back end has built. `fields` say more of each program, for a part of a graph."""
    coverage = backend(request.candidate.backend).coverage(folder)
    summary = [
        Program(backend=request.candidate.backend, sizes=sizes).replace(**fields)
        for sizes in coverage.sizes or ["any"] * bool(fields)
    ]
    return Programs(has_original=not coverage.is_complete, notes=list(coverage.notes), summary=summary)


def build_in_parts(request: BuildRequest, calls: Sequence[Arrays], lacking: set[str]) -> Path:
    """Returns a folder with programs.json and each part's own folder. It adds to `lacking` what the builds find.

    `calls` are whole batches that span the sizes which the engine serves, the usual size first.
    """
    candidate = request.candidate
    key = fingerprint(str(request.graph.path), candidate.replace(concurrency=1), request.draft)

    def write(folder: Path) -> None:
        while True:
            graph = ir.load(request.graph.path)
            if any(value.type is None for node in graph.graph if subgraphs(node) for value in node.outputs):
                infer_types(graph)  # No pass has done that for a graph that is built as it came.
            cut = Cut(graph, lacking)
            try:
                return _Parts(request, cut, calls).write(folder)
            except LackingNodesError as error:
                if lacking.issuperset(error.nodes):
                    raise
                lacking.update(error.nodes)
                for built in folder.iterdir():
                    shutil.rmtree(built)

    return StepCache(request.folder / "assembled", request.model.info.facts.weight_bytes).get(key, write)


class _Parts:
    """Builds one part after the other, and runs each to get the next one's inputs."""

    def __init__(self, request: BuildRequest, cut: Cut, calls: Sequence[Arrays]) -> None:
        self._request, self._cut = request, cut
        self._calls, self._frequent = [dict(call) for call in calls], [dict(call) for call in request.frequent]
        self._on_gpu = request.device.kind is DeviceKind.CUDA
        self._graphs = StepCache(request.folder / "parts", request.model.info.facts.weight_bytes)

    def write(self, folder: Path) -> None:
        if not any(part.is_compiled for part in self._cut.parts):
            operators = sorted({name for part in self._cut.parts for name in part.lacking})
            raise CandidateError(f"there is too little to compile beside {', '.join(operators)}")
        whole = Programs()
        for number, nodes in enumerate(self._cut.parts):
            build = self._compiled if nodes.is_compiled else self._left
            part, built, found = build(nodes, number)
            shutil.copytree(built, folder / part_folder(number), copy_function=shutil.copyfile)
            whole = Programs(
                parts=[*whole.parts, part],
                has_original=whole.has_original or found.has_original,
                notes=[*whole.notes, *found.notes],
                summary=[*whole.summary, *found.summary],
            )
        if self._request.candidate.streams > 1 and not all(part.is_capturable for part in whole.parts):
            raise CandidateError(f"{STREAMS.name} needs a graph that can be captured whole")
        (folder / PROGRAMS_FILE).write_text(whole.to_json())

    def _compiled(self, nodes: GraphPart, number: int) -> tuple[Part, Path, Programs]:
        request, names = self._request, [str(value.name) for value in nodes.inputs]
        signature, is_static = self._signature(nodes), not self._cut.data_dependent.intersection(nodes.inputs)
        # The tracer would take an axis of one element for fixed.
        example = next(
            (
                call
                for call in self._calls
                if is_static and all(call[name].shape[axis] > 1 for name, axis in _varying(signature))
            ),
            max(self._calls, key=lambda call: sum(call[name].size for name in names)),
        )
        if not all(example[name].size for name in names):
            raise LackingNodesError("no example gives these nodes any input", [str(node.name) for node in nodes.nodes])
        graph = self._graph(nodes, signature, in_fp32=False)

        def write_example(folder: Path) -> None:
            for purpose in (Purpose.SEARCH, Purpose.HOLDOUT):
                write_examples(folder, signature, purpose, ShapePoint.OPT, [Example(example, {})])

        info = request.model.info.replace(signature=signature, points=[ShapePoint.OPT])
        own = replace(
            request,
            model=PreparedModel(self._graphs.get(fingerprint(graph.name, "example"), write_example), info),
            graph=replace(request.graph, path=graph / MODEL_FILE),
            frequent=self._frequent if is_static else (),
            is_part=True,
        )
        built = backend(request.candidate.backend).build(own)
        spans = {spec.name: [_span(axis, signature) for axis in spec.shape] for spec in signature.inputs}
        outputs = [spec.name for spec in signature.outputs]
        part = Part(is_compiled=True, outputs=outputs, spans=spans, is_capturable=is_static)
        self._advance(part, built, signature)
        found = programs_of(own, built, part=number, nodes=len(nodes.nodes))
        return part, built, found.replace(has_original=found.has_original or bool(signature.dims))

    def _left(self, nodes: GraphPart, number: int) -> tuple[Part, Path, Programs]:
        signature, precision = self._signature(nodes), self._request.candidate.precision
        in_fp32 = not self._on_gpu or precision is Precision.BF16
        graph = self._graph(nodes, signature, in_fp32=in_fp32)
        is_static = not self._cut.data_dependent.intersection([*nodes.inputs, *nodes.outputs])
        is_plain = is_static and not in_fp32 and not any(map(subgraphs, nodes.nodes))
        part = Part(is_compiled=False, outputs=[spec.name for spec in signature.outputs])
        if is_plain and CUDA_GRAPH.is_set_in(self._request.candidate.options):
            with suppress(Exception):  # ONNX Runtime refuses to capture a graph that it runs partly on the CPU.
                self._advance(captured := part.replace(is_capturable=True), graph, signature)
                part = captured
        if not part.is_capturable:
            self._advance(part, graph, signature)
        summary = Program(backend=BASELINE, part=number, nodes=len(nodes.nodes), operators=nodes.lacking)
        return part, graph, Programs(summary=[summary])

    def _graph(self, nodes: GraphPart, signature: Signature, *, in_fp32: bool) -> Path:
        def write(folder: Path) -> None:
            model = self._cut.extracted(nodes, in_fp32=in_fp32)
            for value, spec in zip(model.graph.inputs, signature.inputs, strict=True):
                # ONNX Runtime's part takes any size, so that it never has to be left for the original.
                value.shape = ir.Shape(spec.shape if nodes.is_compiled else self._known_sizes(spec, nodes))
                value.dtype = value.dtype or ir.DataType.from_numpy(np.dtype(spec.dtype))
            save(model, folder)

        names = [node.name for node in nodes.nodes]
        return self._graphs.get(fingerprint(str(self._request.graph.path), names, signature, in_fp32), write)

    def _known_sizes(self, spec: TensorSpec, nodes: GraphPart) -> list[int | None]:
        shape = self._cut.shapes.of(next(value for value in nodes.inputs if value.name == spec.name))
        return [size if isinstance(size, int) else None for size in shape or [None] * len(spec.shape)]

    def _signature(self, nodes: GraphPart) -> Signature:
        """An axis whose size is not that of one of the job's own axes gets a name that begins with a question mark."""
        inputs, dims = [], dict[str, DimRange]()
        for value in nodes.inputs:
            arrays, shape = [call[str(value.name)] for call in self._calls], list[int | str]()
            known, is_open = self._cut.shapes.of(value), value in self._cut.data_dependent
            for axis, sizes in enumerate(zip(*(array.shape for array in arrays), strict=True)):
                size = known[axis] if known else None
                if len(set(sizes)) == 1 and not (is_open and (not axis if size is None else not isinstance(size, int))):
                    shape.append(sizes[0])
                    continue
                is_own = str(size) in (
                    *self._request.model.info.signature.dims,
                    self._request.model.info.signature.batch_dim,
                )
                shape.append(name := str(size) if is_own and size is not None else f"?{len(dims)}")
                low, high = (
                    (1, max(_LEAST_ROOM, _HEADROOM * max(sizes)))
                    if is_open and not is_own
                    else (min(sizes), max(sizes))
                )
                dims[name] = DimRange(min=low, opt=min(high, max(2, sizes[0])), max=high)
            inputs.append(TensorSpec(name=str(value.name), dtype=arrays[0].dtype.name, shape=shape))
        outputs = [TensorSpec(name=str(value.name), dtype=_type_of(value), shape=[]) for value in nodes.outputs]
        return Signature(inputs=inputs, outputs=outputs, dims=dims, data_dependent_shapes=True)

    def _advance(self, part: Part, folder: Path, signature: Signature) -> None:
        """Adds the part's outputs to each call. A call that it does not take is the original's, and is dropped."""
        plain = self._request.candidate.without([CUDA_GRAPH.name, STREAMS.name]).replace(concurrency=1)
        request = part.request(LoadRequest(folder, plain, draft=self._request.draft), folder)
        (lane,) = open_lanes(request, Programs(), signature, self._request.device.kind, CallRules(variants=[]))

        def advanced(call: Arrays) -> list[Arrays]:
            inputs = {spec.name: call[spec.name] for spec in signature.inputs}
            with suppress(OutsideDomainError):
                part.check(inputs)
                return [call | {name: np.array(array) for name, array in lane.run(inputs, part.outputs).items()}]
            return []

        self._calls, self._frequent = (
            [each for call in calls for each in advanced(call)] for calls in (self._calls, self._frequent)
        )


def _varying(signature: Signature) -> list[tuple[str, int]]:
    return [(spec.name, i) for spec in signature.inputs for i, axis in enumerate(spec.shape) if isinstance(axis, str)]


def _span(axis: int | str, signature: Signature) -> Span:
    return Span(axis, axis) if isinstance(axis, int) else Span(signature.dims[axis].min, signature.dims[axis].max)


def _type_of(value: ir.Value) -> str:
    if value.dtype is None:
        raise CandidateError(f"the graph cannot be cut at {value.name}, whose type is not known")
    return np.dtype(value.dtype.numpy()).name
