"""Keys for each tenant, against the gateway before a real SeaweedFS."""

import itertools
import os
import random
import re
import subprocess
import sys
from urllib.parse import quote
from xml.etree import ElementTree

import pytest
from obstore.exceptions import PermissionDeniedError
from obstore.store import S3Store

from enginetune.api.errors import UnsuitableStoreError
from enginetune.catalog.ownership import cache_folders
from enginetune.store import objects
from enginetune.store.tenant import Tenant
from tests.builders import eventually
from tests.doubles.amazon import amazon
from tests.gateway import URI, Gateway, bundled, keys_of, running_gateway
from tests.s3 import KEYS, free_ports

CACHE = "caches/onnxruntime-0123456789abcdef"
# The namespace `team` as it was before the installation, and two later namespaces of that name.
TENANTS = [Tenant("team"), Tenant("team", "0123456789ab")]
THEIRS = [f"{top}/team-b/secret" for top in ("engines", "jobs", "models", "reports")]
THEIRS += [f"tenants/team-b/{CACHE}/secret", "sources/team/secret", "tenants/team.0123456789ac/jobs/team/secret"]
# Those in weed/s3api of SeaweedFS 4.18: the first group picks a handler, and handlers read the second.
ROUTED = """Action acl attributes cors delete encryption legal-hold lifecycle list-type location object-lock
ownershipControls partNumber policy publicAccessBlock requestPayment retention tagging uploadId uploads versioning
versions""".split()  # noqa: SIM905
READ = """allow-unordered continuation-token delimiter encoding-type fetch-owner key-marker marker max-keys max-parts
max-uploads part-number-marker prefix start-after upload-id-marker version-id-marker versionId x-id""".split()  # noqa: SIM905
METHODS = ("GET", "HEAD", "PUT", "POST", "DELETE", "OPTIONS", "PATCH")


@pytest.fixture(scope="module")
def gateway(s3):
    with running_gateway(*bundled(s3), EARLIER_SECRET_KEYS="older oldest") as running:
        yield running


@pytest.fixture(autouse=True)
def root(gateway):
    store = gateway.store(KEYS)
    for key in THEIRS:
        store.put(key, b"private")
    yield store
    assert [store.get(key) for key in THEIRS] == [b"private"] * len(THEIRS)


def start_upload(gateway, key, keys):
    _, content = gateway.send("POST", f"/enginetune/{key}", {"uploads": ""}, keys=keys)
    upload = ElementTree.fromstring(content).findtext("{*}UploadId")
    query = {"uploadId": upload, "partNumber": "1"}
    assert gateway.send("PUT", f"/enginetune/{key}", query, body=b"private", keys=keys)[0] == 200
    return upload


@pytest.mark.parametrize("tenant", TENANTS, ids=str)
def test_a_team_does_all_that_a_tuner_does_in_its_own_folders(gateway, tmp_path, tenant):
    store, key, content = gateway.store_of(tenant), "models/team/a b+ü/weights.bin", os.urandom(12 * 2**20)
    store.check()
    (tmp_path / "weights").write_bytes(content)
    store.put(key, tmp_path / "weights")
    (tmp_path / "weights").write_bytes(content[:1000])
    assert store.resume(key, tmp_path / "weights")
    assert (tmp_path / "weights").read_bytes() == content == gateway.store(KEYS, tenant.root(URI)).get(key)
    assert store.sizes("models/team") == {key: len(content)}
    store.delete(key)
    assert store.get(key) is None


def test_parts_that_have_grown_with_their_object_pass(gateway, root, monkeypatch):
    monkeypatch.setattr(objects, "MAX_PARTS", 2)
    content = os.urandom(13 * 2**20 + 1)
    gateway.store_of("team").put("models/team/large", content)
    assert root.get("models/team/large") == content
    root.delete("models/team/large")


@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize("tenant", TENANTS, ids=str)
def test_nothing_of_another_tenant_is_within_reach(gateway, tenant, writes):
    store, (namesake,) = gateway.store(keys_of(tenant, writes)), set(TENANTS) - {tenant}
    for key in [
        *THEIRS,
        *(f"{namesake.root(URI)}/{top}/team/x".removeprefix(f"{URI}/") for top in ("engines", "jobs")),
    ]:
        folders = [key.rsplit("/", depth)[0] for depth in (1, 2)]
        attempts = [(store.get, key), (store.put, key, b"x"), (store.delete, key), (store.sizes, "")]
        for call, *arguments in [*attempts, *((store.sizes, folder) for folder in folders)]:
            with pytest.raises(UnsuitableStoreError, match="refused a request"):
                call(*arguments)


