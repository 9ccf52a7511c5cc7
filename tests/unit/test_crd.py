from pathlib import Path

import pytest
import yaml

from enginetune.api.crd import manifests

ROOT = Path(__file__).parents[2]


def fields(schema, path=""):
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field, f"{path}.{name}")
    for inner in schema.keys() & {"items", "additionalProperties"}:
        yield from fields(schema[inner], path)


@pytest.fixture(params=manifests())
def version(request):
    (version,) = yaml.safe_load(manifests()[request.param])["spec"]["versions"]
    return version


@pytest.mark.parametrize("folder", ["crds", "charts/enginetune/crds"])
def test_the_files_match_the_models(folder):
    written = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / folder).iterdir()}
    assert written == manifests(), "run `make crds`"


def test_every_field_is_explained(version):
    bare = [path for path, field in fields(version["schema"]["openAPIV3Schema"]) if not field.get("description")]
    assert bare == [".apiVersion", ".kind", ".metadata"]


def test_every_column_shows_a_field_of_its_type(version):
    known = dict(fields(version["schema"]["openAPIV3Schema"]))
    for column in version["additionalPrinterColumns"]:
        path = column["jsonPath"].replace('[?(@.type=="Ready")]', "").replace("[0]", "")
        assert path.startswith(".metadata") or known[path]["type"] == column["type"]
