"""Files behind a URL."""

import ssl
import time
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urlsplit

import httpx

from enginetune.api.errors import DownloadFailedError, SourceNotFoundError
from enginetune.api.messages import redact
from enginetune.model.sources.base import Role, Source, check_download_size, credential, save_download

PAUSES = (0.5, 2.0, 8.0)
TIMEOUT = httpx.Timeout(60, connect=10)


class WebSource(Source):
    """A source at an HTTP or HTTPS address."""

    def __init__(self, url: str, role: Role, downloads: Path) -> None:
        self._url = urlsplit(url)
        if not self._url.hostname or self._url.port == 0:
            raise ValueError("it names no host")
        self.path = PurePosixPath(unquote(self._url.path) or "/")
        self._downloads = downloads
        token = credential(role, "HTTPS_BEARER_TOKEN") if self._url.scheme == "https" else None
        # httpx drops this header when a redirect leads to another host.
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def get(self, path: PurePosixPath) -> Path | None:
        pauses = iter(PAUSES)
        while True:
            try:
                return self._download(path)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                pause = next(pauses, None)
                if pause is None or _is_untrusted(error):
                    raise self._failure(path, error) from None
                time.sleep(pause)

    def files(self, folder: PurePosixPath) -> list[PurePosixPath]:
        return []

    def show(self, path: PurePosixPath) -> str:
        return redact(self._url_of(path))

    def _url_of(self, path: PurePosixPath) -> str:
        # A signed URL is valid only as it is written. Its query may open the files beside it too.
        return (self._url if path == self.path else self._url._replace(path=quote(str(path)))).geturl()

    def _download(self, path: PurePosixPath) -> Path | None:
        url, shown = self._url_of(path), self.show(path)
        with httpx.stream("GET", url, headers=self._headers, timeout=TIMEOUT, follow_redirects=True) as answer:
            if answer.status_code in (404, 410):
                return None
            if answer.is_client_error and answer.status_code not in (408, 429):
                raise SourceNotFoundError(
                    f"{shown} was refused with HTTP {answer.status_code}. Check the URL, and set HTTPS_BEARER_TOKEN "
                    "if it needs a token (in a cluster, in the Secret that secretRef names)."
                )
            if answer.status_code in (501, 505):
                raise SourceNotFoundError(
                    f"The server of {shown} cannot serve it (HTTP {answer.status_code}). "
                    "Check the URL and any proxy, or copy the file to a bucket."
                )
            answer.raise_for_status()
            check_download_size(int(answer.headers.get("Content-Length", 0)), shown)
            return save_download(answer.iter_bytes(2**20), shown, self._downloads)

    def _failure(self, path: PurePosixPath, error: Exception) -> DownloadFailedError:
        cause = f"HTTP {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else str(error)
        advice = "Name its certificate authority in SSL_CERT_FILE" if _is_untrusted(error) else "Check the server"
        return DownloadFailedError(f"Cannot download {self.show(path)}: {redact(cause).rstrip('.')}. {advice}.")


def _is_untrusted(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
