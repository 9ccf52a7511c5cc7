"""The process that `prepare_model` starts."""

import errno
import json
import os
import shutil
import sys
import threading
import traceback
from pathlib import Path

from enginetune.api.errors import EnginetuneError, InvalidSpecError
from enginetune.api.extras import tuner_installed
from enginetune.api.redact import redact
from enginetune.api.spec import TuningJobSpec


def main(folder: Path, scratch: Path, failure: Path) -> int:
    spec = TuningJobSpec.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_end_with_parent, args=[scratch], daemon=True).start()
    try:
        with tuner_installed():
            from enginetune.model.examine import examine_model
        examine_model(spec, folder, scratch)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return os.EX_IOERR  # There may be no room for a message either.
        known = _explained(error)
        failure.write_text(json.dumps([type(known).__name__, redact(str(known))]))
        return 1
    return 0


def _explained(error: Exception) -> EnginetuneError:
    if isinstance(error, EnginetuneError):
        return error
    if isinstance(error, MemoryError):
        return InvalidSpecError("Memory ran out while the model was prepared. Lower spec.inputs.dims, or allow more.")
    place = traceback.extract_tb(error.__traceback__)[-1]
    return EnginetuneError(
        f"Cannot prepare the model: {type(error).__name__} at {Path(place.filename).name}:{place.lineno}: "
        f"{str(error)[:400]}. If the model passes onnx.checker.check_model, please report this."
    )


def _end_with_parent(scratch: Path) -> None:
    """The pipe closes however the parent ends, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    # Everything is written by then, and tearing a runtime down is slow and can crash.
    os._exit(main(*map(Path, sys.argv[1:])))
