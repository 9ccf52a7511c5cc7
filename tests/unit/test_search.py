"""The search loop on a real study. What a trial measures is scripted, so that outcomes are certain."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import BackendName, Precision
from enginetune.backends import shared_cache
from enginetune.backends.registry import backend
from enginetune.child import ChildFailure
from enginetune.store.objects import Store
from enginetune.tuning.search.caches import SharedCaches, leave_hint, read_hints
from enginetune.tuning.search.explain import reversals
from enginetune.tuning.search.finalists import finalists, needs_race
from enginetune.tuning.search.loop import StopReason
from enginetune.tuning.search.repairs import Repairs
from enginetune.tuning.search.space import Branch, Space
from enginetune.tuning.search.trial import Attempt, judge, pareto_front, precision_by_batch, ranked
from tests.builders import candidate, evaluation, tuning_context
from tests.damage import DAMAGES
from tests.search_rig import Rig, axis, switches

THREADS = backend("onnxruntime").options["intra_op_num_threads"]
BOTH = (Precision.FP32, Precision.INT8)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def faster_with(*names):
    return lambda chosen: evaluation(0.8 ** len(set(names) & set(chosen.options)) * 1.03 ** len(chosen.options))


def test_a_small_space_is_measured_once_each_starting_with_the_baseline(rig):
    trials = rig.trials(switches(3))
    assert rig.measured[0] == candidate()
    assert len(rig.measured) == len(set(rig.measured)) == len(trials) == 8
    assert rig.stop.reason is StopReason.EXHAUSTED


def test_the_best_of_4096_is_found_and_the_search_ends_by_itself(rig):
    trials = rig.trials(switches(12), faster_with("o1", "o5", "o9"), trials=100)
    assert ranked(trials)[0].candidate == candidate(o1="1", o5="1", o9="1")
    assert rig.stop.reason is StopReason.NO_MORE_GAINS


def test_an_earlier_winner_is_tried_straight_after_the_baseline(rig):
    rig.trials(switches(8), trials=2, hints=[candidate(o2="1", o7="1", gone="1")])
    assert rig.measured == [candidate(), candidate(o2="1", o7="1")]


@pytest.mark.parametrize(("fp16_ms", "third"), [(1, Precision.INT8), (3, Precision.TF32)])
def test_where_fp16_leads_the_wider_precisions_wait_for_eight_bits(rig, fp16_ms, third):
    space = switches(1, (Precision.FP32, Precision.TF32, Precision.FP16, Precision.INT8))
    times = {Precision.FP16: fp16_ms}
    rig.trials(space, lambda chosen: evaluation(times.get(chosen.precision, 2), precision=chosen.precision), trials=3)
    assert [each.precision for each in rig.measured] == [Precision.FP32, Precision.FP16, third]


def test_workers_share_the_budget_and_never_measure_the_same(rig):
    searches = [rig.search(switches(8), trials=12, worker=worker) for worker in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda search: search.run(), searches))
    assert len(rig.measured) == len(set(rig.measured)) == len(searches[0].wait_for_others().trials) == 12


def test_an_interrupted_trial_is_tried_again_and_finished_ones_are_not(rig):
    def interrupt_the_third(chosen):
        if len(rig.measured) == 3:
            raise KeyboardInterrupt
        return evaluation(1)

    with pytest.raises(KeyboardInterrupt):
        rig.trials(switches(5), interrupt_the_third)
    trials = rig.trials(switches(5), trials=5)
    assert rig.measured[2] == rig.measured[3]
    assert [trial.candidate for trial in trials] == rig.measured[:2] + rig.measured[3:]
    assert {trial.outcome for trial in trials} == {"completed"}


@pytest.mark.parametrize(("deaths", "outcome"), [(1, "completed"), (2, "failed")])
def test_a_candidate_is_blamed_only_when_its_worker_dies_twice(rig, deaths, outcome):
    for _ in range(deaths):
        study = rig.search(switches(1)).study
        study.recover()
        assert study.claim(candidate(o0="1"), limit=9)
    by_candidate = {trial.candidate: trial.outcome for trial in rig.trials(switches(1))}
    assert by_candidate == {candidate(): "completed", candidate(o0="1"): outcome}


def test_a_crash_is_one_failed_trial_with_its_log(rig):
    def crash(chosen):
        if chosen.options == {"o1": "1"}:
            raise ChildFailure("crashed with SIGSEGV", "the log")
        return evaluation(1)

    trials = rig.trials(switches(2), crash)
    assert [(t.reason, t.log) for t in trials if t.outcome == "failed"] == [("crashed with SIGSEGV", "the log")]
    assert len(trials) == 4


def test_failures_of_a_broken_machine_are_forgotten(rig):
    def broken(chosen):
        raise ChildFailure("cuDNN is missing")

    assert len(rig.trials(switches(8), broken)) == 6
    assert {trial.outcome for trial in rig.trials(switches(8), trials=3)} == {"completed"}


def test_changed_limits_judge_the_stored_figures_again(rig):
    strict = rig.trials(switches(1), faster_with("o0"), fields={"objective": {"maxLatency": "1ms"}})
    assert [trial.reason for trial in strict] == ["p99 latency is 1.1 ms; spec.objective.maxLatency is 1ms", None]
    loose = rig.trials(switches(1), run="later")
    assert [trial.outcome for trial in loose] == ["completed"] * 2
    assert len(rig.measured) == 2


def test_a_wider_space_gets_a_budget_of_its_own_and_keeps_the_old_trials(rig):
    rig.trials(switches(3), trials=3)
    trials = rig.trials(switches(3, BOTH), trials=3, run="wider")
    assert len(trials) == len(set(rig.measured)) == len(rig.measured) == 6
    assert "int8" in {chosen.precision for chosen in rig.measured}


def test_a_run_that_resumes_after_an_upgrade_with_new_options_keeps_its_count(rig):
    rig.trials(switches(3), trials=3)
    assert len(rig.trials(switches(4), trials=3)) == len(rig.measured) == 3


def test_smaller_batches_are_searched_when_the_largest_does_not_fit(rig):
    def script(chosen):
        if chosen.batch_size == 32:
            raise ChildFailure("ran out of memory")
        return evaluation(1, rows=chosen.batch_size)

    trials = rig.trials(switches(4, tuple(Precision), (1, 8, 32)), script, 8, {"objective": {"goal": "throughput"}})
    assert ranked(trials)[0].candidate.batch_size == 8


def inexact_int8(ms):
    def script(chosen):
        narrow = chosen.precision == "int8"
        error = 0.1 if narrow and not chosen.keep else 0
        return evaluation(ms if narrow else 1, error, chosen.batch_size, chosen.precision)

    return script


def test_a_fast_but_inexact_precision_is_repaired_and_competes(rig):
    trials = rig.trials(switches(1, BOTH), inexact_int8(0.5), keep=("fc",))
    assert [t.candidate.keep for t in trials if t.candidate.precision == "int8"] == [(), ("fc",), ("fc",)]
    assert ranked(trials)[0].candidate.keep == ("fc",)


def test_a_slow_one_is_not_worth_repairing_and_a_hopeless_one_is_dropped(rig, tmp_path):
    assert not any(trial.candidate.keep for trial in rig.trials(switches(1, BOTH), inexact_int8(2), keep=("fc",)))
    trials = Rig(tmp_path / "other").trials(switches(2, BOTH), inexact_int8(0.5), keep=None)
    assert sum(trial.candidate.precision == "int8" for trial in trials) == 1


@pytest.mark.parametrize(
    ("repaired_ms", "other_error", "again"), [(1.2, 0.1, False), (1.2, 0.03, True), (0.9, 0.1, True)]
)
def test_after_a_repair_that_did_not_pay_only_a_much_smaller_error_gets_another(rig, repaired_ms, other_error, again):
    branch = Branch(BOTH, (axis("quantization", ("dynamic", "balanced")),))
    space = Space({BackendName.ONNXRUNTIME: branch}, (1,), (1,), Precision.FP32)

    def script(chosen):
        if chosen.precision == "fp32":
            return evaluation(1)
        error = other_error if chosen.options else 0.1
        return evaluation(*((repaired_ms, 0) if chosen.keep else (0.5, error)), 1, "int8")

    repaired = [trial.candidate.options for trial in rig.trials(space, script, keep=("fc",)) if trial.candidate.keep]
    assert repaired == [{}] + [{"quantization": "balanced"}] * again


def test_a_repair_is_judged_against_as_many_calls_in_flight(tmp_path):
    context = tuning_context("control_cnn", tmp_path, objective={"goal": "throughput"})
    figures = {
        candidate(): evaluation(1),
        candidate("int8"): evaluation(0.5, error=0.1),
        candidate("int8").replace(keep=("fc",)): evaluation(0.7),
        candidate(concurrency=2): evaluation(0.55),
        candidate("int8", concurrency=2, quantization="balanced"): evaluation(0.27, error=0.06),
    }
    trials = [judge(n, 0, c, Attempt(evaluation=e), context.spec) for n, (c, e) in enumerate(figures.items())]
    repairs = Repairs(context)
    assert repairs.due(trials, {repairs.family(candidate("int8")): ("fc",)}, worker=0) == trials[-1]


def test_a_repair_that_failed_is_tried_again_by_a_later_run(rig):
    rig.trials(switches(1, BOTH), inexact_int8(0.5), keep=None)
    assert ranked(rig.trials(switches(1, BOTH), inexact_int8(0.5), keep=("fc",), run="longer"))[0].candidate.keep


def test_every_precision_is_tried_at_every_batch_size_and_summed_up(rig):
    def script(chosen):
        setup, per_row = (3, 0.05) if chosen.precision == "int8" else (1, 0.2)
        return evaluation(setup + per_row * chosen.batch_size, 0, chosen.batch_size, chosen.precision)

    search = rig.search(switches(6, BOTH, (1, 32)), script, trials=4, fields={"objective": {"goal": "throughput"}})
    search.run()
    trials = search.wait_for_others().trials
    table = [(cell.precision, cell.batch_size) for cell in precision_by_batch(trials, search.spec)]
    assert table == [("fp32", 1), ("fp32", 32), ("int8", 1), ("int8", 32)]
    assert [(point.precision, point.batch_size) for point in pareto_front(trials, search.spec)] == [table[0], table[3]]


@pytest.mark.parametrize(("calls", "threads"), [(2, "4"), (8, "1"), (16, "1")])
def test_parallel_calls_are_soon_tried_with_the_cores_shared_out(rig, calls, threads):
    pool = axis("threads", ("0", "8", "4", "2", "1"), first_guess="8", for_parallel_calls=THREADS.for_parallel_calls)
    options = (pool, *switches(8).branches[BackendName.ONNXRUNTIME].options)
    space = Space({BackendName.ONNXRUNTIME: Branch((Precision.FP32,), options)}, (1,), (1, calls), Precision.FP32)
    rig.trials(space, trials=3, fields={"objective": {"goal": "throughput"}})
    assert rig.measured[-1] == candidate(threads=threads).replace(concurrency=calls)


def test_each_setting_of_the_winner_is_turned_back_alone():
    winner = candidate("int8", o0="1", o1="1").replace(keep=("fc",))
    assert reversals(winner, switches(2, BOTH)) == {
        "precision": candidate(o0="1", o1="1"),
        "o0": winner.replace(options={"o1": "1"}),
        "o1": winner.replace(options={"o0": "1"}),
    }


def test_cache_files_and_their_removal_reach_other_workers(tmp_path):
    store = Store(str(tmp_path / "store"))

    def worker(name, version="11"):
        context = tuning_context("control_cnn", tmp_path / name)
        caches = SharedCaches(store, context, {"tensorrt": version})
        caches.sync()
        return caches, context.shared("tensorrt")

    first, folder = worker("first")
    (folder / "a").write_text("timings")
    first.sync()
    second, folder = worker("second")
    (folder / "a").rename(folder / "merged")
    second.sync()
    assert {path.name: path.read_text() for path in worker("third")[1].iterdir()} == {"merged": "timings"}
    assert not list(worker("upgraded", version="12")[1].iterdir())


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cache_file_or_hint_is_left_out(tmp_path, damage):
    store = Store(str(tmp_path / "store"))
    first, second = (tuning_context("control_cnn", tmp_path / name) for name in ("first", "second"))
    shared_cache.write(first.shared("inductor"), "program", ".pt2", b"compiled")
    SharedCaches(store, first, {"inductor": "2"}).sync()
    leave_hint(store, first, candidate(batch_size=8))
    assert read_hints(store, second) == [candidate(batch_size=8)]
    for key in store.sizes():
        DAMAGES[damage](store, key)
    (caches := SharedCaches(store, second, {"inductor": "2"})).sync()
    assert shared_cache.read(second.shared("inductor"), "program", ".pt2") == {}
    caches.sync()
    assert (store.sizes("caches"), read_hints(store, second)) == ({}, [])


def test_a_default_build_races_but_cannot_win_against_an_option_that_the_job_asked_for(rig):
    branch = Branch((Precision.FP32, Precision.FP16), (axis("portable", ("0", "1")),), {"portable": ("1",)})
    space = Space({BackendName.TENSORRT: branch}, (1,), (1,), Precision.FP32)

    def script(chosen):
        ms = 9 if chosen.backend == "onnxruntime" else 2 + len(chosen.options)
        return evaluation(ms, error=0.1 if chosen.precision == "fp16" else 0)

    entrants = [trial.candidate for trial in finalists(rig.trials(space, script), space)]
    assert entrants == [candidate(backend="tensorrt", portable="1"), candidate(backend="tensorrt"), candidate()]
    assert [space.may_win(entrant) for entrant in entrants] == [True, False, True]


@pytest.mark.parametrize(("ms", "races"), [(1.05, True), (1.5, True), (2, False)])
def test_an_experts_pick_races_the_baseline_unless_its_trial_was_far_behind(rig, ms, races):
    branch = Branch((Precision.FP32,), (axis("known", ("0", "1"), first_guess="1"), axis("other", ("0", "1"))))
    space = Space({BackendName.ONNXRUNTIME: branch}, (1,), (1,), Precision.FP32)
    times = {candidate(): 1, candidate(known="1"): ms}

    entrants = finalists(rig.trials(space, lambda chosen: evaluation(times.get(chosen, 1.3))), space)

    assert [trial.candidate for trial in entrants] == [candidate()] + [candidate(known="1")] * races
    assert needs_race(entrants, space) == races


@pytest.mark.parametrize(("refused", "tries"), [("late", 3), ("early", 4)])
def test_an_experts_pick_that_fails_is_tried_without_what_is_most_often_refused(rig, refused, tries):
    names = {"early", "late", "a", "b", "c"}
    axes = tuple(axis(name, ("0", "1"), first_guess="1", fragile=len(name) > 1) for name in sorted(names))
    branch = Branch((Precision.FP32,), axes)

    def script(chosen):
        if refused in chosen.options:
            raise ChildFailure("refused")
        return evaluation(1)

    trials = rig.trials(Space({BackendName.ONNXRUNTIME: branch}, (1,), (1,), Precision.FP32), script, trials=tries)
    assert set(trials[-1].candidate.options) == names - {refused}


def test_a_study_of_format_1_resumes_with_its_trials_and_its_repair(rig):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/study", rig.folder / "store/study")
    # A repair is stored for the device that it was found on.
    recorded_on = DeviceInfo(kind="cpu", name="AMD EPYC", cores=2)
    trials = rig.trials(switches(1, BOTH), inexact_int8(0.5), fields={"device": recorded_on})
    assert [trial.outcome for trial in trials] == ["completed", "rejected", "completed", "completed", "completed"]
    assert set(rig.measured) == {candidate(o0="1"), candidate("int8", o0="1").replace(keep=("fc",))}


@pytest.mark.parametrize(("error", "is_dropped"), [(0.001, True), (0.006, False)])
def test_a_leader_with_accuracy_to_spare_is_tried_without_what_buys_it(rig, error, is_dropped):
    options = axis("careful", ("0", "1"), "1", buys_accuracy=True), axis("fused", ("0", "1"), "1")
    space = Space({BackendName.ONNXRUNTIME: Branch((Precision.FP32,), options)}, (1,), (1,), Precision.FP32)
    trials = rig.trials(space, lambda chosen: evaluation(1 if chosen.options else 2, error), trials=2)
    opening = rig.last.proposer.opening(trials, {trial.candidate for trial in trials}, lambda chosen: chosen)
    assert [each.options for each in opening] == [{"fused": "1"}] * is_dropped
