"""Reads and writes the manifests and blobs of one repository in an OCI registry, with Docker's credentials."""

import ipaddress
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any
from urllib.parse import urljoin, urlsplit

import requests
import urllib3
from oras.auth import get_auth_backend
from oras.auth.utils import get_basic_auth
from oras.container import Container

from enginetune.api.errors import BadInputError, InvalidEngineError, RegistryError
from enginetune.api.messages import redact
from enginetune.store.objects import bytes_digest
from enginetune.store.oci import OCI_SCHEME

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
PLAIN_HTTP = "ENGINETUNE_PLAIN_HTTP"
"""Lists the registries, beside those on loopback, that speak no TLS."""

_ACCEPTED = (
    MANIFEST,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"{OCI_SCHEME}(?P<host>[A-Za-z0-9.-]+(?::[0-9]{{1,5}})?)/(?P<name>{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_TIMEOUT_SECONDS = (10, 120)
_RETRIES = urllib3.Retry(3, backoff_factor=0.3, status_forcelist=(429, 502, 503, 504), allowed_methods=("GET", "HEAD"))


class Registry:
    """A client for the repository that an oci:// reference names."""

    def __init__(self, uri: str) -> None:
        if not (parts := _REFERENCE.fullmatch(uri)):
            raise BadInputError(
                f"{redact(uri)} is not a reference to an image. Give oci://REGISTRY/REPOSITORY in lower case, "
                "with :TAG or @sha256:DIGEST if you like."
            )
        self.host, self.tag, self.digest = parts["host"], parts["tag"], parts["digest"]
        self.repository = f"{OCI_SCHEME}{self.host}/{parts['name']}"
        self._is_plain = _is_loopback(self.host) or self.host in os.environ.get(PLAIN_HTTP, "").split(",")
        self._root = f"{'http' if self._is_plain else 'https'}://{self.host}/v2/{parts['name']}/"
        self._session = requests.Session()
        self._session.mount(self._root, requests.adapters.HTTPAdapter(max_retries=_RETRIES))
        self._authorization: dict[str, str] = {}

    def manifest(self, reference: str | None = None) -> bytes | None:
        """Returns a manifest, by default the URI's. A manifest that is asked for by digest is checked against it."""
        reference = reference or self.digest or self.tag or "latest"
        answer = self._call("GET", f"manifests/{reference}", headers={"Accept": ", ".join(_ACCEPTED)})
        if answer.status_code == HTTPStatus.NOT_FOUND:
            return None
        if reference.startswith("sha256:") and bytes_digest(answer.content) != reference:
            raise InvalidEngineError(f"The manifest {self.repository}@{reference} was changed. Push the engine again.")
        return answer.content

    def put_manifest(self, tag: str, content: bytes) -> None:
        self._found(self._call("PUT", f"manifests/{tag}", data=content, headers={"Content-Type": MANIFEST}))

    @contextmanager
    def blob(self, digest: str) -> Iterator[IO[bytes]]:
        with self._found(self._call("GET", f"blobs/{digest}", stream=True)) as answer, self._errors():
            yield answer.raw

    def has_blob(self, digest: str) -> bool:
        return self._call("HEAD", f"blobs/{digest}").status_code != HTTPStatus.NOT_FOUND

    def put_blob(self, digest: str, content: bytes | IO[bytes]) -> None:
        place = self._found(self._call("POST", "blobs/uploads/")).headers["Location"]
        headers = {"Content-Type": "application/octet-stream"}
        self._found(self._call("PUT", place, data=content, params={"digest": digest}, headers=headers))

    def _call(self, method: str, path: str, headers: dict[str, str] | None = None, **options: Any) -> requests.Response:
        url = urljoin(self._root, path)

        def send() -> requests.Response:
            # An upload may be sent on to a host that is not to see the credentials.
            own = self._authorization if urlsplit(url).hostname == urlsplit(self._root).hostname else {}
            return self._session.request(
                method, url, headers=own | (headers or {}), timeout=_TIMEOUT_SECONDS, **options
            )

        with self._errors():
            answer = send()
            if answer.status_code == HTTPStatus.UNAUTHORIZED and self._log_in(answer):
                if hasattr(options.get("data"), "seek"):
                    options["data"].seek(0)
                answer = send()
        if answer.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise RegistryError(
                f"{self.host} refuses access to {self.repository}. Log in with `docker login {self.host}`, "
                "or set DOCKER_CONFIG to the folder of a config.json with its credentials."
            )
        return answer if answer.status_code == HTTPStatus.NOT_FOUND else self._found(answer)

    def _log_in(self, challenge: requests.Response) -> bool:
        is_basic = challenge.headers.get("Www-Authenticate", "").lower().startswith("basic")
        auth = get_auth_backend("basic" if is_basic else "token", self._session, self._is_plain)
        file = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
        try:
            # Given here, since oras would mix the home folder's file into that of DOCKER_CONFIG.
            config = json.loads(file.read_bytes()) if file.is_file() else {}
            auth._auth_config = config | {"auths": _by_host(config.get("auths", {}))}
            auth.load_configs(Container(f"{self.host}/any", self.host))
        except (ValueError, TypeError, AttributeError, KeyError, OSError):
            raise BadInputError(f"Cannot read {file}. Log in again, or correct DOCKER_CONFIG.") from None
        if is_basic and not hasattr(auth, "_basic_auth"):
            return False
        self._authorization, changed = auth.authenticate_request(challenge, {})
        return bool(changed)

    def _found(self, answer: requests.Response) -> requests.Response:
        if not answer.ok:
            cause = " ".join(answer.text.split())[:300]
            raise RegistryError(f"{self.host} answered {answer.status_code} for {self.repository}: {cause}")
        return answer

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except requests.exceptions.SSLError:
            raise RegistryError(
                f"There is no trusted TLS connection to {self.host}. Name its authority in REQUESTS_CA_BUNDLE, "
                f"or set {PLAIN_HTTP}={self.host} if it speaks plain HTTP."
            ) from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise RegistryError(
                f"Cannot reach the registry {self.host}: {redact(str(error))[-200:]}. Check that it is running."
            ) from None


def _by_host(logins: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    """Returns logins as oras takes them. Docker also takes a URL as the key, and a user name with a password."""
    return {
        key.rpartition("://")[2].partition("/")[0]: {"auth": get_basic_auth(login["username"], login["password"])}
        if "password" in login
        else login
        for key, login in logins.items()
    }


def _is_loopback(host: str) -> bool:
    name = host.partition(":")[0]
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"
