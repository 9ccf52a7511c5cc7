"""Tunes a space in which every candidate is the baseline in disguise, and counts the runs that report a gain.

    python -m benchmarks.honesty [RUNS]

The only option searched is inter_op_num_threads, which does nothing while operators run one after another.
"""

import sys
import tempfile
from pathlib import Path

import enginetune
from tests.builders import job
from tests.models import write_model

SEARCH = {
    "precisions": ["fp32"],
    "batchSizes": [32],
    "options": {"onnxruntime": {"*": ["default"], "inter_op_num_threads": list(range(1, 12))}},
}


def main(runs: int) -> None:
    gains = 0
    for number in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            model = write_model("control_cnn", Path(folder))
            status = enginetune.tune(job(model, search=SEARCH, budget={"trials": 12, "time": "1m"}), output=folder)
        target = status.targets[0]
        gains += target.best.speedup.value > 1
        print(f"run {number + 1}: {target.trials.total} trials, speed-up {target.best.speedup.value}", flush=True)
    print(f"{gains} of {runs} runs reported a gain")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20)
