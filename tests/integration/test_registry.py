"""Engines in a real OCI registry."""

import base64
import json
import os
import subprocess

import pytest

import enginetune
from enginetune.catalog.folder import StoreCatalog
from enginetune.catalog.mirror import mirror
from enginetune.runtime.stored import fetch
from enginetune.store.objects import Store
from enginetune.store.oci.registry import Registry
from tests.catalogs import catalog, names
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
