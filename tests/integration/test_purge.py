"""`enginetune catalog purge` on a folder. tests/e2e/test_tenants.py has the cluster."""

import shutil

from enginetune.store.objects import Store
from tests.catalogs import catalog, names
from tests.engines import FORMAT_1


def test_a_purge_shows_first_and_removes_only_that_namespaces_own_files(store):
    shutil.copytree(FORMAT_1 / "0.2.0/store", store)
    assert catalog("import", store / "engines/default/spam-cpu-8981ac92", "--namespace", "default-b").status == 0
    mine = ["jobs/default/notes.txt", "models/default/mine/model.onnx", "reports/default/summary.txt"]
    for key in mine:
        Store(str(store)).put(key, b"mine")
    before = Store(str(store)).sizes()

    shown = catalog("purge", "default", "--dry-run", "--json").json["removed"]
    assert {each["name"] for each in shown if each["kind"] == "engine"} == names("--namespace", "default")
    assert {"engines/default", "jobs/default", "models/default"} <= {each["name"] for each in shown}
    unasked = catalog("purge", "default")
    assert (unasked.status, "fraud-v1" in unasked.out, "--yes" in unasked.err) == (2, True, True)
    assert Store(str(store)).sizes() == before

    assert catalog("purge", "default", "--yes", "--json").json["removed"] == shown
    after = Store(str(store)).sizes()
    assert sorted(key for key in after if key.split("/")[1] == "default") == mine
    assert {key: size for key, size in before.items() if key.split("/")[1] != "default"}.items() <= after.items()
    assert "Nothing to purge" in catalog("purge", "default").out


def test_the_commands_for_a_cluster_say_so(history, store):
    for command in (["adopt", "default"], ["backup", "saved"], ["rotate-keys"]):
        assert "only on a cluster" in catalog(*command, "--store", store).err
    assert "lower-case" in catalog("purge", "../default", "--yes").err
