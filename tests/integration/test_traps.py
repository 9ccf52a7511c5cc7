"""Each model of tests/traps.py gives its right result, as tuned and with each precision and rewrite forced on."""

import itertools

import numpy as np
import onnxruntime
import pytest

import enginetune
from enginetune.api.errors import CandidateError, InvalidInputsError, InvalidSpecError
from enginetune.api.spec import DeviceKind
from enginetune.backends.base import LoadRequest
from enginetune.backends.context import TuningContext
from enginetune.backends.options.option import OptionStage
from enginetune.device.discover import describe
from enginetune.model.prepared import Purpose
from enginetune.runtime.engine import Engine
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.messages import Export
from enginetune.tuning.search.space_builder import build_space
from tests import traps
from tests.builders import assert_close, candidate, context_for, original
from tests.preparing import Preparer

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def step(past, tokens):
    cache = {name: floats(2, 4, past, 16) for name in ("past_key", "past_value")}
    return {"input_ids": RNG.integers(0, 100, (2, tokens)), "attention_mask": np.ones((2, past + tokens), int)} | cache


def padded(*lengths):
    return {"x": floats(len(lengths), max(lengths), 20), "x_lens": np.array(lengths)}


def choices(rows):
    return {"state": floats(rows, 768), "allowed": RNG.random((rows, 32)) < 0.6}


def spoilt():
    x = floats(8, 1024)
    x[5] *= 100
    x[6, 0], x[7, 0] = np.inf, np.nan
    return {"x": x}


def masked_memory():
    return {"x": floats(3, 5, 64), "memory": floats(3, 7, 64), "memory_mask": np.tri(3, 7, -1, bool)}


DECODER = {"dims": {"past_sequence_length": (0, 8, 24), "sequence_length": (1, 1, 6)}}
# For each: what it is told, calls, and the part of an output that is compared.
CASES = {
    "empty_kv_cache": (DECODER, [step(0, 5), step(5, 1), step(24, 6)], ...),
    "cache_axis_plus_one": (DECODER, [step(0, 5), step(8, 1), step(3, 6)], ...),
    "graph_convolution": (
        {"dims": {"num_edges": (10, 30, 100), "num_nodes": (4, 12, 40)}},
        [{"x": floats(9, 16), "edge_index": RNG.integers(0, 9, (2, 50))}],
        ...,
    ),
    "mask_from_longest_row": ({"dims": {"T": (10, 40, 100)}}, [padded(40, 1), padded(25, 40, 31), padded(17)], ...),
    "masked_logits": ({"samples": choices(96)}, [choices(1) for _ in range(8)], "allowed"),
    "scales_by_channel": ({"samples": {"x": floats(96, 256)}}, [{"x": floats(6, 256)}], np.s_[:, 1:]),
    "rows_share_a_scale": ({"max_relative_error": 0.05, "batch_sizes": 8}, [spoilt()], np.s_[:5]),
    "attention_to_nothing": ({"dims": {"tokens": 5, "slots": 7}}, [masked_memory()], np.s_[:1]),
    "one_name_two_axes": (
        {"dims": {"sequence": (4, 16, 32)}},
        [{"target": floats(2, 5, 16), "source": floats(2, 30, 16)}],
        ...,
    ),
    "input_with_default": ({"values": {"temperature": 2}}, [{"x": floats(3, 16), "temperature": np.float32(0.3)}], ...),
}


def written(name, folder):
    getattr(traps, name)(path := folder / f"{name}.onnx")
    return path


def worst_error(engine, path, name):
    _, calls, part = CASES[name]
    errors = []
    for call in calls:
        got, where = engine.run(call), call[part] if isinstance(part, str) else part
        for key, expected in original(path, {key: np.asarray(value) for key, value in call.items()}).items():
            errors.append(np.linalg.norm(got[key][where] - expected[where]) / np.linalg.norm(expected[where]))
    return np.max(errors)


@pytest.mark.parametrize("name", CASES)
def test_the_published_engine_gives_the_originals_answers(name, tmp_path):
    path, settings = written(name, tmp_path), CASES[name][0]
    forced = {"precisions": "int8", "backends": "onnxruntime", "trials": 2}
    status = enginetune.tune(path, output=tmp_path / "out", target="cpu", progress=False, **forced | settings)
    with enginetune.load(status.best.uri) as engine:
        assert worst_error(engine, path, name) < settings.get("max_relative_error", 0.01)


def forced_candidates(context):
    """Each precision of each back end: plain, with each value of a rewrite, and with the first guess's."""
    space = build_space(context)
    for (backend, branch), rows in itertools.product(space.branches.items(), space.batch_sizes):
        for precision in branch.precisions:
            yield space.first_guess(backend, precision, rows, 1)
            axes = [axis for axis in branch.options if axis.option.stage is OptionStage.GRAPH]
            rewrites = [{a.name: v} for a in axes for v in a.values[1:]]
            yield from (candidate(precision, rows, 1, backend, **options) for options in [{}, *rewrites])


