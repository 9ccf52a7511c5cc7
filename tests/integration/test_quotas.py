"""Each tenant's quota in the bundled store, against the gateway before a real SeaweedFS."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from enginetune.api.errors import StoreFullError
from tests.builders import eventually
from tests.gateway import bundled, keys_of, running_gateway
from tests.s3 import KEYS, running_s3

MIB = 2**20
QUOTA = 24 * MIB


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return tmp_path_factory.mktemp("disk")


@pytest.fixture(scope="module")
def seaweed(disk):
    with running_s3(disk, volume_mib=1024) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(seaweed, disk):
    flags = ("--quota=24Mi", "--namespace-quota=large=25%", "--size=400Mi", "--interval=3600")
    with running_gateway(*bundled(seaweed, disk, *flags)) as running:
        yield running


def fill(store, folder, size):
    with pytest.raises(StoreFullError) as full:  # noqa: PT012
        for number in itertools.count():
            store.put(f"{folder}/{number}", os.urandom(size))
    return str(full.value)


def test_a_new_store_can_be_listed_before_the_first_write(gateway):
    eventually(lambda: gateway.send("HEAD", "/enginetune")[0] == 200)
    assert gateway.store_of("first").sizes("engines/first") == {}


@pytest.mark.parametrize("tenant", ["greedy", "greedy.0123456789ab"])
def test_a_full_tenant_is_told_why_stops_nobody_and_can_delete(gateway, tenant):
    store = gateway.store_of(tenant)
    with ThreadPoolExecutor(3) as pool:
        folders = ["models/greedy/a", "jobs/greedy/b", "caches/c"]
        messages = list(pool.map(fill, [store] * 3, folders, [6 * MIB, MIB, MIB // 3]))
    for message in messages:
        assert "greedy has used" in message
        assert message.endswith("raise store.bundled.quota. The study then resumes.")
    fill(store, "models/greedy/rest", MIB // 8)
    fill(store, "models/greedy/empty", 0)
    stored = {key: size for top in ("models/greedy", "jobs/greedy", "caches") for key, size in store.sizes(top).items()}
    assert QUOTA - MIB < sum(stored.values()) <= QUOTA
    assert gateway.metric("tenant_used_bytes", tenant=tenant) == pytest.approx(QUOTA, abs=4096)

    gateway.store_of("modest").put("models/modest/weights", os.urandom(11 * MIB))
    gateway.store_of(tenant, writes=False).put("leases/greedy/engine/server", b"")
    store.delete(*stored)
    store.put("models/greedy/again", os.urandom(QUOTA - MIB))


def test_what_is_stored_already_counts_and_a_prune_gives_it_back(gateway):
    root, store = gateway.store(KEYS), gateway.store_of("early")
    root.put("engines/early/e/weights", os.urandom(QUOTA + MIB))
    with pytest.raises(StoreFullError, match=r"has used 25\.0 MiB of its quota of 24\.0 MiB"):
        store.put("jobs/early/x", b"x")
    root.delete("engines/early/e/weights")
    store.put("jobs/early/x", b"x")


def test_a_namespace_can_have_a_share_of_the_claim_without_its_reserve(gateway):
    gateway.store_of("large").put("models/large/weights", os.urandom(QUOTA + MIB))
    assert gateway.metric("tenant_quota_bytes", tenant="large") == 75 * MIB


def test_overwriting_one_object_does_not_fill_the_disk(gateway, disk):
    def on_disk():
        return sum(file.stat().st_size for file in disk.glob("*.dat"))

    store, start = gateway.store_of("restless"), on_disk()
    for _ in range(24):
        store.put("models/restless/weights", os.urandom(4 * MIB))
        assert on_disk() - start < 3 * QUOTA


def test_an_abandoned_upload_counts_until_it_is_ended(seaweed, disk):
    with running_gateway(*bundled(seaweed, disk, "--quota=6Mi", "--interval=3600")) as gateway:
        path, keys = "/enginetune/models/killed/weights", keys_of("killed")
        upload = ElementTree.fromstring(gateway.send("POST", path, {"uploads": ""}, keys=keys)[1]).findtext(
            "{*}UploadId"
        )
        gateway.send("PUT", path, {"uploadId": upload, "partNumber": "1"}, body=os.urandom(5 * MIB), keys=keys)
        with pytest.raises(StoreFullError):
            gateway.store_of("killed").put("models/killed/next", os.urandom(2 * MIB))
    # This one takes an upload for abandoned after three seconds, in which a busy machine may not have sent a part.
    with running_gateway(*bundled(seaweed, disk, "--quota=6Mi", "--interval=0.1")) as gateway:
        eventually(lambda: upload.encode() not in gateway.send("GET", "/enginetune", {"uploads": ""}, keys=KEYS)[1])
        gateway.store_of("killed").put("models/killed/next", os.urandom(2 * MIB))


def test_the_gateway_serves_on_when_compacting_fails(seaweed, disk):
    (disk / "enginetune-reserve").write_bytes(b"as 0.2.0 left it")
    wrong = f"--volume-server=http://127.0.0.1:{seaweed.ports['s3.port']}"
    with running_gateway(*bundled(seaweed, disk, "--interval=0.1", wrong)) as gateway:
        gateway.store(KEYS).put("models/patient/x", b"x")
        eventually(lambda: gateway.metric("tenant_used_bytes", tenant="patient"))
        gateway.store(KEYS).delete("models/patient/x")
        eventually(lambda: not gateway.metric("tenant_used_bytes", tenant="patient"))
    assert not (disk / "enginetune-reserve").exists()
