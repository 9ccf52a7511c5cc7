"""Tunes one target, as one of its workers."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace

from enginetune.api.base import fingerprint
from enginetune.api.catalog import Entry
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import DeviceKind, Target
from enginetune.api.status import Leader, Phase, TargetOutcome, TargetStatus, brief
from enginetune.backends.context import TuningContext
from enginetune.catalog.folder import LOCAL_UID
from enginetune.device.discover import describe
from enginetune.runtime.loading import candidate_of
from enginetune.tuning.findings import decide
from enginetune.tuning.measure.spare_cores import SpareCores
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.observer import Observer
from enginetune.tuning.prepared_store import fetch_prepared, prepared_identity, study_identity
from enginetune.tuning.publish import count_trials, publish, published
from enginetune.tuning.regression.check import RegressionCheck
from enginetune.tuning.reporting import Known, failure_reported
from enginetune.tuning.run import Run
from enginetune.tuning.search.budget import Clock
from enginetune.tuning.search.caches import SharedCaches
from enginetune.tuning.search.finals import Finals
from enginetune.tuning.search.hints import leave_hint, read_hints
from enginetune.tuning.search.loop import Search
from enginetune.tuning.search.profiler import SMALL_MODEL_BYTES, Profiler
from enginetune.tuning.search.proposer import Proposer
from enginetune.tuning.search.repairs import Repairs
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.space_builder import build_space, check_device, runtime_versions
from enginetune.tuning.search.study import Study
from enginetune.tuning.search.trial import Trial, ranked
from enginetune.tuning.studies import open_study

# The regression check starts a process and loads two engines.
_GATE_START_SECONDS = 8


def tune_target(
    run: Run,
    target: Target,
    *,
    worker: int = 0,
    observer: Observer,
    current: Entry | None = None,
    work: str | None = None,
) -> TargetOutcome | None:
    """Search, after `prepare`. Worker 0 goes on to the finals and publishes; the others return None.

    `current` is the engine that the winner would replace, and `work` the key under which later jobs reuse it.
    Running it again continues the study, or returns the outcome at once if there is one.
    """
    with failure_reported(run, target.name) if worker == 0 else nullcontext(Known()) as known:
        return _tune(run, target, worker, observer, known, current, work)


def _tune(
    run: Run, target: Target, worker: int, observer: Observer, known: Known, current: Entry | None, work: str | None
) -> TargetOutcome | None:
    spec = run.job.spec
    clock = Clock(spec.budget)
    identity = prepared_identity(run)
    device = describe(target.device)
    name = _engine_name(run, target, identity, device)
    if outcome := published(run, name):
        return outcome if worker == 0 else None

    known.device = device
    check_device(device, spec.search.backends)  # Before the model is fetched.
    shared = _why_shared(device)
    context = TuningContext(fetch_prepared(run, identity), spec, device, run.scratch / target.name, observer.stage)
    context.folder.mkdir(parents=True, exist_ok=True)
    space, versions = build_space(context), runtime_versions(device, spec.search.backends)
    space = replace(space, notes=(shared, *space.notes)) if shared else space
    study = open_study(run, target.name, study_identity(run), device, versions)
    if current:
        clock.set_aside(clock.race_seconds + _GATE_START_SECONDS)
    caches = SharedCaches(run.store, context, versions)
    hints = [*([candidate_of(current.spec)] if current else []), *read_hints(run.store, context)]

    with ExitStack() as stack:
        spare = SpareCores(context, builds=any(branch.slow_builds for branch in space.branches.values()))
        child = stack.enter_context(Supervisor(context, spare.pause))
        child.start()
        caches.sync()
        profiler = Profiler(child) if context.model.info.facts.weight_bytes >= SMALL_MODEL_BYTES else None
        search = Search(
            spec=spec,
            space=space,
            study=Study(run.store, study, space, spec, name, worker),
            proposer=Proposer(space, spec.objective.goal, spec.search.seed + worker, hints, spec.search.sampler),
            repairs=Repairs(context),
            child=child,
            clock=clock,
            worker=worker,
            listener=observer,
            on_snapshot=lambda snapshot: observer.progress(_progress(target, space, snapshot.trials)),
            expect=spare.rewriter.expect if spare.rewriter else lambda _: None,
            builder=spare.builder,
            after_trial=spare.frozen()(caches.sync),  # A build adds and removes files there.
            examine=profiler.evidence if profiler else lambda *_: None,
        )
        with spare.working():
            why = search.run()
        if worker != 0:
            return None
        known.trials = search.wait_for_others()
        finals = Finals(context, space, known.trials, child, clock, observer)
        findings = decide(finals, why, search.left_out, profiler)

    observer.stage("Publishing")
    publish(
        run,
        name,
        target,
        context,
        findings,
        RegressionCheck(run.store, context, current, clock.race_seconds).compare,
        work,
    )
    leave_hint(run.store, context, findings.winner.built)
    return published(run, name)


def _why_shared(device: DeviceInfo) -> str | None:
    if device.kind is not DeviceKind.CUDA:
        return None
    from enginetune.device.sharing import why_shared

    return why_shared(device)


def _engine_name(run: Run, target: Target, prepared: str, device: DeviceInfo) -> str:
    """The same for every attempt at one run, so that nothing is published twice."""
    metadata = run.job.metadata
    # A pod's target names its image and its nodes. On one machine, an upgrade shows nowhere in the spec.
    machine = (device, runtime_versions(device, run.job.spec.search.backends)) if run.uid == LOCAL_UID else None
    unique = fingerprint(metadata, run.uid, run.key, target.replace(workers=1), prepared, machine)[:8]
    readable = f"{metadata.name[: 53 - len(target.name)].rstrip('.-')}-{target.name}"
    return f"{readable}-{unique}"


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
