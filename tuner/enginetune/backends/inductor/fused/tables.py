"""Looks up the rows of many embedding tables in one kernel, where their results are joined anyway."""

import itertools
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from enginetune.backends.inductor.operators.indexing import within
from enginetune.backends.inductor.scope import Scope
from enginetune.graph.ir.edit import attribute, constant, is_private, kind, made_by, operands
from enginetune.graph.ir.shapes import Shapes

_FEWEST_TABLES = 4


@dataclass(frozen=True)
class _Lookup:
    table: ir.Value
    indices: ir.Value
    rows: int
    form: tuple[object, ...]
    """It is equal for the lookups that one kernel can do: the width, the indices' shape, and the result's rank."""


class TablesStep:
    """A Concat of which runs of inputs are lookups in tables of one width."""

    def __init__(self, node: ir.Node, runs: list[ir.Value | list[_Lookup]]) -> None:
        self.node, self._runs, self.writes = node, runs, list(node.outputs)
        self.reads = [v for run in runs for v in ([each.indices for each in run] if isinstance(run, list) else [run])]

    @classmethod
    def match(cls, shapes: Shapes, node: ir.Node) -> "TablesStep | None":
        if kind(node) != "Concat":
            return None
        runs: list[ir.Value | list[_Lookup]] = []
        pairs = [(value, _lookup(shapes, value, attribute(node, "axis"))) for value in operands(node)]
        for _, group in itertools.groupby(pairs, lambda pair: pair[1] and pair[1].form):
            values, lookups = zip(*group, strict=True)
            runs += [list(lookups)] if lookups[0] and len(lookups) >= _FEWEST_TABLES else values
        return cls(node, runs) if any(isinstance(run, list) for run in runs) else None

    def run(self, scope: Scope) -> list[Tensor]:
        parts = [_looked_up(scope, run) if isinstance(run, list) else scope.tensor(run) for run in self._runs]
        return [torch.cat(parts, attribute(self.node, "axis"))]


def _lookup(shapes: Shapes, value: ir.Value, axis: int) -> _Lookup | None:
    """Matches table[indices] that is joined along its width, or stacked on a new axis before that."""
    stacking = made_by(value, "Unsqueeze")
    gather = made_by(operands(stacking)[0] if stacking else value, "Gather")
    if not gather or attribute(gather, "axis", 0) or not is_private(gather.outputs[0]) or not is_private(value):
        return None
    table, indices = operands(gather)
    size, shape = shapes.of(table) or (), shapes.of(indices)
    if table.const_value is None or len(size) != 2 or shape is None or not is_private(table):
        return None
    rank = len(shape) + 1 + bool(stacking)
    new = constant(stacking.inputs[1]) if stacking else None
    if axis % rank != len(shape) or (stacking and (new is None or [n % rank for n in new.ravel()] != [len(shape)])):
        return None
    return _Lookup(table, indices, size[0], (size[1], shape, bool(stacking)))


def _looked_up(scope: Scope, lookups: list[_Lookup]) -> Tensor:
    """The places are chosen by `where`, since joining them would take a kernel for each table."""
    numbers, start = torch.arange(len(lookups), device=scope.device), 0
    places = torch.full_like(numbers, -1)
    for number, lookup in enumerate(lookups):
        indices, valid = within(scope.tensor(lookup.indices), lookup.rows)
        places = torch.where((numbers == number) & valid[..., None], indices[..., None] + start, places)
        start += lookup.rows
    rows = scope.arranged([lookup.table for lookup in lookups], (0, 1))[places.clamp(min=0)]
    rows = torch.where(places[..., None] >= 0, rows, rows.new_zeros(()))
    return rows if lookups[0].form[-1] else rows.flatten(-2)
