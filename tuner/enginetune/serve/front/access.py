"""A server's keys and its certificate. Both are read again when their files change, as mounted Secrets do."""

import hmac
import logging
import ssl
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from enginetune.api.errors import BadInputError
from enginetune.serve.errors import Failure, RequestError
from enginetune.serve.source import ServerSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")
_LOOK_SECONDS = 1


@dataclass(frozen=True)
class Certificate:
    """A certificate chain and its private key: as a context for HTTP, and as PEM for gRPC."""

    context: ssl.SSLContext
    chain: bytes
    key: bytes


class Watched(Generic[T]):
    """What some files hold. If they become unreadable, it keeps what they last held."""

    def __init__(self, files: Sequence[Path], read: Callable[..., T]) -> None:
        self._files, self._read = files, read
        self._stamps, self._looked = self._stamp(), time.monotonic()
        self._value = read(*files)

    def current(self) -> T:
        if (now := time.monotonic()) > self._looked + _LOOK_SECONDS:
            self._looked = now
            if (stamps := self._stamp()) != self._stamps:
                self._stamps = stamps
                try:
                    self._value = self._read(*self._files)
                except BadInputError as error:
                    logger.warning("%s Until then, what was read before stays in use.", error)
        return self._value

    def _stamp(self) -> object:
        try:
            return [(status.st_ino, status.st_mtime_ns, status.st_size) for status in map(Path.stat, self._files)]
        except OSError:
            return None


class Access:
    """Raises BadInputError if a file is not what its flag needs."""

    def __init__(self, settings: ServerSettings) -> None:
        self._keys = Watched([settings.key_file], _read_keys) if settings.key_file else None
        self.certificate = Watched(settings.tls_files, _read_certificate) if settings.tls_files else None

    @property
    def needs_key(self) -> bool:
        return self._keys is not None

    def check(self, authorization: str | None) -> None:
        """Refuses a request whose Authorization header has none of the keys."""
        if not self._keys:
            return
        scheme, _, key = (authorization or "").strip().partition(" ")
        given = key.strip().encode(errors="replace")
        if scheme.lower() != "bearer":
            problem = "This server needs a key. Send the header `Authorization: Bearer KEY`."
        elif any(hmac.compare_digest(given, each) for each in self._keys.current()):
            return
        else:
            problem = "The key is wrong. Send one of those in the server's --api-key-file."
        raise RequestError(problem, Failure.UNAUTHENTICATED)


def _read(flag: str, file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise BadInputError(f"{flag}: cannot read {file}: {error.strerror}. Give a file that you may read.") from None


def _read_keys(file: Path) -> list[bytes]:
    lines = [line.strip() for line in _read("--api-key-file", file).decode("utf-8-sig", "replace").splitlines()]
    keys = [line for line in lines if line]
    if not keys or not all(key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise BadInputError(f"--api-key-file: {file} must hold one key on each line, in ASCII and without spaces.")
    return [key.encode() for key in keys]


def _read_certificate(chain: Path, key: Path) -> Certificate:
    certificate = Certificate(
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), _read("--tls-cert", chain), _read("--tls-key", key)
    )
    try:
        certificate.context.load_cert_chain(chain, key, password="")  # Or OpenSSL would ask the terminal for one.
    except OSError:
        raise BadInputError(
            f"--tls-cert and --tls-key: {chain} and {key} are not a certificate and its private key. "
            "Give both as PEM, and the key without a password."
        ) from None
    return certificate
