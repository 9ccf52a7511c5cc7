"""Decides how to call a model: the sizes of its axes, where each input's values come from, and its batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx

from enginetune.api.errors import BadInputError, InvalidModelError, InvalidSamplesError, InvalidSpecError
from enginetune.api.messages import joined, spec_field
from enginetune.api.spec import DimRange, Goal, TuningJobSpec
from enginetune.model.inputs import axes
from enginetune.model.inputs.declared import (
    InputAxis,
    axes_named,
    declared_inputs,
    given_dims,
    name_of,
    named_apart,
    seen_apart,
    set_apart,
    shape_unranked_inputs,
    subsets,
    untie,
)
from enginetune.model.inputs.feed import Feed
from enginetune.model.inputs.flow import Flow
from enginetune.model.inputs.meaning import Kind, meanings
from enginetune.model.inputs.samples import SampleMatcher
from enginetune.model.loading.tidy import rename_axes
from enginetune.model.outputs import check_output_sizes
from enginetune.model.prepared import Arrays, Example, Purpose, ShapePoint
from enginetune.model.reference.batching import Batchable, NotBatchable, needs_a_full_row, probe_batch
from enginetune.model.reference.examples import first_example, probe_sizes, unrepeatable_outputs
from enginetune.model.reference.session import Reference, RunError

_MOST_TRIAL_BYTES = 256 * 2**20
_MOST_UNCUT_ROWS = 16
_TRACED_BATCHES = (1, 2, 3, 4, 8, 10, 16, 32, 64)
# These describe another input, even in a model that happens to run when they do not fit it.
_DESCRIBING = (Kind.MASK, Kind.PADDING_MASK, Kind.POSITIONS)


@dataclass(frozen=True)
class CallSetup:
    """A way to call a model that has been seen to work: the sizes of its axes, its inputs and its batch."""

    feed: Feed
    dims: dict[str, DimRange]
    """The range of every axis but a trusted batch."""
    first: Example
    unrepeatable: list[str]
    small: dict[str, int]
    """The sizes for probes: the usual ones, or smaller ones where a run at those is slow."""
    batching: Batchable | None = None
    why_pinned: str | None = None
    """The reason why a dynamic batch axis is among the dims, if it is."""

    untied: tuple[str, ...] = ()
    """The axes that shared a name, and were found free to differ."""
    own_rows: Mapping[str, str] = field(default_factory=dict)
    """The inputs that are batched with the others but may have other numbers of rows, with their own axis's name."""

    def sizes(self, point: ShapePoint) -> dict[str, int]:
        return axes.sizes_at(self.dims, point, self.feed.batch)

    def serves(self, sample: Arrays) -> bool:
        """True if a sample's own sizes are within the ranges."""
        sizes = self.feed.sizes_of(sample, self.sizes(ShapePoint.OPT))
        return all(dim.min <= sizes[name] <= dim.max for name, dim in self.dims.items())


