"""The finals on real engines, with trials that claim more than is true."""

import shutil

import pytest

from enginetune.api.errors import LimitsNotMetError
from enginetune.api.spec import Budget
from enginetune.backends.base import Workbench
from enginetune.measure.supervisor import Supervisor
from enginetune.model.prepared import Example, PreparedModel, Purpose, ShapePoint, write_examples
from enginetune.pipeline.observer import Observer
from enginetune.search.budget import Clock
from enginetune.search.finals import Finals
from enginetune.search.offers import build_space
from enginetune.search.trial import Attempt, judge
from tests.builders import candidate, evaluation, workbench


def finals(bench, claims):
    trials = [
        judge(number, 0, chosen, Attempt(evaluation=evaluation(ms), seconds=5), bench.spec)
        for number, (chosen, ms) in enumerate(claims.items())
    ]
    with Supervisor(bench) as child:
        contest = Finals(bench, build_space(bench), trials, child, Clock(Budget(trials=6)), Observer())
        return contest.run(), "\n".join(contest.notes)


def test_a_gain_that_does_not_repeat_is_not_reported(tmp_path):
    slower = candidate(graph_optimization_level="disabled", execution_mode="parallel", enable_cpu_mem_arena="0")
    winner, notes = finals(workbench("control_cnn", tmp_path), {candidate(): 2, slower: 1})
    assert winner.built == candidate()
    assert (winner.speedup.low, winner.speedup.high) == (1, 1)
    assert "No clear gain" in notes


def test_a_winner_that_fails_on_unseen_samples_gives_way(tmp_path):
    bench = workbench("control_cnn", tmp_path, accuracy={"maxRelativeError": 1e-4})
    winner, notes = finals(bench, {candidate(): 2, candidate("int8"): 1})
    assert winner.built == candidate()
    assert "Dropped in the finals, as output 'y' has a relative error" in notes


def test_the_last_check_uses_samples_that_the_search_never_saw(tmp_path):
    bench = workbench("control_cnn", tmp_path)
    model = PreparedModel.open(shutil.copytree(bench.model.folder, tmp_path / "prepared"))
    other = [Example(each.inputs, {"y": -each.outputs["y"]}) for each in model.examples(Purpose.HOLDOUT)]
    write_examples(model.folder, model.info.signature, Purpose.HOLDOUT, ShapePoint.OPT, other)
    with pytest.raises(LimitsNotMetError, match=r"nearest miss .* relative error of 2"):
        finals(Workbench(model, bench.spec, bench.device, tmp_path), {candidate(): 1})
