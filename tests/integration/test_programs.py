"""Engines of several programs, built by Inductor, copied as for publishing, and held against the original model."""

import json
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

import enginetune
from enginetune.api.errors import CandidateError
from enginetune.api.spec import DeviceKind
from enginetune.backends.inductor import compiler
from enginetune.backends.inductor.manifest import MANIFEST_FILE, Manifest
from enginetune.device.discover import describe
from enginetune.runtime.programs import Programs
from enginetune.runtime.stored import fetch
from enginetune.tuning.measure.builder import Build, Builder
from enginetune.tuning.measure.variants import Use
from enginetune.tuning.search import finals
from tests import engines, odd_models
from tests.builders import assert_close, candidate, context_for, original
from tests.odd_models import pictures

pytestmark = pytest.mark.usefixtures("shared_programs")
RANGED = {axis: {"min": 8, "opt": 16, "max": 40} for axis in ("height", "width")}
FIXED = {"height": 16, "width": 16}


class TestPrograms:
    device, precision, tolerance, options = DeviceKind.CPU, "fp32", 1e-4, {}

    @pytest.fixture
    def built(self, tmp_path):
        @contextmanager
        def built(graph, rows=1, options=None, **fields):
            """Yields a function that checks a call, and returns whether a tuned program took it."""
            context = context_for(graph, tmp_path, describe(self.device), **fields)
            (context.folder / "shared").symlink_to(tmp_path / "shared")
            builder = Builder(context)
            build = builder.build(candidate(self.precision, rows, 1, "inductor", **self.options | (options or {})))
            build.copy_to(tmp_path / "engine")
            with builder.open(Build(tmp_path / "engine", build.candidate), Use.SERVICE) as engine:

                def is_tuned(inputs):
                    before = engine.original_calls
                    assert_close(engine.run(inputs), original(context.model.path, inputs), self.tolerance)
                    return engine.original_calls == before

                is_tuned.engine, is_tuned.programs = engine, Programs.read(tmp_path / "engine")
                yield is_tuned

        return built

    def test_sizes_in_steps_get_a_general_program_and_a_fixed_one_on_the_same_weights(self, built, tmp_path):
        with built(odd_models.restorer(), dims=RANGED, options={"fixed_programs": "1"}) as is_tuned:
            sizes = [(16, 16), (8, 8), (40, 40), (12, 36), (28, 8), (16, 16)]
            assert all(is_tuned(pictures(1, *size, seed)) for seed, size in enumerate(sizes))
            with pytest.raises(Exception, match="Add"):
                is_tuned.engine.run(pictures(1, 18, 16))
            assert is_tuned(pictures())
        assert [each.sizes for each in is_tuned.programs.summary] == [
            "x [1, 3, 16, 16]",
            "x [1, 3, 8 to 40 by 4, 8 to 40 by 4]",
            "any other",
        ]
        fixed, general = Manifest.model_validate_json((tmp_path / "engine" / MANIFEST_FILE).read_bytes()).programs
        assert set(fixed.tensors) & set(general.tensors)

    def test_sizes_stay_symbolic_through_padding_and_cropping(self, built):
        with built(odd_models.restorer(pads=True), dims=RANGED) as is_tuned:
            assert all(is_tuned(pictures(1, *size)) for size in [(16, 16), (9, 39), (10, 8), (40, 23), (11, 11)])
        assert len(is_tuned.programs.summary) == 1

    def test_a_picture_that_is_resized_to_one_size_and_mirrored_at_its_edges_compiles(self, built):
        graph = onnx.parser.parse_model(
            """<ir_version: 8, opset_import: ["" : 18]> mirrored (float[1,3,height,width] x) => (float[1,3,22,16] y)
            <int64[4] sizes = {1,3,20,14}, int64[8] pads = {0,0,1,1,0,0,1,1}>
            {resized = Resize<mode="linear">(x, "", "", sizes) y = Pad<mode="reflect">(resized, pads)}"""
        )
        with built(graph, dims=RANGED) as is_tuned:
            assert all(is_tuned(pictures(1, *size)) for size in [(16, 16), (9, 39), (40, 23)])
        assert len(is_tuned.programs.summary) <= 1

    def test_the_usual_size_is_compiled_even_if_the_general_program_fails(self, built, monkeypatch):
        def trace(function, arguments, axes, ranges, usual=compiler.trace):
            if ranges:
                raise RuntimeError("g++ -O3 ...\nmodel.cpp:1:2: error: 'None' was not declared")
            return usual(function, arguments, axes, ranges)

        monkeypatch.setattr(compiler, "trace", trace)
        with built(odd_models.restorer(), dims=RANGED) as is_tuned:
            assert [is_tuned(pictures(1, *size)) for size in [(16, 16), (12, 36), (16, 16)]] == [True, False, True]
            assert is_tuned.engine.notes[0].endswith("failed: error: 'None' was not declared")

    @pytest.mark.parametrize(("decider", "parts"), [(4, 0), (20, 3), ("data", 3)])
    def test_an_if_is_folded_where_the_range_decides_it_and_else_costs_only_itself(self, built, decider, parts):
        with built(odd_models.branching(decider), dims=RANGED) as is_tuned:
            calls = [pictures(1, height, 11, level=level) for height, level in [(16, 0), (21, 2), (8, 2), (40, 0)]]
            assert all(map(is_tuned, calls))
        assert len(is_tuned.programs.parts) == parts

    def test_a_flag_with_another_value_than_the_jobs_gets_the_originals_answer(self, built):
        with built(odd_models.branching("flag"), dims=FIXED, values={"flag": True}) as is_tuned:
            assert [is_tuned(pictures() | {"flag": np.array(flag)}) for flag in (True, False, True)] == [
                True,
                False,
                True,
            ]
        assert not is_tuned.programs.parts

    @pytest.mark.parametrize("dims", [FIXED, RANGED], ids=["fixed", "ranged"])
    def test_a_recurrent_layer_costs_only_itself(self, built, dims):
        with built(odd_models.line_reader(), rows=3, dims=dims) as is_tuned:
            sizes = [(16, 16)] + [(9, 33), (40, 8)] * (dims is RANGED)
            assert all(is_tuned(pictures(rows, *size, seed=rows)) for size in sizes for rows in (3, 1, 7))
        parts = [(each.backend, each.operators) for each in is_tuned.programs.summary if not each.is_original]
        assert parts == [("inductor", None), ("onnxruntime", ["LSTM"]), ("inductor", None)]

    @pytest.mark.parametrize("second_stage", [False, True])
    def test_a_detector_finds_any_number_of_boxes(self, built, second_stage):
        samples = {"x": np.stack([pictures(seed=seed, level=seed / 40)["x"][0] for seed in range(8)])}
        with built(odd_models.detector(second_stage=second_stage), samples=samples) as is_tuned:
            calls = [{"x": np.full((1, 3, 16, 16), level, np.float32)} for level in (0.1, 2, -0.58, -2, 0.1)]
            assert [len(is_tuned.engine.run(call)["boxes"]) for call in calls] == [9, 16, 1, 0, 9]
            assert list(map(is_tuned, calls)) == [True, True, True, not second_stage, True]
        assert [part.is_compiled for part in is_tuned.programs.parts] == [True, False, True][: 2 + second_stage]

    def test_a_convolution_reads_channels_that_were_split_and_joined(self, built):
        with built(odd_models.split_block(), rows=2, dims={"height": 19, "width": 22}) as is_tuned:
            assert is_tuned(pictures(2, 19, 22))

    @pytest.mark.parametrize("stacks", [True, False])
    def test_tables_that_are_looked_up_together_keep_their_own_rows(self, built, tmp_path, stacks):
        random = np.random.default_rng(0)
        inputs = {"dense": random.normal(size=(64, 13)).astype(np.float32), "ids": random.integers(-20, 20, (64, 6))}
        with built(odd_models.recommender(stacks=stacks), rows=64, samples=inputs) as is_tuned:
            assert is_tuned(inputs)
        tensors = Manifest.model_validate_json((tmp_path / "engine" / MANIFEST_FILE).read_bytes()).tensors
        assert [sum(range(20, 26)), 8] in [tensor.shape for tensor in tensors]


