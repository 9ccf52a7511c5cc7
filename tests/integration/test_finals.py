"""The finals on real engines, with trials that claim more than is true."""

import os
import shutil
import subprocess
import sys

import onnx
import pytest

import enginetune
from enginetune.api.errors import DiskFullError, LimitsNotMetError
from enginetune.api.spec import Budget, DeviceKind
from enginetune.backends.context import TuningContext
from enginetune.child import ChildFailure, FailureKind
from enginetune.device.discover import describe
from enginetune.model.prepared import Example, PreparedModel, Purpose, ShapePoint, write_examples
from enginetune.tuning.measure import messages
from enginetune.tuning.measure.builder import Builder
from enginetune.tuning.measure.evaluator import Evaluator
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.search.budget import Clock
from enginetune.tuning.search.explain import Explainer
from enginetune.tuning.search.finals import Finals
from enginetune.tuning.search.profiler import Profiler
from enginetune.tuning.search.space_builder import build_space
from enginetune.tuning.search.trial import Attempt, Observer, judge
from tests.builders import candidate, context_for, evaluation, timing, tuning_context
from tests.unit.graph.test_experts import mixture


def finals(context, claims):
    trials = [
        judge(number, 0, chosen, Attempt(evaluation=evaluation(ms), seconds=5), context.spec)
        for number, (chosen, ms) in enumerate(claims.items())
    ]
    with Supervisor(context) as child:
        contest = Finals(context, build_space(context), trials, child, Clock(Budget(trials=6)), Observer())
        return contest.run(), "\n".join(contest.notes)


def test_a_gain_that_does_not_repeat_is_not_reported(tmp_path):
    slower = candidate(graph_optimization_level="disabled", execution_mode="parallel", enable_cpu_mem_arena="0")
    search = {"options": {"onnxruntime": {name: [value] for name, value in slower.options.items()}}}
    winner, notes = finals(tuning_context("control_cnn", tmp_path, search=search), {candidate(): 2, slower: 1})
    assert winner.built == candidate()
    assert (winner.speedup.low, winner.speedup.high) == (1, 1)
    assert "No clear gain" in notes


def test_a_winner_that_fails_on_unseen_samples_gives_way(tmp_path):
    context = tuning_context("control_cnn", tmp_path, accuracy={"maxRelativeError": 1e-4})
    winner, notes = finals(context, {candidate(): 2, candidate("int8"): 1})
    assert winner.built == candidate()
    assert "Dropped in the finals, as output 'y' has a relative error" in notes


def test_the_last_check_uses_samples_that_the_search_never_saw(tmp_path):
    context = tuning_context("control_cnn", tmp_path)
    model = PreparedModel.open(shutil.copytree(context.model.folder, tmp_path / "prepared"))
    other = [Example(each.inputs, {"y": -each.outputs["y"]}) for each in model.examples(Purpose.HOLDOUT)]
    write_examples(model.folder, model.info.signature, Purpose.HOLDOUT, ShapePoint.OPT, other)
    with pytest.raises(LimitsNotMetError, match=r"nearest miss .* relative error of 2"):
        finals(TuningContext(model, context.spec, context.device, tmp_path), {candidate(): 1})


class ScriptedChild:
    """Confirms each candidate with the figures, or the failure, that a function gives."""

    def __init__(self, confirm, baseline=None, race=None):
        self._confirm, self._baseline, self._race = confirm, baseline, race

    def renew(self, **_):
        pass

    def ask(self, request, answer, timeout):
        if isinstance(request, messages.Race):
            if not self._race:
                raise ChildFailure("no race")
            return messages.RaceResult(timings={each.key: self._race(each) for each in request.candidates}, problems={})
        if isinstance(request, messages.Export):
            return messages.ExportResult(built=request.candidate)
        figures = self._confirm(request)
        baseline = self._baseline if request.baseline else None
        return messages.Confirmation(
            accuracy=figures.accuracy, timing=figures.timing, baseline=baseline, memory_bytes=0
        )


def scripted_winner(context, claims, confirm, share_used=0, race=None):
    trials = [judge(n, 0, c, Attempt(evaluation=e), context.spec) for n, (c, e) in enumerate(claims.items())]
    clock = Clock(Budget())
    clock.catch_up(share_used * clock.total)
    return (
        Finals(context, build_space(context), trials, ScriptedChild(confirm, race=race), clock, Observer()).run().built
    )


