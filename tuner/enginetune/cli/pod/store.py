"""The store, for a pod that would rather wait than give up its GPU."""

import time

from enginetune.api.errors import StoreUnreachableError
from enginetune.store.objects import Store

_PAUSE_SECONDS = 1


class PatientStore(Store):
    def __init__(self, uri: str, patience: float) -> None:
        super().__init__(uri, patience=patience)
        self._create_patience = patience

    def create(self, key: str, content: bytes) -> bool:
        """obstore does not repeat a conditional write whose connection broke. Here that is safe, so this does."""
        deadline = time.monotonic() + self._create_patience
        while True:
            try:
                return super().create(key, content)
            except StoreUnreachableError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(_PAUSE_SECONDS)
