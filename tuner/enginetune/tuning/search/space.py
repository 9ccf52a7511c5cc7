"""The search space: every candidate that may be tried, seen as a flat set of choices."""

import itertools
import math
import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from enginetune.api.spec import BackendName, Precision
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.options.option import Option, OptionStage
from enginetune.backends.registry import BASELINE, as_written_options

# A value for each axis. Axes without effect for the rest of the point are left out.
Point = Mapping[str, str]
BACKEND, PRECISION, BATCH, CONCURRENCY = "backend", "precision", "batchSize", "concurrency"


@dataclass(frozen=True)
class Axis:
    """An option as it is searched for one model on one device. The fields hold what varies with those."""

    option: Option
    values: tuple[str, ...]
    """The default, which an untuned model gets, and then the values to search."""
    first_guess: str | None = None
    needs: Mapping[str, str] = field(default_factory=dict)
    """The values that other options must have for this one to have an effect."""
    is_searched: bool = True
    """False if the option is in the space only because the job names it."""
    mends_baseline: bool = False
    """True if the model comes quantized, and the option may make it right in any precision."""

    @property
    def name(self) -> str:
        return self.option.name

    @property
    def reuses_build(self) -> bool:
        return self.option.stage in (OptionStage.SESSION, OptionStage.LANE) and not self.option.divides_batch

    def applies_in(self, precision: Precision) -> bool:
        return self.mends_baseline or precision in (self.option.precisions or Precision)


