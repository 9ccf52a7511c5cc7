"""Checks a decoder over whole generations, on the cache that it has made itself, and scores its task."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from enginetune.api.accuracy import Metric
from enginetune.api.figures import OutputAccuracy, TaskAccuracy
from enginetune.api.pipeline import DecoderSettings
from enginetune.api.spec import DeviceKind
from enginetune.model.decoding.batch import Decoder, RunningBatch
from enginetune.model.decoding.generation import Event, Generation, Request
from enginetune.model.decoding.tensors import LOGITS
from enginetune.model.decoding.traces import Trace, read_traces, replay
from enginetune.model.prepared import Array, Arrays, PreparedModel, Purpose, arrays_digest
from enginetune.pipelines.decoding import DecodingPipeline
from enginetune.pipelines.loop import decoder_of
from enginetune.runtime.engine import Engine
from enginetune.runtime.lanes import Original
from enginetune.tuning.measure.accuracy import ROUNDING, AccuracyReport

# A long cache with this many times the usual error, and more than the second figure, has a fault that no task excuses.
_GROSS, _GROSS_ERROR = 5, 0.05
_RESAMPLES = 400
# With no failure among n samples, the rate of failures is below 3 / n with 95% confidence.
_RULE_OF_THREE = 3


class GenerationCheck:
    """Holds engines against the generations of one purpose."""

    def __init__(self, model: PreparedModel, purpose: Purpose) -> None:
        assert model.pipeline
        assert model.decoder
        self._model, self._purpose, self._settings = model, purpose, model.decoder
        self._pipeline = DecodingPipeline(model.pipeline, model.folder) if model.pipeline.audio else None
        *self._traces, self._long = read_traces(model.folder, purpose)
        self._encoded: dict[bytes, Arrays] = {}

    def added_to(self, report: AccuracyReport, engine: Engine, encoder: Engine | None = None) -> AccuracyReport:
        """Returns a report of single calls with the generations' findings. Without `encoder` the original's is used."""
        [own] = [output for output in report.outputs if output.name == LOGITS]
        if any(output.problem for output in report.outputs):
            return report
        encode = encoder.run if encoder else self._encode if self._model.encoder else None
        decoder = decoder_of(engine, self._settings, encode)
        replayed = replay(decoder, self._traces)
        usual = max(float(trace.errors(other).max()) for trace, other in zip(self._traces, replayed, strict=True))
        errors = self._long.errors(replay(decoder, [self._long])[0])
        if not all(np.isfinite(each.scores).all() for each in replayed) or not np.isfinite(errors).all():
            return _with(report, own.replace(problem="has NaN or infinity in a generation"))
        if (worst := float(errors.max())) > max(_GROSS * usual, _GROSS_ERROR):
            length = sum(map(len, self._long.pieces[: int(errors.argmax()) + 1]))
            problem = f"has a relative error of {worst:.3g} after {length} tokens, far above its usual {usual:.2g}"
            return _with(report, own.replace(problem=problem))
        expected, got = (np.concatenate([each.likeliest for each in side]) for side in (self._traces, replayed))
        error = max(own.relative_error, usual, worst)
        report = _with(report, own.replace(relative_error=error, top1_agreement=float(np.mean(expected == got))))
        is_exact = error <= ROUNDING
        if not self._pipeline:
            commonest = np.bincount(expected).argmax()
            sides = (np.zeros(len(got)), got != expected, expected != commonest)
            return report.replace(task=_scored(Metric.AGREEMENT, *sides, np.ones(len(got)), is_exact=is_exact))
        is_needed = self._model.info.data == "samples" and (self._purpose is Purpose.HOLDOUT or not is_exact)
        return report.replace(task=self._word_errors(decoder, is_exact=is_exact)) if is_needed else report

    def _word_errors(self, decoder: Decoder, *, is_exact: bool) -> TaskAccuracy:
        """Scores against the transcripts, or without any against the original's words."""
        assert self._pipeline
        original = [self._pipeline.transcript([trace.tokens]) for trace in self._traces]
        truths = [own if each.label is None else each.label for each, own in zip(self._traces, original, strict=True)]
        own = [self._pipeline.transcript([tokens]) for tokens in _answers(decoder, self._settings, self._traces)]
        before, after = (np.array(list(map(_mistakes, truths, side))) for side in (original, own))
        words = np.array([_mistakes(truth, "") for truth in truths])
        return _scored(Metric.WER, before, after, words, words, is_exact=is_exact)

    def _encode(self, sources: Arrays) -> Arrays:
        rows = []
        for number in range(len(next(iter(sources.values())))):
            source = {name: array[number : number + 1] for name, array in sources.items()}
            if (key := arrays_digest(source)) not in self._encoded:
                self._encoded[key] = self._original_encoder(source)
            rows.append(self._encoded[key])
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    @functools.cached_property
    def _original_encoder(self) -> Callable[[Arrays], Arrays]:
        assert self._model.encoder
        signature = self._model.encoder.info.signature
        original = Original(self._model.encoder.path.parent, signature, DeviceKind.CPU, 1)

        def run(source: Arrays) -> Arrays:
            with original.lane() as lane:
                return lane.run(source, [spec.name for spec in signature.outputs])

        return run


