"""Builds an engine's files: it runs the program to choose its kernels, traces it, and has that compiled."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from enginetune.api.base import fingerprint
from enginetune.api.errors import CandidateError, LackingNodesError
from enginetune.api.spec import Precision
from enginetune.backends import shared_cache
from enginetune.backends.base import BuildRequest, Span, TimedLayers
from enginetune.backends.caches import CachePlan
from enginetune.backends.inductor import compiler
from enginetune.backends.inductor.choices import Choices
from enginetune.backends.inductor.fused.rounding import RoundingStep
from enginetune.backends.inductor.fused.steps import LayerStep
from enginetune.backends.inductor.fused.vectors import MOST_ROWS
from enginetune.backends.inductor.library import gpu_settings
from enginetune.backends.inductor.manifest import (
    FIXED_FILES,
    MANIFEST_FILE,
    PROGRAM_FILE,
    WEIGHTS_FILE,
    Compiled,
    Manifest,
    Port,
)
from enginetune.backends.inductor.operators.attention import READS_CACHE
from enginetune.backends.inductor.options import BUILD
from enginetune.backends.inductor.program import Program
from enginetune.backends.inductor.scope import Scope
from enginetune.backends.inductor.tensors import from_array, torch_type, type_name
from enginetune.backends.inductor.weights import Weights
from enginetune.backends.options.shared import PACK_TOKENS, takes_any_rows
from enginetune.device.host import cpu_flags
from enginetune.graph.cache import StepCache
from enginetune.model.decoding.tensors import TOKENS_AXIS, with_two_tokens
from enginetune.model.inputs.ragged import (
    MOST_PACKED_ROWS,
    MOST_TOKENS,
    PLACES,
    SPANS,
    TOKENS,
    RaggedRows,
    packing_inputs,
)
from enginetune.model.prepared import Arrays, Purpose, ShapePoint

# Before it, several operators had other meanings.
_OLDEST_OPSET = 13
# Every worker downloads all shared programs, and each has a few megabytes.
_MOST_PROGRAMS = 64
# A packed program takes any number of rows, whatever the batch size, and its kernels are chosen for many.
_TIMED_PACKED_ROWS = 32
# A decoder's kernels are chosen for this many tokens in all rows, as in a short prompt.
_TIMED_TOKENS = 64


def build(request: BuildRequest) -> Path:
    candidate, refittable = request.candidate, sorted(request.refittable)
    if request.draft:
        with torch.no_grad(), _on_device(request):
            _Build(request).check()
        return request.graph.path.parent
    options = {
        option.name: option.value_in(candidate.options) for option in BUILD if option.is_set_in(candidate.options)
    }
    key = fingerprint(str(request.graph.path), candidate.precision, candidate.rows_per_run, options, refittable)

    def write(folder: Path) -> None:
        with torch.no_grad(), _on_device(request):
            _Build(request).write(folder)

    return StepCache(request.folder / "programs", request.model.info.facts.weight_bytes).get(key, write)


def time_layers(request: BuildRequest) -> list[TimedLayers]:
    with torch.no_grad(), _on_device(request):
        return _Build(request).time_layers()


def _ranges(request: BuildRequest) -> dict[str, Span]:
    signature, candidate = request.model.info.signature, request.candidate
    # The original model takes any size between the multiples, and a refit does not reach that.
    multiples = {} if request.refittable else request.model.calls.multiples or {}
    ranged = ((name, low, high) for name, (low, high) in request.model.ranges.items() if low < high)
    ranges = {name: Span(low, high, multiples.get(name, 1)) for name, low, high in ranged}
    if signature.batch_dim and candidate.rows_per_run > 1 and takes_any_rows(candidate.options):
        ranges[signature.batch_dim] = Span(1, candidate.rows_per_run)
    if signature.batch_dim and PACK_TOKENS.is_set_in(candidate.options):
        tokens = max(MOST_TOKENS, *(span.high for span in ranges.values()))
        ranges |= {signature.batch_dim: Span(1, MOST_PACKED_ROWS), TOKENS: Span(1, tokens)}
    return ranges


@contextlib.contextmanager
def _on_device(request: BuildRequest) -> Iterator[None]:
    if request.device.kind != "cuda":
        yield
        return
    with (
        # The tracer reads this older switch, and raises if it differs from the newer.
        torch.backends.cudnn.flags(enabled=True, allow_tf32=request.candidate.precision is not Precision.FP32),
        gpu_settings(request.candidate.precision, fixed_shapes=False),
        torch.cuda.stream(torch.cuda.Stream()),  # The default stream cannot be captured, which timing a kernel needs.
    ):
        yield
    torch.cuda.empty_cache()


class _Build:
    def __init__(self, request: BuildRequest) -> None:
        model = ir.load(request.graph.path)
        if model.opset_imports.get("", _OLDEST_OPSET) < _OLDEST_OPSET:
            raise CandidateError(
                f"Inductor needs operator set {_OLDEST_OPSET}, and ONNX could not raise the model to it"
            )
        self._request, self._candidate = request, request.candidate
        self._is_packed = PACK_TOKENS.is_set_in(request.candidate.options)
        self._device = torch.device(request.device.kind.value)
        self._program = Program(model, request.candidate.options)
        self._weights = Weights(self._device)
        """The tensors of all programs. Those that arrange a weight alike share it."""
        self._ports: tuple[list[Port], list[Port]] | None = None

    def check(self) -> None:
        """Runs the program uncompiled, which shows any node that it lacks."""
        self._program.run(self._scope(self._weights, Choices()), self._tensors(self._traced_call()))

    def time_layers(self) -> list[TimedLayers]:
        times, plan = dict[object, float](), self._program.cache_plan
        call = self._blank_call(plan, self._candidate.rows_per_run, 1) if plan else self._example(ShapePoint.OPT)
        with gpu_settings(self._candidate.precision, fixed_shapes=not _ranges(self._request)):
            self._timed_choices(self._tensors(call), times)
        layers = {step: time for step, time in times.items() if isinstance(step, LayerStep)}
        for step, time in times.items():
            if isinstance(step, RoundingStep):  # It also does the activation of the layer before it, which pays half.
                users = [own for own in layers if step.writes[0] in own.reads or set(step.reads) & set(own.writes)]
                layers |= {own: layers[own] + time / len(users) for own in users}
        return [
            TimedLayers(tuple(str(each.nodes[0].name) for each in step.layers), time, step.layers[0].scales is not None)
            for step, time in layers.items()
        ]

    def write(self, folder: Path) -> None:
        request, ranges = self._request, _ranges(self._request)
        programs, notes, frequent = [], [], request.frequent if ranges and not self._is_packed else ()
        if plan := self._program.cache_plan:
            ranges = {axis: span for axis, span in ranges.items() if any(axis in own for own in plan.shapes.values())}
            frequent = ()
        try:
            programs.append(self._compiled(folder / PROGRAM_FILE, self._traced_call(), ranges))
        except Exception as error:
            is_needed = not ranges or request.refittable or self._is_packed or plan
            if is_needed or isinstance(error, LackingNodesError | torch.OutOfMemoryError):
                raise
            frequent = frequent or [self._example(ShapePoint.OPT)]
            notes.append(
                f"Only frequent sizes are compiled, as the program for all sizes failed: {compiler.cause(error)}"
            )
        is_complete = bool(programs) and all(span.multiple == 1 for span in ranges.values())
        fixed = [self._compiled(folder / file, call, {}) for file, call in zip(FIXED_FILES, frequent, strict=False)]
        fixed += self._steps(folder, plan, ranges) if plan else []
        assert self._ports
        manifest = Manifest(
            inputs=self._ports[0],
            outputs=self._ports[1],
            programs=[*fixed, *programs],
            is_complete=is_complete,
            notes=notes,
            tensors=self._weights.write(folder / WEIGHTS_FILE),
            placements=self._weights.placements(request.refittable),
            steps=[(str(step.node.name), step.node.op_type) for step in self._program.steps],
            cache_plan=plan,
        )
        (folder / MANIFEST_FILE).write_text(manifest.to_json())

    def _steps(self, folder: Path, plan: CachePlan, ranges: Mapping[str, Span]) -> list[Compiled]:
        """Compiles a decoder's step of one token: for one row, and for a few."""
        tokens, batch = ranges.get(str(plan.tokens)), self._request.model.info.signature.batch_dim or ""
        if not ranges or (tokens.low if tokens else plan.tokens) not in (0, 1):
            return []
        programs = [self._compiled(folder / FIXED_FILES[0], self._blank_call(plan, 1, 1), {})]
        if tokens and batch in ranges:
            rows = min(ranges[batch].high, MOST_ROWS)
            spans = {batch: Span(2, rows)} if rows > 2 else {}
            programs.append(self._compiled(folder / FIXED_FILES[1], self._blank_call(plan, rows, 1), spans))
        return programs

    def _compiled(self, path: Path, example: Arrays, ranges: Mapping[str, Span]) -> Compiled:
        request, inputs, on_gpu = self._request, self._tensors(example), self._device.type == "cuda"
        with gpu_settings(self._candidate.precision, fixed_shapes=not ranges) if on_gpu else contextlib.nullcontext():
            choices = self._timed_choices(inputs) if on_gpu else Choices()
            # Again, since the kernels that lost have asked for weights too.
            scope = self._scope(weights := Weights(self._device), choices)
            outputs = self._program.run(scope, inputs)
            self._ports = self._ports or (_ports(self._program.inputs, inputs), _ports(self._program.outputs, outputs))
            targets = [
                torch.empty(o.shape, dtype=o.dtype, device=self._device) for o in outputs if on_gpu and not ranges
            ]

            def forward(*arguments: Tensor) -> tuple[Tensor, ...]:
                rest = arguments[len(inputs) :]
                given = Weights(self._device, dict(zip(weights.tensors, rest, strict=False)))
                results = self._program.run(self._scope(given, choices), arguments[: len(inputs)])
                if not targets:
                    return tuple(result.clone(memory_format=torch.contiguous_format) for result in results)
                for target, result in zip(rest[len(weights.tensors) :], results, strict=True):
                    target.copy_(result)
                return ()

            signature = request.model.info.signature
            shapes = {spec.name: spec.shape for spec in signature.inputs}
            shapes |= {PLACES: [TOKENS, 2], SPANS: [signature.batch_dim or 1, 2]}
            shapes |= self._program.cache_plan.shapes if self._program.cache_plan else {}
            axes = [shapes[str(value.name)] for value in self._program.inputs]
            request.report("Compiling")
            traced = compiler.trace(forward, [*inputs, *weights.tensors.values(), *targets], axes, ranges)
            settings = compiler.settings(self._candidate.options, self._device, reads_cache=READS_CACHE in scope.shared)
            flags = [] if on_gpu else cpu_flags()  # CPUs of one name share a cache, and may differ.
            key = fingerprint(compiler.identity(traced), settings, self._candidate.precision, *flags)
            write = functools.partial(compiler.compile_to, traced=traced, chosen=settings, on_gpu=on_gpu)
            _fetch_program(request.shared, key, path, write)
        self._weights.tensors.update(weights.tensors)
        places = {arrangement: index for index, arrangement in enumerate(self._weights.tensors)}
        return Compiled(
            file=path.name,
            spans=compiler.spans_of(traced, axes, ranges),
            fixed_shapes=not ranges,
            tensors=[places[arrangement] for arrangement in weights.tensors],
            filled=[list(target.shape) for target in targets] or None,
        )

    def _timed_choices(self, inputs: Sequence[Tensor], times: dict[object, float] | None = None) -> Choices:
        known = _merged_choices(shared_cache.read(self._request.shared, "choices", ".json").values())
        choices = Choices(known, measures=True, times=times)
        self._request.report("Timing the kernels of each layer")
        compiler.start_workers()
        self._program.run(self._scope(Weights(self._device), choices), inputs)
        choices.measures = False
        _share_choices(self._request.shared, choices.by_shape)
        return choices

    def _scope(self, weights: Weights, choices: Choices) -> Scope:
        return Scope(self._device, weights, choices, self._candidate.options, self._request.refittable)

    def _traced_call(self) -> Arrays:
        """Returns a call without a varying axis of one element, which the tracer would take for fixed."""
        model, rows = self._request.model, self._candidate.rows_per_run
        if plan := self._program.cache_plan:
            return self._blank_call(plan, rows, max(_TIMED_TOKENS // rows, 2))
        if model.decoder:  # Its only examples are steps.
            call = self._example(ShapePoint.OPT)
            return call if model.info.signature.dims[TOKENS_AXIS].is_fixed else with_two_tokens(call)
        has_ones = any(dim.opt < 2 and not dim.is_fixed for dim in model.info.signature.dims.values())
        return self._example(ShapePoint.MAX if has_ones and ShapePoint.MAX in model.info.points else ShapePoint.OPT)

    def _example(self, point: ShapePoint) -> Arrays:
        """Returns one batch of real inputs."""
        model = self._request.model
        rows = max(self._candidate.rows_per_run, _TIMED_PACKED_ROWS * self._is_packed)
        arrays, signature = model.examples(Purpose.SEARCH, point)[0].inputs, model.info.signature
        axes = {spec.name: spec.batch_axis for spec in signature.inputs if signature.batch_dim}
        call = {name: a if (axis := axes.get(name)) is None else np.repeat(a, rows, axis) for name, a in arrays.items()}
        if self._is_packed and (ragged := RaggedRows.of(signature, model.calls.rules)):
            lengths = np.full(rows, ragged.width(call))
            return ragged.with_lengths(call, lengths) | packing_inputs(lengths, rows, lengths.sum())
        return call

    def _blank_call(self, plan: CachePlan, rows: int, tokens: int) -> Arrays:
        """Returns a decoder's inputs on empty caches, with about this many tokens in each row."""
        signature = self._request.model.info.signature
        sizes = {axis: dim.opt for axis, dim in signature.dims.items()} | {signature.batch_dim or "": rows}
        if isinstance(plan.tokens, str):
            dim = signature.dims[plan.tokens]
            sizes[plan.tokens] = min(max(tokens, dim.min), dim.max)
        return plan.blank_call(sizes, self._program.input_types)

    def _tensors(self, arrays: Arrays) -> list[Tensor]:
        types = self._program.input_types
        return [from_array(arrays[name]).to(self._device, torch_type(dtype)) for name, dtype in types.items()]


def _ports(values: Sequence[ir.Value], tensors: Sequence[Tensor]) -> list[Port]:
    return [
        Port(name=str(value.name), dtype=type_name(tensor.dtype), shape=list(tensor.shape))
        for value, tensor in zip(values, tensors, strict=True)
    ]


def _merged_choices(files: Iterable[bytes]) -> dict[str, list[str]]:
    """Returns the kernels for each shape. The last file wins, so that all workers compile the same programs."""
    return {shape: kernels for content in files for shape, kernels in json.loads(content).items()}


def _share_choices(folder: Path, choices: Mapping[str, list[str]]) -> None:
    """Leaves one shared file, which has these choices and those of all other builds."""
    sources = shared_cache.read(folder, "choices", ".json")
    if merged := _merged_choices(sources.values()) | dict(choices):
        shared_cache.write(folder, "choices", ".json", json.dumps(merged, sort_keys=True).encode(), replaces=sources)


def _fetch_program(folder: Path, key: str, target: Path, compile_to: Callable[[Path], object]) -> None:
    """Writes the shared program of this key to `target`. If none is intact, one is compiled there and shared."""
    if programs := shared_cache.read(folder, f"program-{key}", ".pt2"):
        path, content = programs.popitem()
        target.write_bytes(content)
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
        return
    compile_to(target)
    shared_cache.write(folder, f"program-{key}", ".pt2", target.read_bytes())
    with contextlib.suppress(FileNotFoundError):  # Another build is removing them too.
        for unused in sorted(folder.glob("program-*.pt2"), key=lambda path: path.stat().st_mtime)[:-_MOST_PROGRAMS]:
            unused.unlink()
