"""What the real clouds answer, what users put into Secrets, and what slow lines and large files do to an upload."""

import json
import os
from pathlib import PurePosixPath

import pytest

from enginetune.api.errors import InvalidSpecError, SourceNotFoundError, StoreUnreachableError, UnsuitableStoreError
from enginetune.model.sources import bucket
from enginetune.store import connect, objects
from enginetune.store.objects import Store
from enginetune.store.variables import client_settings
from tests.doubles.amazon import amazon
from tests.s3 import KEYS

MIB = 2**20
ROLE = "ENGINETUNE_STORE_"
OWN_KEYS = {"AWS_ACCESS_KEY_ID": "own-key-id", "AWS_SECRET_ACCESS_KEY": "own-secret-key"}
S3_ENDPOINTS = ["AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"]
REFUSALS = [
    (301, "PermanentRedirect", "Set AWS_REGION"),
    (400, "AuthorizationHeaderMalformed", "Set AWS_REGION"),
    (400, "ExpiredToken", "Renew the keys"),
    (400, "InvalidBucketName", "Check the bucket's name"),
    (405, "MethodNotAllowed", "Check the bucket's name"),
    (501, "NotImplemented", "Upgrade it"),
]


@pytest.fixture
def use(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "ENGINETUNE_"))]:
        monkeypatch.delenv(name)
    return lambda variables, prefix="": [monkeypatch.setenv(prefix + name, value) for name, value in variables.items()]


@pytest.fixture
def server(use):
    """The environment's own store."""
    with amazon() as server:
        use(KEYS | {"AWS_ENDPOINT": server.url})
        yield server


@pytest.fixture
def other():
    with amazon() as server:
        yield server


@pytest.mark.parametrize(("status", "code", "advice"), REFUSALS)
def test_a_refusal_names_its_fix_and_is_not_repeated(server, status, code, advice):
    store = Store("s3://bucket", variables=KEYS | {"AWS_ENDPOINT": server.url, "AWS_SESSION_TOKEN": "a-private-token"})
    calls = [(store.get, "a"), (store.put, "a", b""), (store.create, "a", b""), (store.sizes,), (store.delete, "a")]
    for call, *arguments in calls:
        server.errors = [(status, code)]
        with pytest.raises(UnsuitableStoreError, match=advice) as raised:
            call(*arguments)
        assert "a-private-token" not in str(raised.value)
    assert len(server.requests) == len(calls)


@pytest.mark.parametrize(("status", "code", "advice"), REFUSALS)
def test_a_refused_transfer_names_its_fix(server, monkeypatch, tmp_path, status, code, advice):
    monkeypatch.setattr(bucket, "RETRY_TIMEOUT_SECONDS", 0)
    server.errors, store = [(status, code)] * 3, Store("s3://bucket", retry_timeout=0)
    with pytest.raises(SourceNotFoundError, match=advice):
        bucket.BucketSource("s3://bucket/model.onnx", "MODEL", tmp_path).get(PurePosixPath("model.onnx"))
    for call, content in ((store.download, tmp_path / "copy"), (store.put, bytes(6 * MIB))):
        with pytest.raises(UnsuitableStoreError, match=advice):
            call("a", content)


@pytest.mark.parametrize("error", [(503, "SlowDown"), (500, "InternalError"), (429, "Busy"), (400, "RequestTimeout")])
def test_an_outage_is_waited_out(server, error):
    server.errors = [error]
    Store("s3://bucket").put("a", b"content")
    assert [request.size for request in server.requests] == [7, 7]


def test_an_answer_that_breaks_off_is_asked_for_again(server):
    server.errors = [(200, "cut")]
    assert Store("s3://bucket").get("a").endswith(b"</Result>")


def test_a_deletion_that_is_refused_inside_a_success_is_a_refusal(server):
    server.errors = [(200, "AccessDenied")]
    with pytest.raises(UnsuitableStoreError, match="credentials"):
        Store("s3://bucket").delete("a")


@pytest.mark.parametrize("through", ["role", "argument"])
def test_keys_of_ones_own_travel_with_no_other_token_and_to_no_other_endpoint(use, server, other, through):
    ambient = {"AWS_SESSION_TOKEN": "ambient-token", "AWS_ENDPOINT_URL_S3": server.url, "AWS_REGION": "eu-west-1"}
    own = OWN_KEYS | {"AWS_ENDPOINT": other.url}
    use(ambient)
    use(own if through == "role" else KEYS | ambient, ROLE)
    Store("s3://bucket", variables=own if through == "argument" else None).get("a")
    (request,) = other.requests
    assert not server.requests
    assert "x-amz-security-token" not in request.headers
    assert all(words in request.headers["Authorization"] for words in ("=own-key-id/", "/eu-west-1/"))
    Store("s3://bucket", role="MODEL").get("a")
    assert server.requests[0].headers["x-amz-security-token"] == "ambient-token"


