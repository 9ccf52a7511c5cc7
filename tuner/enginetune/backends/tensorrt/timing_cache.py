"""The kernel timings that builds share through a folder, so that each layer is timed once for a GPU and a version."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from enginetune.backends.tensorrt.library import trt


@contextmanager
def timing_cache(config: trt.IBuilderConfig, folder: Path, level: int) -> Iterator[None]:
    """Give a build all timings in the folder, and afterwards leave them there with its own, as one file.

    Each optimization level has its own, or a thorough build could be handed the choices of a hasty one.
    """
    merged = config.create_timing_cache(b"")
    sources = sorted(folder.glob(f"level{level}-*.timing"))
    for source in sources:
        with suppress(FileNotFoundError):  # Another build has just merged it.
            content = source.read_bytes()
            # A damaged file, or one from another GPU or version, is left out and goes with the rest.
            if source.name == _name(level, content) and (cache := config.create_timing_cache(content)) is not None:
                merged.combine(cache, False)
    config.set_timing_cache(merged, False)
    try:
        yield
    finally:  # What a failed or stopped build has timed is as good as any.
        _replace(sources, bytes(memoryview(merged.serialize())), folder, level)


def _replace(sources: list[Path], content: bytes, folder: Path, level: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / _name(level, content)
    # Written beside the folder, so that no half of a file is ever shared.
    with tempfile.TemporaryDirectory(dir=folder.parent) as drafts:
        draft = Path(drafts, target.name)
        draft.write_bytes(content)
        draft.replace(target)
    for source in sources:
        if source != target:
            source.unlink(missing_ok=True)


def _name(level: int, content: bytes) -> str:
    return f"level{level}-{hashlib.sha256(content).hexdigest()[:32]}.timing"