class CallSetupFinder:
    """Finds a CallSetup by running the model. It renames the axes in `model` to match that setup."""

    def __init__(
        self, spec: TuningJobSpec, model: onnx.ModelProto, reference: Reference, found: Arrays | list[Arrays] | None
    ) -> None:
        self._spec, self._model, self._reference, self._found = spec, model, reference, found
        shape_unranked_inputs(model, found, spec.inputs.values)
        for group in named_apart(declared_inputs(model), spec.inputs.dims):
            untie(model, group)
        declared = declared_inputs(model)
        self.given = given_dims(declared, spec.inputs)
        """The ranges that the job has set. Only these are limits."""
        in_traffic = {name for call in spec.inputs.traffic or () for name in call.dims if not axes.is_named_batch(name)}
        aliases = axes.batch_aliases(declared, in_traffic | set(self.given))
        self._batch = next(iter(aliases), None)
        self._own_rows = {spec.name: name for spec in declared for name in aliases[1:] if name in spec.shape}
        rename_axes(model, dict.fromkeys(aliases, self._batch or ""))
        self._read_model()
        halves = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
        self._tolerance = 5e-3 if halves else 5e-4

    def find(self) -> CallSetup:
        try:
            return self._untied(self._batched())
        except InvalidSamplesError as refusal:
            if self._found is None or not (apart := seen_apart(self._inputs, self._found, self._batch)):
                raise
            # The samples differ where the names say that they cannot. If they run, the names are wrong.
            for group in apart:
                self._untie(group)
            try:
                return self._untied(replace(self._batched(), untied=tuple(map(name_of, apart))))
            except BadInputError:
                raise refusal from None

    def _read_model(self) -> None:
        self._inputs, self.flow = declared_inputs(self._model), Flow(self._model)

    def _untie(self, group: list[InputAxis]) -> None:
        """Makes these axes a new one, which keeps the range that the job gave the old one."""
        shared = next(spec.shape[group[0][1]] for spec in self._inputs if spec.name == group[0][0])
        self.given |= {name_of(group): self.given[str(shared)]} if shared in self.given else {}
        untie(self._model, group)
        self._read_model()

    def _untied(self, setup: CallSetup) -> CallSetup:
        for name in setup.dims:
            if name != setup.feed.batch and (group := free_axes(self._reference, setup.feed, setup.dims, name)):
                self._untie(group)
                feed, own = replace(setup.feed, inputs=self._inputs), name_of(group)
                dims, small = setup.dims | {own: setup.dims[name]}, setup.small | {own: setup.small[name]}
                return self._untied(replace(setup, feed=feed, dims=dims, small=small, untied=(*setup.untied, own)))
        return setup

    def _batched(self) -> CallSetup:
        batch = self._batch
        found = meanings(self._inputs, batch, self.flow).items()
        if pointers := [name for name, each in found if each.kind is Kind.INDICES and batch in each.bounds]:
            return self._without_batch(f"The axis {batch} is no batch: the values of {pointers[0]} point at its rows.")
        feed, dims = self._feed(batch)
        if batch and feed.first_is_full:
            return self._never_cut(feed, dims, batch, "a padded row needs the longest row of its batch beside it")
        try:
            setup = self._started(feed, dims)
        except BadInputError as error:
            if not batch:
                raise
            # Exporters often mark the batch as dynamic while a Reshape keeps the size that they traced.
            if self._counts_samples(batch):
                return self._pinned(feed, dims, batch, "a batch of 1 does not run", error)
            return self._without_batch(str(error))
        if not batch:
            return setup
        verdict = self._probe(setup, batch)
        if isinstance(verdict, Batchable):
            is_apart = self._own_rows and self._free_rows(setup, batch)
            return replace(setup, batching=verdict, own_rows=self._own_rows if is_apart else {})
        if not verdict.only_one_runs and self._counts_samples(batch) and self._free_rows(setup, batch):
            return self._with_own_batches(setup, batch)
        if verdict.only_one_runs or self._counts_samples(batch):
            return self._pinned(setup.feed, dims, batch, verdict.reason, InvalidModelError(verdict.reason))
        return self._without_batch(f"The axis {batch} is not known to be a batch: {verdict.reason}.")

    def _free_rows(self, setup: CallSetup, batch: str) -> list[InputAxis] | None:
        """Finds inputs that may have more or fewer rows than the others, as texts that are matched with images may."""
        small = {name: DimRange.model_validate(size or 1) for name, size in setup.small.items()}
        return free_axes(self._reference, setup.feed, small | {batch: DimRange(min=1, opt=2, max=3)}, batch)

    def _with_own_batches(self, setup: CallSetup, batch: str) -> CallSetup:
        """Gives each group of inputs an axis of rows with a range, under the name that the model has for it."""
        names = []
        while group := self._free_rows(setup, batch):
            self._untie(group)
            own, declared = name_of(group), self._own_rows.get(group[0][0])
            if declared and declared not in axes.axis_names(self._inputs):
                rename_axes(self._model, {own: (own := declared)})
                self._read_model()
            names.append(own)
            setup = replace(setup, feed=replace(setup.feed, inputs=self._inputs), small=setup.small | {own: 1})
        dims = setup.dims | dict.fromkeys(names, self._uncut_rows)
        why = f"{' and '.join([batch, *names])} may differ"
        return self._never_cut(setup.feed, dims, batch, why)

    @property
    def _uncut_rows(self) -> DimRange:
        asked = self._spec.asked_batch_sizes or [1]
        return DimRange(min=1, opt=asked[0], max=max(_MOST_UNCUT_ROWS, *asked))

    def _never_cut(self, feed: Feed, dims: dict[str, DimRange], batch: str, why: str) -> CallSetup:
        """Makes the batch an axis with a range, so that an engine runs each call as it is given."""
        return replace(self._started(replace(feed, shares=False), {batch: self._uncut_rows} | dims), why_pinned=why)

    def shaping_node(self, names: list[str]) -> onnx.NodeProto | None:
        """Finds a node at which these tensors' values decide a shape, unless all outputs' shapes are known anyway."""
        known = set(axes.axis_names(self._inputs))
        shapes = (self.flow.shapes.get(value.name, ["?"]) for value in self._model.graph.output)
        settled = all(isinstance(axis, int) or axis in known for shape in shapes for axis in shape)
        return None if settled else self.flow.shaping_node(names)

    def _counts_samples(self, batch: str) -> bool:
        """True if the axis is a batch although no probe shows it: by its name, before images, or by the samples."""
        users = [spec for spec in self._inputs if batch in spec.shape]
        if isinstance(self._found, dict):
            arrays = [(spec, self._found.get(spec.name, self._found.get("arr_0"))) for spec in users]
            if any(array is not None and array.ndim == len(spec.shape) > 1 for spec, array in arrays):
                return True
        return axes.is_named_batch(batch) or any(len(spec.shape) >= 4 for spec in users)

    def _without_batch(self, finding: str) -> CallSetup:
        try:
            feed, dims = self._feed(None)
        except InvalidSpecError as error:
            raise InvalidSpecError(f"{finding}\n" + str(error)) from None
        return self._started(feed, dims)

    def _feed(self, batch: str | None) -> tuple[Feed, dict[str, DimRange]]:
        inputs, values = self._inputs, self._spec.inputs.values
        # A batch that the job gives a range is tuned like any other axis, but samples still count its rows.
        row_axis = batch or next((name for name in self.given if axes.has_batch_in_name(name, inputs)), None)
        if not row_axis and any(each.kind is Kind.LENGTHS for each in meanings(inputs, None, self.flow).values()):
            row_axis = next((n for n in self.given if axes.is_named_batch(n) and inputs[0].shape[:1] == [n]), None)
        samples = [] if self._found is None else SampleMatcher(inputs, row_axis, self.given, values).rows(self._found)
        dims = axes.resolve_dims(inputs, batch, self.given, samples, self._spec.inputs.traffic or ())
        axes.check_tensor_sizes(inputs, axes.sizes_at(dims, ShapePoint.MAX, batch))
        check_output_sizes(self._model, self.flow, axes.sizes_at(dims, ShapePoint.MAX, batch))
        found = meanings(inputs, row_axis, self.flow)
        feed = Feed(inputs, row_axis, found, values, samples, self._spec.search.seed, shares=batch is not None)
        _ask_for_unknown_values(feed)
        for name in (name for name in dims if name not in self.given and axes.terms_of(name, list(dims))):
            if (total := true_sum(self._reference, feed, dims, name)) != name:
                rename_axes(self._model, {name: total})
                self._read_model()
                return self._feed(batch)
        if row_axis:
            one_row = axes.sizes_at(dims, ShapePoint.OPT, None) | {row_axis: 1}
            may_trim = self.shaping_node(list(feed.padding)) is not None
            is_needed = needs_a_full_row(self._reference, feed, one_row, self._tolerance, may_trim=may_trim)
            feed = replace(feed, first_is_full=is_needed)
        return feed, self._down_to_one_token(feed, dims)

    def _down_to_one_token(self, feed: Feed, dims: dict[str, DimRange]) -> dict[str, DimRange]:
        """Widens the axes of tokens down to 1, since the shortest sample is no reason to refuse a shorter text."""
        tokens = {
            spec.shape[-1] for spec in feed.inputs if spec.shape and feed.meanings[spec.name].kind is Kind.INDICES
        }
        varying = {name for name, dim in dims.items() if name in tokens - set(self.given) and 1 < dim.min < dim.max}
        wider = {name: dim.replace(min=1) if name in varying else dim for name, dim in dims.items()}
        return (
            wider if varying and runs(self._reference, feed, axes.sizes_at(wider, ShapePoint.MIN, feed.batch)) else dims
        )

    def _started(self, feed: Feed, dims: dict[str, DimRange]) -> CallSetup:
        feed, first = first_example(self._reference, feed, axes.sizes_at(dims, ShapePoint.OPT, feed.batch))
        random = self.flow.reach(self.flow.random_values())
        small = probe_sizes(self._reference, feed, dims, first)
        is_usual = small == axes.sizes_at(dims, ShapePoint.OPT, feed.batch)
        call = first.inputs if is_usual else feed.call(Purpose.SEARCH, 0, small)
        return CallSetup(feed, dims, first, unrepeatable_outputs(self._reference, call, random), small)

    def _probe(self, setup: CallSetup, batch: str) -> Batchable | NotBatchable:
        if setup.unrepeatable:
            return NotBatchable(f"{setup.unrepeatable[0]} differs from run to run, so its rows cannot be compared")
        if node := self.shaping_node([spec.name for spec in self._inputs if batch in spec.shape]):
            return NotBatchable(f"the values in a batch decide the shape of an output, at the node {node.name}")
        asked = self._spec.asked_batch_sizes or ([8, 32] if self._spec.objective.goal is Goal.THROUGHPUT else [])
        wanted = [size for size in asked if size * _largest_tensor(setup.first) <= _MOST_TRIAL_BYTES]
        return probe_batch(self._reference, setup.feed, setup.small, wanted, self._tolerance)

    def _pinned(
        self, feed: Feed, dims: dict[str, DimRange], batch: str, reason: str, otherwise: Exception
    ) -> CallSetup:
        """Returns the setup for the first batch size that runs, trying those that the job names first."""
        feed, asked = replace(feed, shares=False), self._spec.asked_batch_sizes
        row = axes.largest_input_bytes(self._inputs, axes.sizes_at(dims, ShapePoint.MAX, batch))
        for rows in dict.fromkeys([*asked, *_TRACED_BATCHES]):
            if rows > 1 and rows * row > _MOST_TRIAL_BYTES:
                continue
            pinned = {batch: DimRange.model_validate(rows)} | dims
            if runs(self._reference, feed, axes.sizes_at(pinned, ShapePoint.OPT, batch)):
                return replace(self._started(feed, pinned), why_pinned=reason)
        raise otherwise


