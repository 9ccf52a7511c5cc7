"""Asks the operator's own pods how they are doing."""

from typing import TypeVar

import aiohttp
from yarl import URL

from enginetune.api.base import Record

R = TypeVar("R", bound=Record)
_MAX_BYTES = 2**18


class PodReader:
    """It has a session of its own, since no pod may see the token of the API server's client."""

    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=2))

    async def read(self, address: str, port: int, path: str, kind: type[R]) -> R | None:
        """Returns None if the pod is starting, or a network policy hides it."""
        url = URL.build(scheme="http", host=address, port=port, path=path)
        try:
            async with self._session.get(url, allow_redirects=False, auto_decompress=False) as response:
                if (response.content_length or _MAX_BYTES) >= _MAX_BYTES:
                    return None
                return kind.model_validate_json(await response.read(), extra="ignore")
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None

    async def close(self) -> None:
        await self._session.close()
