"""`enginetune.load`: from a stored engine to a running one."""

import os

from enginetune.api.engine import Result, StoredEngine
from enginetune.api.errors import BackendUnavailableError, DeviceUnavailableError, IncompatibleEngineError
from enginetune.backends.base import Candidate
from enginetune.backends.registry import backend
from enginetune.device.discover import describe
from enginetune.runtime.engine import Engine
from enginetune.runtime.stored import fetch


def load(uri: str | os.PathLike[str], *, digest: str | None = None, any_version: bool = False) -> Engine:
    """Load an engine from a folder or a file://, s3://, gs:// or az:// URI, with its tuned settings.

    Every file is checked against its digest, and `digest` pins engine.json itself. The device and the runtime must
    be those that it was tuned for. `any_version` tries another version of the runtime, on which it was not tested.
    """
    stored = fetch(os.fspath(uri), digest)
    record = stored.record
    if reason := mismatch(record, any_version=any_version):
        raise IncompatibleEngineError(f"{record.name} {reason}")
    engine = Engine(stored.folder, candidate_of(record), record.signature, record.device.kind)
    engine.record = record
    return engine


def candidate_of(result: Result) -> Candidate:
    return Candidate(
        backend=result.backend,
        precision=result.precision,
        batch_size=result.batch_size,
        concurrency=result.concurrency,
        options=result.options,
        keep=tuple(result.kept_nodes),
    )


def mismatch(record: StoredEngine, *, any_version: bool = False) -> str | None:
    """Why this machine cannot load an engine, naming both sides."""
    tuned = record.device
    try:
        here = describe(tuned.kind)
        runtime = backend(record.backend)
        installed = runtime.version(here)
    except (DeviceUnavailableError, BackendUnavailableError) as error:
        return f"was tuned for {record.backend} {record.runtime_version} on {tuned.name}. {error}"
    if here.compute_capability != tuned.compute_capability:
        return (
            f"was tuned on {tuned.name} (compute capability {tuned.compute_capability}), but this machine has "
            f"{here.name} ({here.compute_capability}). Tune the model for this GPU."
        )
    if not any_version and not runtime.runs(record, installed):
        return (
            f"was tuned with {record.backend} {record.runtime_version}, but {installed} is installed. "
            "Install that version or tune again; load(..., any_version=True) tries it untested."
        )
    return None
