"""Carries the back ends' caches, such as TensorRT's timings, between a worker and the store."""

from collections.abc import Mapping

from enginetune.api.base import fingerprint
from enginetune.backends.context import TuningContext
from enginetune.store import layout
from enginetune.store.objects import Store


class SharedCaches:
    """The cache folders of one worker. Their files never change, so only additions and deletions have to travel.

    A back end checks each file that it reads against the digest in its name, and deletes a damaged one.
    """

    def __init__(self, store: Store, context: TuningContext, versions: Mapping[str, str]) -> None:
        self._store = store
        self._prefixes = {
            context.shared(name): layout.CACHE(backend=name, key=fingerprint(context.device, version))
            for name, version in versions.items()
        }
        self._synced: set[str] = set()

    def sync(self) -> None:
        for folder, prefix in self._prefixes.items():
            folder.mkdir(parents=True, exist_ok=True)
            files = (path for path in folder.iterdir() if path.is_file())
            here = {layout.CACHE_FILE.within(prefix, name=path.name): path for path in files}
            for key, path in here.items():
                if key not in self._synced:
                    self._store.put(key, path)
            stored = set(self._store.sizes(prefix))
            # Last, so that what was merged into a new file is never missing from the store.
            self._store.delete(*(stored & self._synced) - here.keys())
            for key in stored - self._synced - here.keys():
                if parts := layout.CACHE_FILE.parse(key):
                    self._store.download(key, folder / parts["name"])
            self._synced |= stored | here.keys()
