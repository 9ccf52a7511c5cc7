import random

import pytest

from enginetune.api.protocol import Problem, Report
from tests.unit.operator.builders import tuned


def noise(count, length):
    generator = random.Random(length)
    return [generator.randbytes(length).hex() for _ in range(count)]


def test_a_small_report_is_readable_and_whole():
    report = tuned(notes=["CUDA graphs skipped"])
    assert "CUDA graphs skipped" in report.encode()
    assert Report.decode(report.encode()) == report


@pytest.mark.parametrize("limit", [4096, 1500])
def test_a_large_report_loses_notes_but_no_figure(limit):
    report = tuned(notes=noise(40, 500), keptNodes=noise(300, 200), keptNodeCount=300)
    text = report.encode(limit)
    assert len(text.encode()) <= limit
    assert Report.decode(text).engine.replace(kept_nodes=[]) == report.engine.replace(kept_nodes=[])


def test_a_report_that_cannot_fit_says_so():
    report = tuned(options=dict.fromkeys(noise(50, 200), "1"))
    assert Report.decode(report.encode()).problem.reason == "ReportTooLarge"


@pytest.mark.parametrize("text", ["", "exec failed: no such file", '{"model": ', "{}x", "é", tuned().encode(900)[:-40]])
def test_anything_else_is_no_report(text):
    assert Report.decode(text) is None


def test_a_long_message_keeps_its_advice():
    assert Problem.of("Any", "Bad: " + "x" * 5000 + " Do this.").message.endswith("Do this.")
