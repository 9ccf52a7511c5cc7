"""Traces a function with torch.export, and compiles it with AOTInductor."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch._export.utils import _disable_aten_to_metadata_assertions
from torch._inductor import aoti_compile_and_package, config
from torch._inductor.async_compile import AsyncCompile
from torch.export import Dim, ExportedProgram
from torch.fx import traceback
from torch.fx.experimental import _config as shapes

from enginetune.backends.base import Span
from enginetune.backends.inductor.options import AUTOTUNE, LAYOUT
from enginetune.backends.inductor.patches import patched

_LONGEST_CAUSE = 300


class _Module(torch.nn.Module):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *arguments: Tensor) -> object:
        return self._function(*arguments)


def trace(
    function: Callable[..., object],
    arguments: Sequence[Tensor],
    axes: Sequence[Sequence[int | str]],
    ranges: Mapping[str, Span],
) -> ExportedProgram:
    """Traces a function. `axes` names the axes of the first arguments, and `ranges` has those whose sizes vary."""
    dims = {name: _dimension(number, name, span) for number, (name, span) in enumerate(ranges.items())}
    varying = [{i: dims[name] for i, name in enumerate(names) if name in dims} for names in axes]
    with _tracing(is_ranged=bool(ranges)):
        return torch.export.export(
            _Module(function),
            tuple(arguments),
            dynamic_shapes=((*varying, *[{}] * (len(arguments) - len(axes))),) if ranges else None,
            prefer_deferred_runtime_asserts_over_guards=True,
        )


def spans_of(
    traced: ExportedProgram, axes: Sequence[Sequence[int | str]], ranges: Mapping[str, Span]
) -> list[list[Span]]:
    """Returns the sizes that the program takes for its first arguments. Tracing may have fixed an axis of a part."""
    shapes = (node.meta["val"].shape for node in traced.graph.nodes if node.op == "placeholder")
    return [
        [
            Span(size, size) if isinstance(size, int) else ranges[str(axis)]
            for axis, size in zip(names, shape, strict=True)
        ]
        for names, shape in zip(axes, shapes, strict=False)
    ]


def _dimension(number: int, name: str, span: Span) -> object:
    if name.startswith("?"):  # Only tracing can tell how it follows from the other axes.
        return Dim.AUTO(min=span.low, max=span.high)
    steps = Dim(f"axis{number}", min=span.low // span.multiple, max=span.high // span.multiple)
    return steps if span.multiple == 1 else span.multiple * steps


def identity(traced: ExportedProgram) -> str:
    """Returns a digest that is equal for programs that compile to the same code, whatever their weights hold."""
    lines = [
        (node.format_node(), node.meta.get("custom"), _outline(node.meta["val"]) if node.op == "placeholder" else None)
        for node in traced.graph.nodes
    ]
    # The graph says nothing of our Triton kernels' code. Their arguments tell them apart, and the numbers by which it
    # refers to them depend on what the process traced before.
    sources = [path.read_text() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    text = repr((lines, sorted(map(str, traced.range_constraints.values())), sources))
    return hashlib.sha256(re.sub(r"(kernel|constant_args)_idx: \d+", "", text).encode()).hexdigest()


def _outline(tensor: Tensor) -> str:
    return f"{tensor.dtype}{tensor.shape}{tensor.stride()}"


def settings(options: Mapping[str, str], device: torch.device, *, reads_cache: bool) -> dict[str, object]:
    channels_last = not LAYOUT.is_set_in(options)
    result: dict[str, object] = {
        "layout_optimization": channels_last,
        "force_layout_optimization": channels_last,
        "force_pointwise_cat": reads_cache,
        "coordinate_descent_tuning": AUTOTUNE.is_set_in(options),
        "max_autotune": AUTOTUNE.value_in(options) == "max",
        # It would pad weights in every run, as it cannot tell them from inputs.
        "shape_padding": False,
        "joint_graph_constant_folding": False,  # The graph has been folded.
        # Every index is in range by construction, and a failed check would end the process.
        "assert_indirect_indexing": False,
        "size_asserts": False,
    }
    if device.type == "cpu":
        return result | {"cpp.dynamic_threads": True}
    # The host's code only launches kernels. So it is not worth optimizing, and must not depend on the host's CPU.
    return result | {
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
        "cpp.vec_isa_ok": False,
    }


def start_workers() -> None:
    """Starts the processes that compile kernels. That takes seconds, in which kernels would compile one at a time."""
    # They stay. A timer would end them after an idle minute, and a kernel that comes just then can wait for ever.
    with config.patch(quiesce_async_compile_pool=False):
        AsyncCompile.wakeup()


def compile_to(path: Path, traced: ExportedProgram, chosen: Mapping[str, object], *, on_gpu: bool) -> None:
    logging.getLogger("torch._inductor.ir").setLevel(logging.ERROR)  # It warns of each call of cuDNN's fused kernels.
    with patched(on_gpu=on_gpu), _tracing(is_ranged=bool(traced.range_constraints)):
        aoti_compile_and_package(
            traced, package_path=str(path), inductor_configs={**chosen, "aot_inductor.metadata": {}}
        )


def cause(error: Exception) -> str:
    """Returns the line of an error that says most. A C++ compiler's own comes after its whole command line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line[line.index("error: ") :] for line in lines if " error: " in line), lines[0])[:_LONGEST_CAUSE]


@contextlib.contextmanager
def _tracing(*, is_ranged: bool) -> Iterator[None]:
    with (
        # Without this, the program would assume that no size which it works out is ever 1.
        shapes.patch(backed_size_oblivious=is_ranged),  # type: ignore[attr-defined]
        _disable_aten_to_metadata_assertions(),
        traceback.preserve_node_meta(),
    ):
        yield