@pytest.mark.parametrize(("share_used", "place"), [(0.5, 1), (1, 2)])
def test_when_the_time_is_up_a_failed_winner_gives_way_to_one_that_is_sure_to_pass(tmp_path, share_used, place):
    context = tuning_context("control_cnn", tmp_path, search={"precisions": ["fp32", "int8"]})
    int8 = candidate("int8", quantization="static")
    order = [int8.replace(keep=("a",)), int8.replace(keep=("b",)), candidate(intra_op_num_threads="1"), candidate()]
    claims = {each: evaluation(1 + n, error=0.009 if each.keep else 1e-6 / (1 + n)) for n, each in enumerate(order)}
    unseen = claims | {order[0]: evaluation(1, error=0.011)}
    assert scripted_winner(context, claims, lambda request: unseen[request.built], share_used) == order[place]


@pytest.mark.parametrize(("share_used", "baseline_ms", "place"), [(0.5, 2.2, 1), (1.05, 2.2, 2), (1.05, 4, 1)])
def test_when_the_time_is_up_a_slight_gain_is_not_confirmed_after_a_failure(tmp_path, share_used, baseline_ms, place):
    context = tuning_context("control_cnn", tmp_path, search={"precisions": ["fp32", "int8"]})
    order = [candidate("int8", quantization="static"), candidate(intra_op_num_threads="1"), candidate()]
    claims = {each: evaluation(ms) for each, ms in zip(order, (1, 2, baseline_ms), strict=True)}
    unseen = claims | {order[0]: evaluation(1, error=0.011)}
    assert scripted_winner(context, claims, lambda request: unseen[request.built], share_used) == order[place]


def test_when_the_leaders_fail_a_fast_trial_that_did_not_race_comes_before_the_baseline(tmp_path):
    context = tuning_context("control_cnn", tmp_path, search={"precisions": ["fp32", "int8"]})
    tuned = candidate(intra_op_num_threads="1")
    times = {candidate("int8"): 1, candidate("int8", intra_op_num_threads="1"): 1.05, tuned: 1.5, candidate(): 2}
    winner = scripted_winner(
        context,
        {each: evaluation(ms) for each, ms in times.items()},
        lambda request: evaluation(times[request.built], error=0.1 * (request.built.precision == "int8")),
        race=lambda each: timing(times[each], costs=[times[each]] * 7),
    )
    assert winner == tuned


def test_after_a_miss_a_finalist_with_room_to_spare_gets_its_turn(tmp_path):
    search = {"batchSizes": [8, 32], "options": {"onnxruntime": {"inter_op_num_threads": list(range(9))}}}
    context = tuning_context(
        "control_cnn", tmp_path, objective={"goal": "throughput", "maxLatency": "10ms"}, search=search
    )
    claims = {candidate(batch_size=32, inter_op_num_threads=str(n)): evaluation(8.9, rows=32) for n in range(8)}
    claims[roomy := candidate(batch_size=8, inter_op_num_threads="0")] = evaluation(4, rows=8)
    assert scripted_winner(context, claims, lambda r: evaluation(1.1 * claims[r.built].timing.latency_ms.p50)) == roomy


@pytest.mark.parametrize(("kind", "published"), [(FailureKind.RUNTIME, False), (FailureKind.BASELINE, True)])
def test_only_the_baselines_failure_earns_a_second_confirmation(tmp_path, kind, published):
    def confirm(request):
        if request.baseline:
            raise ChildFailure("the baseline failed", kind=kind)
        return evaluation(1)

    tuned = candidate(intra_op_num_threads="1")
    winner = scripted_winner(
        tuning_context("control_cnn", tmp_path), {candidate(): evaluation(2), tuned: evaluation(1)}, confirm
    )
    assert winner == (tuned if published else candidate())


@pytest.mark.parametrize(("crowded_ms", "mentioned"), [(3, True), (2, False)])
def test_a_speed_up_over_a_crowded_baseline_names_the_better_one(tmp_path, crowded_ms, mentioned):
    context = tuning_context("control_cnn", tmp_path, objective={"goal": "throughput"}, search={"concurrency": [1, 2]})
    claims = {candidate(): 2, candidate(intra_op_num_threads="1").replace(concurrency=2): 1}
    trials = [
        judge(n, 0, c, Attempt(evaluation=evaluation(ms)), context.spec) for n, (c, ms) in enumerate(claims.items())
    ]
    figures = evaluation(1).replace(timing=timing(1, costs=[1] * 7))
    child = ScriptedChild(lambda _: figures, timing(crowded_ms, costs=[crowded_ms] * 7))
    contest = Finals(context, build_space(context), trials, child, Clock(Budget()), Observer())
    assert contest.run().speedup.value == crowded_ms
    assert any("did better at batch 1 and concurrency 1" in note for note in contest.notes) == mentioned


