"""How the search shares its time out among back ends. The trials are scripted."""

import pytest

from enginetune.api.spec import BackendName, Precision
from enginetune.backends.options.shared import CUDA_GRAPH, FIXED_PROGRAMS
from enginetune.child import ChildFailure
from enginetune.tuning.search.budget import Costs
from enginetune.tuning.search.loop import StopReason
from enginetune.tuning.search.space import Axis, Branch, Space
from enginetune.tuning.search.trial import Observer, ranked
from tests.builders import evaluation
from tests.search_rig import Rig, axis

ORT, INDUCTOR = BackendName.ONNXRUNTIME, BackendName("inductor")
TF32, FP16, INT8 = Precision.TF32, Precision.FP16, Precision.INT8
GUESS = axis("guess", ("0", "1"), first_guess="1")
FIXED = Axis(FIXED_PROGRAMS, ("0", "1"), "1")


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def space_of(*compiler_axes, quick=(TF32, FP16), slow=(TF32, FP16), **fields):
    switches = [axis(f"o{number}", ("0", "1")) for number in range(6)]
    branches = {
        ORT: Branch(quick, (GUESS, *switches)),
        INDUCTOR: Branch(slow, (GUESS, *compiler_axes), slow_builds=True),
    }
    return Space(branches, (1,), (1,), TF32, **fields)


def steps(rig, space, script, **arguments):
    """Returns the back end and precision of each trial, and "repair" for each repair, in their order."""
    seen = []

    class Follower(Observer):
        def stage(self, text):
            seen.append("repair" if text.startswith("Repairing") else " ".join(text.split()[1:3]))

    search = rig.search(space, script, **arguments)
    search.listener = Follower()
    search.run()
    return seen


@pytest.mark.parametrize("named", [None, ["tf32", "fp16"]])
def test_every_first_guess_precedes_a_repair_and_only_the_fastest_is_repaired(rig, named):
    def script(chosen):
        ms = 20 if chosen.precision is TF32 else 10 if chosen.backend == ORT else 3
        return evaluation(ms, 1.0 * (chosen.precision is FP16 and not chosen.keep))

    seen = steps(rig, space_of(), script, keep=("fc",), fields={"search": {"precisions": named}})
    assert seen[:5] == ["onnxruntime tf32", "onnxruntime fp16", "inductor fp16", "repair", "inductor fp16"]
    assert all(step.startswith("inductor") for step in seen[5:])


def test_a_back_end_without_the_likeliest_precision_has_its_guess_before_others_have_a_second(rig):
    seen = steps(rig, space_of(slow=(INT8,)), lambda chosen: evaluation(1 if chosen.options else 2), trials=3)
    assert seen[1:] == ["onnxruntime fp16", "inductor int8"]


@pytest.mark.parametrize(("lag", "goes_on"), [(1.2, True), (2, False)])
def test_a_back_end_that_is_far_behind_gets_no_trial_after_its_first_guess(rig, lag, goes_on):
    space = space_of(axis("kernel", ("a", "b", "c")))
    rig.trials(space, lambda c: evaluation(9 if c.precision is TF32 else lag if c.backend == ORT else 1), trials=14)
    assert (sum(each.backend == ORT for each in rig.measured) > 2) == goes_on
    assert goes_on or {each.options.get("kernel") for each in rig.measured} == {None, "b", "c"}


def test_a_slow_build_is_not_given_up_for_one_disturbed_timing(rig):
    def script(chosen):
        return evaluation(2 if chosen.backend == ORT else 1 if CUDA_GRAPH.name in chosen.options else 9)

    trials = rig.trials(space_of(Axis(CUDA_GRAPH, ("0", "1"))), script, trials=8)
    assert ranked(trials)[0].candidate.backend == INDUCTOR


def test_a_back_end_that_is_behind_still_tries_a_precision_that_could_close_the_gap(rig):
    def script(chosen):
        return evaluation({TF32: 9, FP16: 2 if chosen.backend == ORT else 1, INT8: 0.9}[chosen.precision])

    trials = rig.trials(space_of(quick=(TF32, FP16, INT8)), script, trials=6)
    assert ranked(trials)[0].candidate.precision is INT8


def test_a_back_end_is_not_judged_by_the_probes_for_its_failed_guess(rig):
    options = tuple(axis(name, ("0", "1"), first_guess="1") for name in "abcd")
    space = Space({ORT: Branch((FP16,), options), INDUCTOR: Branch((FP16,), (GUESS,))}, (1,), (1,), TF32)

    def script(chosen):
        if "c" in chosen.options:
            raise ChildFailure("crashed")
        return evaluation(2 if chosen.backend == INDUCTOR else 1 if "d" in chosen.options else 9)

    assert ranked(rig.trials(space, script))[0].candidate.backend == ORT


@pytest.mark.parametrize(("int8_ms", "extended"), [(2.5, [FP16]), (1.8, [FP16, INT8])])
def test_programs_for_frequent_sizes_follow_the_first_guess_that_leads(rig, int8_ms, extended):
    def script(chosen):
        ms = 9 if chosen.backend == ORT else int8_ms if chosen.precision is INT8 else 2
        return evaluation(ms * (0.7 if FIXED.name in chosen.options else 1)).replace(build_seconds=100)

    trials = rig.trials(space := space_of(FIXED, slow=(FP16, INT8)), script, trials=4 + len(extended))
    assert rig.measured[3] == rig.measured[2].replace(options={"guess": "1", FIXED.name: "1"})
    assert [each.precision for each in rig.measured if FIXED.name in each.options] == extended
    assert Costs(space, trials[:3]).seconds(rig.measured[3]) < 100


def test_many_cheap_trials_of_another_back_end_do_not_end_the_gains_of_a_slow_builder(rig):
    def script(chosen):
        ms = 9 if chosen.precision is TF32 else 1.1 if chosen.backend == ORT else 1
        ms *= 0.8 if chosen.options.get("kernel") == "c" else 1
        return evaluation(ms).replace(build_seconds=100 if chosen.backend == INDUCTOR else 0.01)

    space = space_of(axis("kernel", ("a", "b", "c")), axis("layout", ("a", "b", "c")))
    trials = rig.trials(space, script, fields={"budget": {"trials": 60, "time": "1h"}})
    assert ranked(trials)[0].candidate.options["kernel"] == "c"
    assert rig.stop.reason is StopReason.NO_MORE_GAINS
