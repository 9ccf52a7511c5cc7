"""Selects a job's refittable weights, and follows them through the rewrites.

That is done by rewriting a model with perturbed weights too, and looking at what differs. No rewrite has to keep books,
and one that mixes a weight into something else cannot go unnoticed.
"""

import shutil
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from enginetune.api.errors import CandidateError, InvalidSpecError
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import SETTINGS_FILE
from enginetune.api.signature import CallRules
from enginetune.api.spec import Precision, Refit
from enginetune.api.validation import suggestion
from enginetune.backends.base import LoadRequest
from enginetune.backends.caches import PLAN_KEY
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.registry import BASELINE, backend
from enginetune.graph.stages import save
from enginetune.model.loading.parameters import parameters_of
from enginetune.model.prepared import (
    CALLS_FILE,
    INFO_FILE,
    MODEL_FILE,
    Array,
    Arrays,
    CallFacts,
    Example,
    ExampleKind,
    PreparedModel,
    Purpose,
    write_examples,
)
from enginetune.runtime.refit.weight_map import Weight, WeightMap, WeightSlot
from enginetune.runtime.refit.weights import onnx_weights

_FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE}
_ADVICE = "so it could not be refitted; name fewer weights in " + spec_field("refit.weights") + " to allow this"
_CHANGE = 0.1
_EXAMPLES = 3


def chosen_weights(refit: Refit, model: Path) -> list[str]:
    """Returns the floating-point weights that match. Shapes, indices and a Resize's scales are never refittable."""
    weights = _Weights(model)
    chosen = {name for pattern in refit.weights for name in weights.matching(pattern)}
    return [name for name in weights.names if name in chosen]


def refit_of_parts(refit: Refit | None, model: PreparedModel) -> tuple[Refit | None, Refit | None]:
    """Returns what a job asks of a model, and of its encoder. Raises if a pattern matches no weight of either."""
    if not refit:
        return None, None
    parts = [_Weights(each.path) for each in (model, model.encoder) if each]
    shares = [[pattern for pattern in refit.weights if part.matching(pattern)] for part in parts]
    for pattern in (each for each in refit.weights if not any(each in share for share in shares)):
        known = [name for part in parts for name in (*(each.name for each in part.parameters), *part.names)]
        hint = suggestion(pattern, known) if known else "those inside an If or a Loop cannot be refitted."
        raise InvalidSpecError(spec_field("refit.weights") + f": no weight matches {pattern!r}; {hint}")
    own, *others = (refit.replace(weights=share) if share else None for share in shares)
    return own, others[0] if others else None


class _Weights:
    """The weights of an ONNX file that could be refitted."""

    def __init__(self, model: Path) -> None:
        self._graph = graph = (loaded := onnx.load(model, load_external_data=False)).graph
        scales = {name for node in graph.node if node.op_type in ("Resize", "Upsample") for name in node.input[1:]}
        self.names = [t.name for t in graph.initializer if t.data_type in _FLOATS and t.dims and t.name not in scales]
        self.parameters = parameters_of(loaded)

    def matching(self, pattern: str) -> set[str]:
        # Exporters often number the weights, and keep the layers' names on the nodes.
        read = {name for node in self._graph.node if _matches(node.name, pattern) for name in node.input}
        named = {each.weight for each in self.parameters if _matches(each.name, pattern)}
        matches = {name for name in self.names if name in named or _matches(name, pattern)}
        return matches or read.intersection(self.names)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def make_perturbed(model: PreparedModel, names: Collection[str], folder: Path) -> PreparedModel:
    if not (folder / INFO_FILE).exists():
        shutil.rmtree(folder, ignore_errors=True)
        _write_model(model, names, (folder / MODEL_FILE).parent)
        _write_examples(model, folder)
        calls = CallFacts(served=model.served, rules=CallRules(state=model.calls.rules.state))  # Rewrites read these.
        (folder / CALLS_FILE).write_text(calls.to_json())
        if model.pipeline:
            (folder / SETTINGS_FILE).parent.mkdir()
            (folder / SETTINGS_FILE).write_text(model.pipeline.to_json())
        (folder / INFO_FILE).write_text(model.info.to_json())
    return PreparedModel.open(folder)


