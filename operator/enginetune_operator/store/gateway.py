"""The tenants' only way into the default store. It keeps each of them to its own data.

A request with a tenant's key is checked, built anew and signed with the store's own key. Before the bundled store, any
other request passes as it is, for SeaweedFS to judge.
"""

import hmac
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from xml.sax.saxutils import escape

import aiohttp
from aiohttp import web
from yarl import URL

from enginetune_operator.store.bucket import Bucket
from enginetune_operator.store.keys import Account
from enginetune_operator.store.quotas import Budget, FullError, Quotas
from enginetune_operator.store.scope import DeniedError, Forwarded, TenantScope
from enginetune_operator.store.signing import AUTHORIZATION, DATE, PAYLOAD, Signable

_PASSED_ON = ("if-match", "if-none-match", "range")
_OF_ONE_HOP = ("connection", "expect", "keep-alive", "transfer-encoding")
_CLOCK_SKEW = timedelta(minutes=15)


@dataclass(frozen=True)
class Gateway:
    """Stands before one bucket."""

    bucket: Bucket
    base: str
    """What all keys of the store start with in the bucket."""
    key_id: str
    secrets: Sequence[str]
    """The installation's secret key, and the earlier ones from which tenants' keys may still be derived."""
    bundled: str | None = None
    """The URL of the bundled SeaweedFS, if the bucket is there."""
    quotas: Quotas | None = None

    async def handle(self, request: web.Request) -> web.StreamResponse:
        signed = AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))
        account = Account.of_key_id(signed["key_id"]) if signed and signed["key_id"] != self.key_id else None
        try:
            if signed and account:
                self._verify(request, signed, account)
                scope = TenantScope(account, self.base, has_opaque_tokens=not self.bundled)
                response = await self._for_tenant(request, scope)
            else:
                response = await self._pass_on(request)
        except DeniedError as error:
            return _error(HTTPStatus.FORBIDDEN, "AccessDenied", str(error))
        except FullError as error:
            return _error(HTTPStatus.FORBIDDEN, "QuotaExceeded", str(error))
        except (aiohttp.ClientError, ConnectionError, TimeoutError):
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, "ServiceUnavailable", "The store does not answer.")
        is_deletion = request.method == "DELETE" or "delete" in request.query
        if self.quotas and is_deletion and response.status < HTTPStatus.MULTIPLE_CHOICES:
            self.quotas.note_deletion()
        return response

    def _verify(self, request: web.Request, signed: re.Match[str], account: Account) -> None:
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
        signatures = (claimed.signature(account.secret_key(secret)) for secret in self.secrets)
        if not any(hmac.compare_digest(signature, signed["signature"]) for signature in signatures):
            raise DeniedError("The signature does not match. The store's keys may have been rotated.")

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        if not self.bundled:
            raise DeniedError("This gateway takes only the keys of a namespace.")
        url = URL(f"{self.bundled}/{request.rel_url.raw_path_qs.removeprefix('/')}", encoded=True)
        body, headers = request.content if request.body_exists else None, _end_to_end(request.headers)
        # A stranger must not hold room for a body that it never sends.
        is_ours = f"Credential={self.key_id}/" in request.headers.get("Authorization", "")
        async with self._room_for(request, Budget(None)) if is_ours else nullcontext():
            sending = self.bucket.session.request(
                request.method, url, headers=headers, data=body, allow_redirects=False
            )
            return await _relay(request, sending)

    async def _for_tenant(self, request: web.Request, scope: TenantScope) -> web.StreamResponse:
        bucket, _, key = request.path.removeprefix("/").partition("/")
        if bucket != self.bucket.name or "x-amz-copy-source" in request.headers:
            raise DeniedError(f"This key can only get, put, delete and list objects in {self.bucket.name}.")
        if key:
            call = scope.of_object(request.method, key, dict(request.query), has_body=request.body_exists)
            return await self._for_object(request, call)
        call = scope.of_bucket(request.method, dict(request.query), await request.read())
        async with self.bucket.request(request.method, "", call.query, call.body) as answer:
            content = await answer.read()
        body = scope.answer(call, content) if content and answer.status == HTTPStatus.OK else content
        return web.Response(status=answer.status, body=body, content_type="application/xml")

    async def _for_object(self, request: web.Request, call: Forwarded) -> web.StreamResponse:
        headers, body = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}, None
        if request.body_exists and request.method in ("PUT", "POST"):
            if request.content_length is None:
                raise DeniedError("A write has to give its Content-Length.")
            headers |= {"content-length": str(request.content_length), PAYLOAD: request.headers[PAYLOAD]}
            body = request.content
        async with self._room_for(request, Budget.of_key(call.key)):
            return await _relay(request, self.bucket.request(request.method, call.key, call.query, body, headers))

    def _room_for(self, request: web.Request, budget: Budget) -> AbstractAsyncContextManager[None]:
        """Holds room for a request that adds to the store. One that reads or deletes always passes."""
        adds = request.method == "PUT" or (request.method == "POST" and "uploads" in request.query)
        return self.quotas.room_for(budget, request.content_length or 0) if self.quotas and adds else nullcontext()


async def _relay(
    request: web.Request, sending: AbstractAsyncContextManager[aiohttp.ClientResponse]
) -> web.StreamResponse:
    async with sending as answer:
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


def _end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _OF_ONE_HOP}


def _error(status: int, code: str, message: str) -> web.Response:
    text = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    return web.Response(status=status, text=text, content_type="application/xml")
