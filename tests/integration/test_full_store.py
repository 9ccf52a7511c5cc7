"""The chart's store and its gateway on a small disk of their own, which takes the right to mount one."""

import itertools
import os
import shutil
import subprocess
import time

import pytest

from enginetune.api.errors import StoreFullError
from tests.builders import eventually
from tests.gateway import bundled, running_gateway
from tests.s3 import KEYS, running_s3

MIB = 2**20


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=320m", "tmpfs", folder]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the right to mount a disk")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize(
    ("volume_mib", "pause"),
    [pytest.param(16, 0.5, id="several volumes"), pytest.param(1024, 0, id="one volume that is never closed")],
)
def test_a_full_store_says_so_keeps_its_reserve_and_gets_its_space_back(disk, volume_mib, pause):
    with running_s3(disk, volume_mib) as server, running_gateway(*bundled(server, disk)) as gateway:
        store, block = gateway.store(KEYS), os.urandom(4 * MIB)

        def fill():
            for number in itertools.count():
                store.put(f"objects/{number}", block)
                time.sleep(pause)

        with pytest.raises(StoreFullError, match=r"Its disk is full\. Run `enginetune catalog prune`"):
            fill()
        with pytest.raises(StoreFullError):
            gateway.store_of("team").put("models/team/x", block)
        assert gateway.metric("used_bytes") / gateway.metric("size_bytes") > 0.95
        assert gateway.metric("used_bytes") > 140 * MIB
        assert shutil.disk_usage(disk).free > 78 * MIB
        keys = sorted(store.sizes("objects"))
        store.delete(*set(keys) - set(keys[::5]))
        store.put("again", block)
        # A write goes through once there is room for it, and the remaining volumes are compacted after that.
        eventually(lambda: gateway.metric("used_bytes") / gateway.metric("size_bytes") < 0.5, seconds=150)
        assert [store.get(key) == block for key in keys[::5]] == [True] * len(keys[::5])
