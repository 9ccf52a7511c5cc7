"""Decides what a namespace's key may do in the bundled store. Only the calls that a tuner or a server makes pass."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from xml.etree import ElementTree

from enginetune.store import layout
from enginetune_operator.store.keys import Tenant

BUCKET = "enginetune"

# Tuners of every release share these among all jobs, so each namespace is given its own in their place.
_MOVED = tuple(f"{form.listing()}/" for form in layout.SHARED)
_UPLOADS = {"partNumber", "uploadId", "uploads", "x-id"}
_LISTS = {"continuation-token", "delimiter", "list-type", "max-keys", "prefix"}
_XMLNS = "http://s3.amazonaws.com/doc/2006-03-01/"
ElementTree.register_namespace("", _XMLNS)


class DeniedError(Exception):
    """Says why a request is refused."""


@dataclass(frozen=True)
class Forwarded:
    """A request as the store is to get it."""

    key: str
    """The key of the object, or an empty text for the bucket."""
    query: Mapping[str, str]
    body: bytes | None = None
    """The body to send. None passes on the body of the request."""


@dataclass(frozen=True)
class TenantScope:
    """The part of the store that one key reaches."""

    tenant: Tenant

    def of_object(self, method: str, key: str, query: Mapping[str, str], *, has_body: bool = False) -> Forwarded:
        if method not in ("GET", "HEAD"):
            self._must_write(key, is_empty=not (query or has_body))
        if not query.keys() <= _UPLOADS or not all(re.fullmatch(r"[\w-]*", value) for value in query.values()):
            raise DeniedError("This key can only get, put, delete and list objects.")
        return Forwarded(self._stored(key), query)

    def of_bucket(self, method: str, query: Mapping[str, str], body: bytes) -> Forwarded:
        if method == "POST" and query.keys() == {"delete"}:
            return Forwarded("", query, self._deletion(body))
        # A client decodes the keys only if the answer says that they are encoded.
        query = {name: value for name, value in query.items() if name != "encoding-type"}
        if method != "GET" or query.get("list-type") != "2" or not query.keys() <= _LISTS:
            raise DeniedError("This key can only get, put, delete and list objects.")
        prefix = self._stored(query.get("prefix", ""))
        # SeaweedFS goes on from the key in a token, wherever that lies.
        token = query.get("continuation-token", prefix)
        if not (token.startswith(prefix) and _is_plain(token)):
            raise DeniedError("The continuation token is not from this listing.")
        return Forwarded("", {**query, "prefix": prefix}, b"")

    def answer(self, call: Forwarded, content: bytes) -> bytes:
        """Returns the answer to a call on the bucket, with the keys as the tenant knows them."""
        root = ElementTree.fromstring(content)
        if prefix := call.query.get("prefix"):
            # A later page of SeaweedFS can run on from the folder `a` into `ab`.
            for entry in (*root.findall("{*}Contents"), *root.findall("{*}CommonPrefixes")):
                if not entry.findtext("{*}Key", entry.findtext("{*}Prefix", "")).startswith(prefix):
                    root.remove(entry)
            for token in root.findall("{*}NextContinuationToken"):
                if not (token.text or "").startswith(prefix):
                    root.remove(token)
                    root.findall("{*}IsTruncated")[0].text = "false"
        for element in (*root.iterfind(".//{*}Key"), *root.iterfind(".//{*}Prefix")):
            element.text = (element.text or "").removeprefix(self._home)
        answer: bytes = ElementTree.tostring(root)
        return answer

    @property
    def _home(self) -> str:
        return f"{layout.TENANT(namespace=self.tenant.namespace)}/"

    def _stored(self, key: str) -> str:
        forms = layout.OWNED if self.tenant.writes else (layout.ENGINE, layout.LEASE)
        owned = [f"{form.listing(namespace=self.tenant.namespace)}/" for form in forms]
        if not _is_plain(key):
            raise DeniedError("A name here holds no dot segment, backslash, escaped slash or unprintable character.")
        if key.startswith(tuple(owned)):
            return key
        if self.tenant.writes and key.startswith(_MOVED):
            return self._home + key
        raise DeniedError(f"This key reaches only {', '.join(owned)}.")

    def _must_write(self, key: str, *, is_empty: bool = True) -> None:
        """Refuses a write with a server's key, but for the empty objects that are its leases."""
        if not (self.tenant.writes or (is_empty and layout.LEASE.parse(key))):
            raise DeniedError("This key can only read.")

    def _deletion(self, body: bytes) -> bytes:
        """Writes a deletion's list anew, so that the store cannot read a key in it that was not judged here."""
        try:
            keys = [key.text or "" for key in ElementTree.fromstring(body).iterfind("{*}Object/{*}Key")]
        except ElementTree.ParseError:
            raise DeniedError("The list of keys is not XML.") from None
        root = ElementTree.Element("Delete")
        for key in keys:
            self._must_write(key)
            ElementTree.SubElement(ElementTree.SubElement(root, "Object"), "Key").text = self._stored(key)
        deletion: bytes = ElementTree.tostring(root)
        return deletion


def _is_plain(key: str) -> bool:
    """True if the key has nothing that could lead elsewhere in a path, as which SeaweedFS keeps it."""
    has_detour = re.search(r"(^|/)\.\.?(/|$)|//|\\|%(2e|2f|5c|25)", key, re.IGNORECASE)
    return key.isprintable() and not has_detour
