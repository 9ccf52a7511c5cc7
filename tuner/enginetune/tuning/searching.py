"""Sets up one worker's part of the search for one model."""

from dataclasses import replace

from enginetune.api.engine import EngineDescription
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import DeviceKind
from enginetune.api.status import Leader, Phase, TargetStatus, brief
from enginetune.backends.context import TuningContext
from enginetune.runtime.loading import candidate_of
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.prepared_store import study_identity
from enginetune.tuning.publish import count_trials
from enginetune.tuning.run import Run
from enginetune.tuning.search.budget import Clock
from enginetune.tuning.search.caches import SharedCaches, read_hints
from enginetune.tuning.search.loop import SearchLoop
from enginetune.tuning.search.profiler import Profiler
from enginetune.tuning.search.proposer import Proposer
from enginetune.tuning.search.repairs import Repairs
from enginetune.tuning.search.space import Space
from enginetune.tuning.search.space_builder import build_space, runtime_versions
from enginetune.tuning.search.study import Study
from enginetune.tuning.search.trial import Observer, Trial, ranked
from enginetune.tuning.studies import open_study


def open_search(
    run: Run,
    target: str,
    name: str,
    context: TuningContext,
    child: Supervisor,
    profiler: Profiler | None,
    clock: Clock,
    worker: int,
    observer: Observer,
    current: EngineDescription | None,
) -> SearchLoop:
    """Opens the study, and sets up this worker's part of the search."""
    spec, device = context.spec, context.device
    shared = _why_shared(device)
    space, versions = build_space(context), runtime_versions(device, spec.search.backends)
    space = replace(space, notes=(shared, *space.notes)) if shared else space
    study = open_study(run, target, study_identity(run), device, versions)
    caches = SharedCaches(run.store, context, versions)
    hints = [*([candidate_of(current)] if current else []), *read_hints(run.store, context)]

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


def _progress(target: str, space: Space, trials: list[Trial]) -> TargetStatus:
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
        name=target,
        phase=Phase.TUNING,
        trials=count_trials(trials),
        best_so_far=leader,
        notes=brief(list(space.notes)),
    )
