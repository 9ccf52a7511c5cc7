"""Checks an engine's answers against the original model's, through the path that is timed."""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from enginetune.api.accuracy import AccuracyLimits, Metric, Task
from enginetune.api.figures import TaskAccuracy
from enginetune.model.inputs.calls import resized, starts_with_content
from enginetune.model.inputs.ragged import RaggedRows
from enginetune.model.outputs import class_scores
from enginetune.model.prepared import Array, Arrays, Example, ExampleKind, PreparedModel, Purpose, ShapePoint
from enginetune.model.reference.distance import distance
from enginetune.model.reference.examples import SAME_ANSWER
from enginetune.model.reference.scales import Scales
from enginetune.runtime.dispatch import shapes_of, size_of, volume
from enginetune.runtime.engine import Engine
from enginetune.runtime.inspector import Inspector
from enginetune.runtime.rows import join_rows, take_rows
from enginetune.tuning.measure import task_metrics
from enginetune.tuning.measure.accuracy import ROUNDING, AccuracyReport, OutputTally, is_stuck
from enginetune.tuning.measure.sweep import SweepCheck

Run = Callable[[Arrays], Arrays]

_MOST_MIXED = 12
# A few random choices may well come out the same several times.
_MOST_REPEATS = 64


@dataclass(frozen=True)
class Batch:
    """The inputs of one call, and the examples that they were joined from."""

    inputs: Arrays
    examples: list[Example]
    """The example of each row, or a single example where rows are not independent."""


