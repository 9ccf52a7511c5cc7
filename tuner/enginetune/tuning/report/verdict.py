"""The sentences of a report that depend on its figures."""

import keyword
import re
from dataclasses import dataclass

from enginetune.api.engine import Contribution, StoredEngine
from enginetune.api.messages import redact
from enginetune.api.pipeline import PipelineKind
from enginetune.api.spec import DeviceKind, Goal, Io
from enginetune.backends.registry import backend, baseline_title
from enginetune.catalog.rules.admission import why_held
from enginetune.catalog.rules.regression import regression_note
from enginetune.tuning.report.data import ReportData
from enginetune.tuning.report.numbers import number, times

_COPIES_DOMINATE = 0.5
_PRECISION_SUMMARY = "The number format of weights and activations"
_PIPELINE_CALLS: dict[PipelineKind | None, str] = {
    PipelineKind.EMBEDDING: "embeddings = engine.embed(items)",
    PipelineKind.RERANKING: "scores = engine.rerank(query, passages)",
    PipelineKind.CLASSIFICATION: "labels = engine.classify(items)",
    PipelineKind.GENERATION: "texts = engine.generate(prompts)",
    PipelineKind.TRANSCRIPTION: "texts = engine.transcribe(recordings)",
}


@dataclass(frozen=True)
class Verdict:
    """The two sentences at the top of a report."""

    headline: str
    detail: str


@dataclass(frozen=True)
class Copies:
    """The split of a call's time into copies and compute."""

    compute_ms: float
    copy_ms: float
    share: float
    advice: str | None


@dataclass(frozen=True)
class Effect:
    """One row of what the settings add."""

    contribution: Contribution
    meaning: str
    clear: bool
    """True if the gain is more than noise could explain."""
    share: float
    """The gain as a share of the largest."""


def verdict(data: ReportData) -> Verdict:
    engine, name = data.engine, data.job.metadata.name
    if engine is None:
        detail = data.problem.message if data.problem else ""
        if data.target is None:
            return Verdict(f"{name} failed while its model was prepared.", detail)
        return Verdict(f"{name} has no engine for {data.device.name if data.device else data.target}.", detail)
    gain = _gain(engine, len(data.trials))
    if not data.state.held_back:
        return gain
    return Verdict(f"{engine.model.name} is held back, as {why_held(data.state)}.", gain.detail)


def release(data: ReportData) -> str:
    """Says what the regression check found, and what became of the engine."""
    assert data.engine
    found, name = data.engine.comparison, data.engine.name
    check = f"{regression_note(found)}. " if found else ""
    if data.state.held_back:
        return f"{check}To make it current all the same: enginetune catalog promote {name}"
    return f"{check}It became the current engine" + ("." if found else ", with no earlier one to be compared with.")


def _gain(engine: StoredEngine, trials: int) -> Verdict:
    model, device, speedup = engine.model.name, engine.device.name, engine.speedup
    if speedup is None:
        return Verdict(f"{model} is tuned for {device}.", f"{_speed(engine)}. The untuned model could not run there.")
    if speedup.low == speedup.high == 1 and trials == 1:
        return Verdict(
            f"{model} runs on {device} with {baseline_title(engine)}'s defaults.", f"{_speed(engine)}. It is untuned."
        )
    if speedup.low == speedup.high == 1:
        return Verdict(
            f"{model} is fastest on {device} with {baseline_title(engine)}'s defaults.",
            f"{_speed(engine)}. Nothing that met the limits was clearly faster.",
        )
    baseline, mix = "", f" The speed-up covers {len(engine.traffic)} sizes of call." if engine.traffic else ""
    if engine.baseline and engine.goal is Goal.LATENCY:
        baseline = f", against {number(engine.baseline.latency_ms.p50)} ms with {baseline_title(engine)}'s defaults"
    elif engine.baseline:
        baseline = f", against {number(engine.baseline.throughput)} with {baseline_title(engine)}'s defaults"
    return Verdict(f"{model} runs {times(speedup.value)} as fast on {device}.", f"{_speed(engine)}{baseline}.{mix}")


def _speed(engine: StoredEngine) -> str:
    how = f"With {backend(engine.backend).title} in {engine.precision}"
    if engine.io is Io.DEVICE and engine.device.kind is DeviceKind.CUDA:
        how += " and tensors that stay on the GPU"
    if engine.goal is Goal.THROUGHPUT:
        calls = f", {engine.concurrency} at a time," if engine.concurrency > 1 else ""
        return f"{how}, batches of {engine.batch_size}{calls} give {number(engine.throughput)} samples a second"
    return f"{how}, a batch of {engine.batch_size} takes {number(engine.latency_ms.p50)} ms"


def loading_code(engine: StoredEngine, uri: str) -> str:
    names = [spec.name for spec in engine.signature.inputs if spec.name not in engine.signature.values]
    inputs = ", ".join(f"{_literal(name)}: {_variable(name)}" for name in names)
    call = _PIPELINE_CALLS.get(engine.pipeline, f"outputs = engine.run({{{inputs}}})")
    return f"import enginetune\n\nengine = enginetune.load({_literal(uri)})\n{call}"


def _literal(text: str) -> str:
    return f'"{text}"' if repr(text) == f"'{text}'" and '"' not in text else repr(text)


def _variable(name: str) -> str:
    word = re.sub(r"[^a-z0-9]+", "_", redact(name).lower()).strip("_")
    return word if word.isidentifier() and not keyword.iskeyword(word) and word != "engine" else f"input_{word}"


def copies(engine: StoredEngine) -> Copies | None:
    if not (engine.host_latency_ms and engine.device_latency_ms):
        return None
    compute = engine.device_latency_ms.p50
    whole = max(engine.host_latency_ms.p50, compute)
    share, advice = 1 - compute / whole if whole else 0, None
    if share >= _COPIES_DOMINATE and engine.io is Io.DEVICE:
        advice = (
            "The figures at the top leave these copies out. They hold only if your inputs are already on the GPU "
            "and the outputs stay there. If not, tune again with objective.io: host."
        )
    elif share >= _COPIES_DOMINATE:
        advice = (
            "A faster model will not shorten them. Send smaller inputs, such as uint8 pixels that the model "
            "converts, and pool or drop outputs that you do not need. If the steps before and after run on the GPU, "
            "keep the tensors there and tune with objective.io: device."
        )
    return Copies(compute, whole - compute, share, advice)


def effects(engine: StoredEngine) -> list[Effect]:
    """Lists the settings whose effect was measured, the largest gain first."""
    largest = max((each.gain - 1 for each in engine.contributions if each.gain), default=0)
    summaries = {"precision": _PRECISION_SUMMARY} | {
        name: o.summary for name, o in backend(engine.backend).options.items()
    }
    found = []
    measured = [each for each in engine.contributions if each.gain or each.needed]
    for each in sorted(measured, key=lambda each: -(each.gain or 0)):
        gain = each.gain or 1
        # Two trials have no interval, and differ by a few percent by chance.
        clear = not each.interval.low <= 1 <= each.interval.high if each.interval else abs(gain - 1) > 0.03
        found.append(Effect(each, summaries.get(each.setting, ""), clear, (gain - 1) / largest if gain > 1 else 0))
    return found


def unmeasured(engine: StoredEngine) -> dict[str, str]:
    settings = engine.options | {each.setting: each.value for each in engine.contributions}
    measured = {effect.contribution.setting for effect in effects(engine)}
    return {name: value for name, value in settings.items() if name not in measured}
