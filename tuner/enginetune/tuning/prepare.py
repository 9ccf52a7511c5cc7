"""The prepare stage, which checks a job and stores its model and examples."""

import errno
import tempfile
from collections.abc import Callable
from pathlib import Path

from enginetune.api.errors import DiskFullError
from enginetune.api.status import ModelStatus, brief
from enginetune.model.prepare import prepare_model
from enginetune.runtime.refit.trace import refit_of_parts
from enginetune.tuning.labels import check_task
from enginetune.tuning.prepared_store import inputs_digest, keep_prepared
from enginetune.tuning.reporting import failure_reported
from enginetune.tuning.run import Run
from enginetune.tuning.search.space_builder import check_options


def prepare(run: Run, report: Callable[[str], None] = lambda _: None) -> ModelStatus:
    """Does all that needs no GPU, so that a wrong job fails here. Repeating it mends what it stored before.

    `report` is told what is going on, if that takes long.
    """
    with failure_reported(run, None):
        check_options(run.job.spec)
        run.store.check()
        run.scratch.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(dir=run.scratch) as temporary:
                folder = Path(temporary) / "prepared"
                folder.mkdir()
                model = prepare_model(run.job.spec, folder, report)
                info, inputs = model.info, inputs_digest(model)
                refit_of_parts(run.job.spec.refit, model)
                task = run.job.spec.accuracy.task
                notes = [*check_task(model, task.max_drop if task else None), *info.notes]
                keep_prepared(run, model)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise DiskFullError(f"The disk that holds {run.scratch} is full. Free some space and run again.") from None
        identity = run.model_identity(info)
        return ModelStatus(**dict(identity), inputs_digest=inputs, data=info.data, notes=brief(notes))
