"""Draws the report of a stored run with the code of this checkout, and takes screenshots of it.

    python benchmarks/render_report.py RUN.json FOLDER [--job JOB.yaml]

RUN.json is a result of gpu_speed.py. FOLDER gets report.html, wide.png, narrow.png, and top.png for the README.
"""

import argparse
import json
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from enginetune.api.engine import StoredEngine
from enginetune.api.spec import TuningJob
from enginetune.tuning.jobfile import read_jobs
from enginetune.tuning.report.data import ReportData
from enginetune.tuning.report.page import render
from enginetune.tuning.search.trial import Trial


def read_story(path: Path, job_file: Path | None) -> ReportData:
    run = json.loads(path.read_text())
    engine = StoredEngine.model_validate(run["record"], extra="ignore")
    trials = [Trial.model_validate(trial, extra="ignore") for trial in run["log"]]
    spec = {"model": {"uri": f"{engine.model.name}.onnx"}, "objective": {"goal": engine.goal, "io": engine.io}}
    job = TuningJob.model_validate({"metadata": {"name": engine.source.job}, "spec": spec})
    job = read_jobs(job_file)[0] if job_file else job
    uri = f"enginetune-output/engines/{engine.source.namespace}/{engine.name}"
    return ReportData(job, engine.created, engine.source.target, engine.device, trials, engine, uri)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--job", type=Path, help="the run's job, if it had limits of its own")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.html").write_text(render(read_story(arguments.run, arguments.job)), encoding="utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((folder / "report.html").as_uri())
        for name, width in (("narrow", 390), ("wide", 1080)):
            page.set_viewport_size({"width": width, "height": 800})
            page.screenshot(path=folder / f"{name}.png", full_page=True)
        bottom = page.locator("#copies").evaluate("section => section.offsetTop") - 16
        page.screenshot(path=folder / "top.png", full_page=True, clip={"x": 0, "y": 0, "width": 1080, "height": bottom})


if __name__ == "__main__":
    main()
