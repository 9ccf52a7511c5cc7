"""The contracts for Inductor on the CPU. Programs are compiled once, and reach later tests as they reach later jobs."""

import subprocess
from dataclasses import replace

import pytest
import torch
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile, shutdown_compile_workers

from enginetune.api.errors import CandidateError
from enginetune.api.spec import DeviceKind
from enginetune.backends.context import TuningContext
from enginetune.backends.inductor.compiler import start_workers
from enginetune.backends.inductor.manifest import PROGRAM_FILE
from enginetune.backends.inductor.patches import patches_for
from enginetune.backends.registry import backend
from enginetune.device.discover import describe
from enginetune.runtime.inspector import Inspector
from enginetune.runtime.loading import mismatch
from enginetune.tuning.measure import messages
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.variants import Use
from enginetune.tuning.search.space_builder import build_space
from tests.backend_contract import BackendContract
from tests.builders import candidate
from tests.engines import record
from tests.preparing import Preparer
from tests.refit_contract import RefitContract
from tests.unit.graph.networks import Encoder, error, images, residual_network, run, sentences
from tests.unit.test_shared_cache import DAMAGES

pytestmark = pytest.mark.usefixtures("shared_programs")


class InductorContract(BackendContract):
    backend = "inductor"

    def test_control_flow_takes_either_branch(self, load):
        """Nearly all of this model is inside its control flow. test_programs.py has those that are cut."""
        with pytest.raises(CandidateError, match="too little to compile beside If, Loop"):
            load("control_flow", batch_size=1)

    def test_graph_capture_is_not_offered_for_control_flow(self, build):
        """Its compiled parts have none, so it is offered on a GPU."""
        options = build_space(build("control_flow")[0]).branches[self.backend].options
        assert ("enable_cuda_graph" in {option.name for option in options}) == (self.device is DeviceKind.CUDA)


class TestContract(InductorContract):
    pass


class TestRefit(RefitContract):
    backend = "inductor"


@pytest.fixture
def encoder(tmp_path):
    prepare, graph = Preparer(tmp_path), Encoder("sdpa").model()
    inputs = {"samples": sentences(16, 16), "dims": {"tokens": {"min": 1, "opt": 16, "max": 24}}}
    return TuningContext(prepare(graph, **inputs), prepare.spec(graph, **inputs), describe(DeviceKind.CPU), tmp_path)


def test_an_engine_takes_one_token_and_loads_with_no_compiler(encoder, monkeypatch):
    builder = Builder(encoder)
    build = builder.build(candidate("fp32", 4, 1, "inductor"))
    monkeypatch.setattr(subprocess, "Popen", lambda command, *_, **__: pytest.fail(f"it ran {command}"))
    with builder.open(build) as engine:
        for tokens in (1, 7, 24):
            inputs = sentences(4, tokens)
            assert error(engine.run(inputs)["y"], run(encoder.model.path, inputs)) < 1e-5


@pytest.mark.parametrize("graph", [Encoder("eager").model, residual_network])
def test_a_dynamic_batch_takes_any_rows_unpadded(tmp_path, graph):
    check_dynamic_batch(graph(), tmp_path, describe(DeviceKind.CPU), "fp32", 1e-5)


def check_dynamic_batch(graph, tmp_path, device, precision, limit, **options):
    is_text = len(graph.graph.input) > 1
    calls = (lambda rows: sentences(rows, 16, seed=rows)) if is_text else images
    prepare, inputs = Preparer(tmp_path), {"samples": calls(16), "traffic": [{"rows": 1}, {"rows": 4}]}
    context = TuningContext(prepare(graph, **inputs), prepare.spec(graph, **inputs), device, tmp_path)
    builder = Builder(context)
    build = builder.build(candidate(precision, 4, 1, "inductor", dynamic_batch="1", **options))
    with builder.open(build, Use.SERVICE) as engine:
        for rows in (1, 4, 2, 3, 9):
            assert error(engine.run(calls(rows))["y"], run(context.model.path, calls(rows))) < limit, rows
        (batch,) = Inspector(engine).as_run(calls(1))
        assert [len(array) for array in batch.values()] == [1] * len(calls(1))


def test_a_draft_gives_the_answers_without_a_compiler(encoder, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda command, *_, **__: pytest.fail(f"it ran {command}"))
    builder = Builder(encoder)
    build = builder.build(candidate("fp32", 4, 1, "inductor"), draft=True)
    assert (build.candidate.options, (build.folder / PROGRAM_FILE).exists()) == ({}, False)
    with builder.open(build) as engine:
        assert error(engine.run(sentences(4, 7))["y"], run(encoder.model.path, sentences(4, 7))) < 1e-5


def test_layer_times_have_the_names_of_the_models_nodes(encoder):
    layers = Evaluator(encoder).profile(messages.Profile(candidate=candidate("fp32", 4, 1, "inductor"))).layers
    names = {node.name for node in Encoder("sdpa").model().graph.node}
    assert len([layer for layer in layers if layer.ms > 0 and layer.name in names]) >= 8


def test_a_damaged_shared_program_is_compiled_again(encoder, tmp_path):
    """Each job has a folder of its own, and they share one cache apart from the other tests."""
    (shared := tmp_path / "own").mkdir()

    def build(job):
        (tmp_path / job).mkdir()
        (tmp_path / job / "shared").symlink_to(shared)
        builder = Builder(replace(encoder, folder=tmp_path / job))
        built = builder.build(candidate("fp32", 4, 1, "inductor"))
        (program,) = shared.glob("inductor/program-*")
        assert (built.folder / PROGRAM_FILE).read_bytes() == program.read_bytes()
        with builder.open(built) as engine:
            assert error(engine.run(sentences(4, 7))["y"], run(encoder.model.path, sentences(4, 7))) < 1e-5
        return program

    first = build("first")
    assert build("second") == first
    first.write_bytes(damaged := DAMAGES["flipped"](first.read_bytes()))
    assert build("third").read_bytes() != damaged


def test_an_engine_for_a_cpu_is_matched_by_its_flags_or_else_by_its_name():
    here = describe(DeviceKind.CPU)
    own = backend("inductor").cpu_flags(here)

    def reason(name, flags):
        return mismatch(record(backend="inductor", device=here.replace(name=name), cpu_flags=flags), any_version=True)

    assert reason("Other", own) is reason("Older", own[:2]) is reason(here.name, None) is None
    assert f"a CPU with avx1024, which {here.name} here lacks" in reason(here.name, [*own, "avx1024"])
    assert f"was compiled for Other, and may not run on {here.name}" in reason("Other", None)


def test_no_timer_ends_the_compilers_workers():
    with config.patch(compile_threads=2):
        shutdown_compile_workers()
        start_workers()
        timer = AsyncCompile.process_pool().timer
        shutdown_compile_workers()
    assert timer is None


def test_each_patch_finds_its_target():
    assert [name for owner, name, _ in patches_for(on_gpu=True) if not hasattr(owner, name)] == []
    accesses = patches_for(on_gpu=True)[-1][2](
        None, None, {"x": torch.ones(1), "result": torch.ones(1), "count": 1}, {}
    )
    assert [[each.name for each in deps] for deps in (accesses.read_writes.reads, accesses.read_writes.writes)] == [
        ["x"],
        ["result"],
    ]
