"""Carries the back ends' caches, such as TensorRT's timings, between a worker and the store."""

from collections.abc import Mapping

from enginetune.api.base import fingerprint
from enginetune.backends.context import TuningContext
from enginetune.store.objects import Store


class SharedCaches:
    """Files are named after their content, so only additions and deletions have to travel."""

    def __init__(self, store: Store, context: TuningContext, versions: Mapping[str, str]) -> None:
        self._store = store
        self._places = {
            context.shared(name): f"caches/{name}-{fingerprint(context.device, version)}"
            for name, version in versions.items()
        }
        self._known: set[str] = set()

    def sync(self) -> None:
        for folder, prefix in self._places.items():
            folder.mkdir(parents=True, exist_ok=True)
            here = {f"{prefix}/{path.name}": path for path in folder.iterdir() if path.is_file()}
            for key, path in here.items():
                if key not in self._known:
                    self._store.put(key, path)
            stored = set(self._store.sizes(prefix))
            # Last, so that what was merged into a new file is never missing from the store.
            self._store.delete(*(stored & self._known) - here.keys())
            for key in stored - self._known - here.keys():
                self._store.download(key, folder / key.rpartition("/")[2])
            self._known |= stored | here.keys()