def _write_model(model: PreparedModel, names: Collection[str], folder: Path) -> None:
    graph, random = ir.load(model.path), np.random.default_rng(0)
    for name in names:
        value = graph.graph.initializers[name]
        assert value.const_value is not None
        old = value.const_value.numpy()
        noise = random.uniform(-1, 1, old.shape).astype(np.float32)
        # A factor keeps signs, such as that of a variance. Zeros, as in a LoRA that is not trained yet, need a term.
        new = old * (1 + _CHANGE * noise) if old.any() else _CHANGE**2 * np.abs(noise)
        value.const_value = ir.tensor(new.astype(old.dtype), name=name)
    folder.mkdir(parents=True)
    save(graph, folder)


def _write_examples(model: PreparedModel, folder: Path) -> None:
    exact = Candidate(backend=BASELINE, precision=Precision.FP32, batch_size=1)
    session = backend(exact.backend).load_host(LoadRequest((folder / MODEL_FILE).parent, exact))
    for purpose in (Purpose.SEARCH, Purpose.HOLDOUT):
        for point in model.info.points:
            inputs = [example.inputs for example in model.examples(purpose, point)[:_EXAMPLES]]
            write_examples(folder, model.info.signature, purpose, point, [Example(i, session.run(i)) for i in inputs])
        # A decoder's rewrite reads from these how its caches grow.
        if model.calls.rules.state and (usual := model.examples_of(purpose, ExampleKind.TRAFFIC)):
            examples = [Example(each.inputs, session.run(each.inputs)) for each in usual]
            write_examples(folder, model.info.signature, purpose, ExampleKind.TRAFFIC, examples)


def trace(perturbed_weights: Arrays, graph: Path, perturbed_graph: Path) -> WeightMap:
    ours, theirs = onnx_weights(graph), onnx_weights(perturbed_graph)
    if _nodes(graph) != _nodes(perturbed_graph) or ours.keys() != theirs.keys():
        raise CandidateError("the rewritten graph depends on the values of a refittable weight, " + _ADVICE)
    if ir.load(graph).metadata_props.get(PLAN_KEY) != ir.load(perturbed_graph).metadata_props.get(PLAN_KEY):
        raise CandidateError("a fixed cache has the host compute with a refittable weight, " + _ADVICE)
    slots: dict[str, list[WeightSlot]] = {name: [] for name in perturbed_weights}
    for name, changed in theirs.items():
        if changed.tobytes() == ours[name].tobytes():
            continue
        likeliest_first = sorted(perturbed_weights, key=lambda source: not name.startswith(source))
        source = next((source for source in likeliest_first if _is_cast_of(changed, perturbed_weights[source])), None)
        if source is None:
            raise CandidateError(f"a rewrite computed {name} from a refittable weight, " + _ADVICE)
        slots[source].append(WeightSlot(name=name, dtype=changed.dtype.name, shape=changed.shape))
    return WeightMap(
        weights=[
            Weight(name=name, dtype=array.dtype.name, shape=array.shape, slots=slots[name])
            for name, array in perturbed_weights.items()
        ]
    )


def _nodes(path: Path) -> list[onnx.NodeProto]:
    """Returns the nodes in one spelling. A graph that no pass rewrote may have its exporter's empty fields."""
    return [ir.serde.serialize_node(node) for node in ir.load(path).graph]


def _is_cast_of(copy: Array, source: Array) -> bool:
    if copy.size != source.size or copy.dtype.kind in "iu":
        return False
    expected = source.astype(copy.dtype).astype(np.float32).ravel()
    # A conversion may round the smallest values away from zero.
    return bool(np.allclose(copy.astype(np.float32).ravel(), expected, rtol=0, atol=1e-6))
