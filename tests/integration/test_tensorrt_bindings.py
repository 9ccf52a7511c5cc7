"""Every TensorRT name and call of the back end, checked against the real bindings of each release.

The bindings describe their own signatures. stubgen turns those into stubs, and mypy reads the back end against them.
"""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from enginetune.backends import tensorrt
from tests.doubles.switch import FOLDER
from tests.tensorrt_releases import BINDINGS, bindings, need_rtx

PACKAGE = Path(tensorrt.__file__).parent
ONLY_RTX = {
    "ComputeCapability",
    "DynamicShapesKernelSpecializationStrategy",
    "REQUIRE_USER_ALLOCATION",
    "create_runtime_cache",
    "dynamic_shapes_kernel_specialization_strategy",
    "num_compute_capabilities",
    "set_compute_capability",
    "set_runtime_cache",
}
ABSENT = {"10": ONLY_RTX | {"all_build_routes", "build_route"}, "11": ONLY_RTX, "rtx": set()}
CALLBACK = re.compile(r"def ([a-z]\w+)\((self, .*)\)")
# Mistakes that the check has to find, one a line.
MISTAKES = """\
from enginetune.backends.tensorrt.plan import Plan
def wrong(plan: Plan) -> None:
    plan.engine.device_memory_size_v3
    plan.new_context().execute_async_v3()
    plan.new_context().set_tensor_address(0, "x")
"""


@pytest.fixture(scope="module", params=[*BINDINGS, "rtx"])
def release(request):
    """The major version, the compiled module, and a function that runs Python with that module at hand."""
    if request.param == "rtx":
        need_rtx()
        module, env = "tensorrt_rtx_bindings.tensorrt_rtx", {}
    else:
        folder = str(bindings(request.param))
        module, env = "tensorrt_bindings.tensorrt", {"PYTHONPATH": folder, "LD_LIBRARY_PATH": folder}

    def python(*arguments, cwd=None):
        ended = subprocess.run(
            [sys.executable, *arguments], env=os.environ | env, capture_output=True, text=True, cwd=cwd
        )
        assert not ended.stderr
        return ended.stdout

    return request.param.split(".")[0], module, python


@pytest.fixture(scope="module")
def stub(release, tmp_path_factory):
    _, module, python = release
    folder = tmp_path_factory.mktemp("stubs")
    python("-c", "from mypy.stubgen import main; main()", "-q", "-m", module, "-o", folder)
    text = next(folder.rglob("tensorrt*.pyi")).read_text()
    # trt.bool would hide the built-in type, and a C++ void* takes any object of the bindings.
    text = text.replace("\nbool: DataType", "").replace("typing_extensions.CapsuleType", "object")
    # C++ lets a required argument follow an optional one, here in a method that the back end does not use.
    text = re.sub(r"    def add_scale_nd.*\n", "", text)
    # Python iterates over whatever has __getitem__, which mypy does not know.
    text = text.replace("\nclass Dims:\n", "\nclass Dims:\n    def __iter__(self) -> typing.Iterator[int]: ...\n")
    # Before Python 3.12, only the C slot shows that a class is a buffer.
    script = f"import ctypes as c, {module} as t; print(c.pythonapi.PyType_GetSlot(c.py_object(t.IHostMemory), 1))"
    if int(python("-c", script)):
        buffer = "\nclass IHostMemory:\n    def __buffer__(self, flags: int) -> memoryview: ...\n"
        text = text.replace("\nclass IHostMemory:\n", buffer)
    return f"# mypy: ignore-errors\n{text}\n__version__: str\n"


def test_every_name_and_call_fits_and_only_the_library_module_knows_of_differences(release, stub, tmp_path):
    major, _, python = release
    (tmp_path / "tensorrt.pyi").write_text(stub)
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nfollow_imports = skip\nmypy_path = {PACKAGE.parents[2]}")
    arguments = ["--no-site-packages", "--ignore-missing-imports", "--cache-dir", os.devnull, "--output", "json"]
    report = python("-m", "mypy", *arguments, "tensorrt.pyi", "mistakes.py", PACKAGE, cwd=tmp_path)

    found = {"library.py": [], "mistakes.py": []}
    for entry in map(json.loads, report.splitlines()):
        if entry["severity"] == "error":
            found.setdefault(Path(entry["file"]).name, []).append(entry)
    assert {entry["line"] for entry in found.pop("mistakes.py")} == {3, 4, 5}
    absent = [re.sub(r'.*(?:no attribute "|Name "trt\.)(\w+).*', r"\1", e["message"]) for e in found.pop("library.py")]
    assert set(absent) == ABSENT[major]
    assert [f"{e['file']}:{e['line']}: {e['message']}" for entries in found.values() for e in entries] == []


def test_the_callbacks_have_the_names_and_arguments_that_tensorrt_calls(release, stub):
    """The bindings look callbacks up by name and show some only in the example of their class."""
    _, module, python = release
    classes = [
        node
        for source in PACKAGE.glob("*.py")
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.ClassDef) and node.bases and ast.unparse(node.bases[0]).startswith("trt.")
    ]
    bases = [node.bases[0].attr for node in classes]
    assert sorted(bases) == ["ILogger", "IOutputAllocator", "IProfiler", "IProgressMonitor"]
    script = f"import json, {module} as trt; print(json.dumps([getattr(trt, name).__doc__ for name in {bases}]))"
    for node, example in zip(classes, json.loads(python("-c", script)), strict=True):
        declared = re.search(rf"\nclass {node.bases[0].attr}\b.*?\n(?=class )", stub, re.DOTALL)[0]
        wanted = dict(CALLBACK.findall(example) or CALLBACK.findall(declared))
        wanted.pop("reallocate_output", None)  # Called only where reallocate_output_async is missing.
        own = {method.name: len(method.args.args) for method in node.body if isinstance(method, ast.FunctionDef)}
        assert wanted
        assert {name: own.get(name) for name in wanted} == {name: len(a.split(",")) for name, a in wanted.items()}


def test_the_stand_in_has_no_call_that_tensorrt_lacks(stub):
    def counts(arguments):
        # stubgen writes *args for a signature that names a C++ type.
        most = len(arguments.args) + bool(arguments.vararg)
        return range(len(arguments.args) - len(arguments.defaults), most + 1)

    def calls(source):
        return {
            (node.name, method.name, count)
            for node in ast.parse(source).body
            if isinstance(node, ast.ClassDef)
            for method in node.body
            if isinstance(method, ast.FunctionDef) and not method.name.startswith("_")
            for count in counts(method.args)
        }

    assert calls((FOLDER / "tensorrt.py").read_text()) - calls(stub) == set()
