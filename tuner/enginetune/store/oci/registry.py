"""Reads and writes the manifests and blobs of one repository in an OCI registry, with Docker's credentials."""

import ipaddress
import json
import os
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import IO, Any
from urllib.parse import urljoin, urlsplit

import requests
import urllib3

from enginetune.api.errors import BadInputError, InvalidEngineError, RegistryError
from enginetune.api.messages import redact
from enginetune.store.objects import bytes_digest
from enginetune.store.oci import OCI_SCHEME
from enginetune.store.oci.login import DOCKER_HUB, TIMEOUT_SECONDS, Login, registry_named

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
PLAIN_HTTP = "ENGINETUNE_PLAIN_HTTP"
"""Lists the registries, beside those on loopback, that speak no TLS."""

_ACCEPTED = (
    MANIFEST,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_ACCEPT = {"Accept": ", ".join(_ACCEPTED)}
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"{OCI_SCHEME}(?P<host>[A-Za-z0-9.-]+(?::[0-9]{{1,5}})?)/(?P<name>{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_DOCKER_HUB_API = "registry-1.docker.io"
_RETRIES = urllib3.Retry(3, backoff_factor=0.3, status_forcelist=(429, 502, 503, 504), allowed_methods=("GET", "HEAD"))


class Registry:
    """A client for the repository that an oci:// reference names."""

    def __init__(self, uri: str, *, pushes: bool = False) -> None:
        """A client that `pushes` asks for that right from the start. Only then does Quay make a new repository."""
        if not (parts := _REFERENCE.fullmatch(uri)):
            raise BadInputError(
                f"{redact(uri)} is not a reference to an image. Give oci://REGISTRY/REPOSITORY in lower case, "
                "with :TAG or @sha256:DIGEST if you like."
            )
        self.host, self.tag, self.digest = registry_named(parts["host"]), parts["tag"], parts["digest"]
        self.repository = f"{OCI_SCHEME}{parts['host']}/{parts['name']}"
        server, name = self.host, parts["name"]
        if self.host == DOCKER_HUB:
            server, name = _DOCKER_HUB_API, name if "/" in name else f"library/{name}"
        is_plain = _is_loopback(server) or server in os.environ.get(PLAIN_HTTP, "").split(",")
        self._root = f"{'http' if is_plain else 'https'}://{server}/v2/{name}/"
        self._scope = f"repository:{name}:{'pull,push' if pushes else 'pull'}"
        self._session = requests.Session()
        self._session.mount(self._root, requests.adapters.HTTPAdapter(max_retries=_RETRIES))
        self._authorization: str | None = None

    def current_digest(self) -> str | None:
        """Returns the digest of the URI's manifest, if the registry tells it. Unlike a GET, this counts as no pull."""
        answer = self._call("HEAD", f"manifests/{self.digest or self.tag or 'latest'}", headers=_ACCEPT)
        return answer.headers.get("Docker-Content-Digest") if answer.ok else None

    def manifest(self, reference: str | None = None) -> bytes | None:
        """Returns a manifest, by default the URI's. A manifest that is asked for by digest is checked against it."""
        reference = reference or self.digest or self.tag or "latest"
        answer = self._call("GET", f"manifests/{reference}", headers=_ACCEPT)
        if answer.status_code == HTTPStatus.NOT_FOUND:
            return None
        if reference.startswith("sha256:") and bytes_digest(answer.content) != reference:
            raise InvalidEngineError(f"The manifest {self.repository}@{reference} was changed. Push the engine again.")
        try:
            if isinstance(json.loads(answer.content), dict):
                return answer.content
        except ValueError:
            pass
        raise RegistryError(
            f"{self.host} answers with {answer.headers.get('Content-Type', 'something else')} for a manifest of "
            f"{self.repository}. Check that this is the registry's address, and not that of its web pages or a proxy."
        )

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

        def is_own(url: str) -> bool:
            """A download or an upload may be sent on to a host that is not to see the credentials."""
            return urlsplit(url).hostname == urlsplit(self._root).hostname

        def send() -> requests.Response:
            login = {"Authorization": self._authorization} if self._authorization and is_own(url) else {}
            return self._session.request(
                method, url, headers=login | (headers or {}), timeout=TIMEOUT_SECONDS, **options
            )

        with self._errors():
            answer = send()
            if answer.status_code == HTTPStatus.UNAUTHORIZED and is_own(answer.url):
                self._authorization = Login.stored_for(self.host).answer(answer, self._scope, self._session)
                if hasattr(options.get("data"), "seek"):
                    options["data"].seek(0)
                answer = send() if self._authorization else answer
        if answer.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise RegistryError(
                f"{self.host} refuses access to {self.repository}. Log in with `docker login {self.host}`, "
                "or set DOCKER_CONFIG to the folder of a config.json with its credentials."
            )
        return answer if answer.status_code == HTTPStatus.NOT_FOUND else self._found(answer)

    def _found(self, answer: requests.Response) -> requests.Response:
        if not answer.ok:
            cause = textwrap.shorten(answer.text, 300, placeholder=" ...")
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


def _is_loopback(host: str) -> bool:
    name = host.partition(":")[0]
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"