@pytest.mark.parametrize(
    ("scheme", "own", "endpoint"),
    [
        ("s3", OWN_KEYS, "https://s3.eu-west-1.amazonaws.com"),
        ("s3", OWN_KEYS | {"AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "true"}, "https://bucket.s3.eu-west-1.amazonaws.com"),
        ("az", {"AZURE_STORAGE_SAS_TOKEN": "sig=own"}, "https://account.blob.core.windows.net"),
        ("gs", {"GOOGLE_BEARER_TOKEN": "own"}, "https://storage.googleapis.com"),
    ],
)
def test_keys_of_ones_own_without_an_endpoint_get_the_clouds_and_not_the_environments(
    use, server, scheme, own, endpoint
):
    use({"AWS_REGION": "eu-west-1", "AZURE_STORAGE_ACCOUNT_NAME": "account"})
    use({"AZURE_STORAGE_ENDPOINT": server.url, "GOOGLE_BASE_URL": server.url})
    use(own, ROLE)
    assert endpoint in client_settings(f"{scheme}://bucket", "STORE", {}).config.values()


@pytest.mark.parametrize("theirs", S3_ENDPOINTS)
@pytest.mark.parametrize("ours", S3_ENDPOINTS)
def test_an_endpoint_of_ones_own_outranks_the_environments_in_any_spelling(use, server, other, ours, theirs):
    use({theirs: server.url})
    use({ours: other.url}, ROLE)
    Store("s3://bucket/a folder").get("a")
    assert (server.requests, [request.path for request in other.requests]) == ([], ["/bucket/a%20folder/a"])


def test_connecting_never_changes_the_environment(use, server, other, monkeypatch):
    use({"AWS_SESSION_TOKEN": "ambient-token", "AWS_SKIP_SIGNATURE": "true"})
    use(OWN_KEYS | {"AWS_ENDPOINT": other.url, "AWS_DEFAULT_REGION": "eu-north-1"}, ROLE)
    changes = []
    with monkeypatch.context() as patch:
        for name in ("putenv", "unsetenv"):
            patch.setattr(os, name, lambda *arguments: changes.append(arguments))
        Store("s3://bucket").get("a")
    assert changes == []
    assert all(words in other.requests[0].headers["Authorization"] for words in ("=own-key-id/", "/eu-north-1/"))


@pytest.mark.parametrize(
    ("scheme", "own", "named"),
    [
        ("s3", {"AWS_ACCESS_KEY_ID": "own-key-id"}, "Add AWS_SECRET_ACCESS_KEY"),
        ("s3", {"AWS_ROLE_ARN": "arn:aws:iam::1:role/own"}, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY would"),
        ("gs", {"GOOGLE_SERVICE_ACCOUNT_KEY": "{}"}, "GOOGLE_BEARER_TOKEN would"),
    ],
)
def test_a_login_that_the_environments_would_complete_or_replace_is_refused(use, server, scheme, own, named):
    use({"GOOGLE_BEARER_TOKEN": "ambient"})
    use(own, ROLE)
    with pytest.raises(InvalidSpecError, match=named):
        Store(f"{scheme}://bucket")


def test_a_google_token_of_ones_own_is_the_one_that_travels(use, server, other):
    use({"GOOGLE_BEARER_TOKEN": "ambient", "GOOGLE_BASE_URL": server.url})
    use({"GOOGLE_BEARER_TOKEN": "own", "GOOGLE_BASE_URL": other.url}, ROLE)
    Store("gs://bucket").get("a")
    assert (server.requests, other.requests[0].headers["Authorization"]) == ([], "Bearer own")


def test_azure_and_google_keep_two_logins_apart_too(use, server, other):
    def account(url):
        fields = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
        return json.dumps(fields | {"gcs_base_url": url, "disable_oauth": True})

    use({"AZURE_STORAGE_ACCOUNT_NAME": "a", "AZURE_STORAGE_TOKEN": "ambient", "AZURE_STORAGE_ENDPOINT": server.url})
    use({"GOOGLE_SERVICE_ACCOUNT_KEY": account(server.url), "GOOGLE_BASE_URL": server.url})
    use({"AZURE_STORAGE_SAS_TOKEN": "sig=own", "AZURE_ENDPOINT": other.url}, ROLE)
    use({"GOOGLE_SERVICE_ACCOUNT_KEY": account(other.url)}, ROLE)
    for scheme in ("az", "gs"):
        Store(f"{scheme}://bucket").get("a")
    assert not server.requests
    assert [request.path for request in other.requests] == ["/bucket/a?sig=own", "/bucket/a"]
    assert "Authorization" not in other.requests[0].headers


def test_a_secret_that_was_written_for_other_programs_works(use, server, other, caplog):
    secret = {name: f"{value}\n" for name, value in OWN_KEYS.items()}
    secret |= {
        "AWS_ENDPOINT": other.url,
        "AWS_ENDPOINT_URL": other.url,
        "AWS_SESSION_TOKEN": "",
        "AWS_BUCKET": "theirs",
    }
    use(secret | {"AWS_PROFILE": "default", "AWS_S3_FORCE_PATH_STYLE": "true"}, ROLE)
    Store("s3://bucket").get("a")
    (request,) = other.requests
    assert (request.path, "x-amz-security-token" in request.headers) == ("/bucket/a", False)
    assert all(f"{name} is ignored" in caplog.text for name in ("AWS_PROFILE", "AWS_S3_FORCE_PATH_STYLE"))


def test_an_upload_may_take_longer_than_a_server_may_be_silent(server, monkeypatch):
    monkeypatch.setattr(connect, "SILENCE_SECONDS", 0.1)
    server.seconds, store = 0.5, Store("s3://bucket", retry_timeout=0)
    store.put("parts", bytes(11 * MIB))
    assert store.create("whole", bytes(6 * MIB))
    with pytest.raises(StoreUnreachableError):
        store.get("a")


def test_parts_grow_so_that_any_object_fits_in_as_many_as_s3_takes(server, monkeypatch, tmp_path):
    for size in (49 * 2**30, 5 * 2**40):
        assert size / 10_000 <= objects.part_bytes(size) <= 5 * 2**30
    monkeypatch.setattr(objects, "MAX_PARTS", 3)
    (tmp_path / "large").write_bytes(bytes(21 * MIB))
    Store("s3://bucket").put("large", tmp_path / "large")
    assert [request.size for request in server.requests if request.method == "PUT"] == [7 * MIB] * 3
