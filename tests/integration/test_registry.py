"""Engines in a real OCI registry."""

import base64
import json
import os
import subprocess

import pytest

import enginetune
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.mirror import mirror
from enginetune.cli.serve import source_of
from enginetune.runtime.stored import fetch
from enginetune.store.objects import Store
from enginetune.store.oci.registry import Registry
from tests.catalogs import catalog, names
from tests.doubles.token_registry import REFRESH_TOKEN, token_registry
from tests.engines import assert_original_outputs, publish, write_engine
from tests.pipelines import write_pipeline
from tests.registry import docker_config, running_registry
from tests.s3 import free_ports, program


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture
def uri(registry, store, tmp_path):
    """A repository of the test's own, to which Docker is logged in."""
    (tmp_path / ".docker").mkdir()
    (tmp_path / ".docker/config.json").write_text(docker_config(registry.host))
    return f"oci://{registry.host}/team/{tmp_path.name.lower().replace('_', '')}"


def pushed(*arguments):
    answer = catalog("push", *arguments)
    assert answer.status == 0, answer.err
    return answer.out.strip()


def test_an_engine_comes_back_whole_by_tag_and_by_digest(uri, history, store):
    by_digest = pushed("token_ids", f"{uri}:cpu")
    assert pushed("second", uri) == by_digest
    for reference in (f"{uri}:cpu", f"{uri}:second", by_digest):
        assert_original_outputs(enginetune.load(reference))
    assert (
        catalog("pull", by_digest, "served", "--json").json["digest"]
        == catalog("show", "second", "--json").json["digest"]
    )
    assert catalog("show", f"{uri}:cpu", "--json").json["name"] == "second"
    assert catalog("import", f"{uri}:cpu", "--store", "other").status == 0
    assert names("--current", "--store", "other") == {"second"}


def test_a_pipeline_comes_back_with_its_engine(uri, tmp_path):
    pushed(folder := write_pipeline(tmp_path / "engine"), f"{uri}:cpu")
    assert (enginetune.load(f"{uri}:cpu").embed("good film") == enginetune.load(folder).embed("good film")).all()


def test_the_oras_command_reads_it(uri, history, tmp_path):
    pushed("second", f"{uri}:cpu")
    command = [program("oras", "oras from conda-forge"), "pull", "--plain-http", f"{uri.removeprefix('oci://')}:cpu"]
    subprocess.run([*command, "--output", tmp_path / "out"], check=True, capture_output=True)
    assert_original_outputs(enginetune.load(tmp_path / "out/models"))


@pytest.mark.parametrize("place", [0, 0.001, 0.5, 1])
def test_a_changed_layer_is_refused(uri, registry, tmp_path, place):
    by_digest = pushed(write_engine(tmp_path / "engine", files={"weights": os.urandom(2**21)}), uri)
    layer = registry.blob(json.loads(Registry(by_digest).manifest())["layers"][0]["digest"])
    content = bytearray(layer.read_bytes())
    content[int(place * (len(content) - 1))] ^= 1
    layer.write_bytes(content)
    write_engine(tmp_path / "served", "earlier")
    assert "does not have the digest that was pushed" in catalog("pull", by_digest, "served").err
    assert fetch("served").record.name == "earlier"
    with pytest.raises(enginetune.EnginetuneError, match="does not have the digest"):
        enginetune.load(f"{uri}:first")


def test_a_changed_manifest_is_refused_by_its_digest(uri, registry, history):
    first, second = (pushed(name, uri) for name in ("first", "second"))
    file = registry.blob(first.partition("@")[2])
    original = file.read_bytes()
    try:
        file.write_bytes(registry.blob(second.partition("@")[2]).read_bytes())
        assert "was changed" in catalog("pull", first, "served").err
    finally:
        file.write_bytes(original)


def test_an_engine_can_lie_on_a_base_image(uri, history):
    base = pushed("first", f"{uri}-base:1")
    on_top = pushed("second", uri, "--base", base)
    layers = [json.loads(Registry(each).manifest())["layers"] for each in (base, on_top)]
    assert [layer["digest"] for layer in layers[1][:-1]] == [layer["digest"] for layer in layers[0]]
    assert Registry(on_top).has_blob(layers[0][0]["digest"])
    assert enginetune.load(on_top).record.name == "second"


def test_the_mirror_follows_promotions_and_leaves_out_what_was_held_back(uri, history, store):
    def mirrored():
        opened = StoreCatalog(Store(str(store)))
        written, problems = mirror(opened, opened.read(), uri, None, lambda _: True)
        assert not problems
        return sorted(tag.removeprefix(f"{uri}/default/token-ids:") for tag in written)

    publish(store, "waiting", ms=1, promote=False)
    assert (mirrored(), mirrored()) == (["cpu", "first", "second"], [])
    catalog("promote", "token_ids", "--rollback")
    assert mirrored() == ["cpu"]
    assert enginetune.load(f"{uri}/default/token-ids:cpu").record.name == "first"


