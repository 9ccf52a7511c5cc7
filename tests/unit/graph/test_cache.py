import os

import pytest

from enginetune.api.errors import CandidateError
from enginetune.graph.cache import StepCache
from tests.unit.graph.networks import recipe, rewrite


def entries(cache):
    return sorted(entry.name for entry in cache.iterdir() if entry.is_dir())


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_the_default_recipe_is_the_model_itself(prepare, cache, precision):
    model = prepare("control_cnn")

    assert rewrite(model, recipe(precision, pin_dimensions=0), cache).path == model.path


def test_batch_sizes_share_all_but_the_last_stage(prepare, cache):
    model = prepare("control_cnn")
    first = rewrite(model, recipe("fp16", pin_dimensions=1, batch_size=1), cache)
    assert len(entries(cache)) == 3

    assert rewrite(model, recipe("fp16", pin_dimensions=1, batch_size=8), cache) != first
    assert rewrite(model, recipe("fp16", pin_dimensions=1, batch_size=1), cache) == first
    assert len(entries(cache)) == 4


def test_a_failure_costs_the_candidate_and_leaves_nothing(prepare, cache):
    model = prepare("control_cnn")
    model.path.write_bytes(b"no longer a model")

    with pytest.raises(CandidateError, match="cannot rewrite the model for fp16, narrow_io=1"):
        rewrite(model, recipe("fp16", narrow_io=1), cache)
    assert entries(cache) == []


def test_old_entries_go_before_a_build_only_if_the_disk_lacks_room_for_it(cache):
    small, huge = (StepCache(cache, model_bytes) for model_bytes in (1, 2**60))
    os.utime(small.get("old", lambda _: None), (0, 0))
    small.get("in_use", lambda _: None)

    small.make_room()
    assert entries(cache) == ["in_use", "old"]
    huge.make_room()
    assert entries(cache) == ["in_use"]


def test_the_entries_unused_for_longest_make_room(cache):
    store = StepCache(cache, model_bytes=0)

    def write_sparse_file(folder):
        (folder / "weights").touch()
        os.truncate(folder / "weights", 3 * 2**29)

    for age, key in enumerate(["used_again", "stale"]):
        os.utime(store.get(key, write_sparse_file), (age, age))
    store.get("used_again", pytest.fail)
    store.get("new", write_sparse_file)
    assert entries(cache) == ["new", "used_again"]

    store.get("newer", write_sparse_file)
    assert entries(cache) == ["new", "newer", "used_again"], "a path that was just handed out must stay"
