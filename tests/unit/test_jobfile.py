"""A job means the same however its file was saved or typed, and a mistake gets its place and its fix."""

import copy
import json
import re

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from enginetune.api.errors import InvalidSpecError
from enginetune.api.validation import nearest, parse_job
from enginetune.tuning.jobfile import read_jobs

CLEAN = """\
apiVersion: enginetune.dev/v1alpha1
kind: TuningJob
metadata:
  name: classifier
spec:
  model:
    uri: hf://owner/repo/model.onnx
  inputs:
    dims:
      height: {min: 16, opt: 32, max: 64}
      width: {min: 16, opt: 32, max: 64}
    values: {temperature: 0.01}
  objective: {maxLatency: 10ms}
  accuracy: {maxRelativeError: 0.01}
  search:
    precisions: [fp16]
    options:
      onnxruntime: {enable_cuda_graph: ["1"]}
"""
DOCUMENT = yaml.safe_load(CLEAN)
LIVE = DOCUMENT | {"status": {"phase": "Tuning"}, "metadata": {"name": "classifier", "uid": "1", "managedFields": [{}]}}
RANGE = "{min: 16, opt: 32, max: 64}"
# Each example overwrites the one file of the `read` fixture.
SHARING_A_FILE = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])

SAME = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "comments": "# größe\n" + CLEAN.replace("\n", "  # note\n"),
    "anchor": CLEAN.replace(f"height: {RANGE}", f"height: &side {RANGE}").replace(f"width: {RANGE}", "width: *side"),
    "merge": CLEAN.replace(f"width: {RANGE}", "width: {<<: {min: 16, opt: 1}, opt: 32, max: 64}"),
    "several documents": f"---\nkind: Secret\n---\nkind: Job\n---\n\ufeff{CLEAN}---\n",
    "json with tabs": json.dumps(DOCUMENT, indent="\t"),
    "kubectl get": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [LIVE]}),
    "capitals": CLEAN.replace("fp16", "FP16"),
    "exponent": CLEAN.replace("0.01", "1e-2"),
    "empty field": CLEAN + "  budget:\n",
    **{f"option {value}": CLEAN.replace('["1"]', f"[{value}]") for value in ("1", "true", "1.0")},
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "My Job.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_jobs(tmp_path / "My Job.yaml")

    return read


@pytest.mark.parametrize("form", SAME)
def test_each_form_gives_the_same_job(read, form):
    assert read(SAME[form]) == [parse_job(DOCUMENT)]


def test_units_may_be_spaced_and_combined(read):
    [job] = read(CLEAN.replace("10ms", "10 ms") + "  budget: {time: 1h30m}")
    assert (job.spec.objective.max_latency_ms, job.spec.budget.seconds) == (10, 5400)


def test_a_uri_alone_is_a_job_and_paths_are_relative_to_its_file(read, tmp_path):
    [job] = read("spec: {model: {uri: model.onnx}, inputs: {samples: {uri: /data/samples.npz}}}")
    assert (job.metadata.name, job.spec.model.uri) == ("my-job", str(tmp_path / "model.onnx"))
    assert job.spec.inputs.samples.uri == "/data/samples.npz"


def test_every_job_of_a_file_is_read(read):
    assert [job.metadata.name for job in read(f"{CLEAN}---\n{CLEAN.replace('classifier', 'b')}")] == ["classifier", "b"]


