"""`enginetune doctor`, on real back ends and stores, and on stand-ins where something has to be broken."""

import socket
from pathlib import Path

import pytest

from enginetune.api.errors import DeviceUnavailableError
from enginetune.api.protocol import REQUEST_VARIABLE, Request
from enginetune.api.spec import DeviceKind
from enginetune.device.discover import describe
from enginetune.tuning.doctor import diagnose
from enginetune.tuning.doctor.gpu import check_gpu
from tests.builders import job
from tests.doubles.switch import pretend_gpu, stand_in_tensorrt
from tests.engines import enginetune

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True, scope="module")
def one_prepared_model(tmp_path_factory):
    """Every run would prepare the same model again, in a process of its own."""
    context = diagnose._tiny_context(tmp_path_factory.mktemp("tiny"), describe(DeviceKind.CPU))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diagnose, "prepare_model", lambda *_: context.model)
        yield


@pytest.fixture
def plug_ins(tmp_path, monkeypatch):
    (info := tmp_path / "site/faulty-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    entries = "faulty = tests.doubles.faulty:Faulty\ngone = no_such_module:Gone"
    (info / "entry_points.txt").write_text(f"[enginetune.backends]\n{entries}\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("PYTHONPATH", f"{info.parent}:{ROOT}", prepend=":")


def doctor(*flags, backends):
    answer = enginetune("doctor", "--json", *flags, *(f"--backend={name}" for name in backends.split()))
    assert answer.json["passed"] == (answer.status == 0)
    return answer, {each["check"]: f"{each['status']}: {each['message']}" for each in answer.json["findings"]}


def test_a_healthy_machine_passes_with_the_store_of_its_pod(bucket, monkeypatch):
    monkeypatch.setenv(REQUEST_VARIABLE, Request(job=job("model.onnx"), uid="1", store=bucket.uri).to_variable())
    answer, found = doctor("--device=cpu", backends="onnxruntime openvino tensorrt")

    assert answer.status == 0
    assert found["store"].startswith(f"passed: {bucket.uri} writes")
    assert found["onnxruntime"].startswith("passed: ONNX Runtime builds, runs and refits. Its answers are within")
    assert found["openvino"].startswith("passed: OpenVINO builds and runs.")
    assert found["tensorrt"] == "skipped: TensorRT runs only on an NVIDIA GPU."
    assert found["tuning"].endswith("can run onnxruntime, openvino.")
    assert not bucket.sizes()


def test_on_a_gpu_it_captures_and_refits_and_one_broken_back_end_fails_it():
    with stand_in_tensorrt() as patch:
        pretend_gpu(patch, mps=True)
        answer, found = doctor(backends="tensorrt onnxruntime")

    assert answer.status == 1
    assert found["driver"] == "passed: Host memory, compute capability 9.0, with a driver for CUDA 13.0."
    assert found["sharing"].startswith("warning: The GPU is shared through MPS")
    assert found["tensorrt"].startswith("passed: TensorRT builds, runs, captures and refits.")
    assert found["onnxruntime"].startswith("failed: ")
    assert "nstall enginetune[gpu]" in found["onnxruntime"]


def test_a_gpu_that_cannot_capture_is_told_how_to_tune_without():
    with stand_in_tensorrt() as patch:
        pretend_gpu(patch, captures=False)
        _, found = doctor(backends="tensorrt")
    assert found["tensorrt"].startswith(
        "failed: TensorRT builds and runs, but cannot capture a CUDA graph: cudaErrorNot"
    )
    assert found["tensorrt"].endswith("Tune with --option tensorrt.enable_cuda_graph=0.")


def test_it_says_why_a_back_end_cannot_use_the_gpu(monkeypatch):
    pretend_gpu(monkeypatch, name="Tesla V100", capability=(7, 0))
    answer = enginetune("doctor", "--backend=tensorrt")
    assert answer.status == 1
    assert "does not support Tesla V100 (compute capability 7.0)" in answer.out
    assert answer.out.splitlines()[-1].split()[:5] == ["failed", "tuning", "No", "back", "end"]


def test_having_no_gpu_fails_only_where_one_is_required():
    with pytest.raises(DeviceUnavailableError):
        pytest.skip(f"there is a GPU: {describe(DeviceKind.CUDA).name}")
    findings = [check_gpu(required=required, seconds=120).findings[0] for required in (False, True)]
    assert [finding.status for finding in findings] == ["skipped", "failed"]
    assert "No driver was found: install one" in findings[1].message


@pytest.mark.parametrize(
    ("code", "seconds", "words"),
    [("import time; time.sleep(600)", 0.2, "gave no answer in 0.2 s"), ("import os; os.abort()", 120, "crashed")],
)
def test_a_driver_that_hangs_or_crashes_is_a_finding(tmp_path, monkeypatch, code, seconds, words):
    (tmp_path / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    (finding,) = check_gpu(required=False, seconds=seconds).findings
    assert finding.status == "failed"
    assert words in finding.message


@pytest.mark.parametrize(
    ("fault", "flags", "start", "end"),
    [
        ("crash", [], "Faulty does not load: crashed with SIGSEGV.", "leave faulty out of search.backends."),
        ("hang", ["--timeout=3"], "Faulty had not finished after 3 s.", "leave faulty out of search.backends."),
        ("stale", [], "Faulty builds and runs, but cannot refit: wrong answers", "Tune without spec.refit."),
    ],
)
def test_a_back_end_that_misbehaves_is_a_finding_with_a_fix(plug_ins, monkeypatch, fault, flags, start, end):
    monkeypatch.setenv("FAULT", fault)
    answer, found = doctor("--device=cpu", *flags, backends="faulty gone")
    assert answer.status == 1
    assert found["faulty"].startswith(f"failed: {start}")
    assert found["faulty"].endswith(end)
    assert found["gone"].startswith("failed: It does not import: ModuleNotFoundError")


def test_no_secret_is_printed_for_a_back_end_or_a_store_that_fails(plug_ins, monkeypatch):
    secrets = {
        "LICENCE_TOKEN": "token-of-test",
        "AWS_ACCESS_KEY_ID": "id-of-test",
        "AWS_SECRET_ACCESS_KEY": "key-of-test",
    }
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        for name, value in (secrets | {"FAULT": "secret", "AWS_ENDPOINT": endpoint}).items():
            monkeypatch.setenv(name, value)
        answer, found = doctor("--device=cpu", "--store=s3://engines", backends="faulty")

    assert found["faulty"] == "failed: https://host/x refused [redacted]"
    assert found["store"].startswith("failed: Cannot reach the store s3://engines")
    assert not [secret for secret in ("hunter2", *secrets.values()) if secret in answer.out + answer.err]


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    _, found = doctor("--device=cpu", backends="inductor")
    assert found["inductor"] == "warning: Inductor needs the C++ compiler no-such-compiler. Install it, or set CXX."


def test_a_read_only_machine_is_told_where_to_write(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    answer, found = doctor("--device=cpu", backends="onnxruntime")
    assert (answer.status, "Set TMPDIR" in found["tuning"]) == (1, True)


def test_an_unknown_back_end_is_refused():
    answer = enginetune("doctor", "--backend=tensorflow")
    assert (answer.status, "no back end is named tensorflow. Give one of onnxruntime" in answer.err) == (2, True)
