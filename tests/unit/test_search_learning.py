"""What the search learns from times, profiles, crashes and a reference. The trials are scripted."""

import dataclasses

import optuna
import pytest

from enginetune.api.figures import LayerTime
from enginetune.api.spec import BackendName, Precision
from enginetune.api.status import brief
from enginetune.backends.options.option import LayerKind, OptionStage
from enginetune.child import ChildFailure
from enginetune.tuning.measure.messages import BUILDING, OperationCount
from enginetune.tuning.search import advice
from enginetune.tuning.search.budget import Costs
from enginetune.tuning.search.finalists import finalists
from enginetune.tuning.search.loop import Stop, StopReason
from enginetune.tuning.search.params import candidate_of, choices_in
from enginetune.tuning.search.profiler import read_profile
from enginetune.tuning.search.repairs import Bisection
from enginetune.tuning.search.sampler import GuidedSampler
from enginetune.tuning.search.space import Branch, Space
from enginetune.tuning.search.space_builder import build_space
from enginetune.tuning.search.steadiness import unsteadiness
from enginetune.tuning.search.trial import Attempt, judge, ranked
from tests.builders import candidate, evaluation, spec, timing, tuning_context
from tests.search_rig import Rig, axis, switches

CONVOLUTION, MATMUL = LayerKind.CONVOLUTION, LayerKind.MATMUL
FLOATS = (Precision.FP32, Precision.TF32, Precision.FP16, Precision.BF16)
LEVEL = axis("level", ("3", "5"), first_guess="5", slows_builds={"5": 4})
GRAPH = axis("graph", ("0", "1"), first_guess="1", stage=OptionStage.SESSION, fragile=True)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def space_of(*axes, precisions=(Precision.FP32,), untuned=Precision.FP32, **fields):
    return Space({BackendName.ONNXRUNTIME: Branch(precisions, axes)}, (1,), (1,), untuned, **fields)


def guessed(*names, **fields):
    return [axis(name, ("0", "1"), first_guess="1", **fields) for name in names]


def built_in(seconds, ms=1):
    return evaluation(ms).replace(build_seconds=seconds + 1, load_seconds=1)


def judged(figures):
    return [judge(n, 0, c, Attempt(evaluation=e), spec()) for n, (c, e) in enumerate(figures.items())]


def test_the_guided_sampler_drives_a_plain_optuna_study():
    space = switches(10)

    def objective(trial):
        chosen = candidate_of(space, {a: trial.suggest_categorical(a, v) for a, v in choices_in(space).items()})
        trial.set_constraint("no o2", float("o2" in chosen.options))
        return 0.7 ** len({"o1", "o2", "o7"} & set(chosen.options)) * 1.05 ** len(chosen.options)

    study = optuna.create_study(sampler=GuidedSampler(space, seed=0))
    study.optimize(objective, n_trials=45)
    assert candidate_of(space, study.best_params) == candidate(o1="1", o7="1")
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 45


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_optunas_samplers_ignore_first_guesses_and_repeat_nothing(rig, sampler):
    space = space_of(*guessed(*"abcdefghijkl"))
    rig.trials(space, trials=12, fields={"search": {"sampler": sampler}})
    assert len(set(rig.measured)) == 12
    assert rig.measured[0] == candidate()
    assert not any(map(space.is_first_guess, rig.measured))


def test_another_sampler_goes_on_with_the_study_until_every_configuration_is_tried(rig):
    rig.trials(switches(3), trials=3)
    assert len(rig.trials(switches(3), run="tpe", fields={"search": {"sampler": "tpe"}})) == len(rig.measured) == 8


def test_build_times_are_learned_for_each_choice():
    space = space_of(LEVEL, GRAPH, *guessed("a", "b"))
    figures = {candidate(): built_in(20)}
    assert Costs(space, judged(figures)).seconds(candidate(level="5")) == pytest.approx(84, rel=0.05)
    figures |= {candidate(level="5"): built_in(400), candidate(a="1"): built_in(20)}
    costs = Costs(space, judged(figures))
    assert costs.seconds(candidate(level="5", a="1")) == pytest.approx(400, rel=0.2)
    assert costs.seconds(candidate(b="1")) == pytest.approx(21, rel=0.2)
    assert costs.seconds(candidate(level="5", graph="1")) == 1


@pytest.mark.parametrize(("time", "is_started"), [("10m", True), ("200s", False)])
def test_a_slow_build_comes_after_the_quick_ones_and_only_if_it_can_finish(rig, time, is_started):
    def script(chosen):
        return built_in(400 if "level" in chosen.options else 100, 0.9 ** len(chosen.options))

    trials = rig.trials(space := space_of(LEVEL, GRAPH), script, fields={"budget": {"time": time}})
    assert rig.measured[:3] == [candidate(), candidate(graph="1"), *[candidate(level="5", graph="1")] * is_started]
    if not is_started:
        assert advice.longer_budget(rig.stop, trials, space).endswith("budget.time by at least 7m")


