"""What is searched for a model on a device. A description of a GPU is enough for that."""

import dataclasses
import random

import pytest

from enginetune.api.errors import BackendUnavailableError, InvalidSpecError
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import BackendName, DeviceKind, Precision
from enginetune.backends import registry
from enginetune.backends.onnxruntime import backend
from enginetune.backends.onnxruntime.options import PROVIDER_OPTIONS
from enginetune.backends.registry import backend_names
from enginetune.tuning.search.space import Branch, Space
from enginetune.tuning.search.space_builder import build_space, check_options
from tests.builders import candidate, spec, tuning_context
from tests.search_rig import axis

H100 = DeviceInfo(kind="cuda", name="H100", compute_capability="9.0")


@pytest.fixture
def space(tmp_path, monkeypatch):
    monkeypatch.setattr(backend.onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])

    def space(name, device=H100, objective=None, **search):
        search = {"backends": ["onnxruntime"]} | search
        return build_space(tuning_context(name, tmp_path, device, objective=objective or {}, search=search))

    return space


def options(space):
    return {axis.partition(".")[2]: values for axis, values in space.axes.items() if "." in axis}


def test_a_cnn_on_a_gpu_gets_the_convolution_options(space):
    found = space("control_cnn")
    assert {"enable_cuda_graph", "prefer_nhwc", "fuse_conv_bias", "cudnn_conv_algo_search"} <= options(found).keys()
    assert {"fp32", "tf32", "fp16"} <= set(found.axes["precision"])
    assert found.baseline(1, 1) == candidate("tf32")


def test_options_that_cannot_apply_leave_with_a_note(space):
    found = space("control_flow", options={"onnxruntime": {"enable_cuda_graph": [1]}})
    assert not {"enable_cuda_graph", "prefer_nhwc", "batch_streams"} & options(found).keys()
    notes = "\n".join(found.notes)
    assert "CUDA graphs skipped: node chosen is control flow" in notes
    assert "no convolutions" in notes
    assert "enable_cuda_graph ignored" in notes


def test_weights_that_stay_in_the_cache_are_not_prefetched(space):
    found = space("control_cnn", options={"onnxruntime": {"prefetch_weights": [1]}})
    assert "prefetch_weights" not in options(found)
    assert "prefetch_weights ignored" in "\n".join(found.notes)


@pytest.mark.parametrize(("batch", "first"), [(1, "1"), (32, None)])
def test_larger_weights_are_prefetched_in_a_graph_and_first_at_small_batches(space, monkeypatch, batch, first):
    monkeypatch.setattr("enginetune.backends.options.shared._CACHED_BYTES", 0)
    found = space("control_cnn", batchSizes=[batch])
    assert found.first_guess(BackendName.ONNXRUNTIME, Precision.FP16, batch, 1).options.get("prefetch_weights") == first
    assert found.holds(candidate("fp16", batch, enable_cuda_graph="1", prefetch_weights="1"))
    assert not found.holds(candidate("fp16", batch, prefetch_weights="1"))


def test_the_goal_decides_the_batch_sizes_unless_the_model_does(space):
    assert space("control_cnn").batch_sizes == (1,)
    assert space("control_cnn", objective={"goal": "throughput"}).batch_sizes == (1, 8, 32)
    assert space("fixed_batch", batchSizes=[8]).batch_sizes == (1,)


def test_a_job_narrows_and_extends_the_space(space):
    asked = {"prefer_nhwc": [True], "cudnn_conv1d_pad_to_nc1d": [0, 1]}
    found = space("control_cnn", precisions=["FP16"], options={"onnxruntime": asked})
    drawn = {found.sample(random.Random(seed)) for seed in range(50)}
    assert {(each.precision, each.options["prefer_nhwc"]) for each in drawn} == {("fp16", "1")}
    assert {each.options.get("cudnn_conv1d_pad_to_nc1d") for each in drawn} == {None, "1"}


def test_a_star_keeps_the_other_options_at_their_defaults(space):
    found = space("control_cnn", precisions=["fp16"], options={"onnxruntime": {"*": ["default"], "prefer_nhwc": [1]}})
    assert found.everything(100) == [candidate("fp16", prefer_nhwc="1")]


