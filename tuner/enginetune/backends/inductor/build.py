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
from torch._inductor.async_compile import AsyncCompile

from enginetune.api.base import fingerprint
from enginetune.api.errors import CandidateError
from enginetune.api.spec import Precision
from enginetune.backends import shared_cache
from enginetune.backends.base import BuildRequest
from enginetune.backends.inductor import compiler
from enginetune.backends.inductor.choices import Choices
from enginetune.backends.inductor.library import gpu_settings
from enginetune.backends.inductor.manifest import MANIFEST_FILE, PROGRAM_FILE, WEIGHTS_FILE, Manifest, Port
from enginetune.backends.inductor.operators.attention import READS_CACHE
from enginetune.backends.inductor.options import BUILD
from enginetune.backends.inductor.program import Program
from enginetune.backends.inductor.scope import Scope
from enginetune.backends.inductor.tensors import from_array, torch_type, type_name
from enginetune.backends.inductor.weights import Weights
from enginetune.backends.options.shared import DYNAMIC_BATCH
from enginetune.device.host import cpu_flags
from enginetune.graph.cache import StepCache
from enginetune.model.prepared import Purpose, ShapePoint

# Before it, several operators had other meanings.
_OLDEST_OPSET = 13
# Every worker downloads all shared programs, and each has a few megabytes.
_MOST_PROGRAMS = 64


def build(request: BuildRequest) -> Path:
    candidate, refittable = request.candidate, sorted(request.refittable)
    options = {
        option.name: option.value_in(candidate.options) for option in BUILD if option.is_set_in(candidate.options)
    }
    key = fingerprint(str(request.graph.path), candidate.precision, candidate.rows_per_run, options, refittable)

    def write(folder: Path) -> None:
        with torch.no_grad(), _on_device(request):
            _Build(request).write(folder)

    return StepCache(request.folder / "programs", request.model.info.facts.weight_bytes).get(key, write)


def _ranges(request: BuildRequest) -> dict[str, tuple[int, int]]:
    signature, candidate = request.model.info.signature, request.candidate
    ranges = {name: (dim.min, dim.max) for name, dim in signature.dims.items() if not dim.is_fixed}
    if signature.batch_dim and candidate.rows_per_run > 1 and DYNAMIC_BATCH.is_set_in(candidate.options):
        ranges[signature.batch_dim] = (1, candidate.rows_per_run)
    return ranges


@contextlib.contextmanager
def _on_device(request: BuildRequest) -> Iterator[None]:
    if request.device.kind != "cuda":
        yield
        return
    with (
        # The tracer reads this older switch, and raises if it differs from the newer.
        torch.backends.cudnn.flags(enabled=True, allow_tf32=request.candidate.precision is not Precision.FP32),
        gpu_settings(request.candidate.precision, fixed_shapes=not _ranges(request)),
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
        self._device = torch.device(request.device.kind.value)
        self._program = Program(model, request.candidate.options)
        known = _merged_choices(shared_cache.read(request.shared, "choices", ".json").values())
        self._choices = Choices(known, measures=self._device.type == "cuda")

    def write(self, folder: Path) -> None:
        inputs, ranges = self._example(), _ranges(self._request)
        if self._choices.measures:
            self._request.report("Timing the kernels of each layer")
            AsyncCompile.wakeup()  # Its workers take seconds to start, and until then it compiles one kernel at a time.
            self._program.run(self._scope(Weights(self._device)), inputs)
            self._choices.measures = False
            _share_choices(self._request.shared, self._choices.by_shape)
        # Again, since the kernels that lost have asked for weights too.
        scope = self._scope(weights := Weights(self._device))
        outputs = self._program.run(scope, inputs)
        fills = self._device.type == "cuda" and not ranges
        manifest = Manifest(
            inputs=_ports(self._program.inputs, inputs),
            outputs=_ports(self._program.outputs, outputs),
            fixed_shapes=not ranges,
            fills_outputs=fills,
            tensors=weights.write(folder / WEIGHTS_FILE),
            placements=weights.placements(self._request.refittable),
            steps=[(str(step.node.name), step.node.op_type) for step in self._program.steps],
        )
        (folder / MANIFEST_FILE).write_text(manifest.to_json())

        def forward(*arguments: Tensor) -> tuple[Tensor, ...]:
            rest = arguments[len(inputs) :]
            given = Weights(self._device, dict(zip(weights.tensors, rest, strict=False)))
            results = self._program.run(self._scope(given), arguments[: len(inputs)])
            if not fills:
                return tuple(result.clone(memory_format=torch.contiguous_format) for result in results)
            for target, result in zip(rest[len(weights.tensors) :], results, strict=True):
                target.copy_(result)
            return ()

        targets = [torch.empty(output.shape, dtype=output.dtype, device=self._device) for output in outputs if fills]
        specs = {spec.name: spec for spec in self._request.model.info.signature.inputs}
        axes = [specs[str(value.name)].shape for value in self._program.inputs]
        self._request.report("Compiling")
        traced = compiler.trace(forward, [*inputs, *weights.tensors.values(), *targets], axes, ranges)
        settings = compiler.settings(self._candidate.options, self._device, reads_cache=READS_CACHE in scope.shared)
        flags = cpu_flags() if self._device.type == "cpu" else []  # CPUs of one name share a cache, and may differ.
        key = fingerprint(compiler.identity(traced), settings, self._candidate.precision, *flags)
        write = functools.partial(
            compiler.compile_to, traced=traced, chosen=settings, on_gpu=self._device.type == "cuda"
        )
        _fetch_program(self._request.shared, key, folder / PROGRAM_FILE, write)

    def _scope(self, weights: Weights) -> Scope:
        return Scope(self._device, weights, self._choices, self._candidate.options, self._request.refittable)

    def _example(self) -> list[Tensor]:
        """Returns one batch of real inputs. It avoids axes of one element, which the tracer would take for fixed."""
        model = self._request.model
        is_small = any(dim.opt < 2 and not dim.is_fixed for dim in model.info.signature.dims.values())
        arrays = model.examples(Purpose.SEARCH, ShapePoint.MAX if is_small else ShapePoint.OPT)[0].inputs
        axes = {spec.name: spec.batch_axis for spec in model.info.signature.inputs if model.info.signature.batch_dim}
        tensors = []
        for value in self._program.inputs:
            array, axis = arrays[str(value.name)], axes.get(str(value.name))
            array = array if axis is None else np.repeat(array, self._candidate.rows_per_run, axis)
            assert value.dtype is not None
            tensors.append(from_array(array).to(self._device, torch_type(np.dtype(value.dtype.numpy()))))
        return tensors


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
