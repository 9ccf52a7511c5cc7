"""Every package that the product imports is one that pyproject.toml asks for."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
OURS = {"enginetune", "enginetune_operator"}
# Their distributions are not installed for the tests, or have another name there.
DISTRIBUTIONS = {"tensorrt": ["tensorrt-cu13"]}
PROVIDED = {
    "triton",  # PyTorch's builds for a GPU pin it, and its builds for a CPU have no use for it.
    "triton_python_backend_utils",  # Triton Inference Server gives it to the Python models that it runs.
}


def imported(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def undeclared(folder, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [
        project["dependencies"],
        *(value for name, value in project["optional-dependencies"].items() if extras(name)),
    ]
    declared = {canonicalize_name(Requirement(line).name) for lines in lists for line in lines}
    distributions = packages_distributions() | DISTRIBUTIONS
    modules = set(imported(folder)) - sys.stdlib_module_names - OURS - PROVIDED
    return {name for name in modules if not declared & set(map(canonicalize_name, distributions.get(name, [name])))}


def test_the_tuner_declares_all_that_it_imports():
    assert undeclared("tuner", lambda extra: extra != "dev") == set()


def test_the_operators_own_extra_has_all_that_it_imports():
    assert undeclared("operator", lambda extra: extra == "operator") == set()
