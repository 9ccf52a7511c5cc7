"""Tunes a decoder's encoder with the rest of the job's budget, and checks the two engines together."""

import math
import shutil
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.engine import ENGINE_FILE, StoredEngine
from enginetune.api.errors import LimitsNotMetError
from enginetune.api.figures import RefitFigures, Speedup
from enginetune.api.pipeline import ENCODER_FOLDER
from enginetune.api.spec import UNREDUCED, Budget, Goal, Inputs, Objective, Precision, Target, TuningJobSpec
from enginetune.backends.base import LoadRequest
from enginetune.backends.context import TuningContext
from enginetune.child import ChildFailure, run_in_child
from enginetune.model.decoding.tensors import PAST_AXIS
from enginetune.model.prepared import PreparedModel, Purpose
from enginetune.runtime.engine import Engine
from enginetune.runtime.loading import open_stored
from enginetune.runtime.refit.trace import refit_of_parts
from enginetune.runtime.stored import LocalEngine
from enginetune.tuning.measure.accuracy import AccuracyReport
from enginetune.tuning.measure.generations import GenerationCheck
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.publish import Findings, record_of, run_finals
from enginetune.tuning.run import Run
from enginetune.tuning.search.budget import Clock
from enginetune.tuning.search.finals import Finals, Winner
from enginetune.tuning.search.trial import Observer, Trial
from enginetune.tuning.searching import open_search

_SHARE = 0.4
# Under a task's limit the two are judged by the task. This only keeps the search away from what cannot pass it.
_ERROR_UNDER_A_TASK = 0.1
_ERROR_OF_FP32 = 1e-5
_CHECK_SECONDS = 3600


def decoder_share(spec: TuningJobSpec, model: PreparedModel, clock: Clock) -> TuningJobSpec:
    """Takes the encoder's share off the clock, and returns the job with the decoder's trials and refittable weights."""
    clock.total *= 1 - _SHARE
    budget = spec.budget.replace(trials=math.ceil((1 - _SHARE) * spec.budget.trials))
    return spec.replace(budget=budget, refit=refit_of_parts(spec.refit, model)[0])