@pytest.mark.parametrize("name", CASES)
def test_whatever_is_forced_on_is_right_or_rejected(name, tmp_path):
    path, prepare, settings = written(name, tmp_path), Preparer(tmp_path), CASES[name][0]
    limit = settings.get("max_relative_error", 0.01)
    dims = {
        k: dict(zip(("min", "opt", "max"), np.broadcast_to(v, 3).tolist(), strict=True))
        for k, v in settings.get("dims", {}).items()
    }
    fields = {"dims": dims, "samples": settings.get("samples"), "values": settings.get("values")}
    fields["search"] = {"batchSizes": [1, 8], "precisions": ["fp32", "bf16", "int8"]}
    fields["accuracy"] = {"maxRelativeError": limit}
    spec = prepare.spec(str(path), **fields)
    context = TuningContext(prepare(str(path), **fields), spec, describe(DeviceKind.CPU), tmp_path)
    builder, check, passed = Builder(context), AccuracyCheck(context.model, Purpose.HOLDOUT), set()
    built = set()
    for each in dict.fromkeys(filter(None, forced_candidates(context))):
        try:
            if (build := builder.build(each)).candidate in built:  # Its options changed nothing.
                continue
            built.add(build.candidate)
            engine = builder.open(build)
        except CandidateError:
            continue
        with engine:
            excess, violation = check.check((engine.run, engine.batch_size)).worst(spec.accuracy)
            assert excess <= 1 or (each.backend, each.precision) != ("onnxruntime", "fp32"), f"{each}: {violation}"
            if excess <= 1:
                passed.add(each.precision)
                assert worst_error(engine, path, name) < 1.5 * limit, each
    assert passed >= ({"fp32", "int8"} if name == "rows_share_a_scale" else {"fp32"})


def test_the_nodes_of_a_graph_are_asked_for_and_never_taken_for_a_batch(tmp_path):
    with pytest.raises(InvalidSpecError, match=r"(?s)num_nodes is no batch: the values of edge_index.*dims\.num_nodes"):
        Preparer(tmp_path)(str(written("graph_convolution", tmp_path)), dims={"num_edges": 30})


@pytest.mark.parametrize("dims", [{}, {"N": {"min": 1, "opt": 4, "max": 8}}])
def test_padded_samples_are_kept_beside_their_longest_row(tmp_path, dims):
    samples = padded(*RNG.integers(5, 40, 23), 40)
    info = Preparer(tmp_path)(str(written("mask_from_longest_row", tmp_path)), samples=samples, dims=dims).info
    assert (info.signature.batch_dim, info.signature.dims["N"].min) == (None, 1)
    assert "rows run as they are given" in " ".join(info.notes)


def test_axes_of_one_name_are_set_apart_by_the_samples_or_by_the_job(tmp_path):
    path, prepare = str(written("one_name_two_axes", tmp_path)), Preparer(tmp_path)
    by_samples = prepare(path, samples={"target": floats(12, 5, 16), "source": floats(12, 9, 16)})
    by_name = prepare(path, dims={"sequence": 5, "source_dim1": 9})
    for model in (by_samples, by_name):
        assert {name: dim.max for name, dim in model.info.signature.dims.items()} == {"sequence": 5, "source_dim1": 9}


def test_axes_that_must_be_equal_stay_tied(tmp_path):
    model = Preparer(tmp_path)("token_ids", dims={"seq": {"min": 2, "opt": 16, "max": 64}})
    assert list(model.info.signature.dims) == ["seq"]


def as_written(path, call):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return {"y": onnxruntime.InferenceSession(path, options).run(None, call)[0]}


def test_a_model_that_the_runtimes_rewrites_spoil_is_published_as_written_even_without_time(tmp_path):
    path = written("phase_of_last_bit", tmp_path)
    samples = [{"x": floats(1, 4, length)} for length in range(20, 60)]
    status = enginetune.tune(path, output=tmp_path, target="cpu", samples=samples, time="1s", progress=False)
    assert status.best.options == {"graph_optimization_level": "disabled"}
    assert "The baseline could not win" in " ".join(status.targets[0].notes)
    with enginetune.load(status.best.uri) as engine:
        for call in ({"x": floats(1, 4, 33)}, {"x": floats(1, 4, 500)}):
            assert_close(engine.run(call), as_written(path, call))


def test_the_original_inside_an_engine_can_run_as_written(tmp_path):
    path = written("phase_of_last_bit", tmp_path)
    context = context_for(path, tmp_path, describe(DeviceKind.CPU), samples={"x": floats(40, 4, 30)})
    folder = tmp_path / "engine"
    request = Export(candidate=candidate(backend="openvino"), folder=folder, original_as_written=True)
    built, call = Evaluator(context).export(request).built, {"x": floats(1, 4, 500)}
    with Engine(LoadRequest(folder, built), context.model.info.signature, DeviceKind.CPU) as engine:
        assert_close(engine.run(call), as_written(path, call))
        assert engine.original_calls == 1


def test_an_input_with_a_default_is_frozen_with_a_note(tmp_path):
    status = enginetune.tune(written("input_with_default", tmp_path), output=tmp_path, target="cpu", trials=1)
    assert "The input temperature is frozen at its default" in " ".join(status.model.notes)
    with enginetune.load(status.best.uri) as engine, pytest.raises(InvalidInputsError, match="temperature"):
        engine.run({"x": floats(1, 16), "temperature": 2})
