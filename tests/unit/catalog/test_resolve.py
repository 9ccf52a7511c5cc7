"""The choice of an engine for a platform."""

import pytest

from enginetune.api.errors import BadInputError, IncompatibleEngineError
from enginetune.catalog.locate import resolve
from enginetune.cli.flags import platform
from tests.engines import H100, L4, entry

TENSORRT = {"backend": "tensorrt", "runtimeVersion": "11.4.0.1"}
OLD = {"runtimeVersion": "1.20.0", "revision": 1}


def chosen(entries, device=None, *runtimes):
    return resolve(entries, platform(device, list(runtimes))).entry.name


def test_each_gpu_gets_its_own_plan():
    entries = [entry("cpu"), entry("l4", target="l4", device=L4, **TENSORRT)]
    entries.append(entry("h100", target="h100", device=H100, **TENSORRT))
    assert [chosen(entries, gpu, "tensorrt=11.4.0.1") for gpu in ("9.0", "8.9", "cpu")] == ["h100", "l4", "cpu"]


def test_every_mismatch_names_both_sides():
    entries = [entry("l4", target="l4", device=L4, **TENSORRT), entry("h100", target="h100", device=H100, **TENSORRT)]
    with pytest.raises(IncompatibleEngineError) as refusal:
        chosen(entries, "9.0", "tensorrt=11.5.0.0")
    _, first, second = str(refusal.value).splitlines()
    assert all(word in first for word in ("NVIDIA L4", "8.9", "9.0"))
    assert all(word in second for word in ("h100", "11.4.0.1", "11.5.0.0"))


def test_a_portable_plan_loads_on_later_gpus_and_versions():
    options = {"version_compatible": "1", "hardware_compatibility_level": "ampere_plus"}
    assert chosen([entry("l4", device=L4, options=options, **TENSORRT)], "9.0", "tensorrt=11.5.0.0") == "l4"


def test_a_machine_that_is_not_upgraded_keeps_the_earlier_engine():
    entries = [entry("old", **OLD), entry("new", revision=2)]
    assert (chosen(entries), chosen(entries, None, "onnxruntime=1.20.1")) == ("new", "old")


@pytest.mark.parametrize(
    ("current", "other", "why"),
    [
        ({}, {"regressed": True}, "held back"),
        ({"pinned": True}, {"revision": 2}, "old is pinned"),
        ({}, {"model": {"name": "token_ids", "digest": "sha256:earlier"}}, "earlier version"),
    ],
)
def test_what_must_not_serve_is_no_stand_in(current, other, why):
    with pytest.raises(IncompatibleEngineError, match=why):
        chosen([entry("old", **OLD, **current), entry("loadable", **other)])


def test_a_model_of_the_same_name_in_another_namespace_is_never_taken_in_silence():
    with pytest.raises(BadInputError, match="Choose one with namespace"):
        chosen([entry("ours"), entry("theirs", namespace="other", ms=0.1)])
