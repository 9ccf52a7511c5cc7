"""Plain JSON calls to an API server, from a pod or with a kubeconfig."""

import json
import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from enginetune.api.errors import BadInputError, ClusterError, installed
from enginetune.api.messages import argument

Document = dict[str, Any]
# From a method, a path, headers and a body to a status and an answer.
_Send = Callable[[str, str, dict[str, str], Document | None], tuple[int, bytes]]

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_SECONDS = 30


class RefusedError(ClusterError):
    """The API server answered with an error status."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


@contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    """Leaves the block if the API server answers with one of these statuses."""
    try:
        yield
    except RefusedError as error:
        if error.code not in codes:
            raise


@dataclass(frozen=True)
class Login:
    """The choice of a cluster, made as kubectl makes it."""

    kubeconfig: str | None = None
    context: str | None = None

    @property
    def file(self) -> str | None:
        usual = Path.home() / ".kube" / "config"
        return self.kubeconfig or os.environ.get("KUBECONFIG") or (str(usual) if usual.is_file() else None)

    @property
    def in_pod(self) -> bool:
        return not self.file and "KUBERNETES_SERVICE_HOST" in os.environ and (_ACCOUNT / "token").is_file()


class Api:
    """A client for a cluster's API server."""

    def __init__(self, login: Login) -> None:
        self.login = login
        self.server, self._send = _from_pod() if login.in_pod else _from_kubeconfig(login)

    def call(self, method: str, path: str, body: Document | None = None, **query: str) -> Document:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json", "Content-Type": kind}
        code, content = self._send(method, f"{path}?{urlencode(query)}" if query else path, headers, body)
        try:
            answer: Document = json.loads(content)
        except ValueError:
            answer = {"message": content[:200].decode(errors="replace").strip()}
        if code >= HTTPStatus.MULTIPLE_CHOICES:
            raise RefusedError(code, f"The cluster at {self.server} answered {code}: {answer.get('message')}.")
        return answer

    def find(self, path: str, selector: str = "", *, cached: bool = False) -> list[Document]:
        """Lists objects. A `cached` list comes from the server's memory: a moment behind, but without reading etcd."""
        query = {"labelSelector": selector} | ({"resourceVersion": "0"} if cached else {})
        items: list[Document] = self.call("GET", path, None, **query).get("items") or []
        return items


def _from_pod() -> tuple[str, _Send]:
    """Connects without the kubernetes package, so that a tuner's image can be an init container."""
    import httpx

    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
    server = str(httpx.URL(scheme="https", host=host, port=port))
    trust = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")

    def send(method: str, path: str, headers: dict[str, str], body: Document | None) -> tuple[int, bytes]:
        headers = headers | {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text().strip()}"}
        try:
            with httpx.Client(verify=trust, trust_env=False, timeout=_TIMEOUT_SECONDS) as client:
                answer = client.request(method, server + path, headers=headers, json=body)
        except httpx.HTTPError as error:
            raise _unreachable(server, error) from None
        return answer.status_code, answer.content

    return server, send


def _from_kubeconfig(login: Login) -> tuple[str, _Send]:
    if not login.file:
        raise BadInputError(
            "There is no kubeconfig. Set KUBECONFIG or "
            + argument("kubeconfig")
            + ", or use "
            + argument("store")
            + "."
        )
    with installed("The catalog of a cluster", "enginetune[operator]"):
        import urllib3
        from kubernetes import client, config
    settings = client.Configuration()
    try:
        config.load_kube_config(login.file, login.context, settings)  # type: ignore[no-untyped-call]
    except Exception as error:
        # A YAML error would quote the file, which holds keys.
        cause = str(error) if isinstance(error, config.ConfigException) else "it is not a valid kubeconfig"
        raise BadInputError(f"Cannot use the kubeconfig {login.file}: {cause}") from None
    settings.retries = 0
    api = client.ApiClient(settings)

    def send(method: str, path: str, headers: dict[str, str], body: Document | None) -> tuple[int, bytes]:
        request = api.param_serialize(method, path, header_params=headers, body=body, auth_settings=["BearerToken"])
        try:
            answer = api.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
            return answer.status, answer.read()  # type: ignore[no-untyped-call]
        except (urllib3.exceptions.HTTPError, client.ApiException) as error:
            raise _unreachable(settings.host, getattr(error, "reason", error)) from None

    return settings.host, send


def _unreachable(server: str, cause: object) -> ClusterError:
    return ClusterError(f"Cannot reach the cluster at {server}: {cause}. Check that `kubectl get engines` works.")
