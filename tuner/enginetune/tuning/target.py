"""Tunes one target, as one of its workers."""

from dataclasses import replace

from enginetune.api.catalog import Entry
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import DeviceKind, Target
from enginetune.api.status import Leader, Phase, TargetOutcome, TargetStatus, brief
from enginetune.backends.context import TuningContext
from enginetune.device.discover import describe
from enginetune.runtime.loading import candidate_of
from enginetune.store.layout import LOCAL_UID
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.prepared_store import fetch_prepared, prepared_identity, study_identity
from enginetune.tuning.publish import count_trials, engine_name, publish, published, run_finals
from enginetune.tuning.regression.compare import RegressionCheck
from enginetune.tuning.reporting import clear_failure, report_failure
from enginetune.tuning.run import Run
from enginetune.tuning.search.budget import Clock
from enginetune.tuning.search.caches import SharedCaches, leave_hint, read_hints
from enginetune.tuning.search.finals import Finals
from enginetune.tuning.search.loop import SearchLoop
from enginetune.tuning.search.profiler import SMALL_MODEL_BYTES, Profiler
from enginetune.tuning.search.proposer import Proposer
from enginetune.tuning.search.repairs import Repairs
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.space_builder import build_space, check_device, runtime_versions
from enginetune.tuning.search.study import Study
from enginetune.tuning.search.trial import Observer, Trial, ranked
from enginetune.tuning.studies import open_study

# The regression check starts a process and loads two engines.
_CHECK_START_SECONDS = 8


def tune_target(
    run: Run,
    target: Target,
    *,
    worker: int = 0,
    observer: Observer,
    current: Entry | None = None,
    reuse_key: str | None = None,
) -> TargetOutcome | None:
    """Searches, after `prepare`. Worker 0 goes on to the finals and publishes; the others return None.

    `current` is the engine that the winner would replace, and later jobs with the same `reuse_key` reuse it.
    Running it again continues the study, or returns the outcome at once if there is one.
    """
    clock, device, trials = Clock(run.job.spec.budget), None, []
    try:
        identity = prepared_identity(run)
        device = describe(target.device)
        # A pod's target names its image and its nodes. On one machine, an upgrade shows nowhere in the spec.
        machine = (device, runtime_versions(device, run.job.spec.search.backends)) if run.uid == LOCAL_UID else None
        name = engine_name(run, target, identity, machine, here=device if machine else None)
        if not (outcome := published(run, name)):
            check_device(device, run.job.spec.search.backends)  # Before the model is fetched.
            folder = run.scratch / target.name
            context = TuningContext(fetch_prepared(run, identity), run.job.spec, device, folder, observer.stage)
            context.folder.mkdir(parents=True, exist_ok=True)
            with Supervisor(context) as child:
                profiler = Profiler(child) if context.model.info.facts.weight_bytes >= SMALL_MODEL_BYTES else None
                if current:
                    clock.set_aside(clock.race_seconds + _CHECK_START_SECONDS)
                search = _search(run, target, name, context, child, profiler, clock, worker, observer, current)
                stop = search.run()
                if worker != 0:
                    return None
                study = search.wait_for_others()
                trials = study.trials
                findings = run_finals(Finals(context, study.space, trials, child, clock, observer), stop, profiler)
            observer.stage("Publishing")
            check = RegressionCheck(run.store, context, current, clock.race_seconds)
            publish(run, name, target, context, findings, check.compare, reuse_key, current)
            leave_hint(run.store, context, findings.winner.built)
            outcome = published(run, name)
    except Exception as error:
        if worker == 0:
            report_failure(run, target.name, error, device, trials)
        raise
    if worker != 0:
        return None
    clear_failure(run, target.name)
    return outcome


def _search(
    run: Run,
    target: Target,
    name: str,
    context: TuningContext,
    child: Supervisor,
    profiler: Profiler | None,
    clock: Clock,
    worker: int,
    observer: Observer,
    current: Entry | None,
) -> SearchLoop:
    """Opens the study, and sets up this worker's part of the search."""
    spec, device = context.spec, context.device
    shared = _why_shared(device)
    space, versions = build_space(context), runtime_versions(device, spec.search.backends)
    space = replace(space, notes=(shared, *space.notes)) if shared else space
    study = open_study(run, target.name, study_identity(run), device, versions)
    caches = SharedCaches(run.store, context, versions)
    hints = [*([candidate_of(current.spec)] if current else []), *read_hints(run.store, context)]

    child.start()
    caches.sync()
    return SearchLoop(
        spec=spec,
        study=Study(run.store, study, space, spec, name, worker),
        proposer=Proposer(space, spec.objective.goal, spec.search.seed + worker, hints, spec.search.sampler),
        repairs=Repairs(context),
        child=child,
        clock=clock,
        worker=worker,
        listener=observer,
        on_snapshot=lambda snapshot: observer.progress(_progress(target, space, snapshot.trials)),
        after_trial=caches.sync,
        examine=profiler.evidence if profiler else lambda *_: None,
    )


def _why_shared(device: DeviceInfo) -> str | None:
    if device.kind is not DeviceKind.CUDA:
        return None
    from enginetune.device.sharing import why_shared

    return why_shared(device)


def _progress(target: Target, space: Space, trials: list[Trial]) -> TargetStatus:
    leader = None
    if (best := ranked(trials)) and (figures := best[0].evaluation):
        candidate = best[0].candidate
        leader = Leader(
            backend=candidate.backend,
            precision=figures.precision,
            batch_size=candidate.batch_size,
            concurrency=candidate.concurrency,
            latency_ms=figures.timing.latency_ms,
            throughput=figures.timing.throughput,
        )
    return TargetStatus(
        name=target.name,
        phase=Phase.TUNING,
        trials=count_trials(trials),
        best_so_far=leader,
        notes=brief(list(space.notes)),
    )
