"""Decides how to call a model: the sizes of its axes, where each input's values come from, and its batch."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from enginetune.api.errors import InvalidModelError, InvalidSpecError
from enginetune.api.signature import TensorSpec
from enginetune.api.spec import DimRange, Goal, TuningJobSpec
from enginetune.api.validation import suggestion
from enginetune.model import axes, limits
from enginetune.model.batching import Batchable, NotBatchable, probe_batch
from enginetune.model.examples import first_example, unrepeatable_outputs
from enginetune.model.feed import Feed
from enginetune.model.flow import Flow
from enginetune.model.meaning import Kind, meanings
from enginetune.model.prepared import Arrays, Example, Purpose, ShapePoint
from enginetune.model.reference import Reference, RunError
from enginetune.model.samples import SampleMatcher
from enginetune.model.tidy import rename_axes


@dataclass(frozen=True)
class Plan:
    feed: Feed
    dims: dict[str, DimRange]
    """Every axis but a trusted batch."""
    first: Example
    unrepeatable: list[str]
    batching: Batchable | None = None
    notes: list[str] = field(default_factory=list)

    def sizes(self, point: ShapePoint) -> dict[str, int]:
        return _sizes(self.dims, point, self.feed.batch)


def _sizes(dims: dict[str, DimRange], point: ShapePoint, batch: str | None, rows: int = 1) -> dict[str, int]:
    return ({batch: rows} if batch else {}) | {name: getattr(dim, point) for name, dim in dims.items()}


class Planner:
    """Gives the axes in `model` the names that the plan uses."""

    def __init__(
        self, spec: TuningJobSpec, model: onnx.ModelProto, reference: Reference, found: Arrays | list[Arrays] | None
    ) -> None:
        self._spec, self._model, self._reference, self._found = spec, model, reference, found
        self._shape_unranked_inputs()
        inputs = self._inputs()
        self._given = self._given_dims(inputs)
        aliases = axes.batch_aliases(inputs, self._given)
        self._batch = next(iter(aliases), None)
        rename_axes(model, {alias: aliases[0] for alias in aliases})
        self.flow = Flow(model)

    def plan(self) -> Plan:
        batch = self._batch
        plan = self._without_probe(batch)
        if not batch or batch in plan.dims:
            return plan
        verdict = self._probe(plan, batch)
        if isinstance(verdict, Batchable):
            return replace(plan, batching=verdict)
        if verdict.mixes_rows and not axes.is_named_batch(batch):
            try:
                return self._without_probe(None)
            except InvalidSpecError as error:
                raise InvalidSpecError(f"The axis {batch} is no batch: {verdict.reason}. {error}") from None
        return self._pinned(plan.feed, plan.dims, batch, verdict.reason) or plan

    def _inputs(self) -> list[TensorSpec]:
        if not self._model.graph.input or not self._model.graph.output:
            raise InvalidModelError(
                "The model has no inputs or no outputs, so there is nothing to tune. Export it again."
            )
        return [axes.tensor_spec(value) for value in self._model.graph.input]

    def _shape_unranked_inputs(self) -> None:
        arrays = self._found[0] if isinstance(self._found, list) else self._found or {}
        for value in self._model.graph.input:
            tensor = value.type.tensor_type
            if not value.type.HasField("tensor_type") or tensor.HasField("shape"):
                continue
            array = arrays.get(value.name, arrays.get("arr_0"))
            if value.name in self._spec.inputs.values:
                array = np.asarray(self._spec.inputs.values[value.name])
            if array is None:
                raise InvalidSpecError(f"The input {value.name} declares no shape. Give it in spec.inputs.samples.")
            tensor.shape.SetInParent()
            for index in range(array.ndim):
                tensor.shape.dim.add(dim_param=f"{value.name}_dim{index}")

    def _given_dims(self, inputs: list[TensorSpec]) -> dict[str, DimRange]:
        """Those of the job, and those that the length of a list of fixed values settles."""
        by_name, dims = {spec.name: spec for spec in inputs}, dict(self._spec.inputs.dims)
        axes.check_dim_names(inputs, dims)
        for name, value in self._spec.inputs.values.items():
            if name not in by_name:
                raise InvalidSpecError(
                    f"spec.inputs.values.{name}: the model has no such input; {suggestion(name, by_name)}"
                )
            last = by_name[name].shape[-1] if by_name[name].shape else None
            if isinstance(value, list) and value and isinstance(last, str) and not axes.is_named_batch(last):
                dims.setdefault(last, DimRange.model_validate(len(value)))
        return dims

    def _without_probe(self, batch: str | None) -> Plan:
        inputs, values = self._inputs(), self._spec.inputs.values
        # A batch that the job gives a range is tuned like any other axis, but samples still count rows.
        row_axis = batch or next((name for name in self._given if "batch" in name.lower()), None)
        samples = [] if self._found is None else SampleMatcher(inputs, row_axis, self._given, values).rows(self._found)
        dims = axes.resolve_dims(inputs, batch, self._given, samples)
        axes.check_tensor_sizes(inputs, _sizes(dims, ShapePoint.MAX, batch))
        feed = Feed(inputs, row_axis, meanings(inputs, row_axis, self.flow), values, samples, self._spec.search.seed)
        if any(spec.shape.count(row_axis) > 1 for spec in inputs if row_axis):
            raise InvalidModelError(
                f"An input of the model has the batch axis {row_axis} twice. Give each its own name."
            )
        _ask_for_unknown_values(feed)
        try:
            return self._started(replace(feed, shares=batch is not None), dims)
        except (InvalidSpecError, RunError):
            # Exporters often mark the batch as dynamic while a Reshape keeps the size that they traced.
            if batch and (plan := self._pinned(feed, dims, batch, "a batch of 1 does not run")):
                return plan
            raise

    def _started(self, feed: Feed, dims: dict[str, DimRange]) -> Plan:
        feed, first = first_example(self._reference, feed, _sizes(dims, ShapePoint.OPT, feed.batch))
        random = self.flow.reach(self.flow.random_values())
        return Plan(feed, dims, first, unrepeatable_outputs(self._reference, first, random))

    def _probe(self, plan: Plan, batch: str) -> Batchable | NotBatchable:
        if plan.unrepeatable:
            return NotBatchable(f"the output {plan.unrepeatable[0]} is random, so rows cannot be compared")
        if node := self.shaping_node([spec.name for spec in plan.feed.inputs if batch in spec.shape]):
            return NotBatchable(f"the values in a batch decide the shape of an output, at the node {node.name}")
        sizes = plan.sizes(ShapePoint.OPT)
        row_bytes = max(array.nbytes for array in (*plan.first.inputs.values(), *plan.first.outputs.values()))
        wanted = [size for size in self._wanted_batches() if size * row_bytes <= limits.MAX_TENSOR_BYTES // 8]
        halves = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in self._model.graph.initializer)
        return probe_batch(self._reference, plan.feed, sizes, wanted, 5e-3 if halves else 5e-4)

    def shaping_node(self, names: list[str]) -> onnx.NodeProto | None:
        """Where the values of these tensors decide a shape, unless the shapes of all outputs are known anyway."""
        known = set(axes.axis_names(self._inputs()))
        shapes = (self.flow.shapes.get(value.name, ["?"]) for value in self._model.graph.output)
        settled = all(isinstance(axis, int) or axis in known for shape in shapes for axis in shape)
        return None if settled else self.flow.shaping_node(names)

    def _wanted_batches(self) -> list[int]:
        return self._spec.search.batch_sizes or ([1, 8, 32] if self._spec.objective.goal is Goal.THROUGHPUT else [1])

    def _pinned(self, feed: Feed, dims: dict[str, DimRange], batch: str, reason: str) -> Plan | None:
        """The plan for the first batch size that runs, those that the job names first."""
        feed = replace(feed, shares=False)
        for rows in dict.fromkeys([*(self._spec.search.batch_sizes or []), 1, 2, 3, 4, 8, 10, 16, 32, 64]):
            largest = _sizes(dims, ShapePoint.MAX, batch, rows)
            if (
                any(math.prod(axes.shape_at(spec, largest)) > limits.MAX_TENSOR_BYTES // 64 for spec in feed.inputs)
                and rows > 1
            ):
                continue
            try:
                self._reference.run(feed.call(Purpose.SEARCH, 0, _sizes(dims, ShapePoint.OPT, batch, rows)))
            except RunError:
                continue
            plan = self._started(feed, {batch: DimRange.model_validate(rows)} | dims)
            return replace(plan, notes=[f"Tuned at batch {rows} only: {reason}."])
        return None


def _ask_for_unknown_values(feed: Feed) -> None:
    supplied = {*feed.values, *(feed.samples[0] if feed.samples else ())}
    questions = [
        f"No safe value can be derived for the input {axes.describe(spec)}: {feed.meanings[spec.name].reason}. "
        f"Set spec.inputs.values.{spec.name}, or give it in spec.inputs.samples."
        for spec in feed.inputs
        if spec.name not in supplied and feed.meanings[spec.name].kind is Kind.UNKNOWN
    ]
    if questions:
        raise InvalidSpecError("\n".join(questions))
