"""From a recipe to a graph, in three cached stages: structure, precision, and last the shapes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir

from enginetune.api.errors import CandidateError, EnginetuneError
from enginetune.api.spec import Precision
from enginetune.graph.fold import pin
from enginetune.graph.half import HALF_TYPES, narrow_io, to_half
from enginetune.graph.normalize import LAYER_NORM_OPSET, normalize
from enginetune.graph.recipe import (
    FAST_GELU,
    FUSE_TRANSFORMER,
    NARROW_IO,
    PACK_PROJECTIONS,
    PIN_DIMENSIONS,
    Graph,
    Recipe,
)
from enginetune.graph.stages import Stage
from enginetune.graph.transformer import fuse_transformer
from enginetune.model.prepared import PreparedModel

_BUILT_PRECISION = "enginetune.precision"
# The first operator sets with bf16 convolutions, and with fp8 and 16-bit scales in Q/DQ nodes.
_PORTABLE_OPSETS = {Precision.BF16: 22, Precision.INT8: 19, Precision.FP8: 19}


def rewrite(model: PreparedModel, recipe: Recipe, cache: Path) -> Graph:
    """Raises CandidateError if the recipe cannot be built."""
    given = Precision(model.info.facts.precision)
    is_reduced = recipe.precision not in (Precision.FP32, Precision.TF32)
    if not is_reduced and not any(map(recipe.has, (PIN_DIMENSIONS, FUSE_TRANSFORMER))):
        return Graph(model.path, given)
    with _as_failed_candidate(recipe):
        stage = restructured(model, recipe, cache)
        if is_reduced:
            stage = _reduced(model, recipe, stage)
        if recipe.has(PIN_DIMENSIONS):
            stage = _pinned(model, recipe, stage)
        path = stage.path()
        notes = {entry.key: entry.value for entry in onnx.load(path, load_external_data=False).metadata_props}
    return Graph(path, Precision(notes.get(_BUILT_PRECISION, given)))


def restructured(model: PreparedModel, recipe: Recipe, cache: Path) -> Stage:
    """The graph in its own precision, with the recipe's fusions. Recipe.keep names nodes of this graph."""
    opset = _PORTABLE_OPSETS.get(recipe.precision, LAYER_NORM_OPSET) if recipe.portable else LAYER_NORM_OPSET
    fuse = recipe.has(FUSE_TRANSFORMER) and not recipe.portable
    pack, fast_gelu = fuse and recipe.has(PACK_PROJECTIONS), fuse and recipe.has(FAST_GELU)

    def change(graph: ir.Model) -> None:
        graph.metadata_props.pop(_BUILT_PRECISION, None)
        normalize(graph, opset, _largest(model))
        if fuse:
            fuse_transformer(graph, _largest(model), pack=pack, fast_gelu=fast_gelu)

    return Stage.original(model, cache).then(change, "structure", opset, fuse, pack, fast_gelu)


def _reduced(model: PreparedModel, recipe: Recipe, stage: Stage) -> Stage:
    def change(graph: ir.Model) -> None:
        if to_half(graph, HALF_TYPES[recipe.precision], set(recipe.keep), portable=recipe.portable):
            graph.metadata_props[_BUILT_PRECISION] = recipe.precision.value
        if recipe.has(NARROW_IO):
            narrow_io(graph)

    return stage.then(change, recipe.precision, recipe.portable, sorted(recipe.keep), recipe.has(NARROW_IO))


def _pinned(model: PreparedModel, recipe: Recipe, stage: Stage) -> Stage:
    signature = model.info.signature
    sizes = {name: dim.min for name, dim in signature.dims.items() if dim.is_fixed}
    if signature.batch_dim:
        sizes[signature.batch_dim] = recipe.batch_size
    return stage.then(lambda graph: pin(graph, sizes, _largest(model)), "pin", sizes)


def _largest(model: PreparedModel) -> dict[str, int]:
    return {name: dim.max for name, dim in model.info.signature.dims.items()}


@contextmanager
def _as_failed_candidate(recipe: Recipe) -> Iterator[None]:
    """A graph can hold anything, and one that a rewrite trips over must cost only that trial."""
    try:
        yield
    except EnginetuneError:
        raise
    except Exception as error:
        wanted = ", ".join([recipe.precision, *(f"{name}={value}" for name, value in sorted(recipe.options.items()))])
        raise CandidateError(f"cannot rewrite the model for {wanted}: {type(error).__name__}: {error}") from error
