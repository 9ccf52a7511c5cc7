"""Turns a stored engine into a running one."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from enginetune.api.engine import EngineDescription, Result
from enginetune.api.errors import BackendUnavailableError, DeviceUnavailableError, IncompatibleEngineError
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import BackendName, DeviceKind
from enginetune.backends.base import LoadRequest
from enginetune.backends.options.candidate import Candidate
from enginetune.backends.registry import backend
from enginetune.device.discover import describe
from enginetune.runtime.engine import Engine
from enginetune.runtime.stored import LocalEngine, fetch

logger = logging.getLogger(__name__)

AnyEngine = TypeVar("AnyEngine", bound=Engine)


@dataclass(frozen=True)
class Platform:
    """The machine on which an engine is to run. Whatever is left out is taken from this one."""

    kind: DeviceKind | None = None
    """Rules out the other kind of device."""
    gpu: DeviceInfo | None = None
    versions: Mapping[BackendName, str] = field(default_factory=dict)

    def device_of(self, kind: DeviceKind) -> DeviceInfo:
        if self.kind not in (None, kind):
            raise DeviceUnavailableError(f"The device here is {self.kind}.")
        return self.gpu if self.gpu and kind is DeviceKind.CUDA else describe(kind)

    def version_of(self, name: BackendName, device: DeviceInfo) -> str:
        return self.versions.get(name) or backend(name).version(device)


HERE = Platform()


def load(uri: str | os.PathLike[str], *, digest: str | None = None, any_version: bool = False) -> Engine:
    """Load an engine from a folder or a file://, s3://, gs://, az:// or oci:// URI, with its tuned settings.

    Every file is checked against its digest, and `digest` pins engine.json itself. The device and the runtime must
    be those that it was tuned for. `any_version` tries another version of the runtime, on which it was not tested.
    """
    return open_stored(fetch(os.fspath(uri), digest), Engine, any_version=any_version)


def open_stored(stored: LocalEngine, kind: type[AnyEngine], *, any_version: bool = False) -> AnyEngine:
    """Starts an engine that has been verified, as an Engine or a class derived from that."""
    record = stored.record
    if reason := mismatch(record, any_version=any_version):
        raise IncompatibleEngineError(f"{record.name} {reason}")
    if caveat := backend(record.backend).caveat(record, describe(record.device.kind)):
        logger.warning("%s %s", record.name, caveat)
    request = LoadRequest(stored.folder, backend(record.backend).adapted(candidate_of(record), record))
    return kind(request, record.signature, record.device.kind, rules=record.calls, record=record)


def candidate_of(result: Result) -> Candidate:
    return Candidate(
        backend=result.backend,
        precision=result.precision,
        batch_size=result.batch_size,
        concurrency=result.concurrency,
        options=result.options,
        keep=tuple(result.kept_nodes),
    )


def mismatch(engine: EngineDescription, platform: Platform = HERE, *, any_version: bool = False) -> str | None:
    """Returns why an engine cannot be loaded, naming both sides. The reason follows the engine's name in a sentence."""
    tuned = engine.device
    try:
        device = platform.device_of(tuned.kind)
        if reason := backend(engine.backend).why_not_on(engine, device):
            return reason
        installed = platform.version_of(engine.backend, device)
    except (DeviceUnavailableError, BackendUnavailableError) as error:
        return f"was tuned for {engine.backend} {engine.runtime_version} on {tuned.name}. {error}"
    if not any_version and not backend(engine.backend).runs(engine, installed):
        return (
            f"was tuned with {engine.backend} {engine.runtime_version}, but the version here is {installed}. "
            "Install that version, or tune again."
        )
    return None
