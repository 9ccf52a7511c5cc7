"""Tunes one model again and again into the chart's store, prunes once, and weighs the disk against what is kept.

python -m benchmarks.store_space [JOBS]

Every job has new weights, as in a weekly release. It needs `weed`, which tests/e2e/requirements.sh installs.
"""

import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import onnx

import enginetune
from enginetune.store.objects import Store
from enginetune.tuning.cataloguing import tune_or_reuse
from enginetune.tuning.observer import Observer
from enginetune.tuning.prepare import prepare
from enginetune.tuning.run import Run
from enginetune_operator.store.keeper import RESERVE_FILE, Keeper
from tests.builders import quick_job
from tests.models import Net, tensor
from tests.s3 import running_s3

WIDTH = 1536
SETTLING_ROUNDS = 3


def write_model(path, week):
    net = Net(str(week))
    net.dense("x", WIDTH, WIDTH, "y")
    onnx.save(net.build([tensor("x", ["n", WIDTH])], [tensor("y", ["n", WIDTH])]), path)


def on_disk(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.name != RESERVE_FILE)


async def tend(keeper):
    async with aiohttp.ClientSession() as session:
        await keeper.tend(session)


def main(jobs):
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        (disk := root / "disk").mkdir()
        with running_s3(disk, volume_mib=1024) as server:
            os.environ.update(server.env)
            store, catalog = Store(server.uri), enginetune.Catalog(server.uri)
            for week in range(jobs):
                write_model(model := root / f"ranker-2026-{week + 1:02}.onnx", week)
                job = quick_job(model, 1, name=f"week-{week}", search={"backends": ["onnxruntime"]})
                run = Run(job, store, root / "scratch" / str(week))
                status = tune_or_reuse(run, job.spec.targets[0], prepare(run), Observer())
                catalog.promote(status.best.engine, unpin=True)
            before = on_disk(disk)
            catalog.prune(keep=2, idle="0s")
            keeper = Keeper(
                disk, *(f"http://127.0.0.1:{server.ports[f'{part}.port']}" for part in ("master", "volume"))
            )
            for _ in range(SETTLING_ROUNDS):
                time.sleep(5)
                asyncio.run(tend(keeper))
            kept, after = sum(store.sizes("engines").values()), on_disk(disk)
            print(f"{jobs} jobs filled {before >> 20} MiB. {len(catalog.list())} engines stay: {kept / 2**20:.1f} MiB.")
            print(f"The disk holds {after / 2**20:.1f} MiB, {after / kept:.2f}x as much.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 30)
