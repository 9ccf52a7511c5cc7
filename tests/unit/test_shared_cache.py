"""A damaged file in the cache that builds share is a miss."""

import hashlib

import pytest

from enginetune.backends import shared_cache

CONTENT = b"timings of many layers"
DAMAGES = {
    "emptied": lambda content: b"",
    "cut": lambda content: content[:-1],
    "flipped": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_file_is_a_miss_until_it_is_written_again(tmp_path, damage):
    shared_cache.write(folder := tmp_path / "cache", "key", ".bin", CONTENT)
    (first,) = folder.iterdir()
    first.write_bytes(damage(CONTENT))

    assert shared_cache.read(folder, "key", ".bin") == {}
    assert not first.exists()

    shared_cache.write(folder, "key", ".bin", CONTENT)
    assert shared_cache.read(folder, "key", ".bin") == {first: CONTENT}


def test_only_new_content_makes_a_new_file(tmp_path):
    def write(content):
        shared_cache.write(tmp_path, "key", ".bin", content, replaces=shared_cache.read(tmp_path, "key", ".bin"))
        (path,) = tmp_path.iterdir()
        return path

    assert write(CONTENT) == write(CONTENT) != write(b"more")


def test_files_of_the_last_release_count_only_if_their_names_verify_them(tmp_path):
    (tmp_path / f"level3-{hashlib.sha256(CONTENT).hexdigest()[:32]}.timing").write_bytes(CONTENT)
    (tmp_path / "choices-0123456789abcdef.json").write_text("{}")
    (tmp_path / "program-0123456789abcdef.pt2").write_bytes(CONTENT)

    assert list(shared_cache.read(tmp_path, "level3", ".timing").values()) == [CONTENT]
    assert not shared_cache.read(tmp_path, "choices", ".json")
    assert not shared_cache.read(tmp_path, "program-0123456789abcdef", ".pt2")