@pytest.mark.parametrize(("trial_ms", "final_ms", "wins"), [(1.5, 1.5, True), (3.6, 1.5, False), (1.5, 3.8, False)])
def test_a_leader_without_a_gain_gives_way_to_another_that_led_clearly(tmp_path, trial_ms, final_ms, wins):
    context = tuning_context("control_cnn", tmp_path)
    leader, second = candidate(intra_op_num_threads="2"), candidate(intra_op_num_threads="1")
    claims, finally_ms = {candidate(): 4, leader: 1, second: trial_ms}, {candidate(): 4, leader: 4, second: final_ms}
    trials = [
        judge(n, 0, c, Attempt(evaluation=evaluation(ms)), context.spec) for n, (c, ms) in enumerate(claims.items())
    ]
    child = ScriptedChild(
        lambda request: evaluation(1).replace(timing=timing(ms := finally_ms[request.built], costs=[ms] * 7)),
        timing(4, costs=[4] * 7),
    )
    winner = Finals(context, build_space(context), trials, child, Clock(Budget()), Observer()).run()
    assert winner.built == (second if wins else candidate())


def test_a_finalist_that_crashes_the_race_is_dropped_and_the_others_race_again(tmp_path):
    crashes, fastest = candidate(intra_op_num_threads="1"), candidate(enable_mem_pattern="0")
    times = {crashes: 1, candidate(graph_optimization_level="basic"): 1.01, fastest: 1.02, candidate(): 2}

    def race(each):
        if each == crashes:
            failure = ChildFailure("crashed with SIGSEGV")
            failure.step = each.key
            raise failure
        return timing(ms := 0.5 if each == fastest else times[each], costs=[ms] * 7)

    claims = {each: evaluation(ms) for each, ms in times.items()}
    assert (
        scripted_winner(tuning_context("control_cnn", tmp_path), claims, lambda r: claims[r.built], race=race)
        == fastest
    )


@pytest.mark.parametrize(("mix_ms", "short_ms", "wins"), [(9, 1, True), (9, 1.3, False), (5, 1.3, True)])
def test_only_a_large_gain_makes_up_for_a_size_that_gets_slower(tmp_path, mix_ms, short_ms, wins):
    def mixed(ms, short):
        return timing(ms, costs=[ms] * 7).replace(sizes=[timing(each, costs=[each] * 7) for each in (ms, short)])

    context, tuned = tuning_context("control_cnn", tmp_path), candidate(intra_op_num_threads="1")
    claims = {candidate(): 10, tuned: mix_ms}
    trials = [
        judge(n, 0, c, Attempt(evaluation=evaluation(ms)), context.spec) for n, (c, ms) in enumerate(claims.items())
    ]
    child = ScriptedChild(lambda _: evaluation(1).replace(timing=mixed(mix_ms, short_ms)), mixed(10, 1))
    winner = Finals(context, build_space(context), trials, child, Clock(Budget()), Observer()).run()
    assert winner.built == (tuned if wins else candidate())


@pytest.mark.parametrize(("full_ms", "one_ms", "padded_wins"), [(7, 7, False), (7, 1, True), (3, 3, True)])
def test_an_engine_that_pads_one_row_to_a_slow_batch_wins_only_by_far(tmp_path, full_ms, one_ms, padded_wins):
    def mixed(full, one):
        sizes = [timing(full, 16).replace(rows=16), timing(one).replace(rows=1)]
        return evaluation(full, rows=16).replace(timing=sizes[0].replace(sizes=sizes))

    context = tuning_context("control_cnn", tmp_path, search={"batchSizes": [16]})
    padded, tuned = candidate(batch_size=16, pin_dimensions="1"), candidate(batch_size=16, intra_op_num_threads="1")
    claims = {candidate(batch_size=16): mixed(12, 1), tuned: mixed(9, 1), padded: mixed(full_ms, one_ms)}
    assert scripted_winner(context, claims, lambda request: claims[request.built]) == (padded if padded_wins else tuned)


