"""Runs the finals, and gathers what is said about their winner."""

from enginetune.api.calls import SizeResult
from enginetune.backends.context import TuningContext
from enginetune.tuning.measure.workloads import mix_for
from enginetune.tuning.publish import Findings
from enginetune.tuning.search import advice
from enginetune.tuning.search.bisection import Bisection
from enginetune.tuning.search.explain import Explainer
from enginetune.tuning.search.finals import Finals, Winner
from enginetune.tuning.search.loop import Stop
from enginetune.tuning.search.profiler import Profiler
from enginetune.tuning.search.steadiness import unsteadiness


def decide(finals: Finals, stop: Stop, profiler: Profiler | None) -> Findings:
    """Runs the finals, and returns the winner with its notes and advice."""
    space, trials, goal = finals.space, finals.trials, finals.context.spec.objective.goal
    winner = finals.run()
    built, figures = winner.built, winner.figures
    finals.listener.stage("Measuring what each setting and each layer adds")
    explainer = Explainer(space, trials, finals.child, finals.clock)
    floor = explainer.floor(built, profiler) if profiler else None
    baseline = space.baseline(built.batch_size, built.concurrency)
    unsteady = unsteadiness(trials, space, goal, baseline, figures.baseline)
    traffic = _by_size(finals.context, winner)
    next_steps = [
        advice.slower_sizes(traffic),
        advice.longer_budget(stop, trials, space),
        advice.looser_limit(trials, winner.trial),
        advice.distance_from_floor(built, figures.timing, *floor) if floor else None,
    ]
    notes = [
        "The search ended because " + stop.reason.value,
        _range_of_gains(traffic),
        unsteady,
        *finals.notes,
        *Bisection(space, trials).notes(),
    ]
    return Findings(
        winner=winner,
        trials=trials,
        layers=explainer.layers(winner.trial) if winner.trial else [],
        contributions=explainer.contributions(winner.trial) if winner.trial else [],
        default_builds=finals.default_builds,
        baseline_backend=space.baseline_backend,
        notes=[*filter(None, notes), *space.notes],
        traffic=traffic,
        advice=list(filter(None, next_steps)),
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
