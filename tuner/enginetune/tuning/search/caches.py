"""Carries what one study leaves for the next through the store: the back ends' caches, and the winners as hints."""

from collections.abc import Mapping

from enginetune.api.base import Record, fingerprint
from enginetune.backends.context import TuningContext
from enginetune.backends.options.candidate import Candidate
from enginetune.store import layout
from enginetune.store.objects import Store

_MAX_HINTS = 3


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


class _Hints(Record):
    winners: list[Candidate]
    """The candidates that won, with the latest first."""
    checksum: str | None = None
    """The fingerprint of the winners. The hints of 0.2.0 and earlier have none."""


def read_hints(store: Store, context: TuningContext) -> list[Candidate]:
    """Returns the earlier winners. No search needs them, so damaged hints are left out."""
    hints = store.get_readable(_key(context), _Hints)
    return hints.winners if hints and hints.checksum in (None, fingerprint(hints.winners)) else []


def leave_hint(store: Store, context: TuningContext, winner: Candidate) -> None:
    # Which nodes to keep depends on the weights, and the next model's are not these.
    winners = list(dict.fromkeys([winner.replace(keep=()), *read_hints(store, context)]))[:_MAX_HINTS]
    store.put_record(_key(context), _Hints(winners=winners, checksum=fingerprint(winners)))


def _key(context: TuningContext) -> str:
    return layout.HINT(key=fingerprint(context.model.info.facts.architecture, context.device))
