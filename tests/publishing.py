"""Takes one candidate through the steps by which a winner is published, in this process and without timing it."""

import tempfile
from pathlib import Path

from enginetune.api.errors import CandidateError
from enginetune.api.spec import Precision
from enginetune.model.prepared import Purpose
from enginetune.tuning.measure.accuracy_check import AccuracyCheck
from enginetune.tuning.measure.builder import Build, Builder
from enginetune.tuning.measure.variants import Use


def published(context, candidate, *, draft=False):
    """Returns the engine, whose `folder` has its files. Raises CandidateError if the final check would drop it."""
    builder, limits = Builder(context), context.spec.accuracy
    search, final = (AccuracyCheck(context.model, purpose, limits) for purpose in (Purpose.SEARCH, Purpose.HOLDOUT))
    build = builder.checked(builder.build(candidate, draft=draft), search)
    assert (build.candidate.backend, build.candidate.precision) == (candidate.backend, candidate.precision)
    build.copy_to(folder := Path(tempfile.mkdtemp(dir=context.folder), "engine"))
    engine = builder.open(Build(folder, build.candidate, draft=draft), Use.SERVICE)
    report = final.check((engine.run, engine.batch_size), is_exact=candidate.precision is Precision.FP32)
    excess, violation = report.worst(limits)
    if excess > 1:
        engine.close()
        raise CandidateError(violation)
    engine.folder = folder
    return engine
