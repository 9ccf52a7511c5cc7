"""Plain JSON calls to the API server, and times as it writes them."""

from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import aiohttp
import kopf

from enginetune.api.base import API_VERSION

Manifest = dict[str, Any]

_ROOTS = {"jobs": "/apis/batch/v1", "deployments": "/apis/apps/v1", "poddisruptionbudgets": "/apis/policy/v1"}
_ROOTS |= dict.fromkeys(("tuningjobs", "tunedmodels", "engines"), f"/apis/{API_VERSION}")


class ApiError(Exception):
    """An error status from the API server."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"{code} {message}")
        self.code = code
        self.message = message

    @property
    def is_overtaken(self) -> bool:
        """True if somebody else changed or removed the object since it was read."""
        return self.code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)


def path_of(plural: str, namespace: str | None = None, name: str | None = None) -> str:
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{_ROOTS.get(plural, '/api/v1')}{scope}/{plural}{f'/{name}' if name else ''}"


def open_session(*traces: aiohttp.TraceConfig) -> kopf.AiohttpSession:
    """Opens a session with the pod's current token."""
    login = kopf.login_with_service_account(settings=kopf.OperatorSettings())
    if not login:
        raise kopf.LoginError("The operator runs only in a pod with a service account. Install it with the chart.")
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=login.as_ssl_context()),
        headers={**login.as_http_headers(), "User-Agent": "enginetune-operator"},
        timeout=aiohttp.ClientTimeout(total=30),
        trace_configs=list(traces),
    )
    return kopf.AiohttpSession(server=login.server, aiohttp_session=session)


class Client:
    """A client for the API server. It does not retry: a reconciliation that fails starts again from a fresh look."""

    def __init__(self) -> None:
        self._login = open_session()
        self._newest: dict[str, int] = {}

    def note_version(self, plural: str, version: str) -> None:
        """Lets `find` take this kind from the API server's cache, in no older a state than this version."""
        self._newest[plural] = max(self._newest.get(plural, 0), int(version))

    async def call(self, method: str, path: str, body: Manifest | None = None, **query: str) -> Manifest:
        login = self._login
        patch = "apply-patch+yaml" if "fieldManager" in query else "merge-patch+json"
        headers = {"Content-Type": f"application/{patch}"} if method == "PATCH" else None
        request = login.aiohttp_session.request(method, login.server + path, json=body, params=query, headers=headers)
        async with request as response:
            answer: Manifest = await response.json()
        if response.status == HTTPStatus.UNAUTHORIZED and login is self._login:
            # The token has expired, and the kubelet has put a new one in its place.
            self._login = open_session()
            await login.aiohttp_session.close()
        if not response.ok:
            raise ApiError(response.status, answer.get("message", ""))
        return answer

    async def apply(self, path: str, manifest: Manifest) -> None:
        """Creates or updates an object, and leaves the fields that others have set."""
        await self.call("PATCH", path, manifest, fieldManager="enginetune", force="true", fieldValidation="Strict")

    async def find(
        self, plural: str, namespace: str | None, selector: str, fields: str = "", *, fresh: bool = False
    ) -> list[Manifest]:
        """Lists objects. With `fresh`, they may be some that no watch follows."""
        query = {"labelSelector": selector, "fieldSelector": fields}
        if plural in self._newest and not fresh:
            # Without a version, some servers decode every object of the namespace from etcd to answer.
            query |= {"resourceVersion": str(self._newest[plural]), "resourceVersionMatch": "NotOlderThan"}
        items: list[Manifest] = (await self.call("GET", path_of(plural, namespace), None, **query))["items"]
        return items

    async def close(self) -> None:
        await self._login.aiohttp_session.close()


def to_text(moment: int) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def to_moment(text: str | None) -> int:
    """Returns a time as whole seconds since the epoch, or 0 if it is absent."""
    return int(datetime.fromisoformat(text).timestamp()) if text else 0


async def get(client: Client, plural: str, namespace: str | None, name: str) -> Manifest | None:
    """Returns an object, or None if it is gone."""
    try:
        return await client.call("GET", path_of(plural, namespace, name))
    except ApiError as error:
        if error.code != HTTPStatus.NOT_FOUND:
            raise
        return None
