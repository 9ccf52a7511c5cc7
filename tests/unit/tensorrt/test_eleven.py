"""The search space and the timing cache of TensorRT 11, whose builder is played by the stand-in."""

import importlib
import shutil

import pytest

from enginetune.api.errors import BackendUnavailableError, InvalidSpecError
from enginetune.api.figures import DeviceInfo
from enginetune.backends.registry import backend
from enginetune.graph.recipe import Graph
from enginetune.tuning.measure.builder import request_for
from enginetune.tuning.search.space_builder import build_space
from tests.builders import candidate, tuning_context
from tests.doubles.switch import stand_in_tensorrt
from tests.tensorrt_releases import H100

TENSORRT = backend("tensorrt")


@pytest.fixture(autouse=True, scope="module")
def library():
    with stand_in_tensorrt(on_host=True):
        yield


def space(model, folder, **options):
    return build_space(tuning_context(model, folder, H100, search={"options": {"tensorrt": options}}))


def build(model, folder, **options):
    """Returns the timing files afterwards."""
    context, chosen = tuning_context(model, folder, H100), candidate(backend="tensorrt", **options)
    TENSORRT.build(request_for(context, Graph(context.model.path, chosen.precision), chosen))
    return sorted(context.shared("tensorrt").glob("*"))


def test_level_5_and_cuda_graphs_are_first_guesses(tmp_path):
    found = space("control_cnn", tmp_path)
    first = found.first_guesses
    assert first["tensorrt.builder_optimization_level"] == "5"
    assert first["tensorrt.enable_cuda_graph"] == "1"
    assert "tf32" in found.branches["tensorrt"].precisions


def test_knobs_are_searched_only_where_they_can_matter(tmp_path):
    axes = space("control_cnn", tmp_path).axes
    assert axes["tensorrt.build_route"] == ("default", "-slice_fusion=off")
    assert "tensorrt.tactic_sources" in axes
    assert not {"tensorrt.sparse_weights", "tensorrt.version_compatible"} & set(axes)

    found = space("scalar_inputs", tmp_path)
    assert "tensorrt.build_route" in found.axes
    assert not {"tensorrt.tactic_sources", "tensorrt.enable_cuda_graph"} & set(found.axes)


def test_a_job_can_compare_a_compatible_plan_with_a_plain_one(tmp_path):
    found = space("control_cnn", tmp_path, version_compatible=[0, 1])
    plain = candidate(backend="tensorrt")
    assert found.holds(plain)
    assert found.holds(plain.replace(options={"version_compatible": "1"}))


@pytest.mark.parametrize(
    ("route", "problem"),
    [("-slice_fuson=off", "did you mean -slice_fusion"), ("-peep:max=2 -slice_fusion=no", "takes one of on, off")],
)
def test_a_route_that_tensorrt_would_not_follow_is_refused(tmp_path, route, problem):
    with pytest.raises(InvalidSpecError, match=problem):
        space("control_cnn", tmp_path, build_route=[route])


def test_a_gpu_before_turing_is_refused():
    with pytest.raises(BackendUnavailableError, match="does not support Tesla V100"):
        TENSORRT.version(DeviceInfo(kind="cuda", name="Tesla V100", compute_capability="7.0"))


def test_a_parser_that_crashes_costs_only_this_back_end(tmp_path):
    (tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(BackendUnavailableError, match=r"could not read the model: DecodeError"):
        importlib.import_module("enginetune.backends.tensorrt.survey").survey(tmp_path / "model.onnx", "")


def test_the_timings_of_other_workers_are_merged_into_one_file(tmp_path):
    [ours], [theirs] = build("control_cnn", tmp_path / "a"), build("scalar_inputs", tmp_path / "b")
    shutil.copy(theirs, ours.parent)
    (ours.parent / f"{ours.name.partition('-')[0]}-{'0' * 32}.timing").write_text("Damaged")
    [merged] = build("control_cnn", tmp_path / "a", shape_input_headroom="2")
    assert merged.name not in (ours.name, theirs.name)
    assert {"Conv", "TopK"} <= set(merged.read_text().split())
    assert "Damaged" not in merged.read_text()
    assert build("control_cnn", tmp_path / "a", shape_input_headroom="3") == [merged]


@pytest.mark.parametrize(
    "options", [{"workspace": "1Gi"}, {"tactic_sources": "none"}, {"sparse_weights": "1"}, {"precision": "tf32"}]
)
def test_a_build_with_other_kernels_on_offer_keeps_its_own_timings(tmp_path, options):
    [usual] = build("scalar_inputs", tmp_path)
    [own] = set(build("control_cnn", tmp_path, **options)) - {usual}
    assert ("TopK" in usual.read_text(), "TopK" in own.read_text()) == (True, False)


def test_a_plan_for_later_releases_brings_the_parsers_plugins(tmp_path, monkeypatch):
    builder = importlib.import_module("enginetune.backends.tensorrt.builder")
    monkeypatch.setattr(builder.library, "load_lean_runtime", lambda: None)
    network = builder.Network(tuning_context("control_cnn", tmp_path, H100).model.path)
    config = builder.configure(network, {"version_compatible": "1"}, tf32=True)
    assert config.plugins_to_serialize == ["libnvinfer_vc_plugin.so"]


def test_levels_keep_their_timings_apart_and_build_routes_leave_none(tmp_path):
    assert build("control_cnn", tmp_path, build_route="-slice_fusion=off") == []
    build("scalar_inputs", tmp_path)
    usual, thorough = build("control_cnn", tmp_path, builder_optimization_level="5")
    assert ("TopK" in usual.read_text(), "TopK" in thorough.read_text()) == (True, False)