def test_an_option_without_effect_makes_no_new_candidate(space):
    found = space("control_cnn", batchSizes=[2, 8])
    for each in (found.sample(random.Random(seed)) for seed in range(200)):
        assert found.holds(each)
        assert each.streams == 1 or (each.options["enable_cuda_graph"] == "1" and each.batch_size % each.streams == 0)
        assert "narrow_io" not in each.options or each.precision == "fp16"


def test_an_option_that_a_step_brings_into_effect_starts_at_its_first_guess():
    options = (axis("pack", ("0", "1")), axis("absorb", ("0", "1"), first_guess="1", needs={"pack": "0"}))
    found = Space({BackendName.ONNXRUNTIME: Branch((Precision.FP32,), options)}, (1,), (1,), Precision.FP32)
    assert candidate(absorb="1") in found.neighbours(candidate(pack="1"))
    assert set(found.neighbours(candidate(absorb="1"))) == {candidate(pack="1"), candidate()}


def test_a_job_that_leaves_nothing_to_try_says_why(space):
    with pytest.raises(InvalidSpecError, match=r"search.precisions: fp8 cannot be used"):
        space("control_cnn", DeviceKind.CPU, precisions=["fp8"])
    with pytest.raises(BackendUnavailableError, match="tensorrt skipped"):
        space("control_cnn", DeviceKind.CPU, backends=["tensorrt"])


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("enable_cuda_grahp", 1, "did you mean enable_cuda_graph"),
        ("session.intra_op.allow_spining", 1, "did you mean session.intra_op.allow_spinning"),
        ("graph_optimization_level", "fast", "one of all, basic, disabled, extended"),
        ("batch_streams", 0, "from 1 to 16"),
        ("prefetch_weights", 2, "0 or 1"),
    ],
)
def test_a_wrong_option_is_refused_before_a_device_is_taken(option, value, words):
    with pytest.raises(InvalidSpecError, match=f"spec.search.options.onnxruntime.{option}: .*{words}"):
        check_options(spec(search={"options": {"onnxruntime": {option: [value]}}}))


@pytest.mark.parametrize(("option", "value"), [("pin_dimensions", "yes"), ("cudnn_conv_algo_search", "HEURISTC")])
def test_a_misspelt_value_is_refused(option, value):
    with pytest.raises(InvalidSpecError, match=f"{value!r} cannot be right"):
        check_options(spec(search={"options": {"onnxruntime": {option: [value]}}}))


@pytest.mark.parametrize("name", backend_names())
def test_every_option_refuses_nonsense_and_takes_its_default(name):
    for option in registry.backend(name).options.values():
        assert (option.takes.parse(option.default), option.takes.parse("non sense")) == (option.default, None)


def test_each_value_has_one_spelling(space):
    asked = {"enable_cuda_graph": ["true", "1"], "cudnn_conv_algo_search": ["heuristic"], "batch_streams": ["02"]}
    found = space(
        "control_cnn", batchSizes=[4], precisions=["fp32"], options={"onnxruntime": asked | {"*": ["default"]}}
    )
    assert found.everything(100) == [
        candidate("fp32", 4, enable_cuda_graph="1", cudnn_conv_algo_search="HEURISTIC", batch_streams="2")
    ]


def test_no_option_of_a_gpu_enters_the_candidates_of_a_cpu(space):
    of_gpu = {option.name: [option.takes.listed[-1] if option.takes.listed else "1"] for option in PROVIDER_OPTIONS}
    found = space("control_cnn", DeviceKind.CPU, options={"onnxruntime": of_gpu})
    assert not of_gpu.keys() & options(found).keys()
    assert {f"{name} ignored: it needs a GPU" for name in of_gpu} <= set(found.notes)


def test_a_trial_that_spells_out_a_default_or_sets_an_ineffective_option_still_counts(space):
    found = space("control_cnn", options={"onnxruntime": {"tunable_op_enable": [0, 1], "reshape_stem": [1]}})
    assert found.holds(candidate("fp32", tunable_op_enable="0"))
    with_stem, without = candidate("fp16", pin_dimensions="1", reshape_stem="1"), candidate("fp16", pin_dimensions="1")
    assert (found.holds(with_stem), found.holds(without)) == (True, False)
    found = dataclasses.replace(found, ineffective=frozenset({("onnxruntime", "fp16", "reshape_stem")}))
    assert (found.holds(with_stem), found.holds(without)) == (True, True)
    assert found.candidate(found.point(with_stem)) == without
