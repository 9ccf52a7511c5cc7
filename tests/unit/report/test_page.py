import ast
import html
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginetune.api.catalog import PromotionState
from enginetune.api.pipeline import PipelineKind
from enginetune.tuning.report import numbers, plots
from enginetune.tuning.report.page import render
from enginetune.tuning.report.verdict import loading_code
from tests.unit.report.stories import engine, failed, published, text_of

TIMES = "\N{MULTIPLICATION SIGN}"


def test_it_leads_with_the_verdict_and_how_to_load_the_engine():
    page = render(published("resnet"))
    verdict = text_of(page, "verdict")
    assert f"resnet runs 4.00{TIMES} as fast on NVIDIA L4." in verdict
    assert "takes 2.00 ms, against 8.00 ms" in verdict
    assert "3.90 to 4.10" in verdict
    assert 'enginetune.load("s3://bucket/engine")' in verdict
    sections = "verdict progress front precisions worth settings copies layers accuracy trials notes job hardware"
    assert re.findall(r'<(?:section|header) id="(\w+)"', page) == sections.split()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"speedup": {"value": 1, "low": 1, "high": 1}}, "is fastest on NVIDIA L4 with ONNX Runtime's defaults"),
        ({"speedup": None, "baseline": None}, "The untuned model could not run"),
        ({"io": "device"}, "tensors that stay on the GPU"),
        ({"goal": "throughput", "concurrency": 2}, "2 at a time, give 500 samples a second, against 125"),
    ],
)
def test_the_verdict_claims_no_more_than_was_measured(changes, words):
    assert words in text_of(render(published(**changes)), "verdict")


@pytest.mark.parametrize(
    ("state", "opening"),
    [
        ({"revision": 1}, r"Current .* resnet runs 4.00.* It became the current engine"),
        ({"regressed": True}, r"Held back .* resnet is held back, as it has regressed\..* catalog promote test-gpu"),
        ({"held": "manual"}, r"Held back .* as the job leaves promotion to a person"),
    ],
)
def test_it_opens_with_what_became_of_the_engine(state, opening):
    assert re.match(opening, text_of(render(replace(published("resnet"), state=PromotionState(**state))), "verdict"))


def test_the_top_says_what_is_served():
    sizes = {"seq": {"min": 1, "max": 512, "tunedMin": 1, "tunedMax": 18}}
    top = text_of(render(published(serves={"sizes": sizes, "values": {"x": {"min": -2, "max": 3}}})), "verdict")
    assert "seq: 1 to 512; tuned for 1 to 18 any values; tuned for x from -2 to 3 other calls get the original" in top
    assert "Serves node: 1 to 3" in text_of(render(published()), "verdict")


def test_settings_are_ranked_and_noise_is_called_noise():
    text = text_of(render(published()), "settings")
    expected = [f"2.60{TIMES} 2.50 to 2.70", f"1.50{TIMES} from two trials", f"1.01{TIMES} no clear effect"]
    places = [text.index(words) for words in [*expected, "node is on the CPU", "the budget had no room"]]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("compute", "io", "share", "advice"),
    [(1.6, "host", 20, None), (0.5, "host", 75, "io: device"), (0.5, "device", 75, "io: host"), (2.1, "host", 0, None)],
)
def test_advice_comes_when_copies_dominate(compute, io, share, advice):
    text = text_of(render(published(device_latency_ms={"p50": compute, "p99": compute}, io=io)), "copies")
    assert f"take {share}% of a call" in text
    assert advice in text if advice else "dominate" not in text


def test_it_says_what_was_not_measured():
    bare = published(contributions=[], layers=[], output_accuracy=[], kept_nodes=[], host_latency_ms=None)
    page = render(replace(bare, trials=[]))
    assert "the budget had no room" in text_of(page, "settings")
    assert "the budget had no room" in text_of(page, "layers")
    assert "not timed apart" in text_of(page, "copies")
    assert "The worst 0.0020" in text_of(page, "accuracy")


def test_the_grid_says_why_a_cell_has_no_figure():
    assert text_of(render(published()), "precisions").endswith(
        "tf32 8.00 ms not tried fp16 2.00 ms 20.0 ms over a limit "
        "bf16 failed not tried int8 not accurate enough not tried"
    )


def test_a_rejected_precision_shows_its_gain_and_the_limit_that_would_admit_it():
    row = f"1 int8 onnxruntime, trial 2 1.00 2.00{TIMES} over fp16 0.30 spec.accuracy.maxRelativeError at 0.4"
    assert row in text_of(render(published()), "worth")


def test_every_unfit_trial_has_its_reason_and_a_command():
    story = failed()
    page = render(story)
    text = text_of(page, "trials")
    assert "None met the limits" in text_of(page, "verdict")
    for trial in story.trials:
        assert trial.reason in text
        assert f"--output trial-{trial.number}" in text


def test_the_line_of_the_best_ignores_faster_trials_that_were_rejected():
    plot = plots.progress(published())
    tops = {dot.precision: dot.place[1] for dot in plot.dots if dot.winner or dot.precision == "int8"}
    assert plot.line[0][0][1] == plot.baseline.at
    assert plot.line[-1][1][1] == tops["fp16"] < tops["int8"]


def test_the_limit_is_drawn_between_the_trials_that_it_parts():
    plot = plots.front(published())
    assert [dot.label.split(":")[0] for dot in plot.dots if dot.place[0] > plot.limit.at] == ["Trial 5"]
    assert 0 <= plots.front(failed()).limit.at <= 100


def test_no_credential_reaches_the_page(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_<a'long&token>")
    signed = "https://me:password@example.com/m.onnx?X-Amz-Signature=abc&more=def"
    spec = {"inputs": {"samples": {"uri": signed}}, "accuracy": {"minCosine": 0.9}}
    for story in (published(signed, signed), published("hf_<a'long&token>", signed, spec), failed(signed)):
        page = html.unescape(render(replace(story, uri=signed)))
        assert "example.com/m.onnx" in page
        assert not re.search("password|Signature|more=def|long&token", page)


@given(st.text(min_size=1))
def test_the_loading_code_is_python_whatever_the_names(name):
    call = ast.parse(loading_code(engine(name), name)).body[-1].value
    assert call.args[0].keys[0].value == name


@pytest.mark.parametrize("kind", PipelineKind)
def test_the_loading_code_calls_the_pipeline(kind):
    call = ast.parse(loading_code(engine("model").replace(pipeline=kind), "uri")).body[-1].value
    assert call.func.attr == kind.method


@given(st.lists(st.floats(min_value=1e-6, max_value=1e9) | st.just(0.0), min_size=1))
def test_every_value_lies_on_its_axis(values):
    axis = plots.fitting(values)
    assert 2 <= len(axis.ticks) <= 8
    assert all(0 <= axis.share(value) <= 1 for value in values)


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (0.00083513, "0.000835"), (9.996, "10.0"), (78790, "78,790"), (3e-9, "3.0e-09")]
)
def test_numbers(value, text):
    assert numbers.number(value) == text


def test_only_full_agreement_reads_as_full():
    assert [numbers.percent(share) for share in (1, 0.99999, 0.57)] == ["100%", "99.9%", "57%"]
