"""The prepare stage."""

import errno
import tempfile
from pathlib import Path

from enginetune.api.base import fingerprint
from enginetune.api.errors import DiskFullError
from enginetune.api.status import ModelStatus, brief
from enginetune.model.prepare import prepare_model
from enginetune.model.prepared import ExampleKind, PreparedModel, Purpose, ShapePoint, arrays_digest
from enginetune.runtime.refit.choice import check_refit
from enginetune.tuning.prepared_store import keep_prepared
from enginetune.tuning.reporting import failure_reported
from enginetune.tuning.run import Run
from enginetune.tuning.search.job_options import check_options


def prepare(run: Run) -> ModelStatus:
    """Do all that needs no GPU, and fail here if anything is wrong. Safe to repeat."""
    with failure_reported(run, None):
        return _prepare(run)


def _prepare(run: Run) -> ModelStatus:
    check_options(run.job.spec)
    run.store.check()
    run.scratch.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=run.scratch) as temporary:
            folder = Path(temporary) / "prepared"
            folder.mkdir()
            model = prepare_model(run.job.spec, folder)
            info, inputs = model.info, _inputs_digest(model)
            check_refit(run.job.spec, folder)
            keep_prepared(run, model)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise DiskFullError(f"The disk that holds {run.scratch} is full. Free some space and run again.") from None
    identity = run.model_identity(info)
    return ModelStatus(**dict(identity), inputs_digest=inputs, data=info.data, notes=brief(info.notes))


def _inputs_digest(model: PreparedModel) -> str:
    """Without the reference's outputs, whose last bits depend on the CPU that prepared them."""
    sets = [(purpose, point) for purpose in (Purpose.SEARCH, Purpose.HOLDOUT) for point in model.info.points]
    sets.append((Purpose.CALIBRATION, ShapePoint.OPT))
    digests = [arrays_digest(example.inputs).hex() for chosen in sets for example in model.examples(*chosen)]
    for kind in (ExampleKind.OWN_SIZES, ExampleKind.TASK):
        for example in (*model.examples_of(Purpose.SEARCH, kind), *model.examples_of(Purpose.HOLDOUT, kind)):
            digests.append(
                arrays_digest(example.inputs | ({} if example.labels is None else {"": example.labels})).hex()
            )
    return fingerprint(model.info.signature, digests)
