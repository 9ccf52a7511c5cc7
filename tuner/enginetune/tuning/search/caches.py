"""Carries the back ends' caches, such as TensorRT's timings, between a worker and the store."""

from collections.abc import Mapping
from pathlib import Path

from enginetune.api.base import fingerprint
from enginetune.backends.context import TuningContext
from enginetune.store import layout
from enginetune.store.objects import Store, file_digest


class SharedCaches:
    """The cache folders of one worker. Their files never change, so only additions and deletions have to travel.

    A file's key holds its digest. A stored file that does not match it is deleted, and some build makes it again.
    """

    def __init__(self, store: Store, context: TuningContext, versions: Mapping[str, str]) -> None:
        self._store = store
        self._prefixes = {
            context.shared(name): layout.CACHE(backend=name, key=fingerprint(context.device, version))
            for name, version in versions.items()
        }
        self._keys: dict[Path, str] = {}
        """The key of each file that this worker has uploaded or downloaded."""

    def sync(self) -> None:
        for folder, prefix in self._prefixes.items():
            folder.mkdir(parents=True, exist_ok=True)
            here = {path for path in folder.iterdir() if path.is_file()}
            for path in here - self._keys.keys():
                self._store.put(key := _key(prefix, path), path)
                self._keys[path] = key
            # Last, so that what was merged into a new file is never missing from the store.
            removed = [path for path in self._keys if path.parent == folder and path not in here]
            self._store.delete(*map(self._keys.pop, removed))
            for key in self._store.sizes(prefix):
                if (parts := layout.CACHE_FILE.parse(key)) and (path := folder / parts["name"]) not in self._keys:
                    self._download(key, prefix, path)

    def _download(self, key: str, prefix: str, path: Path) -> None:
        draft = path.parent.with_suffix(".download") / path.name  # No build looks there.
        if not self._store.download(key, draft):
            return
        if _key(prefix, draft) == key:
            draft.replace(path)
            self._keys[path] = key
        else:
            draft.unlink()
            self._store.delete(key)


def _key(prefix: str, path: Path) -> str:
    return layout.CACHE_FILE.within(prefix, sha256=file_digest(path).removeprefix("sha256:"), name=path.name)
