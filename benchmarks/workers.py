"""How the trials of one study in S3 grow with its workers, when every trial sleeps for the same time.

    python -m benchmarks.workers

Each worker is a process that runs the real search loop against SeaweedFS on loopback.
"""

import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path

from enginetune.backends.context import TuningContext
from enginetune.store.objects import Store
from enginetune.tuning.observer import Observer
from tests import search_rig
from tests.builders import evaluation, tuning_context
from tests.s3 import running_s3

TRIAL_SECONDS, WINDOW_SECONDS = 2, 30


def work(uri, parts, number, start, finished):
    def sleep(candidate):
        time.sleep(TRIAL_SECONDS)
        return evaluation(random.uniform(1, 2))

    class Counter(Observer):
        def trial(self, trial):
            finished.put((time.monotonic(), trial.candidate.key))

    search = search_rig.search(Store(uri), TuningContext(*parts), search_rig.switches(14), sleep, worker=number)
    search.listener = Counter()
    search._gains_have_ended = lambda _: False  # The window ends it.
    start.wait()
    search.run()


def count_trials(uri: str, workers: int, folder: Path) -> int:
    context = multiprocessing.get_context("forkserver")
    context = tuning_context("control_cnn", folder, budget={"trials": 10_000})
    arguments = (context.model, context.spec, context.device, folder)
    start, finished = context.Barrier(workers + 1), context.Queue()
    processes = [context.Process(target=work, args=(uri, arguments, n, start, finished)) for n in range(workers)]
    for process in processes:
        process.start()
    start.wait()
    deadline, keys = time.monotonic() + WINDOW_SECONDS, []
    while (item := finished.get(timeout=60))[0] < deadline:
        keys.append(item[1])
    for process in processes:
        process.kill()
    assert len(keys) == len(set(keys)), "a configuration was measured twice"
    return len(keys)


if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Eight workers share this machine's cores, as pods would not.
    with tempfile.TemporaryDirectory() as temporary, running_s3(Path(temporary)) as s3:
        os.environ |= s3.env
        one, eight = (count_trials(f"{s3.uri}/{count}", count, Path(temporary)) for count in (1, 8))
    print(
        f"Trials of {TRIAL_SECONDS} s in {WINDOW_SECONDS} s: {one} by one worker, {eight} by eight: {eight / one:.1f}x"
    )