def test_first_guesses_that_slow_a_build_are_added_one_at_a_time(rig):
    profiles = axis("profiles", ("1", "4"), first_guess="4", slows_builds={"4": 4})
    rig.trials(space_of(LEVEL, profiles), lambda c: evaluation(0.9 ** len(c.options)))
    assert rig.measured[:3] == [candidate(), candidate(level="5"), candidate(level="5", profiles="4")]


@pytest.mark.parametrize(("halves", "order"), [(["bf16"], ["bf16", "int8"]), (["fp16", "bf16"], ["int8", "bf16"])])
def test_bf16_is_guessed_before_int8_only_where_there_is_no_fp16(rig, halves, order):
    space = space_of(*guessed("a"), precisions=tuple(map(Precision, ("fp32", *halves, "int8"))))
    rig.trials(space, lambda c: evaluation(1 if c.precision == "fp32" else 4), trials=6)
    assert [p for p in dict.fromkeys(each.precision for each in rig.measured) if p in order] == order


@pytest.mark.parametrize(("error", "named", "wide"), [(0.001, (), False), (0.009, (), True), (0.001, FLOATS, True)])
def test_once_fp16_has_won_with_room_to_spare_nothing_wider_is_tried(rig, error, named, wide):
    space = space_of(*guessed("a", "b"), precisions=FLOATS, untuned=Precision.TF32, named_precisions=frozenset(named))
    rig.trials(space, lambda c: evaluation(1, error) if c.precision == "fp16" else evaluation(4))
    assert any(each.precision in ("fp32", "tf32") for each in rig.measured[1:]) == wide


@pytest.mark.parametrize(("fp16_error", "is_tried_again"), [(0.002, False), (0.02, True)])
def test_bf16_that_fails_where_fp16_passes_is_not_tried_again(rig, fp16_error, is_tried_again):
    errors = {"fp32": 0, "fp16": fp16_error, "bf16": 0.002 if is_tried_again else 0.02}
    space = space_of(*guessed("a", "b", "c"), precisions=(Precision.FP32, Precision.FP16, Precision.BF16))
    rig.trials(space, lambda c: evaluation({"fp32": 4, "fp16": 1, "bf16": 1.1}[c.precision], errors[c.precision]))
    assert (sum(each.precision == "bf16" for each in rig.measured) > 1) == is_tried_again


def layers(*times):
    return [LayerTime(name="", operator=operator, ms=ms) for operator, ms, count in times for _ in range(count)]


@pytest.mark.parametrize(
    ("profile", "share_of_work", "suspects"),
    [
        (layers(("NhwcFusedConv", 4, 1), ("Gemm", 1, 4)), 0.01, [CONVOLUTION]),
        (layers(("Conv", 0.1, 40), ("Gemm", 0.1, 40)), 0.05, [CONVOLUTION]),
        (layers(("Conv", 0.1, 40), ("Gemm", 0.1, 40)), 0.4, []),
        (layers(("Convolution", 4, 1), ("Convolution", 0.1, 40), ("Gemm", 0.01, 1)), 0.99, [CONVOLUTION]),
        (layers(("Convert", 4, 1), ("Gemm", 1, 4)), 0.01, []),
        ([], 0.5, []),
    ],
)
def test_a_kind_of_layer_is_suspect_if_its_work_does_not_explain_its_time(profile, share_of_work, suspects):
    amounts = {CONVOLUTION: int(1000 * share_of_work), MATMUL: int(1000 * (1 - share_of_work))}
    assert read_profile(candidate(), profile, OperationCount(operations=amounts, values=amounts)).suspects == suspects


def test_a_slow_layers_options_are_dropped_first_and_the_next_precision_starts_without_them(rig):
    space = space_of(
        *guessed("nhwc", "bias", touches=CONVOLUTION), *guessed(*"abcd"), precisions=FLOATS, untuned=Precision.TF32
    )

    def script(chosen):
        ms = (10.7 if chosen.precision == "tf32" else 6) * 0.9 ** len(chosen.options.keys() & set("abcd"))
        return evaluation(ms + 4 * ("nhwc" in chosen.options), 0.001 * (chosen.precision != "tf32"))

    def examine(trial, *_):
        work = OperationCount(operations={CONVOLUTION: 1, MATMUL: 99}, values={CONVOLUTION: 1, MATMUL: 99})
        return read_profile(trial.candidate, layers(("Conv", 4, 1), ("MatMul", 0.05, 72)), work)

    rig.trials(space, script, trials=4, examine=examine)
    rest = dict.fromkeys("abcd", "1")
    assert rig.measured[2:] == [candidate("fp16", **rest), candidate("bf16", **rest)]


def crashing_if(is_bad, step=None):
    def script(chosen):
        if is_bad(set(chosen.options)):
            failure = ChildFailure("crashed with SIGSEGV")
            failure.step = step
            raise failure
        return evaluation(0.9 ** len(chosen.options))

    return script


NAMES = "abcdefghijklmnop"


