"""What the command line says to someone who has not read the manual."""

import re
import shlex
import subprocess
import sys

import pytest
import typer.main

from enginetune.cli.app import build_app
from tests import public_names
from tests.engines import enginetune

PAGES = [page.split()[1:] for page in public_names.flags() if " pod" not in page]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: " ".join(page) or "top")
def test_each_page_has_whole_summaries_plain_usage_and_examples_that_parse(page):
    text = enginetune(*page, "--help").out
    assert not re.search(r"[a-z,]\.\.\.$|[{}]|<[a-z\[\]]+>", text, re.MULTILINE)

    examples = re.findall(r"^ +enginetune (.*)", text.partition("Example")[2], re.MULTILINE)
    assert examples
    for example in examples:
        command, words = typer.main.get_command(build_app()), shlex.split(example)
        assert words[: len(page)] == page
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("example", words)


def test_the_help_of_tune_imports_neither_numpy_nor_onnx():
    command = [sys.executable, "-X", "importtime", "-m", "enginetune", "tune", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "enginetune.api.spec" in modules
    assert not modules & {"numpy", "onnx", "onnxruntime"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-latency", "10"], "--max-latency: '10' is not a duration"),
        (["--precision", "fp16,half"], "--precision: should be 'fp32'"),
        (["--trials", "0"], "--trials: should be greater than or equal to 1"),
        (["--dim", "seq=9:8:7"], "--dim seq: needs min <= opt <= max"),
        (["--option", "onnxruntime.pin_dimensions=yes"], "--option onnxruntime.pin_dimensions: 'yes' cannot be right"),
        (["--option", "tensorrt.build_route=-a=on -b"], "--option tensorrt.build_route: '-a=on -b' cannot be right"),
        (["--backend", "tensorflow"], "--backend: no back end is named tensorflow"),
    ],
)
def test_errors_name_flags_to_someone_who_gave_flags(tmp_path, flags, message):
    answer = enginetune("tune", "model.onnx", "--store", tmp_path, "--target=cpu", *flags)
    assert (answer.status, answer.err.splitlines()[-1][: 7 + len(message)]) == (2, f"Error: {message}")


@pytest.mark.parametrize("command", ["catalog resolve nope", "catalog show nope", "compare a b", "export triton a b"])
def test_json_is_printed_for_an_error_too(tmp_path, command):
    answer = enginetune(*command.split(), "--store", tmp_path, "--json")
    assert (answer.status, answer.json["error"]["reason"]) == (2, "EngineNotFound")