@dataclass(frozen=True)
class Branch:
    """The part of the space that belongs to one back end."""

    precisions: tuple[Precision, ...]
    options: tuple[Axis, ...]
    narrowed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The values that the job chose for some of the options."""
    slow_builds: bool = False

    def values(self, option: Axis) -> tuple[str, ...]:
        return self.narrowed.get(option.name, option.values)


@dataclass(frozen=True)
class Space:
    """The candidates that a job may try: a branch for each back end, and the batch sizes and concurrencies."""

    branches: Mapping[BackendName, Branch]
    batch_sizes: tuple[int, ...]
    concurrency: tuple[int, ...]
    untuned_precision: Precision
    """The precision of ONNX Runtime's defaults, which is TF32 on recent GPUs."""
    notes: tuple[str, ...] = ()
    ineffective: frozenset[tuple[str, str, str]] = frozenset()
    """The back end, precision and name of each option whose passes a trial has shown to change nothing."""
    named_precisions: frozenset[Precision] = frozenset()
    """The precisions that the job lists. They are tried even where another is sure to beat them."""
    baseline_backend: BackendName = BASELINE
    """The baseline runs on ONNX Runtime, unless that has no code for the GPU."""

    @property
    def axes(self) -> dict[str, tuple[str, ...]]:
        precisions = {precision for branch in self.branches.values() for precision in branch.precisions}
        axes = {
            BACKEND: tuple(map(str, self.branches)),
            PRECISION: tuple(str(precision) for precision in Precision if precision in precisions),
            BATCH: tuple(map(str, self.batch_sizes)),
            CONCURRENCY: tuple(map(str, self.concurrency)),
        }
        for name, branch in self.branches.items():
            axes |= {f"{name}.{option.name}": branch.values(option) for option in branch.options}
        return axes

    def baseline(self, batch_size: int, concurrency: int) -> Candidate:
        """Returns the untuned model on its back end's defaults. It competes even if the job's lists leave it out."""
        return Candidate(
            backend=self.baseline_backend,
            precision=self.untuned_precision,
            batch_size=batch_size,
            concurrency=concurrency,
        )

    def is_baseline(self, candidate: Candidate) -> bool:
        return candidate == self.baseline(candidate.batch_size, candidate.concurrency)

    def as_written(self, baseline: Candidate) -> Candidate | None:
        """Returns the baseline in fp32 and with no rewrites, which stands in for it where its answers are wrong."""
        if self.baseline_backend != BASELINE:
            return None
        return baseline.replace(precision=Precision.FP32, options=as_written_options())

    def is_default_build(self, candidate: Candidate) -> bool:
        """True if the candidate is what a user of another back end than the baseline's would build by hand."""
        return candidate.backend != BASELINE and not candidate.options and not self.is_baseline(candidate)

    def candidate(self, point: Point) -> Candidate | None:
        """Returns the candidate at a point. Options without effect are dropped, so that nothing is measured twice.

        An option that the point leaves out, or sets outside the space, gets its default if that is in the space.
        """
        name, precision = BackendName(point[BACKEND]), Precision(point[PRECISION])
        batch, concurrency = int(point[BATCH]), int(point[CONCURRENCY])
        branch = self.branches.get(name)
        if not branch or precision not in branch.precisions:
            return None
        if batch not in self.batch_sizes or concurrency not in self.concurrency:
            return None
        chosen: dict[str, str] = {}
        for axis in branch.options:
            values = [v for v in branch.values(axis) if not axis.option.divides_batch or batch % int(v) == 0]
            applies = values and axis.applies_in(precision) and (name, precision, axis.name) not in self.ineffective
            chosen[axis.name] = axis.values[0]
            if applies and all(chosen.get(other) == value for other, value in axis.needs.items()):
                wishes = (point.get(f"{name}.{axis.name}"), axis.values[0], values[0])
                chosen[axis.name] = next(wish for wish in wishes if wish is not None and wish in values)
        options = {o.name: chosen[o.name] for o in branch.options if chosen[o.name] != o.values[0]}
        return Candidate(backend=name, precision=precision, batch_size=batch, concurrency=concurrency, options=options)

    def point(self, candidate: Candidate) -> dict[str, str]:
        return {
            BACKEND: candidate.backend.value,
            PRECISION: candidate.precision.value,
            BATCH: str(candidate.batch_size),
            CONCURRENCY: str(candidate.concurrency),
        } | {
            f"{candidate.backend}.{o.name}": candidate.options.get(o.name, o.values[0]) for o in self.axes_of(candidate)
        }

    def holds(self, candidate: Candidate) -> bool:
        """True if a trial of the candidate counts for this job.

        A trial with an option that the space lacks does not.
        """
        branch = self.branches.get(candidate.backend)
        if self.is_default_build(candidate) and branch and candidate.precision in branch.precisions:
            candidate = self.baseline(candidate.batch_size, candidate.concurrency)
        return self.may_win(candidate)

    def may_win(self, candidate: Candidate) -> bool:
        """True if the job allows the candidate to be published.

        A default build always races, but cannot win against options that the job asked for, such as portability.
        """
        baseline = self.baseline(candidate.batch_size, candidate.concurrency)
        if candidate in (baseline, self.as_written(baseline)):
            return candidate.batch_size in self.batch_sizes and candidate.concurrency in self.concurrency
        return self.candidate(self.point(candidate)) == self.respelled(candidate)

    def rewrites_graph(self, candidate: Candidate) -> bool:
        """True if the candidate sets an option of the rewrites."""
        return any(
            axis.option.stage is OptionStage.GRAPH and axis.name in candidate.options
            for axis in self.axes_of(candidate)
        )

    def changed(self, candidate: Candidate, options: Mapping[str, str]) -> Candidate | None:
        """Returns the candidate with these options changed, and without those that thereby lose their effect."""
        return self.candidate(self.point(candidate) | {f"{candidate.backend}.{n}": v for n, v in options.items()})

    def reset(self, candidate: Candidate, names: Collection[str]) -> Candidate | None:
        """Returns the candidate with these options at their defaults, as far as the job allows."""
        return self.changed(candidate, {a.name: a.values[0] for a in self.axes_of(candidate) if a.name in names})

    def build_of(self, candidate: Candidate) -> Candidate:
        """Returns a key that is equal for all the candidates that one build serves."""
        free = {axis.name for axis in self.axes_of(candidate) if axis.reuses_build}
        return candidate.without(free).replace(concurrency=1)

    def respelled(self, candidate: Candidate) -> Candidate:
        """Drops the options that a stored candidate sets to their defaults, or that have since proved ineffective.

        An option that the space lacks stays. Its trial timed another program than the candidate without it would be.
        """
        void = {
            axis.name
            for axis in self.axes_of(candidate)
            if candidate.options.get(axis.name) == axis.values[0]
            or (candidate.backend, candidate.precision, axis.name) in self.ineffective
        }
        return candidate.without(void).replace(keep=())

    def axes_of(self, candidate: Candidate) -> tuple[Axis, ...]:
        return self.branches[candidate.backend].options if candidate.backend in self.branches else ()

    def first_guess(
        self, name: BackendName, precision: Precision, batch_size: int, concurrency: int
    ) -> Candidate | None:
        """Returns the candidate that an expert would try first."""
        point = {BACKEND: name.value, PRECISION: precision.value, BATCH: str(batch_size), CONCURRENCY: str(concurrency)}
        return self.candidate(point | self.first_guesses)

    def quick_to_build(self, candidate: Candidate) -> Candidate | None:
        """Returns the candidate without the values that slow a build down."""
        axes = self.axes_of(candidate)
        return self.reset(candidate, [a.name for a in axes if candidate.options.get(a.name) in a.option.slows_builds])

    def is_first_guess(self, candidate: Candidate) -> bool:
        pick = self.first_guess(candidate.backend, candidate.precision, candidate.batch_size, candidate.concurrency)
        return bool(pick and candidate.options and candidate.replace(keep=()) in (pick, self.quick_to_build(pick)))

    @property
    def first_guesses(self) -> dict[str, str]:
        return {
            f"{name}.{o.name}": o.first_guess
            for name, branch in self.branches.items()
            for o in branch.options
            if o.first_guess
        }

    def most_concurrent(self, candidate: Candidate) -> Candidate | None:
        """Returns the candidate with the most calls in flight, and the cores shared out among them.

        Either change alone tends to lose, so single steps do not lead there. None if no option shares cores out.
        """
        calls = max(self.concurrency)
        changes = {
            f"{candidate.backend}.{axis.name}": axis.option.for_parallel_calls(axis.values, calls)
            for axis in self.axes_of(candidate)
            if axis.is_searched and axis.option.for_parallel_calls
        }
        return (
            self.candidate(self.point(candidate) | changes | {CONCURRENCY: str(calls)})
            if calls > 1 and changes
            else None
        )

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """Yields the candidates that differ in one choice. An option that thereby takes effect gets its first guess."""
        own, first_guesses = self.point(candidate), self.first_guesses
        dormant = {
            axis
            for axis, first_guess in first_guesses.items()
            if self.candidate(own | {axis: first_guess}) == self.candidate(own)
        }
        point = first_guesses | {axis: value for axis, value in own.items() if axis not in dormant}
        for axis, values in self.axes.items():
            for value in values:
                if value != point.get(axis) and (other := self.candidate(point | {axis: value})):
                    yield other

    def with_same_build(self, candidate: Candidate) -> Iterator[Candidate]:
        """Yields the candidate's neighbours that need no build of their own."""
        built = self.build_of(candidate).replace(keep=())
        return (other for other in self.neighbours(candidate) if self.build_of(other) == built)

    def sample(self, generator: random.Random) -> Candidate | None:
        return self.candidate({axis: generator.choice(values) for axis, values in self.axes.items()})

    def everything(self, limit: int) -> list[Candidate] | None:
        """Lists all candidates, unless finding them would take more than `limit` steps."""
        found: dict[Candidate | None, None] = {}
        for name in self.branches:
            axes = {
                axis: values for axis, values in self.axes.items() if "." not in axis or axis.startswith(f"{name}.")
            }
            axes[BACKEND] = (name.value,)
            if math.prod(map(len, axes.values())) > limit:
                return None
            for values in itertools.product(*axes.values()):
                found[self.candidate(dict(zip(axes, values, strict=True)))] = None
        return [candidate for candidate in found if candidate]