class AccuracyCheck:
    """Compares an engine's outputs with the original model's, on the examples of one purpose."""

    def __init__(self, model: PreparedModel, purpose: Purpose, limits: AccuracyLimits | None = None) -> None:
        self._model, self._info, self._purpose = model, model.info, purpose
        # The largest first, as buffers then need not grow; the usual last, as it is timed next.
        self.points = [
            point for point in (ShapePoint.MAX, ShapePoint.MIN, ShapePoint.OPT) if point in model.info.points
        ]
        self._examples = {point: model.examples(purpose, point) for point in self.points}
        self._examples_of = functools.cache(functools.partial(model.examples_of, purpose))
        self._sweep = functools.cache(functools.partial(SweepCheck, model))
        named = [name for name, own in (limits.outputs if limits else {}).items() if own.min_top1_agreement is not None]
        self._has_top1 = {*class_scores(self._info.signature.outputs), *named}

    def batches(self, point: ShapePoint, rows: int, at_least: int = 1) -> list[Batch]:
        """Returns batches that together hold every example. No batch is the same as the one before it."""
        examples = self._examples[point]
        count = len(examples)
        if not self._info.signature.batch_dim:
            return [Batch(examples[i % count].inputs, [examples[i % count]]) for i in range(max(count, at_least))]
        step = rows if rows < count else 1
        return [
            self._joined([examples[(number * step + row) % count] for row in range(rows)])
            for number in range(max(-(-count // rows), at_least))
        ]

    def check(
        self,
        *runs: tuple[Run, int],
        threads: int = 1,
        any_rows: Run | None = None,
        variants_of: Engine | None = None,
        is_exact: bool = False,
    ) -> AccuracyReport:
        """Compares each way to run the model with the original, with `threads` calls in flight.

        Each way comes with its number of rows. Examples with sizes of their own go through `any_rows`, or else the
        first way, which must then take fewer rows. Each variant of `variants_of` is run too, since each has a CUDA
        graph of its own. `is_exact` says that the engine computes in fp32.
        """
        tallies = self._tallies()
        with ThreadPoolExecutor(threads) as pool:
            for run, rows in runs:
                for point in self._examples:
                    # Two for each thread, so that every lane has to answer a second, different call.
                    batches = self.batches(point, rows, at_least=min(2, len(self._examples[point])) * threads)
                    answers = list(pool.map(run, [batch.inputs for batch in batches]))
                    self._compare(batches, answers, tallies)
        run, rows = any_rows or runs[0][0], runs[0][1]
        traffic = [ExampleKind.TRAFFIC] * self._model.calls.is_given
        for kind in (ExampleKind.EDGES, ExampleKind.BRANCHES, ExampleKind.OWN_SIZES, ExampleKind.FINITE, *traffic):
            for example, got in self._answered(
                self._examples_of(kind), run, 1 if kind is ExampleKind.BRANCHES else rows
            ):
                for name, tally in tallies.items():
                    (tally.add_finite if kind is ExampleKind.FINITE else tally.add)(got[name], example.outputs[name])
        if any_rows:
            self._check_mixed_lengths(any_rows, rows, tallies)
        self._check_further(run, rows, tallies, is_exact=is_exact)
        if variants_of:
            self._check_variants(variants_of, tallies)
        self._check_neighbours(*runs[0], tallies)
        self._check_fresh_noise(runs[0][0], threads, tallies)
        report = AccuracyReport(outputs=[tally.result() for tally in tallies.values()])
        return report.replace(task=self._scored(self._info.task, report, run, rows)) if self._info.task else report

    def usual_errors(self, run: Run, rows: int) -> dict[str, float]:
        """Returns the relative error of each output at the usual sizes."""
        tallies, batches = self._tallies(), self.batches(ShapePoint.OPT, rows)
        self._compare(batches, [run(batch.inputs) for batch in batches], tallies)
        return {name: tally.result().relative_error for name, tally in tallies.items()}

    def _check_mixed_lengths(self, run: Run, rows: int, tallies: dict[str, OutputTally]) -> None:
        """Checks one call of rows of all lengths, which the engine trims, regroups or packs."""
        signature = self._info.signature
        if not (ragged := RaggedRows.of(signature, self._model.calls.rules)):
            return
        axis, usual = ragged.ragged.axis, size_of(signature, shapes_of(self._examples[ShapePoint.OPT][0].inputs)).dims
        ends = [example for point in self.points for example in self._examples[point][:2]][1:]
        fitting = [
            example
            for example in (*ends, *self._examples_of(ExampleKind.OWN_SIZES)[:_MOST_MIXED])
            if size_of(signature, shapes_of(example.inputs)).dims | {axis: usual[axis]} == usual
            and ragged.lengths(example.inputs).all()
        ]
        if not fitting or any(axis in spec.shape for spec in signature.inputs if spec.batch_axis is None):
            return
        examples = fitting + [min(fitting, key=lambda each: ragged.width(each.inputs))] * (rows + 1 - len(fitting))
        width = max(ragged.width(example.inputs) for example in examples)
        # Their padding repeats their content, which must not show.
        call = join_rows(
            [resized(each.inputs, signature.inputs, {axis: width}, {}) for each in examples], signature.inputs
        )
        call = ragged.with_lengths(call, np.concatenate([ragged.lengths(each.inputs) for each in examples]))
        self._compare([Batch(call, examples)], [run(call)], tallies)

    def _check_further(self, run: Run, rows: int, tallies: dict[str, OutputTally], *, is_exact: bool) -> None:
        """Checks the sizes between the three shapes, ties, and for the winner some batches that are not full."""
        usual = {name: tally.result() for name, tally in tallies.items()}
        if any(output.problem for output in usual.values()):
            return
        for size, errors in self._sweep(is_exact=is_exact).within(run, self._purpose):
            where = "at " + ", ".join(f"{axis}={own}" for axis, own in size.dims.items())
            for name, error in errors.items():
                tallies[name].add_further(error, usual[name].relative_error, where)
        for example in self._ties:
            answer = run(example.inputs)
            for name in example.outputs.keys() - self._info.facts.unrepeatable_outputs:
                (tie := OutputTally(name, may_grow=not is_exact)).add(answer[name], example.outputs[name])
                error = math.inf if tie.result().problem else tie.result().relative_error
                tallies[name].add_further(error, usual[name].relative_error, "where values tie")
        for count in {2, 3, rows - 1} if self._purpose is Purpose.HOLDOUT and self._info.signature.batch_dim else ():
            if 1 < count < rows:
                batch = self.batches(ShapePoint.OPT, count)[0]
                self._compare([batch], [run(batch.inputs)], tallies)

    @functools.cached_property
    def _ties(self) -> list[Example]:
        return self._model.examples_of(Purpose.SEARCH, ExampleKind.TIES)

    @functools.cached_property
    def scales(self) -> dict[str, Scales]:
        examples = [
            *self._examples[ShapePoint.OPT],
            *self._examples_of(ExampleKind.EDGES),
            *self._examples_of(ExampleKind.OWN_SIZES),
        ]
        return {s.name: Scales([example.outputs[s.name] for example in examples]) for s in self._info.signature.outputs}

    def _tallies(self) -> dict[str, OutputTally]:
        task, unrepeatable = self._info.task, self._info.facts.unrepeatable_outputs
        pipeline = self._model.pipeline
        if self._model.decoder:  # Its cache is judged by the scores that whole generations compute from it.
            unrepeatable = list(self._model.calls.rules.state.values())
        detects = task and task.metric in (Metric.DETECTION, Metric.PYTHON) and task.max_drop is not None
        return {
            name: OutputTally(
                name,
                repeatable=name not in unrepeatable,
                scales=scales,
                is_scored=bool(task and task.max_drop is not None and name in (task.output, task.scores)),
                has_top1=name in self._has_top1,
                activation=pipeline.activation
                if pipeline and pipeline.has_scores and name == pipeline.output
                else None,
                # An engine may find a box more or less, which the task then weighs.
                may_grow=bool(detects and task and name in (task.output, task.scores))
                and self._info.signature.data_dependent_shapes,
            )
            for name, scales in self.scales.items()
        }

    def _joined(self, examples: list[Example]) -> Batch:
        return Batch(join_rows([example.inputs for example in examples], self._info.signature.inputs), examples)

    def _rows_of(self, batch: Batch, answer: Arrays) -> Iterator[tuple[Example, Arrays]]:
        specs = self._info.signature.outputs
        for row, example in enumerate(batch.examples):
            yield example, take_rows(answer, specs, slice(row, row + 1)) if len(batch.examples) > 1 else answer

    def _answered(self, examples: Sequence[Example], run: Run, rows: int) -> Iterator[tuple[Example, Arrays]]:
        """Yields each example with the engine's answer. Examples of equal shapes share their calls."""
        groups = defaultdict(list)
        for example in examples:
            groups[tuple(array.shape for array in example.inputs.values())].append(example)
        step = rows if self._info.signature.batch_dim else 1
        for group in groups.values():
            for batch in (self._joined(group[start : start + step]) for start in range(0, len(group), step)):
                yield from self._rows_of(batch, run(batch.inputs))

    def _compare(self, batches: list[Batch], answers: list[Arrays], tallies: dict[str, OutputTally]) -> None:
        for batch, answer in zip(batches, answers, strict=True):
            for example, got in self._rows_of(batch, answer):
                for name, tally in tallies.items():
                    tally.add(got[name], example.outputs[name])
        for name, tally in tallies.items():
            if is_stuck([answer[name] for answer in answers], [batch.examples[0].outputs[name] for batch in batches]):
                tally.fail("is the same for different inputs")

    def _check_variants(self, engine: Engine, tallies: dict[str, OutputTally]) -> None:
        """Runs each variant on the largest example that it holds, repeated in all its rows."""
        if not engine.rules.variants:
            return
        examples = [
            *(own[0] for own in self._examples.values()),
            *self._examples_of(ExampleKind.OWN_SIZES),
            *self._examples_of(ExampleKind.TRAFFIC),
        ]
        examples = [each for each in examples if starts_with_content(each.inputs, engine.rules.empty_values)]
        sizes = {size_of(self._info.signature, shapes_of(each.inputs)): each for each in reversed(examples)}
        inspector = Inspector(engine)
        for variant in engine.rules.variants:
            held = (size for size in sizes if inspector.shaper.rows_in(variant, size))
            if not (size := max(held, key=volume, default=None)):
                continue
            batch = self._joined([sizes[size]] * inspector.shaper.rows_in(variant, size))
            for example, got in self._rows_of(batch, inspector.run_variant(variant, batch.inputs)):
                for name, tally in tallies.items():
                    tally.add(got[name], example.outputs[name])

    def _check_neighbours(self, run: Run, rows: int, tallies: dict[str, OutputTally]) -> None:
        """Checks that an extreme second row leaves a batch's first row alone. No limit excuses a change there."""
        if rows < 2 or not (neighbours := self._examples_of(ExampleKind.NEIGHBOURS)):
            return
        usual = self.batches(ShapePoint.OPT, rows)[0]
        _, before = next(self._rows_of(usual, run(usual.inputs)))
        for neighbour in neighbours:
            batch = self._joined([usual.examples[0], neighbour, *usual.examples[2:]])
            with np.errstate(all="ignore"):
                _, after = next(self._rows_of(batch, run(batch.inputs)))
            for name, tally in tallies.items():
                if _has_changed(after[name], before[name], tally):
                    tally.fail("changes with an extreme row elsewhere in its batch")

    def _check_fresh_noise(self, run: Run, lanes: int, tallies: dict[str, OutputTally]) -> None:
        """Checks that the noise is drawn anew in each call. Lanes take turns, and each might have kept its own."""
        if not (same := set(self._model.calls.fresh_outputs or ()).intersection(self._info.facts.unrepeatable_outputs)):
            return
        call = self._model.examples(Purpose.SEARCH)[0].inputs
        earlier = deque(run(call) for _ in range(lanes))
        for _ in range(_MOST_REPEATS):
            before, after = earlier.popleft(), run(call)
            earlier.append(after)
            if not (same := {name for name in same if distance(after[name], before[name]) <= SAME_ANSWER}):
                return
        for name in same:
            tallies[name].fail("is the same in every call, where the original draws new noise")

    def _scored(self, task: Task, report: AccuracyReport, run: Run, rows: int) -> TaskAccuracy | None:
        outputs = [output for output in report.outputs if output.name in (task.output, task.scores)]
        exact = all(output.relative_error <= ROUNDING for output in outputs)
        # It costs many calls, so the search scores only what the score could admit or reject.
        is_needed = self._purpose is Purpose.HOLDOUT or not (exact or task.max_drop is None)
        if not is_needed or any(output.problem for output in outputs) or not self._examples_of(ExampleKind.TASK):
            return None
        return task_metrics.score(task, *self.task_answers(task, run, rows), exact=exact)

    def task_answers(
        self, task: Task, run: Run, rows: int
    ) -> tuple[task_metrics.Answers, task_metrics.Answers, list[Array] | None]:
        """Returns the original's answers to the task's samples, the engine's, and their labels."""
        return self._by_sample(task, list(self._answered(self._examples_of(ExampleKind.TASK), run, rows)))

    def original_answers(self, task: Task) -> tuple[task_metrics.Answers, list[Array] | None]:
        """Returns the original's answers to the task's samples, and their labels."""
        return self._by_sample(task, [(each, each.outputs) for each in self._examples_of(ExampleKind.TASK)])[1:]

    def _by_sample(
        self, task: Task, pairs: Sequence[tuple[Example, Arrays]]
    ) -> tuple[task_metrics.Answers, task_metrics.Answers, list[Array] | None]:
        labels = [label for example, _ in pairs for label in (() if example.labels is None else example.labels)]

        def samples(name: str, of_engine: bool) -> list[Array]:
            return [
                row
                for example, got in pairs
                for row in self._samples_in((got if of_engine else example.outputs)[name], name, example)
            ]

        sides = [
            task_metrics.Answers(samples(str(task.output), side), samples(task.scores, side) if task.scores else None)
            for side in (False, True)
        ]
        return sides[0], sides[1], labels or None

    def _samples_in(self, output: Array, name: str, example: Example) -> list[Array]:
        """Returns the part of a call's output that belongs to each of its samples."""
        signature = self._info.signature
        spec = next(spec for spec in signature.outputs if spec.name == name)
        if spec.batch_axis is not None:
            return [output.take(0, spec.batch_axis)]
        count = signature.fixed_batch if example.labels is None else len(example.labels)
        has_rows = output.ndim and spec.shape[0] != "?" and (len(output) == count or 1 < count <= len(output))
        return list(output[:count]) if has_rows else [output]


def _has_changed(after: Array, before: Array, tally: OutputTally) -> bool:
    """True if two runs of one engine differ. Sums whose order varies differ by less than the engine's own error."""
    return distance(after, before) > max(ROUNDING, min(tally.result().relative_error, 0.01))
