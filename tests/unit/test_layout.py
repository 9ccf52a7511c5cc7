"""The forms of a store's keys find the keys that releases wrote, and the store around a key."""

import pytest

from enginetune.store import layout
from enginetune.store.objects import Store
from tests.engines import FORMAT_1


@pytest.mark.parametrize(
    ("uri", "root"),
    [
        ("s3://bucket/engines/team/m-cpu", "s3://bucket"),
        ("s3://engines/engines/team/m-cpu/", "s3://engines"),
        ("file:///data/engines/a/b/engines/team/m-cpu", "file:///data/engines/a/b"),
        ("file:///engines/team/m-cpu", "file:///"),
        ("/engines/team/m-cpu", "/"),
        ("my out/engines/team/m-cpu", "my out"),
        ("engines/team/m-cpu", "."),
        ("s3://engines/team/m-cpu", None),
        ("/data/my-engines/team/m-cpu", None),
        ("/data/engines/team/m-cpu/model.onnx", None),
    ],
)
def test_a_uri_splits_into_its_store_and_the_parts_of_its_key(uri, root):
    assert layout.ENGINE.split(uri) == (root and (root, {"namespace": "team", "name": "m-cpu"}))


@pytest.mark.parametrize("folder", ["store", "0.2.0/store"])
def test_each_released_key_has_a_form_that_builds_it_again(folder):
    forms = [form for form in vars(layout).values() if isinstance(form, layout.Form)]
    keys = [key for key in Store(str(FORMAT_1 / folder)).sizes() if not layout.ENGINE.folder_of(key)]
    assert keys
    for key in keys:
        assert {form(**parts) for form in forms if (parts := form.parse(key))} == {key}