def _largest_tensor(example: Example) -> int:
    return max(array.nbytes for array in (*example.inputs.values(), *example.outputs.values()))


def _ask_for_unknown_values(feed: Feed) -> None:
    supplied = {*feed.values, *(feed.samples[0] if feed.samples else ())}
    questions = [
        f"No safe value can be derived for the input {axes.describe(spec)}: {feed.meanings[spec.name].reason}. "
        "Set " + spec_field("inputs.values", spec.name) + ", or give it in " + spec_field("inputs.samples") + "."
        for spec in feed.inputs
        if spec.name not in supplied and feed.meanings[spec.name].kind is Kind.UNKNOWN
    ]
    if questions:
        raise InvalidSpecError(joined("\n", questions))


def runs(reference: Reference, feed: Feed, sizes: Mapping[str, int]) -> bool:
    try:
        reference.run_again(feed.call(Purpose.SEARCH, 0, sizes))
    except RunError:
        return False
    return True


def free_axes(reference: Reference, feed: Feed, dims: Mapping[str, DimRange], name: str) -> list[InputAxis] | None:
    """Finds axes of this name that may be both longer and shorter than the others of that name."""
    dim, group = dims[name], axes_named(name, feed.inputs)
    low, high = (dim.opt, dim.max) if 1 < dim.opt < dim.max else (max(dim.min, 2), dim.max)  # 1 would be broadcast.
    is_summed = any(name == other or name in terms for other in dims if (terms := axes.terms_of(other, list(dims))))
    if low >= high or is_summed:
        return None
    usual = axes.sizes_at(dims, ShapePoint.OPT, feed.batch)
    for some in subsets(group):
        sides = some, [each for each in group if each not in some]
        if all(any(feed.meanings[key].kind not in _DESCRIBING for key, _ in side) for side in sides):
            apart, own = replace(feed, inputs=set_apart(feed.inputs, some)), name_of(some)
            if all(runs(reference, apart, usual | {name: a, own: b}) for a, b in ((low, high), (high, low))):
                return some
    return None


def true_sum(reference: Reference, feed: Feed, dims: Mapping[str, DimRange], name: str) -> str:
    """Returns the name of a summed axis that holds at every size.

    An exporter that traced one token writes `past + 1` for what is really `past + tokens`.
    """
    terms = axes.terms_of(name, list(dims))
    others = [
        other for other in dims if other not in (name, feed.batch, *terms) and not axes.terms_of(other, list(dims))
    ]
    numbers = [term for term in terms if term.isdecimal()]
    guesses = [[other if term in numbers else term for term in terms] for other in others if len(numbers) == 1]
    for parts in [terms, *guesses] if guesses else []:
        summed = {**dims, name: axes.sum_of(parts, dims)}
        if all(runs(reference, feed, axes.sizes_at(summed, point, feed.batch)) for point in ShapePoint):
            return name if parts is terms else " + ".join(parts)
    return name
