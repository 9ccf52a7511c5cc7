"""Checks an export against PyTorch, at sizes all over the range of each axis.

An export holds only the path that the traced call took, and a model may take another at other sizes.
"""

import math
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from enginetune.api.errors import InvalidModelError
from enginetune.api.messages import spec_field
from enginetune.api.spec import DimRange
from enginetune.model import limits
from enginetune.model.loading.longest import last_true, longest_size
from enginetune.model.prepared import Array

Shapes = Sequence[tuple[int, ...]]
Sizes = Mapping[str, int]

BATCH = "batch_size"
EXPORT_YOURSELF = "Export it to ONNX yourself, and name that file"

_MOST_ERROR = 1e-3
# Costs are counted in arithmetic operations and not in seconds, so that every machine checks the same sizes.
_MOST_CALL_COST = 3e10
_MOST_SPARE_COST = 1e11
_COST_OF_A_VALUE = 1000
_CHEAP = 2e9
_FEW_SIZES = 80
_DRAWS = 12
_USUAL_CEILING = 4096
_MOST_ROWS = 9
_FARTHEST_BRANCH = 8192


@dataclass(frozen=True)
class Exportable:
    """A PyTorch model, with what exporting and checking it take."""

    model: Any
    run: Callable[..., object]
    example: Sequence[Tensor]
    """The inputs that are traced."""
    draw: Callable[[Shapes], Sequence[Tensor]]
    """Makes random inputs of these shapes."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The further arguments for torch.onnx.export."""
    notes: Sequence[str] = ()
    always_checked: Sizes = field(default_factory=dict)
    """The size up to which an axis without a range is checked, whatever that costs."""
    architecture: str = ""
    """The name of a checkpoint's class."""
    owner: Any = None
    """The module whose names for the weights its checkpoints and adapters use."""
    fixable: Collection[str] = ()
    """The axes of an image, which the model can also be exported without."""


class OneSizeError(Exception):
    """The export is wrong at some size of a fixable axis, and the job asks for no range of any."""


class _Verdict(Enum):
    AGREES = auto()
    DIFFERS = auto()
    EXPORT_FAILS = auto()
    PYTORCH_FAILS = auto()
    BOTH_FAIL = auto()