@pytest.mark.parametrize("tenant", TENANTS, ids=str)
def test_a_servers_key_reads_results_and_writes_only_its_leases(gateway, tenant):
    own, store = gateway.store_of(tenant), gateway.store_of(tenant, writes=False)
    results = ["engines/team/e/engine.json", "reports/team/j/prepare.html"]
    results.append("jobs/team/j/local/studies/cpu-0123456789abcdef/00000000.json")
    for key in (*results, samples := "jobs/team/j/local/prepared/0123456789abcdef/search-opt.npz"):
        own.put(key, b"{}")
    assert [store.get(key) for key in results] == [b"{}"] * 3
    assert results[2] in store.sizes("jobs/team/j")
    store.put(lease := "leases/team/e/server", b"")
    assert own.sizes("leases/team") == {lease: 0}
    store.delete(lease)
    assert not own.sizes("leases/team")
    for call, *arguments in [
        (store.put, lease, b"data"),
        (store.put, "leases/team-b/e/server", b""),
        *((store.put, key, b"") for key in results),
        *((store.delete, key) for key in results),
        (store.get, samples),
        (store.sizes, "models/team"),
        (store.sizes, "caches"),
    ]:
        with pytest.raises(UnsuitableStoreError, match="refused a request"):
            call(*arguments)


def test_each_tenant_has_caches_and_hints_of_its_own(gateway, root):
    ours, later, theirs = map(gateway.store_of, (*TENANTS, "team-b"))
    for key in (f"{CACHE}/timings", "hints/bert.json"):
        ours.put(key, b"ours")
        assert (ours.get(key), later.get(key), theirs.get(key), root.get(key)) == (b"ours", None, None, None)
    assert (list(ours.sizes(CACHE)), list(theirs.sizes(CACHE))) == ([f"{CACHE}/timings"], [f"{CACHE}/secret"])
    assert f"tenants/team/{CACHE}" in cache_folders(root)
    ours.delete(f"{CACHE}/timings", f"{CACHE}/secret")
    assert not ours.sizes(CACHE)


@pytest.mark.parametrize("folder", ["reports/team/many", "hints/many"])
def test_a_listing_of_several_pages_is_whole_and_stays_in_its_folder(gateway, folder):
    store, keys = gateway.store_of("team"), [f"{folder}/{n % 3}/{n}" for n in range(1010)]
    for key in keys:
        store.put(key, b"")
    assert sorted(store.sizes(folder)) == sorted(keys)


@pytest.mark.parametrize("tenant", TENANTS, ids=str)
def test_the_requests_of_kserves_initializer_pass(gateway, tenant):
    """It asks for the bucket, lists in the first version of the API, and downloads with the keys of a server."""
    for name in "abcde":
        gateway.store_of(tenant).put(f"engines/team/kserve/{name}", b"x")
    prefix, keys = f"{tenant.root(URI)}/engines/team/kserve".removeprefix(f"{URI}/"), keys_of(tenant, writes=False)
    assert gateway.send("HEAD", "/enginetune", keys=keys)[0] == 200
    query, found = {"prefix": prefix, "encoding-type": "url", "max-keys": "2"}, []
    for _ in range(3):
        page = ElementTree.fromstring(gateway.send("GET", "/enginetune", query, keys=keys)[1])
        found += [key.text for key in page.iterfind("{*}Contents/{*}Key")]
        query["marker"] = page.findtext("{*}NextMarker") or found[-1]
    assert (found, page.findtext("{*}IsTruncated")) == ([f"{prefix}/{name}" for name in "abcde"], "false")
    assert gateway.send("GET", f"/enginetune/{found[0]}", keys=keys) == (200, b"x")


@pytest.mark.parametrize(
    ("method", "path", "extras"),
    [
        ("GET", "/enginetune/engines/team/../team-b/secret", {}),
        ("GET", "/enginetune/engines/team/%2E%2E%2Fteam-b/secret", {}),
        ("GET", "/enginetune/caches/../../team-b/hints", {}),
        ("GET", "/", {}),
        ("GET", "/tests/engines/team/x", {}),
        ("GET", "/enginetune", {"query": {"list-type": "2", "prefix": "engines/team"}}),
        ("GET", "/enginetune", {"query": {"prefix": "jobs/team/", "marker": "jobs/team-b/"}}),
        (
            "GET",
            "/enginetune",
            {"query": {"list-type": "2", "prefix": "jobs/team/", "continuation-token": "jobs/team-b/"}},
        ),
        ("GET", "/enginetune", {"query": {"uploads": ""}}),
        ("GET", "/enginetune/jobs/team/x", {"query": {"uploads": ""}}),
        ("PUT", "/enginetune", {"query": {"policy": ""}}),
        ("DELETE", "/enginetune", {}),
        ("PUT", "/enginetune/jobs/team/x", {"query": {"acl": ""}}),
        ("PUT", "/enginetune/jobs/team/x", {"headers": {"x-amz-copy-source": "/enginetune/jobs/team-b/secret"}}),
        ("DELETE", "/enginetune/jobs/team/x", {"query": {"uploadId": "../../jobs/team-b"}}),
        ("GET", "/enginetune/jobs/team/x", {"age": 30}),
        # No listing would show these, so no quota would count them.
        ("PUT", "/enginetune/jobs/team/x/", {}),
        ("PUT", "/enginetune/jobs/team/.uploads/x", {}),
        ("PUT", "/enginetune/jobs/team/x.versions/x", {}),
    ],
)
def test_a_request_that_no_tuner_makes_is_refused(gateway, method, path, extras):
    assert gateway.send("GET", "/enginetune/jobs/team/x")[0] == 404
    assert gateway.send(method, path, **extras)[0] == 403


