"""The last stages of a target: from the finals to a stored engine, and from that to the target's outcome."""

import platform
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from enginetune.api.base import fingerprint
from enginetune.api.catalog import Entry
from enginetune.api.domain import Domain
from enginetune.api.engine import ENGINE_FILE, Comparison, Contribution, EngineSource, StoredEngine, TradeOff
from enginetune.api.errors import DiskFullError
from enginetune.api.figures import DeviceInfo, LayerTime, Performance
from enginetune.api.messages import spec_field
from enginetune.api.pipeline import PIPELINE_FOLDER
from enginetune.api.signature import SizeResult
from enginetune.api.spec import BackendName, Precision, Target
from enginetune.api.status import Best, Phase, TargetOutcome, TargetStatus, TrialCounts, brief
from enginetune.api.units import timestamp
from enginetune.backends.context import TuningContext
from enginetune.backends.options.shared import FIXED_CACHE
from enginetune.backends.registry import BASELINE, backend
from enginetune.catalog.files import is_whole, verified
from enginetune.catalog.rules.regression import regression_note
from enginetune.model.prepared import Purpose
from enginetune.runtime.programs import Programs
from enginetune.runtime.stored import REPORT_FILE, TRIALS_FILE, catalog_spec, is_engine_file, parse_record
from enginetune.store import layout
from enginetune.store.commit import FolderCommit
from enginetune.store.objects import bytes_digest, file_digest, folder_digests
from enginetune.tuning.measure.variants import Use, rules_for
from enginetune.tuning.measure.workloads import mix_for
from enginetune.tuning.regression.answers import constant_outputs
from enginetune.tuning.reporting import engine_report
from enginetune.tuning.run import Run
from enginetune.tuning.search import advice
from enginetune.tuning.search.explain import Explainer
from enginetune.tuning.search.finals import Finals, Winner
from enginetune.tuning.search.loop import Stop
from enginetune.tuning.search.profiler import Profiler
from enginetune.tuning.search.repairs import Bisection
from enginetune.tuning.search.steadiness import unsteadiness
from enginetune.tuning.search.trial import Trial, pareto_front, precision_by_batch

_MOST_CONSTANT_OUTPUTS = 8
_ON_TIME = 1.15


@dataclass(frozen=True)
class Findings:
    """The findings of the search and the finals."""

    winner: Winner
    trials: list[Trial]
    layers: list[LayerTime]
    contributions: list[Contribution]
    default_builds: list[TradeOff]
    notes: list[str]
    advice: list[str] = field(default_factory=list)
    traffic: list[SizeResult] = field(default_factory=list)
    baseline_backend: BackendName = BASELINE


def count_trials(trials: list[Trial]) -> TrialCounts:
    return TrialCounts(**Counter(trial.outcome.value for trial in trials))


def publish(
    run: Run,
    name: str,
    target: Target,
    context: TuningContext,
    findings: Findings,
    compare: Callable[[StoredEngine, Path], Comparison | None],
    reuse_key: str | None,
    current: Entry | None,
) -> None:
    """Stores the winner as an engine. `compare` holds the new engine against the `current` one."""
    winner, trials = findings.winner, findings.trials
    if context.model.pipeline:
        shutil.copytree(context.model.folder / PIPELINE_FOLDER, winner.folder / PIPELINE_FOLDER, dirs_exist_ok=True)
    record = record_of(run, name, target, context, findings).replace(reuse_key=reuse_key)
    if comparison := compare(record, winner.folder):
        record = record.replace(comparison=comparison, notes=[regression_note(comparison), *record.notes])
    (winner.folder / REPORT_FILE).write_text(engine_report(run, record, trials, current), encoding="utf-8")
    record = record.replace(files=record.files | {REPORT_FILE: file_digest(winner.folder / REPORT_FILE)})
    (winner.folder / ENGINE_FILE).write_text(record.to_json(indent=1), encoding="utf-8")
    store_engine(run, record, winner.folder)


def store_engine(run: Run, record: StoredEngine, folder: Path) -> None:
    """Copies an engine's folder into the store, as one whole."""
    name = record.name
    if run.catalog:
        spec = catalog_spec(record, run.store.uri_of(run.engine_prefix(name)), file_digest(folder / ENGINE_FILE))
        run.catalog.announce(Entry(name=name, created=record.created, spec=spec))
    _commit(run, name).write(folder, list(record.files))
    _remove_strays(run, name)


