"""Which builds the search begins before their trials. The trials and the builder are scripted."""

import pytest

from enginetune.api.spec import BackendName, Precision
from enginetune.backends.options.option import Stage
from enginetune.child import ChildFailure, FailureKind
from enginetune.tuning.search.early_builds import EarlyBuilds
from enginetune.tuning.search.space import Branch, Space
from tests.builders import candidate, evaluation
from tests.search_rig import Rig, axis

INDUCTOR = BackendName("inductor")
AXES = (axis("layout", ("0", "1")), axis("graph", ("0", "1"), stage=Stage.SESSION))
BRANCHES = {
    BackendName.ONNXRUNTIME: Branch((Precision.FP32,), ()),
    INDUCTOR: Branch((Precision.FP32,), AXES, slow_builds=True),
}
SPACE = Space(BRANCHES, (1,), (1,), Precision.FP32)


class InstantBuilder:
    """Has spent 50 s on whatever it is asked for."""

    def __init__(self):
        self.pid, self.built = None, []

    def expect(self, candidates):
        self.built += candidates
        self.pid = 1 if candidates else self.pid

    def progress(self):
        return dict.fromkeys(self.built, 50.0)

    def halt(self):
        self.pid = None


def compiled(**options):
    return candidate(backend=INDUCTOR, **options)


def test_only_slow_builds_that_nobody_has_begun_are_made_ahead():
    early = EarlyBuilds(SPACE, builder := InstantBuilder())
    following = [candidate(), compiled(graph="1"), compiled(layout="1", graph="1"), compiled(layout="1")]
    early.begin(compiled(), following)
    early.begin(compiled(graph="1"), following)
    assert builder.built == [compiled(layout="1")]


def test_tensorrt_builds_with_the_device_to_itself():
    both = Space(BRANCHES | {BackendName.TENSORRT: Branch((Precision.FP32,), ())}, (1,), (1,), Precision.FP32)
    early = EarlyBuilds(both, builder := InstantBuilder())
    early.begin(candidate(), [compiled()])
    early.begin(candidate(backend="tensorrt"), [compiled(layout="1")])
    assert (builder.pid, builder.built) == (None, [compiled()])


def test_a_build_that_was_made_ahead_is_charged_to_its_first_trial(tmp_path):
    trials = Rig(tmp_path).trials(SPACE, lambda _: evaluation(1).replace(build_seconds=1), builder=InstantBuilder())
    seconds = [t.evaluation.build_seconds for t in trials if SPACE.build_of(t.candidate) == compiled()]
    assert seconds == [51, 1]


@pytest.mark.parametrize("is_crowded", [True, False])
def test_a_trial_that_fails_beside_a_build_is_judged_alone(tmp_path, is_crowded):
    builder, rig = InstantBuilder(), Rig(tmp_path)

    def script(chosen):
        if chosen == compiled() and (builder.pid or not is_crowded):
            raise ChildFailure("out of memory", kind=FailureKind.DEVICE)
        return evaluation(1)

    trials = rig.trials(SPACE, script, builder=builder)
    assert rig.measured.count(compiled()) == 2
    assert [bool(trial.evaluation) for trial in trials if trial.candidate == compiled()] == [is_crowded]
    if is_crowded:
        assert (len(trials), builder.built) == (5, [compiled()])