@pytest.mark.parametrize("seed", [0, 1])
def test_no_method_with_any_query_shows_or_changes_anything_of_another_tenant(gateway, root, seed):
    chance, tenant = random.Random(seed), TENANTS[seed]
    home = f"{tenant.root(URI)}/".removeprefix(f"{URI}/")
    own = [f"{home}{folder}/fuzz" for folder in ("jobs/team", "engines/team", "hints")]
    own_upload = start_upload(gateway, own[0], keys_of(tenant))
    # What the tenant could only know from an answer: it never sends these names or this content.
    hidden = [key.replace("secret", "unspoken") for key in THEIRS]
    for key in hidden:
        root.put(key, b"private")
    their_upload, hidden_upload = (start_upload(gateway, key, KEYS) for key in (THEIRS[1], hidden[1]))
    folders = ["", *(key.rpartition("/")[0] + end for key in (*own, *THEIRS) for end in ("", "/", "/z"))]
    likely = {"list-type": ["2"], "partNumber": ["1"], "max-keys": ["1", "1000"], "delimiter": ["/", "", "e"]}
    likely |= {"uploadId": [own_upload, their_upload], "prefix": [key.removesuffix("fuzz") for key in own]}
    likely |= dict.fromkeys(("marker", "continuation-token", "start-after", "key-marker"), (*own, *folders))
    deletion = "<Delete>" + "".join(f"<Object><Key>{key}</Key></Object>" for key in THEIRS[:2]) + "</Delete>"

    def query_of(names):
        return {name: chance.choice(likely.get(name, [""]) if chance.random() < 0.9 else folders) for name in names}

    def others():
        return {key: size for key, size in root.sizes().items() if Tenant.of_key(key) != tenant}

    starts = [(), ("prefix",), ("list-type", "prefix"), ("uploadId",), ("partNumber", "uploadId")]
    calls = list(itertools.product(METHODS, ["", own[0], THEIRS[1]], [(name,) for name in (*ROUTED, *READ)]))
    calls += [
        (
            chance.choice(("GET", "GET", *METHODS)),
            chance.choice(["", "", *own, chance.choice(THEIRS), chance.choice(folders)]),
            (
                *chance.choice(starts),
                *chance.sample(READ, chance.randrange(3)),
                *chance.sample(ROUTED, chance.randrange(2)),
            ),
        )
        for _ in range(2500)
    ]
    before, answered = others(), set()
    for method, key, names in calls:
        query, keys = query_of(names), keys_of(tenant, writes=len(names) == 1 or chance.random() < 0.7)
        body = deletion.encode() if method in ("PUT", "POST") else b""
        status, content = gateway.send(method, quote(f"/enginetune/{key}"), query, body=body, keys=keys)
        assert not re.search(f"private|unspoken|{hidden_upload}".encode(), content), (method, key, query)
        answered |= {(method, bool(key))} if status < 300 else set()
    assert answered >= {("GET", False), ("GET", True), ("PUT", True), ("POST", True), ("DELETE", True)}
    assert others() == before
    parts = gateway.send("GET", f"/enginetune/{THEIRS[1]}", {"uploadId": their_upload}, keys=KEYS)[1]
    assert ElementTree.fromstring(parts).findtext("{*}Part/{*}Size") == str(len("private"))
    root.delete(*hidden)


@pytest.mark.parametrize("page", [{"list-type": "2", "continuation-token": "jobs/team/z"}, {"marker": "jobs/team/z"}])
def test_a_later_page_does_not_run_on_into_a_team_with_a_longer_name(gateway, page):
    status, content = gateway.send("GET", "/enginetune", page | {"prefix": "jobs/team/", "encoding-type": "url"})
    assert (status, b"team-b" in content) == (200, False)


