"""Finds the shards of a checkpoint through its index, and gives them one digest."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from enginetune.api.errors import InvalidModelError
from enginetune.model.sources import Source

INDEX = "model.safetensors.index.json"
# transformers would unpickle a file with another suffix.
_SHARD = re.compile(r"[\w.+=-]+\.safetensors")


def fetch_shards(source: Source, index: PurePosixPath, local: Path) -> dict[str, Path]:
    """Fetches the files that an index names, in the order of their names."""
    try:
        names = sorted(set(json.loads(local.read_bytes())["weight_map"].values()))
        if others := [name for name in names if not _SHARD.fullmatch(name)]:
            raise ValueError(f"{others[0]!r} is no .safetensors file beside it")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidModelError(
            f"{source.show(index)} does not list a checkpoint's shards in a weight_map: {error}. "
            "Download or save the checkpoint again."
        ) from None
    shards = {}
    for name in names:
        if not (file := source.get(index.with_name(name))):
            raise InvalidModelError(f"{source.show(index)} names the shard {name}, which is missing. Put it beside it.")
        shards[name] = file
    return shards


def joint_digest(files: Iterable[Path]) -> str:
    """Returns the digest of the files' bytes, one after the other, as `cat FILES | sha256sum` gives it."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return f"sha256:{digest.hexdigest()}"