class ExportCheck:
    """Compares the file that `program` was saved to with the model that it was exported from."""

    def __init__(self, exportable: Exportable, program: Any, path: Path, dims: Mapping[str, DimRange]) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch runs in between.
        self._session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._exportable, self._dims = exportable, dims
        has_range = any(not dim.is_fixed for axis, dim in dims.items() if axis in exportable.fixable)
        self._fixable = () if has_range else exportable.fixable
        self._shapes = [list(value.shape) for value in program.model.graph.inputs]
        self._traced = {
            str(axis): size
            for shape, tensor in zip(self._shapes, exportable.example, strict=True)
            for axis, size in zip(shape, tensor.shape, strict=True)
            if str(axis).isidentifier()
        }
        self._bounds = _traced_bounds(program.exported_program, self._shapes)
        self._verdicts: dict[tuple[int, ...], _Verdict] = {}
        self._wrong_output = "outputs"
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            tensors = [*exportable.example, *pytree.tree_leaves(exportable.run(*exportable.example))]
        values = sum(tensor.numel() for tensor in tensors if isinstance(tensor, Tensor))
        self._traced_cost = max(counter.get_total_flops(), _COST_OF_A_VALUE * values, 1)

    def run(self, shown: str) -> dict[str, int]:
        """Raises InvalidModelError if the export is wrong at a size that an engine would take.

        Returns the largest size of each axis beyond which the export may answer although it holds no path for that.
        """
        if self._verdict({}) is not _Verdict.AGREES:
            raise self._wrong_at(self._traced, shown)
        checked = {axis: self._check_axis(axis, shown) for axis in self._traced}
        for sizes in self._combinations(checked):
            if self._is_wrong(sizes):
                raise OneSizeError if self._fixable else self._wrong_at(self._traced | sizes, shown)
        return {
            axis: high
            for axis, (_, high) in self._bounds.items()
            if high and axis not in self._dims
            if high > _FARTHEST_BRANCH or self._verdict({axis: high + 1}) is _Verdict.PYTORCH_FAILS
        }

    def _check_axis(self, axis: str, shown: str) -> list[int]:
        """Checks one axis with the others as they were traced, and returns the sizes that agreed."""
        traced, given = self._traced[axis], self._dims.get(axis)

        def agrees(size: int) -> bool:
            return self._verdict({axis: size}) is _Verdict.AGREES

        def is_right(size: int) -> bool:
            # An archive refuses sizes that it was not exported for. Its export does not, and has no path for them.
            is_beyond = given and size == given.max and self._verdict({axis: size}) is _Verdict.PYTORCH_FAILS
            return not (is_beyond or self._is_wrong({axis: size}))

        if given:
            low, high, needed = max(given.min, 1), given.max, {given.opt}
        else:
            low, high = 1, longest_size(agrees, traced, ceiling := self._ceiling(axis))
            needed = {min(high + 1, ceiling)}
        # The tracer knows where the model's code compared a size with a number, however far out that is.
        first, last = self._bounds.get(axis, (0, None))
        edges = {first - 1, first, *((last, last + 1) if last else ())}
        needed |= {size for size in edges if low <= size <= (high if given else _FARTHEST_BRANCH)}
        sizes = sorted({low, high} | needed | self._spread(axis, low, high))
        # Outwards from the traced size, so that all that lies between the first two faults has been seen.
        above = next((size for size in sizes if size > traced and not is_right(size)), None)
        faults_below = (size for size in reversed(sizes) if size < traced and not is_right(size))
        below = None if above and axis in self._fixable else next(faults_below, None)
        if not (wrong := above or below):
            return [size for size in sizes if size <= high and agrees(size)]
        if axis in self._fixable:
            raise OneSizeError
        is_refused = self._verdict({axis: wrong}) is _Verdict.PYTORCH_FAILS
        holds = agrees if is_refused else is_right
        least = last_true(holds, traced, below) if below else min(low, traced)
        most = last_true(holds, traced, above) if above else max(high, traced)
        fault = "has no answer of PyTorch's to match" if is_refused else f"does not give PyTorch's {self._wrong_output}"
        example = {"min": least, "opt": min(max(given.opt if given else traced, least), most), "max": most}
        raise InvalidModelError(
            f"The export of {shown} {fault} at {axis}={wrong}, as it holds only the path that the model takes at "
            f"{axis}={traced}. It is right from {least} to {most}. To serve those sizes, set "
            + spec_field("inputs.dims", axis, example=example)
            + ". For others, export it to ONNX yourself, and name that file."
        )

    def _ceiling(self, axis: str) -> int:
        """Returns how far an axis without a range is checked, unless the model has a lower limit."""
        traced = self._traced[axis]
        affordable = int(traced * _MOST_CALL_COST / self._cost(self._completed({axis: traced}, rows=1)))
        wanted = _MOST_ROWS if axis == BATCH else max(_USUAL_CEILING, 32 * traced if traced > _USUAL_CEILING else 0)
        return max(min(affordable, wanted), self._exportable.always_checked.get(axis, 0), traced + 1)

    def _spread(self, axis: str, low: int, high: int) -> set[int]:
        """Picks as many sizes as are cheap: odd and even, next to multiples, and drawn from all over the range."""
        draw, given = random.Random(0), self._dims.get(axis)
        # A model may run only at multiples of some step, which the sizes that are known to be valid share.
        step = math.gcd(self._traced[axis], *((given.min, given.opt, given.max) if given else ()))
        drawn = [round(low * (high / low) ** draw.random()) for _ in range(_DRAWS)]
        drawn += [draw.randint(low, high) for _ in range(_DRAWS // 3)]
        multiples = [size // step * step for size in drawn[::2]] + [2**power for power in range(high.bit_length())]
        others = {*drawn, high - 1, *(size + offset for size in multiples for offset in (-1, 0, 1))}
        others |= set(range(low, high)) if high - low <= _FEW_SIZES else set()
        middle = draw.randint((low + high) // 2, high)
        chosen = {max((middle - 1) | 1, low)}
        left = _MOST_SPARE_COST / (8 if axis == BATCH else len(self._traced.keys() - {BATCH}))
        for size in sorted(size for size in others if low <= size <= high):
            if (left := left - self._cost(self._completed({axis: size}))) > 0:
                chosen.add(size)
        return chosen

    def _combinations(self, checked: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
        """Returns sizes in which all axes change together: the job's usual and largest ones, and some cheap draws."""
        draw, given = random.Random(0), {axis: dim for axis, dim in self._dims.items() if axis in checked}
        corners = [{axis: max(getattr(dim, end), 1) for axis, dim in given.items()} for end in ("min", "opt", "max")]
        drawn = [{axis: draw.choice(sizes) for axis, sizes in checked.items() if sizes} for _ in range(_DRAWS)]
        return corners + [
            sizes for sizes in drawn if self._cost(self._completed(sizes)) < _MOST_SPARE_COST / 4 / _DRAWS
        ]

    def _completed(self, sizes: Sizes, rows: int | None = None) -> dict[str, int]:
        """Adds the traced size of each other axis. A call that is not cheap has one row."""
        whole = {**self._traced, **sizes}
        is_cut = BATCH in whole and BATCH not in sizes and sizes and (rows or self._cost(whole) > _CHEAP)
        return whole | {BATCH: 1} if is_cut else whole

    def _cost(self, sizes: Sizes) -> float:
        traced = sum(tensor.numel() for tensor in self._exportable.example)
        return self._traced_cost * sum(map(math.prod, self._shapes_at(sizes))) / max(traced, 1)

    def _shapes_at(self, sizes: Sizes) -> Shapes:
        def size_of(axis: int | ir.SymbolicDim, traced: int) -> int:
            size = axis if isinstance(axis, int) else axis.evaluate(sizes)
            return size if isinstance(size, int) else traced

        pairs = zip(self._shapes, self._exportable.example, strict=True)
        return [tuple(map(size_of, shape, tensor.shape)) for shape, tensor in pairs]

    def _is_wrong(self, sizes: Sizes) -> bool:
        """True if the export answers wrongly. Within the job's ranges, it is also wrong not to answer."""
        verdict = self._verdict(sizes)
        return verdict is _Verdict.DIFFERS or (verdict is _Verdict.EXPORT_FAILS and sizes.keys() <= self._dims.keys())

    def _verdict(self, sizes: Sizes) -> _Verdict:
        whole = self._completed(sizes)
        if (key := tuple(whole.values())) not in self._verdicts:
            verdict = self._compare(self._shapes_at(whole), seed=0)
            # Rounding can tip a near tie, as between two boxes or experts. Another path differs for any values.
            is_doubted = verdict is _Verdict.DIFFERS
            self._verdicts[key] = self._compare(self._shapes_at(whole), seed=1) if is_doubted else verdict
        return self._verdicts[key]

    def _compare(self, shapes: Shapes, seed: int) -> _Verdict:
        if 4 * max(map(math.prod, shapes)) > limits.MAX_TENSOR_BYTES:  # A later step refuses such a range.
            return _Verdict.BOTH_FAIL
        torch.manual_seed(hash((seed, *shapes)) % 2**32)
        call = self._exportable.draw(shapes)
        feed = {port.name: tensor.numpy() for port, tensor in zip(self._session.get_inputs(), call, strict=True)}
        with torch.no_grad():
            expected = _attempt(lambda: pytree.tree_leaves(self._exportable.run(*call)))
        # An input that is too small for the model can crash ONNX Runtime, as it does in Col2Im.
        is_small = math.prod(shapes[0]) < self._exportable.example[0].numel() and self._exportable.fixable
        got = None if expected is None and is_small else _attempt(lambda: self._session.run(None, feed))
        if got is None:
            return _Verdict.BOTH_FAIL if expected is None else _Verdict.EXPORT_FAILS
        if expected is None:
            return _Verdict.PYTORCH_FAILS
        for port, ours, theirs in zip(self._session.get_outputs(), got, expected, strict=True):
            if not _agree(ours, theirs.numpy()):
                self._wrong_output = port.name
                return _Verdict.DIFFERS
        return _Verdict.AGREES

    def _wrong_at(self, sizes: Sizes, shown: str) -> InvalidModelError:
        return InvalidModelError(
            f"The export of {shown} does not give PyTorch's {self._wrong_output}, for inputs of the shapes "
            f"{[list(shape) for shape in self._shapes_at(sizes)]}. {EXPORT_YOURSELF}."
        )


def _traced_bounds(program: Any, shapes: Sequence[Sequence[object]]) -> dict[str, tuple[int, int | None]]:
    """Returns the range of each axis in which the traced path is known to be the model's, with None for no end."""
    nodes = program.graph.find_nodes(op="placeholder")
    values = [node.meta["val"] for node in nodes if node.name in program.graph_signature.user_inputs]
    bounds: dict[str, tuple[int, int | None]] = {}
    for shape, tensor in zip(shapes, (value for value in values if isinstance(value, Tensor)), strict=True):
        for axis, size in zip(shape, tensor.shape, strict=True):
            if isinstance(size, torch.SymInt) and (known := program.range_constraints.get(size.node.expr)):
                bounds[str(axis)] = int(known.lower), int(known.upper) if known.upper < 2**31 else None
    return {axis: bound for axis, bound in bounds.items() if axis.isidentifier()}


def _attempt(run: Callable[[], list[Any]]) -> list[Any] | None:
    try:
        return run()
    except Exception:  # A model refuses a size with an error of any type.
        return None


def _agree(ours: Array, theirs: Array) -> bool:
    if ours.shape != theirs.shape or ours.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    some = np.abs(theirs.ravel()[:: theirs.size // 2**16 | 1].astype(float))
    typical = float(np.median(some[np.isfinite(some)])) if np.isfinite(some).any() else 0
    tolerance = _MOST_ERROR * (10 if ours.dtype == np.float16 else 1)
    return bool(np.allclose(ours, theirs, tolerance, tolerance * max(typical, 0.01), equal_nan=True))
