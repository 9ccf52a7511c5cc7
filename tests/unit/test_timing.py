"""The statistics, and the rules for when to stop. Time here is a counter that the calls advance."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest

from enginetune.api.spec import Goal
from enginetune.tuning.measure import timing
from enginetune.tuning.measure.messages import Confirmation
from enginetune.tuning.measure.timing import ratio, typical
from enginetune.tuning.search.finalists import contenders, ranking
from tests import builders
from tests.builders import candidate


class Time:
    now = spinning_until = 0.0

    def monotonic(self):
        return self.now

    perf_counter = monotonic

    def sched_yield(self):
        self.now += 0.001

    def process_time(self):
        return min(self.now, self.spinning_until)

    def thread_time(self):
        return 0.0

    def workload(self, seconds, rows=1):
        def call():
            self.now += seconds()

        return timing.Workload(lambda: nullcontext([call]), rows)


@pytest.fixture
def time(monkeypatch):
    monkeypatch.setattr(timing, "time", Time())
    monkeypatch.setattr(timing, "os", timing.time)
    monkeypatch.setattr(timing, "has_runnable_threads", lambda: False)
    return timing.time


@pytest.mark.parametrize("count", [5, 7, 30])
def test_the_interval_holds_the_truth_about_95_times_in_100(count):
    noise = random.Random(0)
    intervals = [typical([2 * noise.lognormvariate(0, 0.1) for _ in range(count)]) for _ in range(2000)]
    assert 0.92 < sum(each.low <= 2 <= each.high for each in intervals) / 2000 < 0.98


def test_pairing_cancels_drift_and_trimming_a_disturbance():
    drift = [1 + step / 10 for step in range(10)]
    gain = ratio([2 * each for each in drift], [50, *drift[1:]])
    assert (gain.low, gain.high) == pytest.approx((2, 2))


def test_figures_leave_out_the_warm_up(time):
    durations = iter([1.0])
    result = timing.measure(time.workload(lambda: next(durations, 0.002), rows=8), Goal.LATENCY, seconds=1)
    assert (result.latency_ms.p50, result.latency_ms.p99, result.throughput) == (2, 2, 4000)


def test_a_noisy_call_is_repeated_longer_than_a_steady_one_and_a_loser_least(time):
    noise = random.Random(0)

    def calls(spread, **arguments):
        workload = time.workload(lambda: 0.01 * noise.lognormvariate(0, spread))
        return timing.measure(workload, Goal.LATENCY, seconds=5, **arguments).calls

    assert calls(0.1, to_beat=2) < calls(0) < calls(0.1) / 5


def test_a_race_finds_the_ratio_while_the_machine_slows_down(time):
    slow, fast = (time.workload(lambda ms=ms: ms / 1000 * (1 + time.now / 20)) for ms in (3, 2))
    result = timing.race({"slow": slow, "fast": fast}, Goal.LATENCY, seconds=10)
    speedup = result["fast"].speedup_over(result["slow"])
    assert speedup.low <= 1.5 <= speedup.high < 1.53


@pytest.mark.parametrize(("spread", "least", "most"), [(0.01, 1, 1.2), (0.04, 1.2, 4), (1, 6, 6.5)])
def test_a_race_takes_spare_time_only_while_its_answer_is_vague(time, spread, least, most):
    def restless(name):
        return time.workload(lambda: 0.002 * random.Random(f"{name}{time.now // 0.1}").lognormvariate(0, spread))

    timing.race({name: restless(name) for name in "ab"}, Goal.LATENCY, seconds=1, spare=5)
    assert least < time.now < most


def test_a_contender_is_not_timed_while_the_last_ones_threads_still_spin(time):
    last, crowded_until = None, 0

    def pooled(name):
        def seconds():
            nonlocal last, crowded_until
            if last != name:
                last, crowded_until = name, time.spinning_until
            taken = 0.004 if time.now < crowded_until else 0.002
            time.spinning_until = time.now + taken + 0.08
            return taken

        return time.workload(seconds)

    result = timing.race({name: pooled(name) for name in "ab"}, Goal.LATENCY, seconds=1)
    assert [each.latency_ms.p99 for each in result.values()] == [2, 2]


def test_a_thread_that_never_rests_does_not_stop_a_race(time):
    time.spinning_until = float("inf")
    result = timing.race({name: time.workload(lambda: 0.002) for name in "ab"}, Goal.LATENCY, seconds=1)
    assert [len(each.costs) for each in result.values()] == [timing.MIN_ROUNDS] * 2


def test_a_race_that_is_out_of_time_ends_with_few_rounds(time):
    result = timing.race({name: time.workload(lambda: 1) for name in "ab"}, Goal.LATENCY, seconds=1, spare=50, most=0)
    assert [len(each.costs) for each in result.values()] == [4, 4]


def test_a_race_that_is_out_of_time_goes_on_while_it_could_miss_a_twofold_gain(time):
    def restless(ms):
        return time.workload(lambda: ms / 1000 * random.Random(f"{ms}{time.now // 0.1}").lognormvariate(0, 0.6))

    result = timing.race({ms: restless(ms) for ms in (2, 4)}, Goal.LATENCY, seconds=0.2, spare=50, most=0)
    assert result[2].speedup_over(result[4]).low > 1.25
    assert time.now < 10


def test_waits_for_a_core_do_not_hide_a_gain(time):
    def preempted(ms):
        noise = random.Random(ms)
        return time.workload(lambda: ms / 1000 + 0.03 * (noise.random() < 0.3))

    result = timing.race({ms: preempted(ms) for ms in (1, 2)}, Goal.LATENCY, seconds=1, spare=2)
    assert result[1].speedup_over(result[2]).low > 1.25


@pytest.mark.parametrize(("costs", "stays_ahead"), [([2, 9, 1, 8, 12, 3, 10], True), ([6] * 7, False)])
def test_only_a_clear_race_overturns_a_clear_lead_in_the_trials(costs, stays_ahead):
    leader, other = candidate("int8"), candidate("bf16")
    timings = {leader: builders.timing(6, costs=costs), other: builders.timing(4, costs=[4] * 7)}
    assert contenders(timings, {leader: 2, other: 4}) == [leader] * stays_ahead + [other]


@pytest.mark.parametrize("plan_ms", [0.5, 15])
def test_a_change_of_size_counts_where_calls_mostly_follow_another_size(time, plan_ms):
    last = None

    def at(size):
        def seconds():
            nonlocal last
            has_changed, last = last != size, size
            return (1 + plan_ms * has_changed) / 1000

        return time.workload(seconds)

    with at("usual").calls() as (usual,):
        mix = replace(at("usual"), share=0.8, others=[replace(at("rare"), share=0.2, follows=usual)])
    result = timing.race({"mix": mix}, Goal.LATENCY, seconds=1)["mix"]
    assert [each.latency_ms.p50 for each in result.sizes] == [1, 1 + plan_ms]


def test_a_gain_that_only_disturbed_calls_show_is_not_claimed(time):
    noise = random.Random(0)
    spinning = time.workload(lambda: 0.001 if noise.random() < 0.2 else 0.004)
    result = timing.race({"spinning": spinning, "calm": time.workload(lambda: 0.002)}, Goal.LATENCY, seconds=5)
    most = result["spinning"].undisturbed_cost / result["calm"].undisturbed_cost
    figures = Confirmation(accuracy={"outputs": []}, timing=result["calm"], baseline=result["spinning"], memory_bytes=0)
    assert (figures.speedup().value, figures.replace(most_speedup=most).speedup().value) == (2, 0.5)


def test_an_error_in_one_thread_ends_a_block():
    def fail():
        raise RuntimeError("lost the device")

    with pytest.raises(RuntimeError, match="lost the device"):
        timing.measure(timing.Workload(lambda: nullcontext([fail, lambda: None]), 1), Goal.THROUGHPUT, seconds=1)


@pytest.mark.parametrize(
    ("plain_ms", "spread", "plain_wins"),
    [(1.01, 0, True), (1.06, 0, False), (1.1, 0, False), (1.06, 0.3, True), (1.3, 0.6, False), (2, 0.3, False)],
)
def test_a_tie_goes_to_the_plainer_and_more_exact(plain_ms, spread, plain_wins):
    plain, involved = candidate("fp32", a="1"), candidate("fp16")
    wobble = [1 + spread * sign for sign in (-1, -0.5, 0, 0, 0, 0.5, 1)]
    order = ranking(
        {
            involved: builders.timing(1, costs=[1] * 7),
            plain: builders.timing(plain_ms, costs=[plain_ms * each for each in wobble]),
        }
    )
    assert order == ([plain, involved] if plain_wins else [involved, plain])


@pytest.mark.parametrize(
    ("plain_ms", "spread", "plain_wins"), [(1.01, 0.1, True), (1.01, 0, False), (1.06, 0.3, False)]
)
def test_fewer_options_win_only_a_tie_that_is_both_close_and_in_doubt(plain_ms, spread, plain_wins):
    plain, involved = candidate(), candidate(a="1")
    costs = [plain_ms * (1 + spread * sign) for sign in (-1, -0.5, 0, 0, 0, 0.5, 1)]
    order = ranking({involved: builders.timing(1, costs=[1] * 7), plain: builders.timing(plain_ms, costs=costs)})
    assert (order[0] == plain) == plain_wins


@pytest.mark.parametrize(
    ("other", "wins"),
    [
        (candidate(batch_size=1, concurrency=2, a="1", b="1", c="1"), True),
        (candidate(batch_size=8, concurrency=1, a="1", b="1", c="1"), True),
        (candidate(batch_size=32, concurrency=2), False),
        (candidate(batch_size=8, concurrency=4), False),
        (candidate(batch_size=8, concurrency=2, backend="tensorrt"), False),
    ],
)
def test_only_lower_demands_make_up_for_a_doubtful_gap(other, wins):
    fastest = candidate(batch_size=8, concurrency=2, a="1", b="1")
    costs = [1.06 * (1 + 0.3 * sign) for sign in (-1, -0.5, 0, 0, 0, 0.5, 1)]
    order = ranking({fastest: builders.timing(1, costs=[1] * 7), other: builders.timing(1.06, costs=costs)})
    assert (order[0] == other) == wins
