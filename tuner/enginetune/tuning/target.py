"""Tunes one target, as one of its workers."""

import shutil

from enginetune.api.catalog import Entry
from enginetune.api.spec import Target
from enginetune.api.status import TargetOutcome
from enginetune.backends.context import TuningContext
from enginetune.device.discover import describe
from enginetune.store.layout import LOCAL_UID
from enginetune.tuning.encoder import EncoderStage, decoder_share
from enginetune.tuning.measure.supervisor import Supervisor
from enginetune.tuning.prepared_store import fetch_prepared, prepared_identity
from enginetune.tuning.publish import engine_name, publish, published, run_finals
from enginetune.tuning.regression.compare import RegressionCheck
from enginetune.tuning.reporting import clear_failure, report_failure
from enginetune.tuning.run import Run
from enginetune.tuning.search.budget import Clock
from enginetune.tuning.search.caches import leave_hint
from enginetune.tuning.search.finals import Finals
from enginetune.tuning.search.profiler import SMALL_MODEL_BYTES, Profiler
from enginetune.tuning.search.space_builder import check_device, runtime_versions
from enginetune.tuning.search.trial import Observer
from enginetune.tuning.searching import open_search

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
            model = fetch_prepared(run, identity)
            spec = decoder_share(run.job.spec, model, clock) if model.encoder else run.job.spec
            context = TuningContext(model, spec, device, folder, observer.stage)
            context.folder.mkdir(parents=True, exist_ok=True)
            with Supervisor(context) as child:
                profiler = Profiler(child) if context.model.info.facts.weight_bytes >= SMALL_MODEL_BYTES else None
                if current:
                    clock.set_aside(clock.race_seconds + _CHECK_START_SECONDS)
                hint = current.spec if current else None
                search = open_search(run, target.name, name, context, child, profiler, clock, worker, observer, hint)
                stop = search.run()
                if worker != 0:
                    return None
                study = search.wait_for_others()
                trials = study.trials
                findings = run_finals(Finals(context, study.space, trials, child, clock, observer), stop, profiler)
            if model.encoder:
                findings = EncoderStage(run, target, name, context, observer).add_to(findings, clock)
            observer.stage("Publishing")
            shutil.rmtree(context.graphs, ignore_errors=True)  # A store on the same disk needs their room.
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