def test_a_refittable_engine_is_not_cut(tmp_path):
    context = context_for(
        odd_models.line_reader(), tmp_path, describe(DeviceKind.CPU), dims=FIXED, refit={"weights": ["head"]}
    )
    with pytest.raises(CandidateError, match="no lowering for LSTM"):
        Builder(context).build(candidate("fp32", 1, 1, "inductor"))


def test_an_engine_in_parts_is_published_reported_pulled_and_deleted(tmp_path, monkeypatch):
    # So small a model is faster untuned, so the finals are told to take the last trial whatever its speed.
    monkeypatch.setattr(finals.Finals, "run", lambda self: self._confirm(self.trials[-1].candidate))
    onnx.save(odd_models.line_reader(), path := tmp_path / "reader.onnx")
    settings = {"backends": "inductor", "precisions": "fp32", "trials": 2, "time": "10m", "target": "cpu"}
    best = enginetune.tune(
        path, dims={"height": 16, "width": {"min": 8, "opt": 16, "max": 40}}, output=tmp_path / "store", **settings
    ).best
    record = fetch(best.uri).record
    assert (best.backend, record.format_version, len(record.programs)) == ("inductor", 2, 4)
    assert "LSTM" in (fetch(best.uri).folder / "report.html").read_text()
    catalog = enginetune.Catalog(tmp_path / "store")
    with enginetune.load(catalog.pull("reader", tmp_path / "copy").folder) as engine:
        assert_close(engine.run(pictures(2, 16, 21)), original(path, pictures(2, 16, 21)))
    assert "--backend python" in engines.enginetune("export", "triton", best.uri, tmp_path / "models").err
    catalog.delete("reader", force=True)
    assert not list((tmp_path / "store").glob("engines/*/*"))


def test_the_manifest_of_format_1_is_one_program_that_takes_every_call():
    port, tensor = {"name": "x", "dtype": "float16", "shape": [4, 8]}, {"offset": 0, "dtype": "float16", "shape": [8]}
    stored = {"inputs": [port], "outputs": [port], "tensors": [tensor, tensor], "placements": {}, "steps": []}
    (program,) = Manifest.model_validate_json(json.dumps(stored | {"fixedShapes": True, "fillsOutputs": True})).programs
    assert (program.file, program.spans, program.tensors, program.filled) == ("program.pt2", None, [0, 1], [[4, 8]])
