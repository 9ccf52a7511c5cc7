"""AWS's Signature Version 4, as S3 uses it."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote

DATE, PAYLOAD = "x-amz-date", "x-amz-content-sha256"
AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<key_id>[^/]+)/\d{8}/(?P<region>[\w-]+)/s3/aws4_request, ?"
    r"SignedHeaders=(?P<headers>[\w;-]+), ?Signature=(?P<signature>[0-9a-f]{64})",
    re.ASCII,
)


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
