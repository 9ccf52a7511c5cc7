"""The manual's jobs parse, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import yaml

from enginetune.api.spec import TuningJob
from enginetune.api.tunedmodel import TunedModelSpec
from enginetune.api.validation import parse_job
from enginetune.backends import manual
from enginetune.cli import manual as fields
from enginetune.tuning.jobfile import read_jobs
from enginetune.tuning.search.space_builder import check_options

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_jobs_in_the_manual_are_valid():
    blocks = [block for page in PAGES for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    jobs = [yaml.safe_load(block) for block in blocks if "kind: TuningJob" in block]
    assert jobs
    for job in jobs:
        check_options(parse_job(job).spec)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_the_example_jobs_are_valid(path):
    document = yaml.safe_load(path.read_text())
    if document["kind"] == "TunedModel":
        job = TuningJob(metadata=document["metadata"], spec=TunedModelSpec.model_validate(document["spec"]).template)
    else:
        (job,) = read_jobs(path)
    check_options(job.spec)
    assert path.stem in (job.metadata.name, document["kind"].lower())


def test_the_page_of_options_is_that_of_the_declarations():
    assert (ROOT / "docs/options.md").read_text() == manual.page(), "run `make docs`"


def test_the_page_of_fields_is_that_of_the_declarations():
    assert (ROOT / "docs/fields.md").read_text() == fields.page(), "run `make docs`"
