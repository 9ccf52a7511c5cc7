"""Real plans, from TensorRT-RTX, which parses and builds without a GPU."""

import dataclasses
import importlib
import itertools
import re
import sys

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from enginetune.api.errors import BackendUnavailableError, CandidateError, LackingNodesError
from enginetune.api.spec import DeviceKind, Precision
from enginetune.backends.base import LoadRequest
from enginetune.backends.context import TuningContext
from enginetune.backends.options.option import OptionStage
from enginetune.backends.registry import backend
from enginetune.graph.recipe import Graph
from enginetune.model.prepare import prepare_model
from enginetune.runtime.lanes import open_lanes
from enginetune.tuning.measure.builder import Builder, request_for
from enginetune.tuning.search.space_builder import BranchBuilder, check_usable
from tests import odd_models
from tests.builders import candidate, context_for, spec, tuning_context
from tests.doubles.switch import unloaded_tensorrt
from tests.models import Net, batch_norms, merged_decoder, passthrough, tensor
from tests.tensorrt_contract import mixed_traffic
from tests.tensorrt_releases import H100, RTX_GPU, need_rtx, unavailable

TENSORRT = backend("tensorrt")
PRECISIONS = ["fp32", "fp16", "bf16", "int8", "fp8"]


@pytest.fixture(autouse=True, scope="module")
def rtx():
    need_rtx()
    with unloaded_tensorrt() as patch:
        for other in ("tensorrt", "tensorrt_bindings"):
            patch.setitem(sys.modules, other, None)
        yield


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        unavailable(f"needs all-MiniLM-L6-v2: {error}")
    job = spec(path, inputs={"dims": {"sequence_length": {"min": 4, "opt": 8, "max": 32}}})
    return TuningContext(
        prepare_model(job, tmp_path_factory.mktemp("prepared")), job, RTX_GPU, tmp_path_factory.mktemp("b")
    )


@pytest.fixture
def cnn(tmp_path):
    return tuning_context("multi_dynamic_axes", tmp_path, RTX_GPU)


@pytest.fixture
def profiles(monkeypatch):
    """Collects the optimization profiles that builds are given."""
    builder, made = importlib.import_module("enginetune.backends.tensorrt.builder"), []
    make = builder.optimization_profiles

    def record(network, *rest):
        for profile in make(network, *rest):
            read = {True: profile.get_shape_input, False: profile.get_shape}
            made.append({t.name: [list(point) for point in read[t.is_shape_tensor](t.name)] for t in network.inputs})
            yield profile

    monkeypatch.setattr(builder, "optimization_profiles", record)
    return made


def build(context, precision="fp32", batch_size=2, refittable=(), **options):
    chosen = candidate(precision, batch_size, backend="tensorrt", **options)
    graph = Builder(context).rewrite(chosen)
    assert graph.precision == precision
    return (
        TENSORRT.build(dataclasses.replace(request_for(context, graph, chosen), refittable=refittable)) / "model.plan"
    )


def alike(*plans):
    """Two builds of the same thing differ in a few bytes: the numbers in generated names."""
    first, second = (np.fromfile(plan, np.uint8) for plan in plans)
    return first.size == second.size and np.count_nonzero(first != second) < 500


def offer(context):
    check_usable(TENSORRT, context)
    return BranchBuilder(context, TENSORRT).branch()


def test_a_cnn_builds_in_every_precision_for_its_range_of_sizes(cnn, profiles):
    plans = [build(cnn, precision) for precision in PRECISIONS[:-1]]  # It has too few channels for fp8.
    assert not any(itertools.starmap(alike, itertools.combinations(plans, 2)))
    assert profiles == [{"x": [[1, 3, 8, 8], [2, 3, 16, 16], [2, 3, 32, 32]]}] * 4


@pytest.mark.parametrize(
    ("options", "suited"),
    [
        ({}, [(4, 16)]),
        ({"optimization_profiles": "3"}, [(4, 16), (1, 8), (4, 64)]),
        ({"optimization_profiles": "9"}, [(4, 16), (1, 8), (4, 64), (2, 8)]),
        ({"optimization_profiles": "9", "pin_dimensions": "1"}, [(4, 16), (4, 8), (4, 64)]),
    ],
)
def test_the_most_frequent_sizes_get_profiles_of_their_own(tmp_path, profiles, options, suited):
    build(mixed_traffic(tmp_path, RTX_GPU), batch_size=4, **options)
    assert [tuple(profile["x"][1][:2]) for profile in profiles] == suited
    assert [tuple(profile["x"][2][:2]) for profile in profiles] == [(4, 64), *suited[1:]]


