"""The health check for Argo CD, run by Lua 5.1 on the statuses that the operator writes."""

from pathlib import Path

import yaml
from lupa.lua51 import LuaRuntime

from tests.unit.operator.builders import tuning_job
from tests.unit.operator.fleet import Fleet
from tests.unit.operator.test_tunedmodel import release
from tests.unit.operator.world import World

CHECKS = yaml.safe_load((Path(__file__).parents[3] / "examples/gitops/argocd-cm.yaml").read_text())["data"]


def health(document, kind="TunedModel"):
    lua = LuaRuntime()
    lua.globals().obj = lua.table_from(document, recursive=True)
    # Argo CD leaves these libraries out.
    found = lua.execute("string, math, io = nil\n" + CHECKS[f"resource.customizations.health.enginetune.dev_{kind}"])
    assert found.message
    return found.status


def test_a_tuned_model_is_healthy_only_while_what_it_asks_for_serves():
    fleet = Fleet("L4", serving={})
    assert health(fleet.document) == "Progressing"
    fleet.reconcile()
    assert health(fleet.document) == "Progressing"
    fleet.settle()
    assert health(fleet.document) == "Healthy"
    fleet.document["metadata"]["generation"] += 1
    assert health(fleet.document) == "Progressing"
    release(fleet, "v2", regressed=True)
    assert health(fleet.document) == "Degraded"


def test_a_suspended_job_is_suspended():
    world = World(tuning_job(suspend=True))
    world.reconcile()
    assert health(world.document, "TuningJob") == "Suspended"
