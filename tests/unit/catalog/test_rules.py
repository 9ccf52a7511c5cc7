"""Which engine is current, and the regression check's verdict."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginetune.api.catalog import PromotionState, Slot
from enginetune.api.engine import Comparison, ShapeChange
from enginetune.api.spec import Promotion, Target
from enginetune.catalog.rules.admission import Arrival, decide, reusable, reuse_key
from enginetune.catalog.rules.listing import Listing
from enginetune.catalog.rules.regression import (
    breaking_changes,
    by_records,
    concluded,
    is_slower,
    regression_note,
    verdict,
    with_wider_sizes,
)
from enginetune.catalog.rules.succession import current_names, current_of, promotion, retirement
from tests.builders import spec
from tests.engines import H100, L4, entry

SLOT = Slot("default", "token_ids", "cpu")
NEW_WEIGHTS = {"name": "token_ids", "digest": "sha256:other"}


def admitted(entries, new, found=None):
    decided = decide(Listing(entries), Arrival(new.replace(spec=new.spec.replace(comparison=found))))
    return [*entries, decided], decided.spec.comparison


def promoted(entries, chosen, pin):
    changes = {old.name: state for old, state in promotion(entries, chosen, pin=pin)}
    return [each.replace(state=changes.get(each.name, each.state)) for each in entries]


def test_each_namespace_model_and_target_has_its_own_current_engine():
    entries = []
    others = [entry("b", namespace="other"), entry("c", target="big"), entry("d", model={"name": "x", "digest": "1"})]
    for new in [entry("old"), entry("a"), *others]:
        entries, _ = admitted(entries, new)
    assert current_names(entries) == {"a", "b", "c", "d"}


@pytest.mark.parametrize(("ms", "current"), [(0.5, "new"), (1.04, "new"), (1.07, "old"), (3.8, "old")])
def test_recorded_figures_hold_back_a_slowdown_beyond_noise(ms, current):
    entries, comparison = admitted([entry("old", revision=1)], entry("new", ms=ms))
    assert current_of(entries, SLOT).name == current
    assert "by recorded figures" in verdict(comparison)


@pytest.mark.parametrize("shape", ["min", "max"])
def test_one_slower_shape_is_enough(shape):
    shapes = {name: {"p50": 2 if name == shape else 0.5, "p99": 3} for name in ("min", "opt", "max")}
    found = by_records("old", entry("old").spec, entry("new", ms=0.5, shapeLatencyMs=shapes).spec, "why")
    assert found.regressed
    assert f"0.50x the speed of old at the {shape} shape" in verdict(found)


def test_only_equal_shapes_are_compared_by_their_records():
    wider = entry("new", shapes={"seq": {"min": 2, "opt": 16, "max": 512}})
    assert [change.shape for change in by_records("old", entry("old").spec, wider.spec, "why").shapes] == ["min", "opt"]


def test_throughput_is_compared_by_the_sample():
    old = entry("old", goal="throughput")
    new = entry("new", goal="throughput", batchSize=8, ms=4, throughput=2000)
    assert {change.speedup for change in by_records("old", old.spec, new.spec, "why").shapes} == {2}


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ({"device": H100}, {"device": L4}, "H100"),
        ({}, {"device": {"kind": "cpu", "name": "Another CPU", "cores": 1}}, "another device"),
        ({}, {"batchSize": 8}, "another batch size"),
        ({"device": H100}, {"device": H100, "io": "device"}, "io: host"),
    ],
)
def test_an_engine_that_cannot_be_compared_waits_for_a_person(old, new, why):
    entries, comparison = admitted([entry("old", revision=1, **old)], entry("new", ms=0.1, **new))
    assert (current_of(entries, SLOT).name, entries[-1].state.held) == ("old", "not-compared")
    assert regression_note(comparison).startswith("Not compared with old: ")
    assert why in verdict(comparison)


@pytest.mark.parametrize(
    ("new", "result", "why"),
    [
        ({"constantOutputs": []}, "passed", "1.00x"),
        ({"constantOutputs": [], "ms": 8}, "regressed", "0.12x"),
        ({"constantOutputs": ["y"]}, "regressed", "its output y is the same for every input"),
        ({}, "inconclusive", "records cannot vouch for new weights"),
        ({"constantOutputs": [], "shapes": {"seq": 16}}, "regressed", "it serves seq at 16, not at 2 to 64"),
    ],
)
def test_new_weights_are_checked_even_by_their_records(new, result, why):
    entries, comparison = admitted([entry("old", revision=1)], entry("new", model=NEW_WEIGHTS, **new))
    assert (comparison.result, current_of(entries, SLOT).name) == (result, "new" if result == "passed" else "old")
    assert why in verdict(comparison)


@pytest.mark.parametrize(
    ("served", "was_served", "result"),
    [((1, 512), (2, 64), "passed"), ((1, None), (1, 512), "passed"), ((1, 512), (1, 512), "inconclusive")],
)
def test_a_doubt_about_the_speed_does_not_hold_back_a_wider_engine_of_the_same_weights(served, was_served, result):
    old, new = (entry(name, serves=serving(*ends)).spec for name, ends in (("old", was_served), ("new", served)))
    assert with_wider_sizes(concluded(timed(0.8, 1.1)), old, new).result == result
    assert with_wider_sizes(concluded(timed(0.5, 0.6)), old, new).result == "regressed"
    assert with_wider_sizes(concluded(timed(0.8, 1.1)), old, entry("new", model=NEW_WEIGHTS).spec).result != "passed"


def test_the_sizes_that_are_served_count_and_not_those_of_the_samples():
    old = entry("old", serves=serving(1, 512)).spec
    assert breaking_changes(old, entry("new", serves=serving(1, 512), shapes={"seq": 16}).spec) == []
    assert breaking_changes(old, entry("new", serves=serving(1, 64)).spec) == [
        "it serves seq at 1 to 64, not at 1 to 512"
    ]


def serving(low, high):
    return {"sizes": {"seq": {"min": low, "max": high, "tunedMin": 2, "tunedMax": 64}}}


def timed(low, high, **fields):
    change = ShapeChange(shape="opt", before_ms=1, after_ms=1, speedup=(low * high) ** 0.5, low=low, high=high)
    return Comparison(against="old", method="side-by-side", goal="latency", shapes=[change], **fields)


@pytest.mark.parametrize(
    ("low", "high", "result"),
    [(0.97, 1.02, "passed"), (1.2, 3, "passed"), (0.6, 1.48, "inconclusive"), (0.5, 0.96, "regressed")],
)
def test_a_pass_has_to_rule_a_slowdown_out(low, high, result):
    found = concluded(timed(low, high))
    entries, _ = admitted([entry("old", revision=1)], entry("new"), found)
    assert (found.result, current_names(entries)) == (result, {"new" if result == "passed" else "old"})
    assert regression_note(found).startswith(result.capitalize())


@pytest.mark.parametrize(
    ("drop", "low", "limit", "result"),
    [
        (0.02, -0.01, None, "passed"),
        (0.2, 0.1, None, "regressed"),
        (0.02, -0.01, 0.01, "inconclusive"),
        (0.2, 0.1, 0.3, "passed"),
    ],
)
def test_the_task_may_drop_by_the_jobs_limit(drop, low, limit, result):
    figures = {"original": 0.9, "value": 0.9 - drop, "drop": drop, "low": low, "high": 0.3}
    task = {"metric": "accuracy", "output": "y", "samples": 100, **figures}
    assert concluded(timed(1, 1, task=task), max_drop=limit).result == result


@pytest.mark.parametrize(
    ("fields", "result"),
    [({"method": "none"}, "not-compared"), ({"regressed": True}, "regressed"), ({}, "passed")],
)
def test_a_comparison_of_format_1_has_a_result(fields, result):
    assert (
        Comparison.model_validate({"against": "a", "method": "recorded", "goal": "latency"} | fields).result == result
    )


@pytest.mark.parametrize(("high", "slower"), [(0.96, True), (0.98, False), (1.1, False)])
def test_side_by_side_the_whole_interval_must_be_slower(high, slower):
    assert is_slower(ShapeChange(shape="opt", before_ms=1, after_ms=1.1, speedup=0.9, low=0.8, high=high)) == slower


def test_a_comparison_counts_only_while_its_engine_is_current():
    passed = Comparison(against="old", method="side-by-side", goal="latency")
    entries = [entry("old", revision=1)]
    assert current_names(admitted(entries, entry("new", ms=2), passed)[0]) == {"new"}
    entries.append(entry("meanwhile", revision=2))
    assert current_names(admitted(entries, entry("new", ms=2), passed)[0]) == {"meanwhile"}


def test_only_the_same_search_in_the_same_slot_is_reused():
    entries = [entry("theirs", namespace="other", reuse_key="w"), entry("ours", reuse_key="v")]
    assert reusable(entries, SLOT, "w") == []
    assert reusable(entries, SLOT, "v")[0].name == "ours"


def test_reuse_promotes_only_an_engine_whose_job_has_stopped_asking_for_a_person():
    def again(entries, known, promotion=Promotion.AUTO):
        return decide(Listing(entries), Arrival(known, promotion)).state

    first, second = entry("v1", revision=1, ms=5), entry("v2", revision=2, model=NEW_WEIGHTS)
    assert again([first, second], first) == first.state
    waiting = entry("v3", held="manual", comparison=timed(1, 1).replace(against="v2"))
    assert again([second, waiting], waiting, Promotion.MANUAL) == waiting.state
    assert again([second, waiting], waiting) == PromotionState(revision=3)
    assert again([second, waiting, entry("v4", revision=3)], waiting) == waiting.state


def test_weights_that_were_never_checked_wait_for_a_person_even_as_the_first_engine():
    for entries in ([], [entry("old", revision=1)]):
        assert admitted(entries, entry("new", accuracy=None), timed(1, 1))[0][-1].state.held == "unchecked"


@pytest.mark.parametrize(
    ("current", "late", "held"),
    [
        ("2026-52", "2026-51", True),
        ("v10", "v9", True),
        ("v9", "v10", False),
        ("3fa9c2d", "1b2c3d4", False),
        ("v2-checkpoint-100", "v1-checkpoint-900", True),
        ("27-12-2026", "03-01-2027", False),
        ("week52", "week1", False),
    ],
)
def test_an_earlier_version_that_finishes_later_does_not_take_over(current, late, held):
    entries = [entry("old", revision=1, model=NEW_WEIGHTS | {"version": current})]
    new = entry("new", model={"name": "token_ids", "digest": "sha256:late", "version": late})
    assert (admitted(entries, new, timed(1, 1))[0][-1].state.held == "superseded") == held


@pytest.mark.parametrize(("revision", "held"), [(0, None), (1, "superseded")])
def test_pruned_weights_may_try_again_unless_they_have_served(revision, held):
    current = entry("old", revision=2)
    pruned = entry("gone", revision=revision, regressed=not revision, model=NEW_WEIGHTS, comparison=timed(0.5, 0.5))
    ((_, state),) = retirement([current, pruned], [pruned])
    again = entry("again", model=NEW_WEIGHTS)
    assert admitted([current.replace(state=state)], again, timed(1, 1))[0][-1].state.held == held


@pytest.mark.parametrize(
    "change",
    [
        {"objective": {"maxLatency": "1ms"}},
        {"accuracy": {"minCosine": 0.9}},
        {"search": {"seed": 1}},
        {"budget": {"trials": 1}},
        {"refit": {}},
    ],
)
def test_whatever_changes_the_search_changes_the_reuse_key(change):
    target = Target(name="gpu", image="tuner:1")
    usual = reuse_key(spec(), target, "model")
    assert usual == reuse_key(spec("elsewhere.onnx", suspend=True), target.replace(workers=4), "model")
    assert usual != reuse_key(spec(**change), target, "model")
    assert usual != reuse_key(spec(), target.replace(image="tuner:2"), "model")


@given(st.lists(st.tuples(st.sampled_from(["tune", "pin", "promote"]), st.integers(0, 3)), max_size=8))
def test_any_history_keeps_the_promises(history):
    entries, pinned = [entry("e0", revision=1, ms=4)], False
    for action, number in history:
        before = current_of(entries, SLOT)
        if action == "tune":
            new = before.replace(name=f"e{len(entries)}", spec=SPECS[number])
            entries, _ = admitted(entries, new)
            stays = pinned or new.spec.latency_ms.p50 > before.spec.latency_ms.p50
            expected = before.name if stays else new.name
        else:
            chosen, pinned = entries[number % len(entries)], action == "pin"
            entries, expected = promoted(entries, chosen, pinned), chosen.name
        assert current_names(entries) == {expected}
        assert sum(each.state.pinned for each in entries) == pinned


SPECS = [entry("any", ms=2**power).spec for power in range(4)]
