"""Rewrites a model by a recipe: a loop over a back end's passes, whose result is cached after each phase."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from enginetune.api.errors import CandidateError, EnginetuneError
from enginetune.api.spec import Precision
from enginetune.backends.options.option import SWITCH, Option
from enginetune.backends.rewriting.declarations import Pass, PassPhase, PrecisionSupport, Rewrites
from enginetune.graph.passes.normalize import normalize
from enginetune.graph.precision.lowering import Lowering
from enginetune.graph.recipe import Graph, Recipe
from enginetune.graph.stages import GraphStage, PassInput
from enginetune.model.prepared import PreparedModel

# A graph's metadata holds how many changes each step has made, so that a cached one still tells.
_CHANGES = "enginetune.changes"
_LOWERING = "lowering"


@dataclass(frozen=True)
class _Step:
    """A pass, the normalization or the lowering, as one recipe runs it."""

    name: str
    phase: PassPhase
    run: Callable[[ir.Model, PassInput], int]
    options: tuple[Option, ...] = ()
    settings: object = None
    """What `run` reads beyond its PassInput."""
    needs: tuple[Option, ...] = ()


@dataclass(frozen=True)
class Rewriter:
    """Makes the graphs of one model for one back end."""

    model: PreparedModel
    rewrites: Rewrites
    cache: Path

    def rewrite(self, recipe: Recipe) -> Graph:
        """Returns the graph for a recipe, or raises CandidateError if it cannot be built."""
        with as_failed_candidate(recipe):
            effective, stage, changes = self._run(recipe, PassPhase.SHAPES)
            path = stage.path()
        ineffective = tuple(sorted(recipe.options.keys() - effective.options.keys()))
        assumes = any(changes[each.name] for each in self.rewrites.passes if each.assumes_values)
        return Graph(path, self._built_precision(recipe, changes), assumes, ineffective)

    def lowering(self, recipe: Recipe) -> Lowering | None:
        """The recipe's lowering, for the graph that it would change. Recipe.keep names nodes of that graph."""
        support = self._support(recipe)
        if support.lowering is None:
            return None
        stage = self._run(recipe, PassPhase.CALIBRATED)[1]
        return support.lowering(self._input(recipe, stage, support.options, PassPhase.PRECISION))

    def options_before_lowering(self, recipe: Recipe) -> dict[str, str]:
        """Returns the recipe's options that decide the names and the errors of the nodes that are lowered."""
        steps = [step for step in self._steps(recipe) if step.phase < PassPhase.PRECISION or step.name == _LOWERING]
        return {o.name: o.value_in(recipe.options) for s in steps for o in s.options if o.is_set_in(recipe.options)}

    def _run(self, recipe: Recipe, last: PassPhase) -> tuple[Recipe, GraphStage, Counter[str]]:
        """Returns the recipe without ineffective options, the graph after phase `last`, and each step's changes."""
        steps, stage, changes = self._steps(recipe), GraphStage.original(self.model, self.cache), Counter[str]()
        for phase in (phase for phase in PassPhase if phase <= last):
            if current := [step for step in steps if step.phase is phase]:
                stage = self._then(stage, current, recipe)
                changes = _changes_in(stage.path())
            promising = [step for step in steps if step.phase > phase or changes[step.name]]
            useful = {option.name for step in promising for option in (*step.options, *step.needs)}
            if ineffective := {o.name for o in self.rewrites.options if o.is_set_in(recipe.options)} - useful:
                rest = {name: value for name, value in recipe.options.items() if name not in ineffective}
                return self._run(recipe.replace(options=rest), last)
        return recipe, stage, changes

    def _steps(self, recipe: Recipe) -> list[_Step]:
        support = self._support(recipe)
        steps = [
            _Step(each.name, each.phase, each.run, each.options, needs=each.needs)
            for each in self.rewrites.passes
            if _runs(each, recipe)
        ]
        if lowering := support.lowering:
            keep = sorted(recipe.keep)
            # Two back ends may lower one precision in different ways.
            settings = (recipe.precision, lowering.__module__, lowering.__qualname__, keep)
            lower = _Step(
                _LOWERING,
                PassPhase.PRECISION,
                lambda g, given: lowering(given).apply(g, keep),
                support.options,
                settings,
            )
            steps.insert(0, lower)
        first = _Step(
            "normalize",
            PassPhase.STRUCTURE,
            lambda g, given: normalize(g, support.opset, given.ranges, recipe.refittable),
            settings=(support.opset, recipe.refittable),
        )
        return [first, *steps] if steps else []

    def _then(self, stage: GraphStage, steps: Sequence[_Step], recipe: Recipe) -> GraphStage:
        inputs = [self._input(recipe, stage, step.options, step.phase) for step in steps]

        def change(graph: ir.Model) -> None:
            # The original may itself be a published engine, with the counts of another run.
            changes = {} if steps[0].phase is PassPhase.STRUCTURE else json.loads(graph.metadata_props[_CHANGES])
            for step, given in zip(steps, inputs, strict=True):
                changes[step.name] = changes.get(step.name, 0) + step.run(graph, given)
            graph.metadata_props[_CHANGES] = json.dumps(changes)

        keys = [(s.name, s.settings, i.device, i.values, i.batch_size) for s, i in zip(steps, inputs, strict=True)]
        return stage.then(change, keys)

    def _input(self, recipe: Recipe, stage: GraphStage, options: Sequence[Option], phase: PassPhase) -> PassInput:
        values = {option.name: option.value_in(recipe.options) for option in options if option.takes is not SWITCH}
        return PassInput(
            self.model, recipe.device.kind, stage, values, recipe.batch_size if phase is PassPhase.SHAPES else None
        )

    def _support(self, recipe: Recipe) -> PrecisionSupport:
        if not (support := self.rewrites.support(recipe.precision)):
            raise CandidateError(f"this back end does not run {recipe.precision}")
        return support

    def _built_precision(self, recipe: Recipe, changes: Counter[str]) -> Precision:
        support, given = self._support(recipe), Precision(self.model.info.facts.precision)
        if support.lowering:
            return recipe.precision if changes[_LOWERING] else given
        overridden = (Precision.FP32, Precision.FP16, Precision.BF16) if support.enforced else (Precision.FP32,)
        return recipe.precision if given in overridden else given


def _runs(each: Pass, recipe: Recipe) -> bool:
    def is_on(option: Option) -> bool:
        return option.is_set_in(recipe.options) and recipe.precision in (option.precisions or Precision)

    wanted = not each.options or any(map(is_on, each.options))
    applies = each.device in (None, recipe.device.kind) and each.precision in (None, recipe.precision)
    # A refit does not reach the original model, which would answer the calls with other values.
    wanted &= not (recipe.refittable and each.assumes_values)
    return wanted and applies and all(map(is_on, each.needs))


def _changes_in(path: Path) -> Counter[str]:
    notes = {entry.key: entry.value for entry in onnx.load(path, load_external_data=False).metadata_props}
    return Counter(json.loads(notes[_CHANGES]))


@contextmanager
def as_failed_candidate(recipe: Recipe) -> Iterator[None]:
    """Turns any error of a rewrite into a failed trial: a graph can hold anything, and must cost no more than that."""
    try:
        yield
    except EnginetuneError:
        raise
    except Exception as error:
        wanted = ", ".join([recipe.precision, *(f"{name}={value}" for name, value in sorted(recipe.options.items()))])
        raise CandidateError(f"cannot rewrite the model for {wanted}: {type(error).__name__}: {error}") from error