def _with(report: AccuracyReport, logits: OutputAccuracy) -> AccuracyReport:
    return report.replace(outputs=[logits if output.name == LOGITS else output for output in report.outputs])


def _answers(decoder: Decoder, settings: DecoderSettings, traces: Sequence[Trace]) -> list[list[int]]:
    """Lets the engine transcribe freely, and stops it soon after the original's end, in case it repeats itself."""
    events = [list[Event]() for _ in traces]
    most = settings.longest - len(settings.start)
    requests = (Request(settings.start, min(2 * len(trace.tokens), most), trace.source) for trace in traces)
    RunningBatch(decoder).finish(
        Generation(each, settings, own.append) for each, own in zip(requests, events, strict=True)
    )
    for error in (own[-1] for own in events if isinstance(own[-1], Exception)):
        raise error
    return [[event for event in own if isinstance(event, int)] for own in events]


def _mistakes(truth: str, heard: str) -> int:
    """Counts the words to change, add or drop. Case and punctuation do not count."""
    import jiwer

    truth, heard = (" ".join(re.sub(r"[^\w\s]", "", text.lower()).split()) for text in (truth, heard))
    found = jiwer.process_words(truth, heard)
    return int(found.substitutions + found.insertions + found.deletions)


def _scored(
    metric: Metric, before: Array, after: Array, guessed: Array, counts: Array, *, is_exact: bool
) -> TaskAccuracy:
    """Takes the mistakes in each sample: the original's, the engine's and a guess's, and how many there could be."""
    draws = np.random.default_rng(0).integers(0, len(counts), (_RESAMPLES, len(counts)))
    draws = np.vstack([np.arange(len(counts)), draws])
    was, now, chance = (side[draws].sum(1) / np.maximum(counts[draws].sum(1), 1) for side in (before, after, guessed))
    drops = now - was
    low, high = np.percentile(drops, [2.5, 97.5])
    high = max(high, drops[0] + (0 if is_exact else _RULE_OF_THREE / max(counts.sum(), 1)))
    scores = {"original": was[0], "value": now[0], "chance": chance[0]}
    figures = {name: rate if metric is Metric.WER else 1 - rate for name, rate in scores.items()}
    figures |= {"drop": drops[0], "low": min(low, drops[0]), "high": high, "lead": np.percentile(chance - was, 2.5)}
    rounded = {name: float(f"{figure:.6g}") + 0 for name, figure in figures.items()}
    return TaskAccuracy(metric=metric.value, output=LOGITS, samples=len(counts), **rounded)
