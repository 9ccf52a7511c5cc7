"""The only way into the bundled store's pod. It keeps each namespace to its own data.

A request with a namespace's key is checked, built anew and signed with the store's own key. Any other passes as it is,
for SeaweedFS to judge.
"""

import argparse
import hashlib
import hmac
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from urllib.parse import quote
from xml.sax.saxutils import escape

import aiohttp
from aiohttp import web
from yarl import URL

from enginetune import logs
from enginetune_operator.store.keys import KEY_ID, SECRET_KEY, Tenant
from enginetune_operator.store.scope import BUCKET, DeniedError, Forwarded, TenantScope

_PASSED_ON = ("content-length", "if-match", "if-none-match", "range")
_OF_ONE_HOP = ("connection", "expect", "keep-alive", "transfer-encoding")
_CLOCK_SKEW = timedelta(minutes=15)
DATE, PAYLOAD = "x-amz-date", "x-amz-content-sha256"
AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<key_id>[^/]+)/\d{8}/(?P<region>[\w-]+)/s3/aws4_request, ?"
    r"SignedHeaders=(?P<headers>[\w;-]+), ?Signature=(?P<signature>[0-9a-f]{64})",
    re.ASCII,
)


@dataclass(frozen=True)
class Gateway:
    """Stands before one SeaweedFS server, whose keys it has."""

    upstream: str
    """HOST:PORT"""
    key_id: str
    secret: str
    session: aiohttp.ClientSession

    async def handle(self, request: web.Request) -> web.StreamResponse:
        signed = AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))
        tenant = Tenant.of_key_id(signed["key_id"]) if signed and signed["key_id"] != self.key_id else None
        try:
            if not (signed and tenant):
                return await self._relay(request, request.rel_url.raw_path_qs, _end_to_end(request.headers))
            self._verify(request, signed, tenant)
            return await self._for_tenant(request, TenantScope(tenant), signed["region"])
        except DeniedError as error:
            return _error(HTTPStatus.FORBIDDEN, "AccessDenied", str(error))
        except (aiohttp.ClientError, ConnectionError):
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, "ServiceUnavailable", "The store does not answer.")

    def _verify(self, request: web.Request, signed: re.Match[str], tenant: Tenant) -> None:
        headers = {name: request.headers.get(name, "") for name in signed["headers"].split(";")}
        try:
            is_recent = abs(datetime.now(UTC) - datetime.fromisoformat(headers[DATE])) < _CLOCK_SKEW
        except (KeyError, TypeError, ValueError):
            is_recent = False
        if not is_recent:
            raise DeniedError("The request's time is not that of the store. Check the node's clock.")
        if not re.fullmatch("[0-9a-f]{64}|UNSIGNED-PAYLOAD", headers.get(PAYLOAD, "")):
            raise DeniedError("This key cannot send a body in signed chunks.")
        claimed = Signable(request.method, request.rel_url.raw_path, dict(request.query), headers, signed["region"])
        if not hmac.compare_digest(claimed.signature(tenant.secret_key(self.secret)), signed["signature"]):
            raise DeniedError("The signature does not match. The store's keys may have been rotated.")

    async def _for_tenant(self, request: web.Request, scope: TenantScope, region: str) -> web.StreamResponse:
        bucket, _, key = request.path.removeprefix("/").partition("/")
        if bucket != BUCKET or "x-amz-copy-source" in request.headers:
            raise DeniedError(f"This key can only get, put, delete and list objects in {BUCKET}.")
        if key:
            call = scope.of_object(request.method, key, dict(request.query), has_body=request.body_exists)
            return await self._relay(request, *self._signed(request, call, region))
        call = scope.of_bucket(request.method, dict(request.query), await request.read())
        target, headers = self._signed(request, call, region)
        async with self.session.request(request.method, self._url(target), headers=headers, data=call.body) as answer:
            content = await answer.read()
        body = scope.answer(call, content) if answer.ok else content
        return web.Response(status=answer.status, body=body, content_type="application/xml")

    def _signed(self, request: web.Request, call: Forwarded, region: str) -> tuple[str, dict[str, str]]:
        payload = request.headers[PAYLOAD] if call.body is None else hashlib.sha256(call.body).hexdigest()
        headers = {"host": self.upstream, DATE: request.headers[DATE], PAYLOAD: payload}
        ours = Signable(request.method, quote(f"/{BUCKET}/{call.key}".removesuffix("/")), call.query, headers, region)
        passed = {name: request.headers[name] for name in _PASSED_ON if name in request.headers and call.body is None}
        target = f"{ours.path}?{ours.query_string}".removesuffix("?")
        return target, headers | passed | {"authorization": ours.authorization(self.key_id, self.secret)}

    async def _relay(self, request: web.Request, target: str, headers: Mapping[str, str]) -> web.StreamResponse:
        body = request.content if request.body_exists else None
        async with self.session.request(
            request.method, self._url(target), headers=headers, data=body, allow_redirects=False
        ) as answer:
            response = web.StreamResponse(status=answer.status, headers=_end_to_end(answer.headers))
            await response.prepare(request)
            with suppress(aiohttp.ClientError, ConnectionError):
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
                return response
        # Only a broken connection tells the client that it has not got all of the answer.
        if request.transport:
            request.transport.abort()
        return response

    def _url(self, target: str) -> URL:
        return URL(f"http://{self.upstream}/{target.removeprefix('/')}", encoded=True)


