"""How a server sizes itself."""

import pytest

from enginetune.serve import limits
from enginetune.serve.source import ServerSettings
from tests.engines import H100, record


@pytest.mark.parametrize(
    ("cores", "gibibytes", "fields", "fronts"),
    [
        (16, 128, {"device": H100}, 8),
        (4, 128, {"device": H100}, 2),
        (64, 2, {"device": H100}, 2),
        (2, 24, {"throughput": 10**5}, 1),
        (16, 128, {"throughput": 500}, 1),
        (16, 128, {"throughput": 5000}, 3),
        (1, 0.5, {}, 1),
    ],
)
def test_the_number_of_fronts_fits_the_pod_and_the_engine(monkeypatch, cores, gibibytes, fields, fronts):
    monkeypatch.setattr(limits, "usable_cores", lambda: cores)
    monkeypatch.setattr(limits, "memory_limit", lambda: int(gibibytes * 2**30))
    assert limits.count_fronts(ServerSettings(), record(**fields)) == fronts


def test_a_larger_request_brings_the_memory_for_it():
    assert limits.limits_for(ServerSettings(max_request_bytes=2**30)) == limits.Limits(6 * 2**30, 2**30)