def test_credentials_come_from_docker_config_and_are_never_shown(uri, registry, history, tmp_path, monkeypatch):
    (tmp_path / ".docker/config.json").write_text(docker_config(registry.host, "wrong-password"))
    answer = catalog("push", "second", uri)
    assert (answer.status, f"docker login {registry.host}" in answer.err) == (1, True)
    assert "wrong-password" not in answer.err
    (tmp_path / ".docker/config.json").unlink()
    assert f"docker login {registry.host}" in catalog("push", "second", uri).err
    (tmp_path / "config.json").write_text(docker_config(registry.host))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    pushed("second", uri)
    auth = json.loads(docker_config(registry.host))["auths"][registry.host]["auth"]
    login = dict(zip(("username", "password"), base64.b64decode(auth).decode().split(":"), strict=True))
    (tmp_path / "config.json").write_text(json.dumps({"auths": {f"http://{registry.host}/v2/": login}}))
    pushed("second", uri)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["push", "second", "s3://bucket/x"], "Give oci://REGISTRY/REPOSITORY"),
        (["push", "second", "{uri}/UPPER"], "in lower case"),
        (["push", "second", "{uri}@sha256:" + "0" * 64], "Give a tag, or none"),
        (["push", "second", "{uri}", "--base", "{uri}:none"], "--base: "),
        (["pull", "{uri}:none", "served"], "There is no image"),
        (["pull", "oci://127.0.0.1:{closed}/x", "served"], "Cannot reach the registry"),
    ],
)
def test_bad_input_names_the_fix(uri, history, arguments, message):
    assert message in catalog(*(each.format(uri=uri, closed=free_ports(1)[0]) for each in arguments)).err


def log_in(home, **config):
    (home / ".docker").mkdir(exist_ok=True)
    (home / ".docker/config.json").write_text(json.dumps(config))


def password_for(address):
    return json.loads(docker_config(address))["auths"]


def test_docker_hub_has_its_own_server_login_and_library(registry, history, tmp_path, monkeypatch):
    assert Registry("oci://docker.io/busybox")._root == "https://registry-1.docker.io/v2/library/busybox/"
    log_in(tmp_path, auths=password_for("https://index.docker.io/v1/"))
    with token_registry(registry, "hub") as hub:
        monkeypatch.setattr("enginetune.store.oci.registry._DOCKER_HUB_API", hub.host)
        pushed("first", "oci://docker.io/base:1")
        by_digest = pushed("second", "oci://docker.io/team/ranker", "--base", "oci://index.docker.io/base:1")
        assert enginetune.load(by_digest).record.name == "second"
    assert by_digest.startswith("oci://docker.io/team/ranker@")
    assert hub.repositories == {"library/base", "team/ranker"}


def test_quay_takes_a_first_push_and_a_first_mirror(registry, history, store, tmp_path):
    with token_registry(registry, "quay") as quay:
        log_in(tmp_path, auths=password_for(quay.host))
        assert enginetune.load(pushed("second", f"oci://{quay.host}/quay/new")).record.name == "second"
        opened = StoreCatalog(Store(str(store)))
        assert mirror(opened, opened.read(), f"oci://{quay.host}/quay", None, lambda _: True)[1] == []


@pytest.mark.parametrize("kept_in", ["auths", "credsStore", "credHelpers"])
def test_azure_takes_the_identity_token_of_az_acr_login(registry, history, tmp_path, monkeypatch, kept_in):
    helper = tmp_path / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': '<token>', 'Secret': REFRESH_TOKEN})}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with token_registry(registry, "azure") as azure:
        uri = f"oci://{azure.host}/azure/{kept_in.lower()}"
        assert f"docker login {azure.host}" in catalog("push", "second", uri).err
        nobody = base64.b64encode(b"00000000-0000-0000-0000-000000000000:").decode()
        places = {"auths": {azure.host: {"auth": nobody, "identitytoken": REFRESH_TOKEN}}}
        places |= {"credsStore": "test", "credHelpers": {azure.host: "test"}}
        log_in(tmp_path, **{"auths": {azure.host: {}}} | {kept_in: places[kept_in]})
        assert enginetune.load(pushed("second", uri)).record.name == "second"


def test_a_web_page_in_place_of_a_manifest_is_named(registry, history, store):
    with token_registry(registry, "web") as site:
        uri, opened = f"oci://{site.host}/team/x", StoreCatalog(Store(str(store)))
        messages = [catalog("pull", uri, "served").err, catalog("push", "second", uri, "--base", uri).err]
        messages.append(mirror(opened, opened.read(), uri, None, lambda _: True)[1][0])
    assert ["answers with text/html" in message for message in messages] == [True] * 3


def test_a_token_that_never_comes_is_not_waited_for(registry, store, monkeypatch):
    monkeypatch.setattr("enginetune.store.oci.login.TIMEOUT_SECONDS", 0.2)
    with token_registry(registry, "silent") as silent:
        assert "timed out" in catalog("pull", f"oci://{silent.host}/team/x", "served").err


def test_following_a_tag_pulls_nothing_until_it_moves(registry, history, tmp_path):
    with token_registry(registry, "hub") as hub:
        log_in(tmp_path, auths=password_for(hub.host))
        pushed("first", uri := f"oci://{hub.host}/team/followed:cpu")
        source = source_of(uri, enginetune.Catalog(), follow=True)
        first = source.current()
        hub.requests.clear()
        assert [source.current() for _ in range(3)] == [first] * 3
        assert hub.requests == [("HEAD", "/v2/team/followed/manifests/cpu")] * 3
        pushed("second", uri)
        assert source.current() != first


@pytest.mark.parametrize(
    ("tuned_on", "flags", "expected"),
    [("aarch64", [], "arm64"), (None, [], "amd64"), ("aarch64", ["--architecture", "amd64"], "amd64")],
)
def test_an_image_has_the_architecture_of_its_engine(uri, tmp_path, tuned_on, flags, expected):
    folder = write_engine(tmp_path / "engine")
    record = json.loads((folder / "engine.json").read_text())
    (folder / "engine.json").write_text(json.dumps(record | {"architecture": tuned_on}))
    image = Registry(pushed(folder, uri, *flags))
    with image.blob(json.loads(image.manifest())["config"]["digest"]) as config:
        assert json.load(config)["architecture"] == expected