def _end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _OF_ONE_HOP}


def _error(status: int, code: str, message: str) -> web.Response:
    text = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    return web.Response(status=status, text=text, content_type="application/xml")


async def _application(upstream: str) -> web.Application:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )

    async def closing(_: web.Application) -> AsyncIterator[None]:
        async with session:
            yield

    app = web.Application(handler_args={"auto_decompress": False})
    app.cleanup_ctx.append(closing)
    gateway = Gateway(upstream, os.environ[KEY_ID], os.environ[SECRET_KEY], session)
    app.router.add_route("*", "/{path:.*}", gateway.handle)
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", help="HOST:PORT of SeaweedFS's S3 server")
    parser.add_argument("--host", help="by default every address")
    parser.add_argument("--port", type=int, required=True)
    options = parser.parse_args()
    logs.for_pod()
    app = _application(options.upstream)
    web.run_app(app, host=options.host, port=options.port, access_log=None, print=None, shutdown_timeout=5)


@dataclass(frozen=True)
class Signable:
    """The parts of a request that a signature covers."""

    method: str
    path: str
    """The path as it is sent, with its escapes."""
    query: Mapping[str, str]
    headers: Mapping[str, str]
    """The headers by their names in lower case, DATE and PAYLOAD among them."""
    region: str

    @property
    def query_string(self) -> str:
        return "&".join(f"{quote(name, '')}={quote(value, '')}" for name, value in sorted(self.query.items()))

    def signature(self, secret: str) -> str:
        lines = "".join(f"{name}:{' '.join(value.split())}\n" for name, value in sorted(self.headers.items()))
        parts = (self.method, self.path, self.query_string, lines, self._names, self.headers[PAYLOAD])
        digest = hashlib.sha256("\n".join(parts).encode(errors="surrogateescape")).hexdigest()
        key = f"AWS4{secret}".encode()
        for text in (*self._scope.split("/"), f"AWS4-HMAC-SHA256\n{self.headers[DATE]}\n{self._scope}\n{digest}"):
            key = hmac.digest(key, text.encode(), "sha256")
        return key.hex()

    def authorization(self, key_id: str, secret: str) -> str:
        signed = f"SignedHeaders={self._names}, Signature={self.signature(secret)}"
        return f"AWS4-HMAC-SHA256 Credential={key_id}/{self._scope}, {signed}"

    @property
    def _names(self) -> str:
        return ";".join(sorted(self.headers))

    @property
    def _scope(self) -> str:
        return f"{self.headers[DATE][:8]}/{self.region}/s3/aws4_request"


if __name__ == "__main__":
    main()
