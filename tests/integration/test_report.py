"""Reports of real runs, fetched as a user would and opened in headless Chromium."""

import re
import shlex
import shutil
from contextlib import contextmanager

import onnx
import pytest
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

import enginetune
from enginetune.api.errors import BadInputError, InvalidModelError, LimitsNotMetError
from enginetune.cli.app import build_app
from enginetune.store.objects import Store
from enginetune.tuning.report.page import render
from tests.builders import quick_job
from tests.models import write_model
from tests.s3 import program, upload_folder
from tests.unit.report import stories

HOSTILE = "\"'></title></pre><script>console.error(1)</script><img src=x onerror=console.error(2)>{{7*7}}"
FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium", "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    """Three jobs: `good` published an engine, `strict` met no limit, and `broken` has no model."""
    folder = tmp_path_factory.mktemp("reports")
    model = onnx.load(path := write_model("control_cnn", folder))
    plain = model.graph.output[0].name
    model.graph.output[0].name = HOSTILE
    for index, node in enumerate(model.graph.node):
        node.name = f"{HOSTILE}{index}"
        for names in (node.input, node.output):
            names[:] = [HOSTILE if name == plain else name for name in names]
    onnx.save(model, path)
    (folder / "broken.onnx").write_text("not a model")
    output = folder / "enginetune-output"
    enginetune.tune(quick_job(path, trials=2, name="good"), output=output)
    with pytest.raises(LimitsNotMetError):
        enginetune.tune(quick_job(path, trials=2, name="strict", objective={"maxLatency": "0.01us"}), output=output)
    with pytest.raises(InvalidModelError):
        enginetune.tune(quick_job(folder / "broken.onnx", name="broken"), output=output)
    return output


def run(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)


def fetched(*arguments):
    result = run("report", *arguments, "--output", "-")
    assert result.exit_code == 0, result.output
    return result.stdout


@contextmanager
def opened(browser, content, folder):
    """Fails if the page prints anything, asks for anything, or has an element that could."""
    (path := folder / "report.html").write_text(content)
    page, messages, requests = browser.new_page(offline=True), [], []
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: messages.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    yield page
    for width in (1200, 760, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("script, img, iframe, object, a, [onerror]").count() == 0
    assert (messages, requests) == ([], [path.as_uri()])
    page.close()


def test_the_report_of_an_engine(browser, output, tmp_path):
    with opened(browser, fetched("good", "--store", output), tmp_path) as page:
        assert HOSTILE in page.inner_text("#accuracy")
        assert page.locator("#progress .dot").count() == 2
        assert "onnxruntime" in page.inner_text("#hardware")
        loading = page.inner_text("#load").rpartition("\n")[0]
    exec(loading, names := {})
    assert callable(names["engine"].run)


@pytest.mark.parametrize(("job", "words"), [("strict", "objective.maxLatency is 0.01us"), ("broken", "InvalidModel")])
def test_the_report_of_a_failure(browser, output, tmp_path, job, words):
    with opened(browser, fetched(job, "--store", output), tmp_path) as page:
        assert words in page.inner_text("#verdict")


def test_names_stay_text_in_every_part(browser, tmp_path):
    with opened(browser, render(stories.published(HOSTILE, HOSTILE)), tmp_path) as page:
        for part in ("h1", "#settings", "#layers", "#accuracy", "#trials", "#notes", "#job"):
            assert HOSTILE in page.inner_text(part), part
    with opened(browser, render(stories.failed(HOSTILE)), tmp_path) as page:
        assert HOSTILE in page.inner_text("#verdict")


def test_the_command_of_a_rejected_trial_runs_that_trial(browser, output, tmp_path, monkeypatch):
    with opened(browser, fetched("strict", "--store", output), tmp_path) as page:
        command = page.text_content("#trial-1 .command")
        trial = page.text_content("#trial-1 h3 .quiet"), page.text_content("#trial-1 small")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LimitsNotMetError):
        run(*shlex.split(command)[1:])
    with opened(browser, next(tmp_path.glob("trial-1/reports/**/cpu.html")).read_text(), tmp_path) as page:
        assert (page.text_content("#trial-1 h3 .quiet"), page.text_content("#trial-1 small")) == trial
        assert "objective.maxLatency is 0.01us" in page.inner_text("#trial-1 .reason")


def test_a_report_is_found_by_job_name_folder_or_uri(output, s3, tmp_path, monkeypatch):
    [folder] = output.glob("engines/default/*")
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    upload_folder(Store(s3.uri), output, "reported")
    monkeypatch.chdir(output.parent)
    (output.parent / "good").mkdir()
    (tmp_path / "job.yaml").write_text(quick_job("model.onnx", name="good").to_json())
    expected = (folder / "report.html").read_text()
    for subject in (
        "good",
        tmp_path / "job.yaml",
        folder.name,
        folder,
        f"{s3.uri}/reported/engines/default/{folder.name}",
    ):
        assert fetched(subject) == expected
    assert "LimitsNotMet" in fetched("strict", "--store", f"{s3.uri}/reported")
    assert run("report", "good").stdout.startswith(f"{folder.name}.html: ")
    assert (output.parent / f"{folder.name}.html").read_text() == expected


def test_a_job_gives_the_latest_report_of_each_target(output, tmp_path, monkeypatch):
    store = shutil.copytree(output, tmp_path / "enginetune-output")
    monkeypatch.chdir(tmp_path)
    Store(str(store)).put("reports/default/good/targets/gpu.html", b"no GPU")
    assert len(run("report", "good").stdout.splitlines()) == 2
    assert (tmp_path / "good-gpu.html").read_text() == fetched("good", "--target", "gpu") == "no GPU"
    with pytest.raises(BadInputError, match="--target"):
        fetched("good")
    Store(str(store)).put("reports/other/good/prepare.html", b"another team's")
    with pytest.raises(BadInputError, match="--namespace"):
        fetched("good")
    assert fetched("good", "-n", "other") == "another team's"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["strikt"], "Did you mean strict?"),
        (["good", "--target", "h100"], "no report for a target named 'h100'"),
        (["good", "--output", "no/such/folder.html"], "Cannot write"),
        (["./nowhere"], "There is no folder ./nowhere"),
    ],
)
def test_a_mistake_gets_advice(output, arguments, words):
    with pytest.raises(BadInputError, match=re.escape(words)):
        run("report", *arguments, "--store", output)


def test_a_changed_report_is_refused(output, tmp_path):
    folder = shutil.copytree(next(output.glob("engines/default/*")), tmp_path / "engine")
    (folder / "report.html").write_text("100 times as fast")
    with pytest.raises(BadInputError, match="does not have the digest"):
        fetched(folder)