BOMB = "a0: &a0 [0]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
WRONG = {
    "spec.objective.maxLatncy: unknown field; did you mean maxLatency?": CLEAN.replace("maxLatency", "maxLatncy"),
    "max_latency: unknown field; did you mean maxLatency?": CLEAN.replace("maxLatency", "max_latency"),
    "spec.inputs.dims.height.optimal: unknown field": CLEAN.replace("opt:", "optimal:"),
    "spec.targets[0].devise: unknown field; did you mean device?": CLEAN + "  targets: [{name: a, devise: cpu}]",
    "spec.batchSizes: unknown field; it belongs at spec.search.batchSizes.": CLEAN + "  batchSizes: [1]",
    "spec.search.precisions[0]: should be 'fp32'": CLEAN.replace("fp16", "half"),
    "spec.search.precisions: needs a list": CLEAN.replace("[fp16]", "fp16"),
    "spec.search.options.onnx runtime: should be 'onnxruntime'": CLEAN.replace("onnxruntime", "onnx runtime"),
    "spec.objective.maxLatency: '10' is not a duration": CLEAN.replace("10ms", "10"),
    "spec.budget.time: '1:30' is not a duration": CLEAN + "  budget: {time: 1:30}",
    "spec.inputs.values.temperature: needs a number": CLEAN.replace("temperature: 0.01", "temperature: warm"),
    "spec.model.uri: is required": "spec: {model: {}}",
    "kind: should be 'TuningJob'": CLEAN.replace("TuningJob", "Tuningjob"),
    "Job 2 of": f"{CLEAN}---\nspec: 1",
    "line 19: the key 'objective' appears twice": CLEAN + "  objective: {}",
    "line 1: the key 'spec' appears twice": '{"spec": {}, "spec": {}}',
    "indent with spaces": CLEAN.replace("  name", "\tname"),
    "no-break space in line 2": CLEAN.replace("kind: ", "kind:\N{NO-BREAK SPACE}"),
    "remove the Markdown fence in line 1": f"```yaml\n{CLEAN}```\n",
    "begin the comment in line 3 with #": '{\n"kind": "TuningJob"\n// the model\n"spec": {}}',
    "holds no TuningJob, only 'TunedModel'": "kind: TunedModel",
    "metadata.name: needs the letters a to z": CLEAN.replace("classifier", "My_Model"),
    "left unfilled": "spec: {{ model }}",
    "is not supported": "spec: !!python/object/apply:print []",
    "line 2 is not UTF-8": "spec:\n  # größe".encode("cp1252"),
    "control characters": b"\x08\x08\x12\x04onnx",
    "holds no TuningJob": "",
    "limit of 1.0 MiB": CLEAN + "#" * 2**20,
    "limit of 32 levels": "spec: " + "[" * 1000,
    "refers to itself": "spec: &loop {model: *loop}",
    "limit of 200000 values": BOMB,
}


@pytest.mark.parametrize("message", WRONG)
def test_a_mistake_is_explained(read, message):
    with pytest.raises(InvalidSpecError, match=re.escape(message)):
        read(WRONG[message])


def test_a_missing_file_is_explained(tmp_path):
    with pytest.raises(InvalidSpecError, match="No such file"):
        read_jobs(tmp_path / "job.yaml")


def test_an_error_never_shows_a_urls_token():
    with pytest.raises(InvalidSpecError) as raised:
        parse_job(DOCUMENT | {"spec": {"model": f"https://me:{'hunter2' * 20}@host/model.onnx?token=hunter2"}})
    assert "spec.model: needs a mapping" in str(raised.value)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(("name", "match"), [("Trails", "trials"), ("batch", "batchSizes"), ("colour", None)])
def test_nearest(name, match):
    assert nearest(name, ["trials", "time", "batchSizes"]) == match


NAMES = st.text("abcnoy_+ 01é:#", min_size=1, max_size=6)
NUMBERS = st.integers(-(2**40), 2**40) | st.floats(-1e9, 1e9) | st.booleans()
RANGES = st.lists(st.integers(1, 9999), min_size=3, max_size=3).map(
    lambda sizes: dict(zip(("min", "opt", "max"), sorted(sizes), strict=True))
)
INPUTS = st.fixed_dictionaries(
    {"dims": st.dictionaries(NAMES, RANGES | st.integers(1, 9999)), "values": st.dictionaries(NAMES, NUMBERS)}
)
ANYTHING = st.recursive(
    st.none() | NUMBERS | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner),
    max_leaves=6,
)


@SHARING_A_FILE
@given(
    inputs=INPUTS,
    error=st.floats(1e-12, 10),
    dump=st.sampled_from([json.dumps, yaml.safe_dump]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_any_job_survives_any_way_of_saving_it(read, inputs, error, dump, encoding, newline):
    document = DOCUMENT | {"spec": DOCUMENT["spec"] | {"inputs": inputs, "accuracy": {"maxRelativeError": error}}}
    [job] = read(dump(document, indent=2).replace("\n", newline).encode(encoding))
    assert job == parse_job(document) == parse_job(job.to_wire())


def places(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from [(*path, key), *places(item, (*path, key))]


@given(path=st.sampled_from(list(places(DOCUMENT["spec"]))), value=ANYTHING)
def test_any_value_anywhere_is_accepted_or_blamed_by_its_path(path, value):
    parent = (document := copy.deepcopy(DOCUMENT))["spec"]
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    try:
        outcome = parse_job(document).to_wire()["kind"]
    except InvalidSpecError as error:
        outcome = str(error)
    assert outcome.startswith(("TuningJob", ".".join(["spec", *path[:-1]])))


@SHARING_A_FILE
@given(start=st.integers(0, len(CLEAN)), length=st.integers(0, 20), noise=st.binary(max_size=8) | NAMES.map(str.encode))
def test_any_damage_to_a_file_gives_a_job_or_an_error_that_names_the_file(read, start, length, noise):
    try:
        outcome = read(CLEAN.encode()[:start] + noise + CLEAN.encode()[start + length :])[0].kind
    except InvalidSpecError as error:
        outcome = str(error)
    assert outcome == "TuningJob" or "My Job.yaml" in outcome