def test_on_a_busy_machine_the_winner_meets_a_baseline_that_does_not_spin(tmp_path):
    context, calm = tuning_context("control_cnn", tmp_path), candidate(**{"session.intra_op.allow_spinning": "0"})
    folder = Builder(context).build(calm).folder
    request = messages.Confirm(built=calm, folder=folder, baseline=candidate(), seconds=0.1)
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        figures = Evaluator(context).confirm(request)
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert figures.was_busy


@pytest.mark.parametrize(("calm_ms", "wins"), [(1, True), (2, False)])
def test_a_leader_that_loses_by_spinning_on_a_busy_machine_is_confirmed_with_calm_threads(tmp_path, calm_ms, wins):
    context = tuning_context("control_cnn", tmp_path, search={"precisions": ["fp32", "int8"]})
    threads, leader = {"session.intra_op.allow_spinning": "0"}, candidate("int8", quantization="static")
    calm = leader.replace(options=leader.options | threads)

    def raced(ms):
        return timing(ms).replace(costs=[ms * share for share in (0.99, 1, 1.01) * 4])

    class BusyChild(ScriptedChild):
        def ask(self, request, answer, timeout):
            figures = super().ask(request, answer, timeout)
            is_raced = isinstance(request, messages.Confirm) and request.baseline
            return figures.replace(was_busy=True, baseline_options=threads) if is_raced else figures

    child = BusyChild(lambda r: evaluation(1).replace(timing=raced(calm_ms if r.built == calm else 3)), raced(2))
    claims = enumerate({candidate(): 6, leader: 3}.items())
    trials = [judge(n, 0, each, Attempt(evaluation=evaluation(ms)), context.spec) for n, (each, ms) in claims]
    winner = Finals(context, build_space(context), trials, child, Clock(Budget()), Observer()).run()
    assert (winner.built, winner.trial, winner.speedup.value) == (
        (calm, trials[1], 2) if wins else (candidate(), trials[0], 1)
    )


@pytest.mark.parametrize("level", ["disabled", "basic"], ids=["as written", "too slow as written"])
def test_a_baseline_that_missed_the_accuracy_limit_does_not_win_by_passing_on_other_samples(tmp_path, level):
    right, as_written = (candidate(graph_optimization_level=each) for each in (level, "disabled"))
    claims = {candidate(): evaluation(1, error=0.5), as_written: evaluation(50)} | {right: evaluation(2)}
    context, exports = tuning_context("control_cnn", tmp_path, objective={"maxLatency": "10ms"}), []
    trials = [judge(n, 0, c, Attempt(evaluation=e), context.spec) for n, (c, e) in enumerate(claims.items())]

    class Child(ScriptedChild):
        def ask(self, request, answer, timeout):
            exports.extend([request] * isinstance(request, messages.Export))
            return super().ask(request, answer, timeout)

    times = {each: timing(ms, costs=[ms] * 7) for each, ms in ((candidate(), 1), (right, 2))}
    child = Child(lambda request: evaluation(1).replace(timing=times[request.built]), baseline=times[candidate()])
    winner = Finals(context, build_space(context), trials, child, Clock(Budget()), Observer()).run()
    assert (winner.built, winner.speedup.value) == (right, pytest.approx(0.5))
    assert [each.original_as_written for each in exports] == [True]


def test_a_disk_that_fills_up_while_the_winner_is_explained_does_not_lose_it(tmp_path, monkeypatch):
    def fill(*_):
        raise DiskFullError("It is full.")

    monkeypatch.setattr(Explainer, "contributions", fill)
    onnx.save(mixture({}), path := tmp_path / "mixture.onnx")
    status = enginetune.tune(str(path), target="cpu", trials=1, output=tmp_path / "out", progress=False)
    with enginetune.load(status.best.uri) as engine:
        assert "The disk had no room to measure what each setting adds" in engine.record.notes


def test_the_arithmetic_of_all_experts_is_no_floor_for_an_engine_that_runs_only_some(tmp_path):
    context = context_for(mixture({}), tmp_path, describe(DeviceKind.CPU))
    with Supervisor(context) as child:
        explainer = Explainer(build_space(context), [], child, Clock(Budget(time="10m")))
        assert explainer.floor(candidate(), Profiler(child))
        assert not explainer.floor(candidate(route_experts="1"), Profiler(child))
