import pytest

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.figures import OutputAccuracy, TaskAccuracy
from enginetune.api.messages import mentions_in
from enginetune.tuning.measure.accuracy import AccuracyReport
from enginetune.tuning.search import advice
from enginetune.tuning.search.trial import SAFE, Attempt, judge
from enginetune.tuning.search.worth import admitting, offers
from tests.builders import candidate, evaluation, spec


def report(drop=None, lead=0.9, **changes):
    outputs = [OutputAccuracy(name="y", **{"relative_error": 0.03, "cosine": 0.994} | changes)]
    scores = {"metric": "accuracy", "output": "y", "samples": 99, "original": 1, "value": 1, "low": 0, "high": 1}
    task = None if drop is None else TaskAccuracy(drop=drop, lead=lead, **scores)
    return AccuracyReport(outputs=[*outputs, OutputAccuracy(name="z.0", relative_error=0.02)], task=task)


@pytest.mark.parametrize(
    ("figures", "limits", "expected"),
    [
        (report(), {}, "spec.accuracy.maxRelativeError at 0.04"),
        (report(), {"maxRelativeError": 0.05, "minCosine": 0.999}, "spec.accuracy.minCosine at 0.992"),
        (
            report(0.011),
            {"task": {"maxDrop": 0.005}, "outputs": {"z.0": {"maxRelativeError": 0.001}}},
            "spec.accuracy.outputs.z.0.maxRelativeError at 0.027 and spec.accuracy.task.maxDrop at 0.015",
        ),
    ],
)
def test_the_named_limits_admit_a_trial_with_room_to_spare(figures, limits, expected):
    needs = admitting(figures, AccuracyLimits.model_validate(limits))
    assert needs == expected

    for mention in mentions_in(needs):
        place = limits
        for name in mention.path[2:-1]:
            place = place[name]
        place[mention.path[-1]] = float(needs[mention.end :].split()[1])
    assert SAFE - 0.05 < figures.worst(AccuracyLimits.model_validate(limits))[0] < SAFE + 1e-6


@pytest.mark.parametrize(
    "figures", [report(0, problem="has NaN"), report(0, relative_error=0.9), report(0.3, lead=0.5)], ids=range(3)
)
def test_no_limit_admits_a_wrong_answer(figures):
    assert admitting(figures, AccuracyLimits.model_validate({"task": {"maxDrop": 0.01}})) is None


def test_few_bits_are_held_against_the_best_of_more_bits_at_the_same_batch_size():
    rows = [
        ("fp32", 1, 9, 0),
        ("fp16", 1, 2, 0.001),
        ("int8", 1, 2.5, 0.03),
        ("int8", 1, 2.7, 0.04),
        ("int8", 1, 3, 0.005),
        ("fp16", 32, 30, 0.001),
        ("int8", 32, 10, 0.9),
        ("int8", 32, 20, 0.005),
    ]
    trials = [
        judge(n, 0, candidate(kind, size), Attempt(evaluation=evaluation(ms, error, size, kind)), spec())
        for n, (kind, size, ms, error) in enumerate(rows)
    ]

    needs = {offer.trial.number: offer.needs for offer in offers(trials, spec())}
    assert needs == {0: "", 1: "", 2: "spec.accuracy.maxRelativeError at 0.04", 4: "", 5: "", 6: None, 7: ""}
    assert advice.few_bits(trials, spec()) == (
        "In the trials, int8 had 0.8x the speed of fp16 at batch 1 (outside the limits), "
        "1.5x the speed of fp16 at batch 32"
    )
    assert advice.few_bits(trials[:2], spec()) is None


def test_what_an_option_gains_on_other_sizes_is_not_credited_to_fewer_bits():
    trials = []
    for kind, ms, on_the_mix in [("fp16", 6, 6), ("fp8", 5, 5), ("fp8", 5.5, 3)]:
        own = evaluation(ms, 0.001, 128, kind)
        own = own.replace(timing=own.timing.replace(mix_cost=on_the_mix))
        trials.append(judge(len(trials), 0, candidate(kind, 128), Attempt(evaluation=own, on_traffic=True), spec()))

    assert advice.few_bits(trials, spec()) == "In the trials, fp8 had 1.2x the speed of fp16 at batch 128"