def test_a_convolution_builds_in_fp8_beside_one_in_fp16(tmp_path):
    context = tuning_context("control_cnn", tmp_path, RTX_GPU)
    assert not alike(build(context, "fp8"), build(context, "fp16"))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_merged_decoder_builds_in_16_bits(tmp_path, precision):
    assert build(context_for(merged_decoder(), tmp_path, RTX_GPU, values={"cached": True}), precision).stat().st_size


def test_tf32_is_off_for_fp32_only(cnn, monkeypatch):
    builder, allowed = importlib.import_module("enginetune.backends.tensorrt.builder"), []

    def record(network, config, *_):
        allowed.append(config.get_flag(builder.trt.BuilderFlag.TF32))
        return b"plan"

    monkeypatch.setattr(builder, "run_build", record)
    for precision in ("fp32", "tf32"):
        build(cnn, precision)
    assert allowed == [False, True]


def test_minilm_builds_in_every_precision_and_its_weights_shrink(minilm, profiles):
    shown = []
    sizes = {p: build(dataclasses.replace(minilm, report=shown.append), p).stat().st_size for p in PRECISIONS}
    shares = {precision: size / minilm.model.info.facts.weight_bytes for precision, size in sizes.items()}
    # Half of the weights are embeddings, which stay in 16 bits.
    assert shares == pytest.approx({"fp32": 1, "fp16": 0.5, "bf16": 0.5, "int8": 0.38, "fp8": 0.38}, abs=0.06)
    assert [profile["input_ids"] for profile in profiles] == [[[1, 4], [2, 8], [2, 32]]] * 5
    assert any(re.match(r"TensorRT: Building engine \d+/\d+", line) for line in shown)


def test_pinned_and_narrowed_graphs_build_for_the_rows_of_one_stream(cnn, profiles):
    build(cnn, "fp16", 8, pin_dimensions="1", narrow_io="1", enable_cuda_graph="1", batch_streams="2")
    assert profiles == [{"x": [[4, 3, 8, 8], [4, 3, 16, 16], [4, 3, 32, 32]]}]


def test_a_shape_input_gets_a_range_around_its_value(tmp_path, profiles):
    build(tuning_context("scalar_inputs", tmp_path, RTX_GPU), batch_size=1)
    assert profiles[0]["k"] == [[1], [3], [12]]


def test_a_shape_input_with_a_value_for_each_row_gets_a_range_for_each_pinned_row(tmp_path, profiles):
    net = Net("lengths")
    steps = net.op(
        "Range",
        [net.ints("zero", 0), net.op("ReduceMax", ["lengths"], "most", keepdims=0), net.ints("one", 1)],
        "steps",
    )
    inside = net.op("Less", [steps, net.op("Unsqueeze", ["lengths", net.ints("axes", [1])], "column")], "inside")
    count = net.op("ReduceSum", [net.op("Cast", [inside], "ones", to=1), "axes"], "count")
    net.op("Mul", ["x", count], "y")
    inputs = [tensor("x", ["batch", 8]), tensor("lengths", ["batch"], onnx.TensorProto.INT64)]
    samples = {"x": np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32), "lengths": np.arange(64) % 5 + 8}
    context = context_for(net.build(inputs, [tensor("y", ["batch", 8])]), tmp_path, RTX_GPU, samples=samples)

    build(context, batch_size=3, pin_dimensions="1")
    least, _, most = profiles[0]["lengths"]
    assert (least, most) == ([2] * 3, [48] * 3)


def test_an_input_that_is_also_an_output_gets_its_range(tmp_path, profiles):
    build(context_for(passthrough(), tmp_path, RTX_GPU))
    assert profiles == [{"__x": [[1, 8], [2, 8], [2, 8]]}]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_every_weight_of_a_batch_norm_is_marked_refittable_and_the_network_builds(tmp_path, monkeypatch, precision):
    builder, marked = importlib.import_module("enginetune.backends.tensorrt.builder"), []
    run_build, context = builder.run_build, context_for(batch_norms(), tmp_path, RTX_GPU, refit={})
    names = [weight.name for weight in batch_norms().graph.initializer if weight.name != "scales"]

    def without_refit(network, config, *rest):
        """A refittable plan takes a GPU to build."""
        marked.extend(name for name in names if network.definition.unmark_weights_refittable(name))
        config.clear_flag(builder.trt.BuilderFlag.REFIT_INDIVIDUAL)
        return run_build(network, config, *rest)

    monkeypatch.setattr(builder, "run_build", without_refit)
    assert Builder(context).build(candidate(precision, 2, backend="tensorrt")).candidate.precision == precision
    assert marked == names


