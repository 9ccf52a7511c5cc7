import pytest

from enginetune.api.catalog import Entry
from enginetune.catalog.rules.listing import Listing
from enginetune.store.tenant import Tenant
from tests.unit.operator.builders import engine, settings, tuning_job
from tests.unit.operator.world import World, request_of

OLD, NEW = ({"name": "team", "uid": f"{digit * 8}-aaaa-4bbb-8ccc-{digit * 12}"} for digit in "12")


def test_a_namespace_is_the_tenant_of_its_uid_unless_the_table_names_one_of_its_name():
    table = {OLD["uid"]: "team"}
    assert [str(Tenant.of_namespace(each, table)) for each in (OLD, NEW)] == ["team", "team.22222222aaaa"]
    assert str(Tenant.of_namespace(NEW, {NEW["uid"]: "team.11111111aaaa"})) == "team.11111111aaaa"
    assert str(Tenant.of_namespace(NEW, {NEW["uid"]: "rival"})) == "team.22222222aaaa"


@pytest.mark.parametrize(
    ("key", "tenant"),
    [
        ("jobs/team/x", "team"),
        ("tenants/team/hints/x", "team"),
        ("tenants/team.22222222aaaa/jobs/team/x", "team.22222222aaaa"),
        ("jobs/team.22222222aaaa/x", "None"),
        ("sources/team/x", "None"),
        ("jobs/team", "None"),
        ("jobs", "None"),
    ],
)
def test_whose_a_key_is(key, tenant):
    assert str(Tenant.of_key(key)) == tenant


@pytest.mark.parametrize(
    ("chart", "spec", "store"),
    [
        ({}, {}, "s3://default/tenants/team.22222222aaaa"),
        ({"namespaceStores": {"team": {"uri": "gs://theirs/"}}}, {}, "gs://theirs/tenants/team.22222222aaaa"),
        ({}, {"storage": {"uri": "s3://named"}}, "s3://named"),
    ],
)
def test_a_job_gets_its_tenants_part_of_each_store_that_the_chart_names(chart, spec, store):
    world = World(tuning_job(**spec))
    world.settings = settings(**chart).for_tenant(Tenant.of_namespace(NEW, {}))
    assert request_of(*world.run_until_tuning()).store == store


def test_a_job_that_was_running_before_the_upgrade_goes_on_and_one_that_changes_its_tenant_starts_again():
    world = World(tuning_job())
    world.run_until_tuning()
    before = set(world.jobs)
    world.settings = settings().for_tenant(Tenant("team"))
    assert not world.reconcile().actions
    world.settings = settings().for_tenant(Tenant.of_namespace(NEW, {}))
    world.reconcile()
    assert len(world.jobs.keys() - before) == len(world.jobs) == 1


def test_an_engine_that_was_set_aside_is_in_no_catalog():
    kept = Entry(name="e", created="2026-01-01T00:00:00Z", spec=engine(), state={"revision": 1}).to_object(None)
    kept["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    assert Listing.of_objects([kept]).currents == {"e"}
    kept["metadata"]["labels"]["enginetune.dev/former-namespace"] = "team"
    assert Listing.of_objects([kept]) == Listing()