class _Relay(Observer):
    """Passes on what the encoder's search does. The target's counts and its best so far stay the decoder's."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def stage(self, text: str) -> None:
        self._observer.stage(f"Encoder: {text[:1].lower()}{text[1:]}")

    def trial(self, trial: Trial) -> None:
        self._observer.trial(trial)


@dataclass(frozen=True)
class EncoderStage:
    """Follows the decoder's finals, in which the original encoder stood in."""

    run: Run
    target: Target
    name: str
    decoder: TuningContext
    observer: Observer

    def add_to(self, findings: Findings, used: Clock) -> Findings:
        """Puts the encoder's engine into the winner's folder, and returns the findings for the two together."""
        notes = list[str]()
        with closing(self._encoders(self._spec(used), ENCODER_FOLDER)) as encoders:
            for encoder in encoders:
                accuracy, problem = self._together(findings.winner, encoder)
                if not problem:
                    break
                notes.append(f"An encoder in {encoder.record.precision} was dropped, as with it " + problem)
            else:
                raise LimitsNotMetError("No encoder meets the limits together with the decoder: " + problem + ".")
        shutil.move(encoder.folder, findings.winner.folder / ENCODER_FOLDER)
        record, figures = encoder.record, findings.winner.figures
        figures = figures.replace(accuracy=accuracy, memory_bytes=figures.memory_bytes + record.peak_memory_bytes)
        figures = figures.replace(refit=_refit_of_both(figures.refit, record.refit))
        gain = f", {record.speedup.value:.2f}x as fast as untuned" if record.speedup else ""
        notes.append(
            f"Its encoder runs on {record.backend} in {record.precision}: {record.latency_ms.p50:g} ms a call{gain}"
        )
        winner = replace(findings.winner, figures=figures, speedup=_speedup_of_both(findings, record))
        return replace(findings, winner=winner, notes=[*notes, *findings.notes])

    def _encoders(self, spec: TuningJobSpec, part: str) -> Generator[LocalEngine]:
        """Yields the fastest encoder, and then ever more exact ones, down to one in fp32."""
        assert self.decoder.model.encoder
        observer, folder = _Relay(self.observer), self.decoder.folder / part
        context = TuningContext(self.decoder.model.encoder, spec, self.decoder.device, folder, observer.stage)
        folder.mkdir(exist_ok=True)
        observer.stage("Searching")
        clock = Clock(spec.budget)
        with Supervisor(context) as child:
            study_name, name = f"{self.target.name}-{part}", f"{self.name}-{ENCODER_FOLDER}"
            search = open_search(self.run, study_name, name, context, child, None, clock, 0, observer, None)
            stop, study = search.run(), search.wait_for_others()
            for trials in (study.trials, [trial for trial in study.trials if trial.candidate.precision in UNREDUCED]):
                own = run_finals(Finals(context, study.space, trials, child, clock, observer), stop, None)
                yield self._stored(context, own)
                if own.winner.built.precision in UNREDUCED:
                    break
        if own.winner.built.precision is Precision.TF32 and part == ENCODER_FOLDER:
            # The untuned model is in TF32, and competes whatever the job names. Only a limit keeps it out.
            error = max(output.relative_error for output in own.winner.figures.accuracy.outputs)
            strict = spec.replace(
                accuracy=AccuracyLimits(max_relative_error=max(error / 10, _ERROR_OF_FP32)),
                search=spec.search.replace(precisions=[Precision.FP32]),
                budget=spec.budget.replace(trials=3),
            )
            yield from self._encoders(strict, f"{part}-fp32")

    def _spec(self, used: Clock) -> TuningJobSpec:
        job = self.run.job.spec
        seconds = max(job.budget.seconds - used.used, _SHARE / 2 * job.budget.seconds, 1)
        budget = Budget(trials=max(job.budget.trials - self.decoder.spec.budget.trials, 1), time=f"{seconds:.0f}s")
        is_scored = job.accuracy.task and job.accuracy.task.max_drop is not None
        error = max(job.accuracy.max_relative_error, _ERROR_UNDER_A_TASK if is_scored else 0)
        precisions = job.search.precisions and list(dict.fromkeys([*job.search.precisions, Precision.FP32]))
        return job.replace(
            inputs=Inputs(),
            objective=Objective(goal=Goal.LATENCY, max_memory=job.objective.max_memory),
            accuracy=AccuracyLimits(max_relative_error=error),
            search=job.search.replace(precisions=precisions, batch_sizes=None, concurrency=None),
            budget=budget,
            refit=refit_of_parts(job.refit, self.decoder.model)[1],
        )

    def _stored(self, context: TuningContext, findings: Findings) -> LocalEngine:
        record = record_of(self.run, self.name, self.target, context, findings)
        (findings.winner.folder / ENGINE_FILE).write_text(record.to_json(indent=1), encoding="utf-8")
        return LocalEngine(findings.winner.folder, record, "")

    def _together(self, decoder: Winner, encoder: LocalEngine) -> tuple[AccuracyReport, str]:
        """Returns the accuracy of both on the unseen samples, and the limit that they miss, if any."""
        self.observer.stage("Checking the encoder and the decoder together")
        request = LoadRequest(decoder.folder, decoder.built)
        check = partial(_check_both, self.decoder.model, request, encoder, decoder.figures.accuracy)
        try:
            accuracy = run_in_child(check, _CHECK_SECONDS, {"OPENBLAS_NUM_THREADS": "1"})
        except ChildFailure as failure:
            return decoder.figures.accuracy, f"the check failed: {failure}"
        excess, violation = accuracy.worst(self.run.job.spec.accuracy)
        return accuracy, violation if excess > 1 else ""


def _check_both(
    model: PreparedModel, request: LoadRequest, encoder: LocalEngine, alone: AccuracyReport
) -> AccuracyReport:
    with (
        Engine(request, model.info.signature, encoder.record.device.kind, rules=model.calls.rules) as decoder,
        open_stored(encoder, Engine) as own,
    ):
        return GenerationCheck(model, Purpose.HOLDOUT).added_to(alone, decoder, own)


def _refit_of_both(decoder: RefitFigures | None, encoder: RefitFigures | None) -> RefitFigures | None:
    """The slowdown stays the decoder's, whose steps take most of a generation."""
    if not (decoder and encoder):
        return decoder or encoder
    time_ms = round(decoder.time_ms + encoder.time_ms, 3)
    return decoder.replace(weights=decoder.weights + encoder.weights, time_ms=time_ms)


def _speedup_of_both(decoder: Findings, encoder: StoredEngine) -> Speedup | None:
    """Weighs the two by their time in a generation, which has one call of the encoder for each row's prompt."""
    own, other, calls = decoder.winner.speedup, encoder.speedup, decoder.traffic
    if not (own and other):
        return None
    decoding = sum(each.share * each.latency_ms.p50 for each in calls)
    prompts = sum(each.share * each.size.rows for each in calls if not each.size.dims[PAST_AXIS])
    weight = 1 / (1 + prompts * encoder.latency_ms.p50 / decoding) if decoding else 0
    ends = {end: weight * getattr(own, end) + (1 - weight) * getattr(other, end) for end in ("value", "low", "high")}
    return Speedup(**{end: round(figure, 3) for end, figure in ends.items()})
