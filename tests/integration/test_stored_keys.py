"""Stored work is found by keys. These are the keys of format 1, which no change of the code may move."""

import json

import pytest

from tests import stored_keys
from tests.engines import DELETED_OPTIONS, FORMAT_1
from tests.tensorrt_releases import need_rtx

KEYS = json.loads((FORMAT_1 / "keys.json").read_text())
WITHOUT_DELETED = json.loads((FORMAT_1 / "keys-without-deleted-options.json").read_text())
"""For each space and first guess in KEYS that has a deleted option: its keys without those, as 7952718 gave them."""

NODES = 2
"""The place of the digest of a graph's nodes among a precision's words."""


def has_further_nodes(model, text):
    """These keep rows apart and guard fully masked ones with nodes that format 1 lacks, and so no repair names."""
    return "quantization=balanced" in text or (model == "encoder" and "fuse_transformer=1" in text)


def has_fewer_nodes(model, text):
    """TensorRT's convolutions that have no fp8 kernel lack format 1's Q/DQ nodes, which no repair names either."""
    return model == "residual" and " tensorrt fp8 " in text


def words(model, jobs):
    """No key depends on the order of the options."""
    return {
        (job, name): sorted(
            word
            for i, word in enumerate(text.split())
            if i != NODES or not (has_further_nodes(model, text) or has_fewer_nodes(model, text))
        )
        for job, keys in jobs.items()
        if job in stored_keys.jobs_of(model)
        for name, text in keys.items()
    }


def test_jobs_and_candidates_keep_their_keys():
    assert stored_keys.job_keys() == KEYS["jobs"]


@pytest.mark.parametrize("place", stored_keys.PLACES)
@pytest.mark.parametrize("model", stored_keys.MODELS)
def test_spaces_repairs_and_rewritten_nodes_keep_their_keys(tmp_path, model, place):
    if place == "tensorrt":
        need_rtx()
    case = f"{model} on {place}"
    expected = words(model, KEYS[case]) | words(model, WITHOUT_DELETED.get(case, {}))
    assert words(model, stored_keys.search_keys(model, place, tmp_path)) == expected


@pytest.mark.parametrize("case", WITHOUT_DELETED)
def test_only_work_with_a_deleted_option_is_excused_from_its_first_keys(case):
    for job, keys in WITHOUT_DELETED[case].items():
        for name in keys.keys() - {"space"}:
            before, after = ({w for w in each[name].split() if "=" in w} for each in (KEYS[case][job], keys))
            deleted = {word for word in before if any(option in word for option in DELETED_OPTIONS)}
            assert deleted
            assert after == before - deleted