def test_only_options_that_change_a_plan_build_another(cnn, profiles):
    first = build(cnn)
    assert build(cnn, enable_cuda_graph="1", workspace="default") == first
    assert build(cnn, batch_size=4, batch_streams="2") == first
    assert len(profiles) == 1
    assert [file.name for file in first.parent.iterdir()] == ["model.plan"]
    assert not alike(build(cnn, workspace="256Mi"), first)
    assert build(cnn, batch_size=3) != first


def test_rtx_is_not_offered_what_leaves_its_plans_the_same(cnn, monkeypatch):
    assert [axis.name for axis in offer(cnn).options if axis.option.stage is not OptionStage.GRAPH] == [
        "workspace",
        "enable_cuda_graph",
    ]
    ignored = {
        "builder_optimization_level": "5",
        "max_aux_streams": "3",
        "sparse_weights": "1",
        "tactic_sources": "none",
        "tiling_optimization_level": "full",
    }
    with pytest.raises(CandidateError, match=r"TensorRT-RTX \S+ does not support builder_optimization_level, max_aux"):
        build(cnn, **ignored)
    monkeypatch.setattr("enginetune.backends.tensorrt.options.unsupported", set)
    assert alike(build(cnn, **ignored), build(cnn))


def test_a_job_that_names_what_rtx_lacks_is_told_so(tmp_path):
    context = tuning_context(
        "control_cnn", tmp_path, RTX_GPU, search={"options": {"tensorrt": {"version_compatible": [1]}}}
    )
    with pytest.raises(BackendUnavailableError, match=r"does not support version_compatible\. Leave it out"):
        offer(context)


def test_rtx_refuses_an_h100_and_takes_a_4090():
    assert re.fullmatch(r"rtx-[\d.]+", TENSORRT.version(RTX_GPU))
    with pytest.raises(BackendUnavailableError, match=r"does not support NVIDIA H100 .*\(compute capability 9.0\)"):
        TENSORRT.version(H100)


def test_an_operator_that_tensorrt_lacks_is_refused_early_only_if_the_job_refits(tmp_path):
    context = tuning_context("contrib_op", tmp_path, RTX_GPU)
    assert offer(context).precisions
    refitting = dataclasses.replace(context, spec=spec(context.model.path, refit={}))
    with pytest.raises(BackendUnavailableError, match=r"node fused \(FusedGemm\): it has no such operator.*spec.refit"):
        offer(refitting)


def test_a_node_that_is_lacking_inside_a_branch_names_its_if(cnn, tmp_path):
    model = odd_models.branching("data")
    next(node for node in model.graph.node if node.op_type == "If").attribute[0].g.node[0].op_type = "Det"
    onnx.save(model, tmp_path / "if.onnx")
    with pytest.raises(LackingNodesError, match=r"\(Det\)") as raised:
        TENSORRT.build(request_for(cnn, Graph(tmp_path / "if.onnx", Precision.FP32), candidate(backend="tensorrt")))
    assert raised.value.nodes == ["chosen"]


@pytest.fixture
def programs_of(monkeypatch, tmp_path):
    """Builds in parts. No plan can run here, so a part's graph gives the next one its inputs, on the CPU."""
    graphs, usual = {}, TENSORRT.build

    def recorded(request):
        graphs[folder := usual(request)] = request.graph.path.parent
        return folder

    def on_cpu(request, programs, signature, _, rules):
        graph = LoadRequest(graphs.get(request.folder, request.folder), candidate())
        return open_lanes(graph, programs, signature, DeviceKind.CPU, rules)

    monkeypatch.setattr(TENSORRT, "build", recorded)
    monkeypatch.setattr("enginetune.tuning.measure.parts.open_lanes", on_cpu)

    def programs_of(model, chosen, **fields):
        context = context_for(model, tmp_path, RTX_GPU, **fields)
        assert "enable_cuda_graph" in [axis.name for axis in offer(context).options]
        return Builder(context).build(chosen).programs.summary

    return programs_of


def test_the_parts_around_a_lacking_node_build_for_their_own_ranges(programs_of):
    dims = {"height": {"min": 8, "opt": 16, "max": 40}, "width": 12}
    first, left, last, other = programs_of(odd_models.determinants(), candidate("fp16", 3, 1, "tensorrt"), dims=dims)
    assert first.sizes == "x [1 to 3, 3, 8 to 40, 12], best at x [3, 3, 16, 12]"
    assert (left.backend, left.operators, other.is_original) == ("onnxruntime", ["Det"], True)
    assert "[1 to 3, 4, 4 to 20, 6]" in last.sizes


