"""The parts of a release have one version, which is written in enginetune/__init__.py."""

import re
import subprocess
from pathlib import Path

import yaml

import enginetune
from tests.s3 import program
from tests.unit.monitoring.test_chart import CHART, rendered

ROOT = Path(__file__).parents[2]
VERSION = enginetune.__version__
IMAGES = {f"localhost/enginetune-{name}:{VERSION}" for name in ("operator", "tuner-cpu", "tuner-export", "tuner-gpu")}


def test_a_release_builds_the_images_that_the_chart_runs():
    command = [program("make", "make"), "--dry-run", "images", "REGISTRY=localhost"]
    commands = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert set(re.findall(r"--tag (\S+)", commands)) == IMAGES
    assert set(re.findall(r"localhost/[\w.:-]+", str(rendered()))) == IMAGES


def test_the_chart_has_the_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION)


def test_the_manual_and_the_examples_name_no_other_version():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.yaml")]
    pattern = r"enginetune(?:-operator:|-tuner-\w+:|-)(\d+\.\d+\.\d+)"
    assert {number for file in files for number in re.findall(pattern, file.read_text())} == {VERSION}