@pytest.mark.parametrize(
    "key_id", ["team-b.write", "team.write", "team.0123456789ab.read", KEYS["AWS_ACCESS_KEY_ID"], None]
)
def test_a_secret_fits_only_its_own_key(gateway, key_id):
    secret = keys_of("team", writes=False)["AWS_SECRET_ACCESS_KEY"]
    login = {"access_key_id": key_id, "secret_access_key": secret} if key_id else {"skip_signature": True}
    place = {"endpoint": f"http://127.0.0.1:{gateway.port}", "region": "us-east-1"}
    client = S3Store("enginetune", **login, **place, client_options={"allow_http": True})
    with pytest.raises(PermissionDeniedError):
        client.put(f"engines/{(key_id or 'team').partition('.')[0]}/secret", b"x")


def test_a_tenants_keys_from_before_a_rotation_work_but_not_the_stores_own(gateway):
    assert gateway.store(keys_of("team", secret="oldest")).get("jobs/team/none") is None
    for keys in (keys_of("team", secret="finished"), KEYS | {"AWS_SECRET_ACCESS_KEY": "older"}):
        with pytest.raises(UnsuitableStoreError):
            gateway.store(keys).get("jobs/team/none")


def test_the_keys_that_release_0_2_0_handed_out_still_work():
    assert keys_of("team", secret="key") == {
        "AWS_ACCESS_KEY_ID": "team.write",
        "AWS_SECRET_ACCESS_KEY": "17a7c1b441e43836675743f3d60a33c54d9e2dfaedfee399207efd93b8468071",
    }


def credentials(folder, variables):
    for name, value in variables.items():
        (folder / name).write_text(f"{value}\n")
    return f"--credentials={folder}"


def test_a_bucket_of_the_users_own_keeps_tenants_apart_too(s3, bucket, tmp_path):
    own_keys = {"AWS_ACCESS_KEY_ID": "installation", "AWS_SECRET_ACCESS_KEY": "its-own"}
    with running_gateway(bucket.uri, credentials(tmp_path, s3.env), **own_keys) as gateway:
        old, new = (gateway.store(keys_of(each, secret="its-own"), each.root(bucket.uri)) for each in TENANTS)
        for store, content in ((old, b"old"), (new, os.urandom(6 * 2**20))):
            store.check()
            for key in ("models/team/weights", f"{CACHE}/timings"):
                assert store.get(key) is None
                store.put(key, content)
                assert (store.get(key), store.sizes(key.rpartition("/")[0])) == (content, {key: len(content)})
        homes = {"models/team/weights", f"tenants/team/{CACHE}/timings"}
        assert {key for key, size in bucket.sizes().items() if size == 3} == homes
        for keys in (keys_of("team-b", secret="its-own"), keys_of("team"), own_keys, KEYS):
            with pytest.raises(UnsuitableStoreError):
                gateway.store(keys, bucket.uri).get("models/team/weights")
        with pytest.raises(UnsuitableStoreError):
            gateway.store(keys_of("team", secret="its-own"), s3.uri).put("models/team/outside-the-prefix", b"")


def test_amazon_gets_the_session_token_of_the_moment_and_a_checksum_with_a_deletion(tmp_path):
    with amazon() as server:
        login = KEYS | {"AWS_ENDPOINT": server.url, "AWS_REGION": "eu-west-1", "AWS_SESSION_TOKEN": "first"}
        with running_gateway(URI, credentials(tmp_path, login)) as gateway:
            gateway.send(
                "GET", "/enginetune", {"list-type": "2", "prefix": "jobs/team/", "continuation-token": "1/a//b="}
            )
            credentials(tmp_path, {"AWS_SESSION_TOKEN": "second"})
            body = b"<Delete><Object><Key>jobs/team/a</Key></Object></Delete>"
            gateway.send("POST", "/enginetune", {"delete": ""}, body=body)
        listing, deletion = server.requests
    assert [each.headers["x-amz-security-token"] for each in (listing, deletion)] == ["first", "second"]
    assert "/eu-west-1/s3/" in listing.headers["Authorization"]
    assert ("continuation-token=1%2Fa%2F%2Fb%3D" in listing.path, "Content-MD5" in deletion.headers) == (True, True)


def test_a_relay_passes_a_large_object_on_and_ends_when_it_is_idle(gateway):
    (port,), content = free_ports(1), os.urandom(11 * 2**20)
    command = [sys.executable, "-m", "enginetune", "pod", "relay", f"http://127.0.0.1:{gateway.port}"]
    with subprocess.Popen([*command, f"--port={port}", "--address=127.0.0.1", "--idle=6"]) as relay:
        store = Gateway(port, 0).store_of("team")
        store.put("models/team/relayed", content)
        assert store.get("models/team/relayed") == content
        eventually(lambda: relay.poll() is not None)
    assert relay.returncode == 0
