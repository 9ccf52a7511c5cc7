"""The S3 bucket behind the gateway: the bundled SeaweedFS, or one of the user's own."""

import base64
import hashlib
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from urllib.parse import quote
from xml.etree import ElementTree

import aiohttp
from yarl import URL

from enginetune.store.tenant import KEY_ID, SECRET_KEY
from enginetune_operator.store.signing import DATE, PAYLOAD, Signable

_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AWS_ENDPOINT_URL")


@dataclass(frozen=True)
class Upload:
    """A multipart upload that is not finished."""

    key: str
    id: str
    size: int


@dataclass(frozen=True)
class Bucket:
    """Sends signed requests to one bucket."""

    name: str
    variables: Callable[[], Mapping[str, str]]
    """Gives the keys, the region and the endpoint, by the names of AWS's variables. They may change at any time."""
    session: aiohttp.ClientSession

    def request(
        self,
        method: str,
        key: str,
        query: Mapping[str, str],
        body: bytes | aiohttp.StreamReader | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Sends a request for an object, or without a key for the bucket. A stream needs its PAYLOAD in `headers`."""
        variables = self.variables()
        region = variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION") or "us-east-1"
        endpoint = next((variables[name] for name in _ENDPOINTS if variables.get(name)), None)
        url = URL(endpoint or f"https://s3.{region}.amazonaws.com")
        is_in_host = endpoint and variables.get("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "").lower() == "true"
        path = quote("/" + "/".join(filter(None, (url.path.strip("/"), "" if is_in_host else self.name, key))))

        signed = {"host": url.host_port_subcomponent or "", DATE: datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")}
        unsigned = dict(headers or {})
        if isinstance(body, aiohttp.StreamReader):
            signed[PAYLOAD] = unsigned.pop(PAYLOAD)
        else:
            signed[PAYLOAD] = hashlib.sha256(body or b"").hexdigest()
            if body:  # S3 takes no list of keys to delete without it.
                signed["content-md5"] = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        if token := variables.get("AWS_SESSION_TOKEN"):
            signed["x-amz-security-token"] = token
        call = Signable(method, path, query, signed, region)
        signed = signed | {"authorization": call.authorization(variables[KEY_ID], variables[SECRET_KEY])}
        target = URL(f"{url.origin()}{path}?{call.query_string}".removesuffix("?"), encoded=True)
        return self.session.request(method, target, headers=unsigned | signed, data=body, allow_redirects=False)

    async def sizes(self, prefix: str) -> AsyncIterator[tuple[str, int]]:
        """Yields the key and the size of each object whose key starts with `prefix`."""
        query = {"list-type": "2", "prefix": prefix}
        async for entry in self._listed("", query, "Contents", "NextContinuationToken", "continuation-token"):
            if not (key := entry.findtext("{*}Key", "")).startswith(prefix):
                return  # A later page of SeaweedFS can run on from the folder `a` into `ab`.
            yield key, int(entry.findtext("{*}Size", "0"))

    async def uploads(self, is_wanted: Callable[[str], bool]) -> AsyncIterator[Upload]:
        async for entry in self._listed("", {"uploads": ""}, "Upload", "NextUploadIdMarker", "upload-id-marker"):
            key, upload = entry.findtext("{*}Key", ""), entry.findtext("{*}UploadId", "")
            if is_wanted(key):
                parts = self._listed(key, {"uploadId": upload}, "Part", "NextPartNumberMarker", "part-number-marker")
                yield Upload(key, upload, sum([int(part.findtext("{*}Size", "0")) async for part in parts]))

    async def make(self) -> None:
        """Makes the bucket unless it is there. SeaweedFS does so at the first write, but refuses to list it before."""
        async with self.request("HEAD", "", {}) as answer:
            if answer.status == HTTPStatus.NOT_FOUND:
                async with self.request("PUT", "", {}):
                    pass

    async def abort(self, key: str, upload: str) -> None:
        async with self.request("DELETE", key, {"uploadId": upload}):
            pass

    async def _listed(
        self, key: str, query: Mapping[str, str], item: str, next_page: str, page: str
    ) -> AsyncIterator[ElementTree.Element]:
        while True:
            async with self.request("GET", key, query) as answer:
                if answer.status == HTTPStatus.NOT_FOUND:  # The bucket is not made yet, or the upload has ended.
                    return
                answer.raise_for_status()
                root = ElementTree.fromstring(await answer.read())
            for element in root.iterfind(f"{{*}}{item}"):
                yield element
            if root.findtext("{*}IsTruncated") != "true" or not (marker := root.findtext(f"{{*}}{next_page}")):
                return
            query = {**query, page: marker}
