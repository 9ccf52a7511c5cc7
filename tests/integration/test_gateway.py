"""Keys for each namespace, against the gateway before a real SeaweedFS."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection

import pytest
from obstore.exceptions import PermissionDeniedError
from obstore.store import S3Store

from enginetune.api.errors import UnsuitableStoreError
from enginetune.catalog.ownership import cache_folders
from enginetune.store import objects
from enginetune.store.objects import Store
from enginetune_operator.store.gateway import DATE, PAYLOAD, Signable
from enginetune_operator.store.keys import Tenant
from tests.s3 import KEYS, free_ports

URI = "s3://enginetune"
CACHE = "caches/onnxruntime-0123456789abcdef"
THEIRS = [f"{top}/team-b/secret" for top in ("engines", "jobs", "models", "reports")]
THEIRS += [f"tenants/team-b/{CACHE}/secret", "sources/team/secret"]


def keys_of(namespace, writes=True):
    tenant = Tenant(namespace, writes)
    secret = tenant.secret_key(KEYS["AWS_SECRET_ACCESS_KEY"])
    return {"AWS_ACCESS_KEY_ID": tenant.key_id, "AWS_SECRET_ACCESS_KEY": secret}


@pytest.fixture(scope="module")
def port(s3):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "enginetune_operator.store.gateway", f"127.0.0.1:{s3.ports['s3.port']}"]
    with subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"], env=os.environ | KEYS) as process:
        while process.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield port
        process.terminate()


@pytest.fixture(scope="module")
def store_of(port):
    place = {"AWS_ENDPOINT": f"http://127.0.0.1:{port}", "AWS_REGION": "us-east-1"}
    return lambda keys, uri=URI: Store(uri, variables=keys | place, retry_timeout=10)


@pytest.fixture(autouse=True)
def root(store_of):
    store = store_of(KEYS)
    for key in THEIRS:
        store.put(key, b"private")
    yield store
    assert [store.get(key) for key in THEIRS] == [b"private"] * len(THEIRS)


def send(port, method, path, query=None, headers=None, body=b"", age=0):
    """As `team`, with the path left as it is spelled."""
    date = (datetime.now(UTC) - timedelta(minutes=age)).strftime("%Y%m%dT%H%M%SZ")
    signed = {"host": "store", DATE: date, PAYLOAD: "UNSIGNED-PAYLOAD"} | (headers or {})
    request, connection = Signable(method, path, query or {}, signed, "us-east-1"), HTTPConnection("127.0.0.1", port)
    authorization = request.authorization(*keys_of("team").values())
    connection.request(method, f"{path}?{request.query_string}", body, signed | {"Authorization": authorization})
    with connection.getresponse() as answer:
        found = answer.status, answer.read()
    connection.close()
    return found


def test_a_team_does_all_that_a_tuner_does_in_its_own_folders(store_of, root, tmp_path):
    store, key, content = store_of(keys_of("team")), "models/team/a b+ü/weights.bin", os.urandom(12 * 2**20)
    store.check()
    (tmp_path / "weights").write_bytes(content)
    store.put(key, tmp_path / "weights")
    (tmp_path / "weights").write_bytes(content[:1000])
    assert store.resume(key, tmp_path / "weights")
    assert (tmp_path / "weights").read_bytes() == content == root.get(key)
    assert store.sizes("models/team") == {key: len(content)}
    store.delete(key)
    assert store.get(key) is None


def test_parts_that_have_grown_with_their_object_pass(store_of, root, monkeypatch):
    monkeypatch.setattr(objects, "MAX_PARTS", 2)
    content = os.urandom(13 * 2**20 + 1)
    store_of(keys_of("team")).put("models/team/large", content)
    assert root.get("models/team/large") == content
    root.delete("models/team/large")


@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize("key", THEIRS)
def test_nothing_of_another_team_is_within_reach(store_of, key, writes):
    store = store_of(keys_of("team", writes))
    folders = [key.rsplit("/", depth)[0] for depth in (1, 2)]
    attempts = [(store.get, key), (store.put, key, b"x"), (store.delete, key), (store.sizes, "")]
    for call, *arguments in [*attempts, *((store.sizes, folder) for folder in folders)]:
        with pytest.raises(UnsuitableStoreError, match="refused a request"):
            call(*arguments)


def test_a_servers_key_reads_engines_and_writes_only_its_leases(store_of, root):
    root.put("engines/team/e/engine.json", b"{}")
    store = store_of(keys_of("team", writes=False))
    assert store_of(keys_of("team", writes=False), f"{URI}/engines/team/e").get("engine.json") == b"{}"
    store.put(lease := "leases/team/e/server", b"")
    assert root.sizes("leases") == {lease: 0}
    store.delete(lease)
    assert not root.sizes("leases")
    for call, *arguments in [
        (store.put, lease, b"data"),
        (store.put, "leases/team-b/e/server", b""),
        (store.put, "engines/team/e/engine.json", b""),
        (store.delete, "engines/team/e/engine.json"),
        (store.get, "jobs/team/samples"),
        (store.sizes, "caches"),
    ]:
        with pytest.raises(UnsuitableStoreError, match="refused a request"):
            call(*arguments)


def test_each_team_has_caches_and_hints_of_its_own(store_of, root):
    ours, theirs = store_of(keys_of("team")), store_of(keys_of("team-b"))
    for key in (f"{CACHE}/timings", "hints/bert.json"):
        ours.put(key, b"ours")
        assert (ours.get(key), theirs.get(key), root.get(key)) == (b"ours", None, None)
    assert (list(ours.sizes(CACHE)), list(theirs.sizes(CACHE))) == ([f"{CACHE}/timings"], [f"{CACHE}/secret"])
    assert f"tenants/team/{CACHE}" in cache_folders(root)
    ours.delete(f"{CACHE}/timings", f"{CACHE}/secret")
    assert not ours.sizes(CACHE)


@pytest.mark.parametrize("folder", ["reports/team", "hints/many"])
def test_a_listing_of_several_pages_is_whole_and_stays_in_its_folder(store_of, port, folder):
    store, keys = store_of(keys_of("team")), [f"{folder}/{n % 3}/{n}" for n in range(1010)]
    for key in keys:
        store.put(key, b"")
    assert sorted(store.sizes(folder)) == sorted(keys)


@pytest.mark.parametrize(
    ("method", "path", "extras"),
    [
        ("GET", "/enginetune/engines/team/../team-b/secret", {}),
        ("GET", "/enginetune/engines/team/%2E%2E%2Fteam-b/secret", {}),
        ("GET", "/enginetune/caches/../../team-b/hints", {}),
        ("GET", "/", {}),
        ("GET", "/tests/engines/team/x", {}),
        ("GET", "/enginetune", {"query": {"list-type": "2", "prefix": "engines/team"}}),
        (
            "GET",
            "/enginetune",
            {"query": {"list-type": "2", "prefix": "jobs/team/", "continuation-token": "jobs/team-b/"}},
        ),
        ("GET", "/enginetune", {"query": {"uploads": ""}}),
        ("PUT", "/enginetune", {"query": {"policy": ""}}),
        ("DELETE", "/enginetune", {}),
        ("PUT", "/enginetune/jobs/team/x", {"query": {"acl": ""}}),
        ("PUT", "/enginetune/jobs/team/x", {"headers": {"x-amz-copy-source": "/enginetune/jobs/team-b/secret"}}),
        ("DELETE", "/enginetune/jobs/team/x", {"query": {"uploadId": "../../jobs/team-b"}}),
        ("GET", "/enginetune/jobs/team/x", {"age": 30}),
    ],
)
def test_a_request_that_no_tuner_makes_is_refused(port, method, path, extras):
    assert send(port, "GET", "/enginetune/jobs/team/x")[0] == 404
    assert send(port, method, path, **extras)[0] == 403


def test_a_later_page_does_not_run_on_into_a_team_with_a_longer_name(port):
    query = {"list-type": "2", "prefix": "jobs/team/", "continuation-token": "jobs/team/z", "encoding-type": "url"}
    status, content = send(port, "GET", "/enginetune", query)
    assert (status, b"team-b" in content) == (200, False)


@pytest.mark.parametrize("key_id", ["team-b.write", "team.write", KEYS["AWS_ACCESS_KEY_ID"], None])
def test_a_secret_fits_only_its_own_key(port, key_id):
    secret = keys_of("team", writes=False)["AWS_SECRET_ACCESS_KEY"]
    login = {"access_key_id": key_id, "secret_access_key": secret} if key_id else {"skip_signature": True}
    place = {"endpoint": f"http://127.0.0.1:{port}", "region": "us-east-1", "client_options": {"allow_http": True}}
    with pytest.raises(PermissionDeniedError):
        S3Store("enginetune", **login, **place).put(f"engines/{(key_id or 'team').partition('.')[0]}/secret", b"x")
