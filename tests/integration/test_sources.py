"""A model with external weights, and its samples, from each kind of source."""

import json
import shutil

import httpx
import numpy as np
import onnx
import pytest

from enginetune.api.errors import BadInputError, DownloadFailedError, InvalidModelError, SourceNotFoundError
from enginetune.model import limits
from enginetune.model.prepare import prepare_model
from enginetune.model.sources import web
from enginetune.store.objects import Store
from tests.file_server import serving
from tests.models import write_model
from tests.preparing import Preparer
from tests.s3 import upload_folder


@pytest.fixture
def prepare(tmp_path):
    return Preparer(tmp_path)


@pytest.fixture
def files(prepare):
    """external_data/ with a model, its weights and its samples."""
    folder = write_model("external_data", prepare.folder()).parent
    rows = np.random.default_rng(0).normal(size=(12, 64))
    np.savez(folder / "samples.npz", x=rows)
    (folder / "test_data_set_0").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(rows), folder / "test_data_set_0" / "input_0.pb")
    return folder.parent


@pytest.fixture
def digest(prepare, files):
    return prepare(files).info.digest


@pytest.fixture
def https(files, tmp_path, monkeypatch):
    monkeypatch.setattr(web, "PAUSES", (0, 0, 0))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "server.pem"))
    with serving(files, tmp_path / "server.pem") as server:
        server.model = f"{server.url}/external_data/model.onnx"
        yield server


@pytest.fixture
def bucket(s3, files, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    upload_folder(Store(s3.uri), files, "sources")
    return f"{s3.uri}/sources/external_data"


@pytest.mark.parametrize(("model", "samples"), [("/model.onnx", "/samples.npz"), ("", "/")], ids=["files", "folders"])
def test_s3(prepare, bucket, digest, model, samples):
    info = prepare(bucket + model, samples=bucket + samples).info
    assert (info.digest, info.data) == (digest, "samples")


def test_s3_names_the_nearest_object(prepare, bucket):
    with pytest.raises(SourceNotFoundError, match=r"Did you mean model\.onnx"):
        prepare(f"{bucket}/modle.onnx")


def test_samples_use_the_models_credentials_unless_they_have_a_secret(prepare, bucket, monkeypatch):
    monkeypatch.setenv("ENGINETUNE_SAMPLES_AWS_SECRET_ACCESS_KEY", "not-the-secret")
    spec = prepare.spec(bucket, samples=f"{bucket}/samples.npz")
    assert prepare_model(spec, prepare.folder()).info.data == "samples"
    wire = spec.to_wire()
    wire["inputs"]["samples"]["secretRef"] = {"name": "other"}
    with pytest.raises(SourceNotFoundError, match=r"samples\.npz.* credentials") as raised:
        prepare_model(spec.model_validate(wire), prepare.folder())
    assert "not-the-secret" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clouds_clients_fetch_a_model_and_its_weights(prepare, files, digest, monkeypatch, scheme):
    with serving(files) as server:
        account = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
        variables = {
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account | {"gcs_base_url": server.url, "disable_oauth": True}),
            "AZURE_STORAGE_ACCOUNT_NAME": "test",
            "AZURE_STORAGE_ACCOUNT_KEY": "dGVzdA==",
            "AZURE_STORAGE_ENDPOINT": server.url,
        }
        for name, value in variables.items():
            monkeypatch.setenv(f"ENGINETUNE_MODEL_{name}", value)
        assert prepare(f"{scheme}://external_data/model.onnx").info.digest == digest


def test_https_sends_the_token_and_the_query_for_the_weights_too(prepare, https, digest, monkeypatch):
    https.token = "right-token"
    monkeypatch.setenv("HTTPS_BEARER_TOKEN", "wrong-token")
    with pytest.raises(SourceNotFoundError, match=r"model.onnx\?\.\.\. was refused with HTTP 401.*HTTPS_BEARER_TOKEN"):
        prepare(f"{https.model}?sig=secret")
    monkeypatch.setenv("ENGINETUNE_MODEL_HTTPS_BEARER_TOKEN", "right-token\n")
    assert prepare(f"{https.model}?sig=secret").info.digest == digest
    assert https.requests[-1][0] == "/external_data/model.onnx_data?sig=secret"


