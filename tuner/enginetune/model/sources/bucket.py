"""Objects in S3, Google Cloud Storage or Azure Blob Storage."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from obstore.exceptions import BaseError

from enginetune.api.errors import DownloadFailedError, SourceNotFoundError
from enginetune.api.messages import redact
from enginetune.model.sources.base import Role, Source, check_download_size, save_download
from enginetune.store.connect import advice_on_refusal, cause_of, connect

RETRY_TIMEOUT_SECONDS = 30


class BucketSource(Source):
    """A source in S3, GCS or Azure."""

    def __init__(self, uri: str, role: Role, downloads: Path) -> None:
        scheme, _, rest = uri.partition("://")
        bucket, _, key = rest.partition("/")
        if not bucket or ".." in key.split("/"):
            raise ValueError(f"its form is {scheme}://BUCKET/KEY, without `..`")
        self.path = PurePosixPath(key.lstrip("/"))
        self._root = f"{scheme}://{bucket}"
        self._client = connect(self._root, role, RETRY_TIMEOUT_SECONDS)
        self._downloads = downloads

    def get(self, path: PurePosixPath) -> Path | None:
        if not path.parts:
            return None
        with self._errors(path):
            try:
                answer = self._client.get(str(path))
            except FileNotFoundError:
                return None
            size = answer.meta["size"]
            check_download_size(size, self.show(path))
            # Some servers answer for a folder with an empty object.
            if not size and self.files(path):
                return None
            return save_download(map(bytes, answer.stream()), self.show(path), self._downloads)

    def files(self, folder: PurePosixPath) -> list[PurePosixPath]:
        with self._errors(folder):
            objects = self._client.list("/".join(folder.parts) or None).collect()
        return sorted(path for meta in objects if folder in (path := PurePosixPath(meta["path"])).parents)

    def show(self, path: PurePosixPath) -> str:
        return redact("/".join((self._root, *path.parts)))

    @contextmanager
    def _errors(self, path: PurePosixPath) -> Iterator[None]:
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            cause = cause_of(error)
            if advice := advice_on_refusal(error):
                raise SourceNotFoundError(f"Cannot read {self.show(path)}: {cause}. {advice}") from None
            raise DownloadFailedError(f"Cannot download {self.show(path)}: {cause}. Check the endpoint.") from None
