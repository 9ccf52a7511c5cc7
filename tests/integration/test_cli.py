"""`enginetune tune` and `validate` as a user runs them."""

import json
import re
import signal
import subprocess
import sys

import psutil
import pytest

import enginetune
from enginetune.api.errors import BadInputError, IncompatibleEngineError
from enginetune.api.status import TuningJobStatus
from enginetune.tuning.local import open_run
from tests.backend_contract import images
from tests.builders import assert_close, eventually, original, quick_job
from tests.models import write_model

COMMAND = [sys.executable, "-m", "enginetune"]


def run(*arguments, prefix=()):
    done = subprocess.run([*prefix, *COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture
def model(tmp_path):
    return write_model("control_cnn", tmp_path)


@pytest.fixture
def tune(model, tmp_path):
    """The arguments of a short run. A large batch makes a call long enough to time on a busy machine."""
    return ["tune", model, "--output", tmp_path / "out", "--target=cpu", "--batch-size=16"]


def engines(folder):
    return list(folder.glob("engines/*/*/engine.json"))


def trials(output):
    return [json.loads(line) for line in engines(output)[0].with_name("trials.jsonl").read_text().splitlines()]


def test_a_bare_model_becomes_an_engine_and_a_second_run_finds_it(model, tune, tmp_path):
    first = run(*tune, "--trials=3", "--json")
    assert first.returncode == 0, first.stderr
    status = TuningJobStatus.model_validate_json(first.stdout)
    target = status.targets[0]
    assert (status.phase, target.trials.total, target.best.batch_size) == ("Succeeded", 3, 16)
    assert target.best.speedup.low <= target.best.speedup.value <= target.best.speedup.high
    assert target.best.accuracy.data == "synthetic"
    with enginetune.load(target.best.uri, digest=target.best.digest) as engine:
        assert_close(engine.run(images(37)), original(model, images(37)), tolerance=0.01)

    second = run(*tune, "--trials=3")
    assert f"enginetune.load({target.best.uri!r})" in second.stdout
    assert "synthetic data only" in second.stdout
    assert "completed" not in second.stderr
    (path,) = engines(tmp_path / "out")

    path.write_text(json.dumps(json.loads(path.read_text()) | {"runtimeVersion": "1.2.3"}))
    with pytest.raises(IncompatibleEngineError, match=r"tuned with onnxruntime 1.2.3, but .* is 1\.\d+"):
        enginetune.load(path.parent)


def test_limits_that_nothing_meets_give_status_3_and_the_nearest_miss(tune, tmp_path):
    done = run(*tune, "--trials=2", "--max-latency=1us", "--json")
    assert done.returncode == 3
    assert re.search("The nearest miss was .*; --max-latency is 1us", done.stderr)
    assert json.loads(done.stdout)["conditions"][0]["reason"] == "LimitsNotMet"
    assert not engines(tmp_path / "out")


def heed_ctrl_c():
    """A shell's background job, as these tests may be, ignores SIGINT and hands that down."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process_and_resumes(tune, tmp_path, number):
    arguments = [*map(str, tune), "--trials=4"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as process:
        finished = next(line for line in process.stderr if " completed " in line)
        children = psutil.Process(process.pid).children()
        process.send_signal(number)
        rest = process.stderr.read()
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    assert "Traceback" not in rest
    assert children
    eventually(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    assert not engines(tmp_path / "out")

    resumed = run(*arguments)
    assert resumed.returncode == 0, resumed.stderr
    assert finished not in resumed.stderr
    candidates = [json.dumps(trial["candidate"]) for trial in trials(tmp_path / "out")]
    assert len(candidates) == len(set(candidates)) == 4


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_leaves_a_study_that_resumes(tune, small_disk):
    arguments = [*map(str, tune), "--trials=4"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        finished = next(line for line in process.stderr if " completed " in line)
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(2**25))
        rest = process.stderr.read()
    assert process.returncode == 1
    assert "Free some space" in rest
    assert "Traceback" not in rest
    assert not engines(small_disk)

    (small_disk / "filler").unlink()
    resumed = run(*arguments)
    assert resumed.returncode == 0, resumed.stderr
    assert finished not in resumed.stderr
    assert "failed" not in {trial["outcome"] for trial in trials(small_disk)}


def test_validate_shows_what_the_model_takes(tmp_path):
    done = run("validate", write_model("token_ids", tmp_path), "--dim=seq=2:16:64")
    assert done.returncode == 0
    assert "input_ids: int64[batch, seq]" in done.stdout
    assert "seq: min 2, opt 16, max 64" in done.stdout


def test_a_missing_gpu_is_named_before_the_model_is_fetched(tmp_path):
    done = run("tune", tmp_path / "absent.onnx", "--target=gpu", prefix=["env", "CUDA_VISIBLE_DEVICES="])
    assert done.returncode == 1
    assert "use the CPU" in done.stderr


def test_two_runs_of_one_job_cannot_share_an_output(model, tmp_path):
    with open_run(quick_job(model), tmp_path / "out"), pytest.raises(BadInputError, match="Another process"):
        enginetune.tune(quick_job(model), output=tmp_path / "out")