@pytest.mark.parametrize(
    ("is_bad", "dropped", "most"),
    [
        *(((lambda options, name=name: name in options), 1, 7) for name in "agp"),
        (lambda options: {"b", "h", "n"} <= options, 1, 7),
        (lambda options: bool({"c", "m"} & options), 2, 12),
    ],
)
def test_the_options_that_crash_are_found_by_bisection_and_the_rest_is_kept(rig, is_bad, dropped, most):
    trials = rig.trials(space := space_of(*guessed(*NAMES)), crashing_if(is_bad), trials=most)
    kept = ranked(trials)[0].candidate.options
    assert len(kept) == len(NAMES) - dropped
    (note,) = Bisection(space, trials).notes()
    assert all(f"{name}=1" in note for name in set(NAMES) - set(kept))


def test_a_build_that_failed_is_not_made_again_for_another_option_of_the_session(rig):
    rig.trials(space_of(*guessed("a", "b"), GRAPH), crashing_if(lambda options: "a" in options, BUILDING))
    failed = [each.without(["graph"]) for each in rig.measured if "a" in each.options]
    assert len(failed) == len(set(failed)) == 2


def test_a_trial_that_met_a_slow_machine_is_not_hidden_by_it(rig):
    def script(chosen):
        slowdown = 2 if chosen.options == {"o1": "1"} else 1
        own = 5 if chosen.options == {"o1": "1"} else 8 if chosen.options == {"o0": "1"} else 10
        return evaluation(slowdown * own).replace(reference_cost=slowdown * 10 if chosen.options else None)

    trials = rig.trials(space := switches(2), script)
    assert [trial.candidate for trial in finalists(trials, space)] == [
        candidate(o0="1"),
        candidate(o1="1"),
        candidate(),
    ]
    assert "up to 2.0 times as long" in unsteadiness(trials, space, spec().objective.goal, candidate(), timing(10))


@pytest.mark.parametrize(("final_ms", "is_said"), [(268, True), (70, True), (145, False)])
def test_a_baseline_that_differs_between_the_search_and_the_finals_is_mentioned(final_ms, is_said):
    trials = judged({candidate(): evaluation(138)})
    goal = spec().objective.goal
    assert bool(unsteadiness(trials, switches(1), goal, candidate(), timing(final_ms))) == is_said


@pytest.mark.parametrize(("ms", "error", "is_said"), [(1, 0.03, True), (2.3, 0.03, False), (1, 1.0, False)])
def test_a_rejected_trial_is_mentioned_if_it_is_much_faster_and_nearly_right(ms, error, is_said):
    trials = judged({candidate(): evaluation(2.4), candidate("int8"): evaluation(ms, error)})
    sentence = advice.looser_limit(trials, trials[0], spec())
    assert bool(sentence) == is_said
    assert not is_said or all(part in sentence for part in ("2.4x", "int8", "0.03", "accuracy.maxRelativeError"))


def test_a_status_keeps_the_limit_that_would_admit_a_trial_with_a_long_reason():
    kept, missed = judged({candidate(): evaluation(2.4), candidate("int8"): evaluation(1, 0.03)})
    missed = missed.replace(reason=f"output '{'encoder/' * 30}' is too far off")
    assert "accuracy.maxRelativeError at 0.04" in brief([advice.looser_limit([kept, missed], kept, spec())])[0]


def test_a_quantized_model_that_is_wrong_as_it_comes_is_tried_with_exact_sums(rig, tmp_path):
    context = tuning_context("control_cnn", tmp_path, search={"backends": ["onnxruntime"]})
    info = context.model.info
    model = dataclasses.replace(context.model, info=info.replace(facts=info.facts.replace(precision="int8")))
    space = build_space(dataclasses.replace(context, model=model))
    exact = "session.x64quantprecision"
    trials = rig.trials(space, lambda chosen: evaluation(1, 0 if exact in chosen.options else 0.07), trials=2)
    assert ranked(trials)[0].candidate == candidate(**{exact: "1"})


def test_an_interrupted_trial_is_tried_again_without_an_option_that_has_proved_ineffective(rig):
    study = rig.search(switches(2)).study
    study.withdraw(study.claim(interrupted := candidate(o0="1", o1="1"), limit=9))
    study.record_ineffective(interrupted, ["o0"])
    assert study.snapshot().interrupted == [candidate(o1="1")]


@pytest.mark.parametrize(
    ("is_reached", "untried", "asks_for_more"), [(False, "fp32", True), (True, "fp32", False), (True, "int8", True)]
)
def test_at_the_floor_only_a_narrower_precision_is_worth_a_longer_search(is_reached, untried, asks_for_more):
    floor, stop = (
        advice.Floor(Precision.FP32, is_reached, "floor"),
        Stop(StopReason.OUT_OF_TRIALS, {candidate(untried): 1}),
    )
    assert advice.without_contradiction("more", None, floor, stop, [], spec()) == ["more"] * asks_for_more + ["floor"]
