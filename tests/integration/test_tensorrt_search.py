"""A whole TensorRT job, with stand-ins for TensorRT and for the GPU."""

import time

import pytest

from enginetune.tuning import local
from tests.builders import job
from tests.doubles.pipeline import stand_in_pipeline
from tests.models import write_model


@pytest.fixture
def library():
    with stand_in_pipeline() as tensorrt:
        yield tensorrt


def test_a_level_5_build_that_outlasts_the_budget_leaves_its_timings_and_the_level_3_engine(
    library, monkeypatch, tmp_path
):
    usual, given = library.Builder.build_serialized_network, []

    def endless_at_level_5(builder, network, config):
        plan, monitor = usual(builder, network, config), config.progress_monitor
        if getattr(config, "builder_optimization_level", 3) != 5:
            return plan
        given.append(monitor.deadline - time.monotonic())
        monitor.deadline -= given[-1]  # As if all that time had passed.
        return plan if monitor.step_complete("timing", 0) else None

    monkeypatch.setattr(library.Builder, "build_serialized_network", endless_at_level_5)
    search = {"backends": ["tensorrt"], "precisions": ["fp16"]}
    fields = {"search": search, "budget": {"time": "5m", "trials": 12}, "targets": [{"name": "gpu"}]}
    (result,) = local.tune(job(write_model("control_cnn", tmp_path), **fields), output=tmp_path / "store").targets

    assert len(given) == 1
    assert 0 < given[0] < 300
    assert result.best.backend == "tensorrt"
    assert "builder_optimization_level" not in result.best.options
    assert "Raise spec.budget.time" in result.advice[0]
    kept = {path.name.partition("+")[0]: path.read_text() for path in tmp_path.glob("store/caches/tensorrt-*/*")}
    assert "Conv" in kept["level3"]
    assert "Conv" in kept["level5"]