def _remove_strays(run: Run, name: str) -> None:
    """Deletes the files of another back end that an attempt which was cut short left. Loading would refuse them."""
    prefix = run.engine_prefix(name)
    listed = parse_record(run.store.get(f"{prefix}/{ENGINE_FILE}") or b"", prefix).files
    paths = {key.removeprefix(f"{prefix}/") for key in run.store.sizes(prefix)} - listed.keys()
    run.store.delete(*(f"{prefix}/{path}" for path in paths if is_engine_file(path)))


def _commit(run: Run, name: str) -> FolderCommit:
    """Returns the commit of an engine's folder. An earlier attempt may still be publishing under the same name."""
    return FolderCommit(run.store, run.engine_prefix(name), ENGINE_FILE, layout.STAGING.within(run.prefix, name=name))


def engine_name(run: Run, target: Target, *context: object, here: DeviceInfo | None = None) -> str:
    """Returns the name of the run's engine, which is the same for every attempt, so that nothing is published twice.

    A damaged engine is never written over, as a catalog knows it by its digest. Its successor gets the next name.
    So does that of an engine that cannot run on the device `here`.
    """
    metadata = run.job.metadata
    readable = f"{metadata.name[: 53 - len(target.name)].rstrip('.-')}-{target.name}"
    identity = [metadata, run.uid, run.key, target.replace(workers=1), *context]
    while True:
        prefix = run.engine_prefix(name := f"{readable}-{fingerprint(*identity)[:8]}")
        if (content := run.store.get(layout.ENGINE_RECORD.within(prefix))) is None:
            return name
        if is_whole(run.store, prefix):
            record = parse_record(content, prefix)
            if not (here and backend(record.backend).why_not_on(record, here)):
                return name
        identity.append(name)


def published(run: Run, name: str) -> TargetOutcome | None:
    """Returns the outcome of a target as its engine records it, if that has been published."""
    prefix = run.engine_prefix(name)
    if not _commit(run, name).finish():
        return None
    (record, content), uri = verified(run.store, prefix), run.store.uri_of(prefix)
    engine = catalog_spec(record, uri, bytes_digest(content))
    lines = (run.store.get(f"{prefix}/{TRIALS_FILE}") or b"").splitlines()
    status = TargetStatus(
        name=record.source.target,
        phase=Phase.SUCCEEDED,
        trials=count_trials([Trial.model_validate_json(line) for line in lines]),
        baseline=record.baseline,
        best=Best.of(name, engine),
        comparison=record.comparison,
        notes=brief(record.notes),
        advice=brief(record.advice) or None,
    )
    return TargetOutcome(status=status, engine=engine)


def record_of(run: Run, name: str, target: Target, context: TuningContext, findings: Findings) -> StoredEngine:
    """Adds the trials to the winner's folder, and returns the record of all that the folder then holds."""
    winner, trials = findings.winner, findings.trials
    (winner.folder / TRIALS_FILE).write_text("".join(f"{trial.to_json()}\n" for trial in trials))
    info, spec, built, figures = context.model.info, context.spec, winner.built, winner.figures
    baseline = figures.baseline and Performance(
        batch_size=built.batch_size,
        concurrency=built.concurrency,
        latency_ms=figures.baseline.latency_ms,
        throughput=figures.baseline.throughput,
    )
    examples = context.model.examples(Purpose.HOLDOUT)
    constant = constant_outputs(
        [e.inputs for e in examples], [e.outputs for e in examples], real=info.data == "samples"
    )
    programs = Programs.read(winner.folder)
    has_few_bits = built.precision in (Precision.INT8_WEIGHTS, Precision.INT4_WEIGHTS)
    is_new = has_few_bits or context.model.decoder or FIXED_CACHE.is_set_in(built.options)
    return StoredEngine(
        format_version=2 if programs.summary or (programs.domain and programs.domain.values) or is_new else 1,
        programs=programs.summary or None,
        name=name,
        created=timestamp(),
        architecture=platform.machine(),
        source=EngineSource(namespace=run.job.metadata.namespace, job=run.job.metadata.name, target=target.name),
        model=run.model_identity(info),
        device=context.device,
        cpu_flags=backend(built.backend).cpu_flags(context.device),
        backend=built.backend,
        runtime_version=backend(built.backend).version(context.device),
        goal=spec.objective.goal,
        io=spec.objective.io,
        precision=built.precision,
        batch_size=built.batch_size,
        concurrency=built.concurrency,
        options=built.options,
        kept_nodes=list(built.keep),
        kept_node_count=len(built.keep),
        shapes=info.signature.dims,
        serves=programs.domain or Domain.of(info.signature.dims),
        pipeline=context.model.pipeline.kind if context.model.pipeline else None,
        latency_ms=figures.timing.latency_ms,
        throughput=figures.timing.throughput,
        host_latency_ms=figures.host_latency_ms,
        device_latency_ms=figures.device_latency_ms,
        shape_latency_ms=figures.shape_latency_ms,
        peak_memory_bytes=figures.memory_bytes,
        speedup=winner.speedup,
        baseline=baseline,
        baseline_backend=None if findings.baseline_backend == BASELINE else findings.baseline_backend,
        constant_outputs=constant[:_MOST_CONSTANT_OUTPUTS],
        accuracy=figures.accuracy.summary(info.data, spec.accuracy).replace(resized=info.resized),
        refit=figures.refit,
        signature=info.signature,
        calls=rules_for(context, built, Use.SERVICE),
        traffic=findings.traffic,
        front=pareto_front(trials, spec),
        precision_by_batch=precision_by_batch(trials, spec),
        output_accuracy=figures.accuracy.outputs,
        contributions=findings.contributions,
        layers=findings.layers,
        default_builds=findings.default_builds,
        advice=findings.advice,
        notes=[*figures.accuracy.doubts(spec.accuracy), *findings.notes, *figures.notes],
        files=folder_digests(winner.folder),
    )