def test_the_token_goes_to_no_other_server_and_never_over_plain_http(prepare, https, files, digest, monkeypatch):
    monkeypatch.setenv("HTTPS_BEARER_TOKEN", "secret-token")
    with serving(files) as plain:
        https.faults = [plain.url]
        assert (
            prepare(https.model).info.digest == prepare(f"{plain.url}/external_data/model.onnx").info.digest == digest
        )
    assert [authorization for _, authorization in plain.requests] == [None] * 3


def test_a_download_is_retried_after_an_error_a_cut_and_a_stall(prepare, https, digest, monkeypatch):
    monkeypatch.setattr(web, "TIMEOUT", httpx.Timeout(10, read=1))
    https.faults = [503, "cut", "stall"]
    assert prepare(https.model).info.digest == digest


def test_a_server_that_keeps_failing_is_a_transient_error(prepare, https):
    https.faults = [503] * 4
    with pytest.raises(DownloadFailedError, match="HTTP 503"):
        prepare(https.model)


def test_a_server_that_cannot_serve_the_file_is_not_asked_again(prepare, https):
    https.faults = [501]
    with pytest.raises(SourceNotFoundError, match="HTTP 501"):
        prepare(https.model)


def test_an_untrusted_certificate_is_explained(prepare, https, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(DownloadFailedError, match="SSL_CERT_FILE"):
        prepare(https.model)


def test_missing_files_on_the_web_are_named(prepare, https, files):
    (files / "external_data" / "model.onnx_data").unlink()
    with pytest.raises(InvalidModelError, match=r"model\.onnx_data, which is missing"):
        prepare(https.model)
    with pytest.raises(SourceNotFoundError, match="does not exist"):
        prepare(f"{https.url}/other.onnx")


def test_a_download_past_the_limit_is_refused(prepare, https, bucket, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DOWNLOAD_BYTES", 1024)
    for uri in (https.model, bucket):
        with pytest.raises(BadInputError, match=r"onnx_data has .* the limit for a download is 1\.0 KiB"):
            prepare(uri)


def test_a_claim(prepare, files, digest, monkeypatch):
    monkeypatch.setenv("ENGINETUNE_CLAIMS_DIR", str(files))
    assert prepare("pvc://external_data/model.onnx").info.digest == digest
    with pytest.raises(SourceNotFoundError, match="The claim other is not mounted"):
        prepare("pvc://other/model.onnx")


def test_the_hub_with_a_revision_a_token_and_its_cache(prepare, files, digest, monkeypatch):
    shutil.copytree(files / "external_data", files / "owner/private/resolve/v2/onnx")
    spec = prepare.spec("hf://owner/private@v2/onnx/model.onnx")
    with serving(files) as server:
        server.token = "hf_right"
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(prepare.folder()))
        with pytest.raises(SourceNotFoundError, match=r"private or gated.*HF_TOKEN"):
            prepare_model(spec, prepare.folder())
        monkeypatch.setenv("ENGINETUNE_MODEL_HF_TOKEN", "hf_right")
        info = prepare_model(spec, prepare.folder()).info
        assert (info.name, info.digest) == ("private", digest)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert prepare_model(spec, prepare.folder()).info == info


@pytest.mark.parametrize("revision", ["refs/pr/3", "refs%2Fpr%2F3", "refs/convert/onnx"])
def test_the_hub_with_a_revision_that_has_slashes(prepare, files, digest, monkeypatch, revision):
    shutil.copytree(files / "external_data", files / "owner/repo/resolve" / revision.replace("%2F", "/") / "onnx")
    with serving(files) as server:
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(prepare.folder()))
        info = prepare_model(prepare.spec(f"hf://owner/repo@{revision}/onnx/model.onnx"), prepare.folder()).info
    assert (info.name, info.digest) == ("repo", digest)
    assert f"/owner/repo/resolve/{revision.replace('/', '%2F')}/onnx/model.onnx" in dict(server.requests)