def test_a_second_stage_builds_for_any_number_of_boxes(programs_of):
    samples = {"x": np.stack([odd_models.pictures(seed=seed, level=seed / 40)["x"][0] for seed in range(8)])}
    programs = programs_of(odd_models.detector(second_stage=True), candidate(backend="tensorrt"), samples=samples)
    assert [each.operators for each in programs[:3]] == [None, ["NonMaxSuppression", "RoiAlign"], None]
    assert "crops [1 to 1024, 16, 2, 2]" in programs[2].sizes


def test_several_profiles_are_listed_as_programs_and_one_is_not(tmp_path):
    builder = Builder(mixed_traffic(tmp_path, RTX_GPU))
    assert not builder.build(candidate("fp32", 4, 1, "tensorrt")).programs.summary
    programs = builder.build(candidate("fp32", 4, 1, "tensorrt", optimization_profiles="2")).programs
    assert [each.sizes for each in programs.summary] == [
        "x [1, 1 to 8, 8], best at x [1, 8, 8]",
        "x [1 to 4, 1 to 64, 8], best at x [4, 16, 8]",
    ]
    assert not programs.has_original


def test_a_parser_error_names_the_node_the_operator_and_the_reason(cnn, tmp_path):
    net = Net("antialias")
    net.op("Resize", ["x", "", net.const("scales", [1, 1, 0.5, 0.5])], "smaller", mode="linear", antialias=1)
    model = net.build([tensor("x", [1, 3, 8, 8])], [tensor("smaller", [1, 3, 4, 4])], opset=18)
    onnx.save(model, tmp_path / "resize.onnx")
    with pytest.raises(CandidateError, match=r"(?i)cannot take node smaller \(Resize\): .*antialias"):
        TENSORRT.build(request_for(cnn, Graph(tmp_path / "resize.onnx", Precision.FP32), candidate(backend="tensorrt")))


def test_a_file_that_is_no_model_is_an_error(cnn, tmp_path):
    (tmp_path / "noise.onnx").write_bytes(np.random.default_rng(0).bytes(100))
    with pytest.raises(CandidateError, match="TensorRT c"):
        TENSORRT.build(request_for(cnn, Graph(tmp_path / "noise.onnx", Precision.FP32), candidate(backend="tensorrt")))


def test_a_failed_build_gives_tensorrts_reason_and_leaves_nothing(tmp_path):
    context = tuning_context("control_cnn", tmp_path, RTX_GPU)
    with pytest.raises(CandidateError, match=r"could not build the model: .*within workspace limit"):
        build(context, workspace="1")
    assert not [path for path in (tmp_path / "plans").iterdir() if path.is_dir()]
    assert build(context).exists()


def test_a_build_stops_at_its_deadline(cnn, monkeypatch):
    monkeypatch.setattr(TENSORRT, "build_seconds", 0)
    with pytest.raises(CandidateError, match="stopped at its limit of 0 s"):
        build(cnn)


def test_ctrl_c_cancels_a_build(minilm, monkeypatch):
    builder = importlib.import_module("enginetune.backends.tensorrt.builder")
    answers, step = [], builder._Monitor.step_complete
    monkeypatch.setattr(builder._Monitor, "step_complete", lambda *a: answers.append(step(*a)) or answers[-1])

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(dataclasses.replace(minilm, report=interrupt), batch_size=3)
    assert answers[-1] is False


def test_the_parser_knows_the_weights_by_their_names_in_the_graph(tmp_path):
    network = importlib.import_module("enginetune.backends.tensorrt.network")
    parsed = network.Network(tuning_context("control_cnn", tmp_path).model.path)
    with pytest.raises(CandidateError, match=r"cannot refit c9_w: .* Leave them out of spec.refit"):
        parsed.mark_refittable(["c1_w", "c1_b", "y_w", "y_b", "c9_w"])
    assert parsed.definition.are_weights_marked_refittable("y_w")


def test_a_damaged_plan_is_an_error(cnn):
    plan = build(cnn)
    plan.write_bytes(plan.read_bytes()[:1000])
    with pytest.raises(CandidateError, match="TensorRT could not load the plan: "):
        TENSORRT.load_device(LoadRequest(plan.parent, candidate(backend="tensorrt")), 0)