def run_finals(finals: Finals, stop: Stop, profiler: Profiler | None) -> Findings:
    """Runs the finals, and returns the winner with its notes and advice."""
    space, trials, spec = finals.space, finals.trials, finals.context.spec
    winner = finals.run()
    built, figures = winner.built, winner.figures
    finals.listener.stage("Measuring what each setting and each layer adds")
    explainer = Explainer(space, trials, finals.child, finals.clock)
    floor = explainer.floor(built, profiler) if profiler else None
    baseline = space.baseline(built.batch_size, built.concurrency)
    unsteady = unsteadiness(trials, space, spec.objective.goal, baseline, figures.baseline)
    traffic = _by_size(finals.context, winner)
    next_steps = advice.without_contradiction(
        advice.longer_budget(stop, trials, space),
        advice.looser_limit(trials, winner.trial, spec),
        advice.distance_from_floor(built, figures.timing, *floor) if floor else None,
        stop,
        trials,
        spec,
    )
    notes = [
        "The search ended because " + stop.reason.value,
        _range_of_gains(traffic),
        unsteady,
        _overrun(finals),
        *finals.notes,
        *Bisection(space, trials).notes(),
    ]
    layers, contributions = list[LayerTime](), list[Contribution]()
    if winner.trial:
        try:
            layers = explainer.layers(winner.trial)
            contributions = explainer.contributions(winner.trial)
        except DiskFullError:  # The winner is built and checked, and these only explain it.
            notes.append("The disk had no room to measure what each setting adds")
    return Findings(
        winner=winner,
        trials=trials,
        layers=layers,
        contributions=contributions,
        default_builds=finals.default_builds,
        baseline_backend=space.baseline_backend,
        notes=[*filter(None, notes), *space.notes],
        traffic=traffic,
        advice=list(filter(None, [advice.slower_sizes(traffic), *next_steps, advice.few_bits(trials, spec)])),
    )


def _overrun(finals: Finals) -> str | None:
    budget, used = finals.context.spec.budget, finals.clock.used
    if used <= _ON_TIME * budget.seconds:
        return None
    return (
        f"Tuning took {used:.0f} s, though "
        + spec_field("budget.time")
        + f" is {budget.time}: the first trial and the last check always run to their end"
    )


def _by_size(context: TuningContext, winner: Winner) -> list[SizeResult]:
    figures, mix = winner.figures, mix_for(context.model, winner.built.batch_size, context.batch_sizes)
    results = [
        SizeResult(size=size, share=share, latency_ms=own.latency_ms)
        for (size, share), own in zip(mix.items(), figures.timing.sizes, strict=False)
    ]
    # A baseline that has won stands for itself, and has no gain to show.
    if not figures.baseline or figures.baseline == figures.timing:
        return results
    return [
        result.replace(baseline_ms=other.latency_ms, speedup=own.speedup_over(other))
        for result, own, other in zip(results, figures.timing.sizes, figures.baseline.sizes, strict=True)
    ]


def _range_of_gains(traffic: list[SizeResult]) -> str | None:
    gains = sorted((each.speedup.value, str(each.size)) for each in traffic if each.speedup)
    if not gains:
        return None
    (least, worst), (most, best) = gains[0], gains[-1]
    return f"The speed-up covers {len(gains)} sizes of call: from {least:.2f}x at {worst} to {most:.2f}x at {best}"
