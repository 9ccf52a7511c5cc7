"""Decides what a tenant's key may do in the store. Only the calls that a tuner, a server or a download makes pass."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from xml.etree import ElementTree

from enginetune.store import layout
from enginetune_operator.store.keys import Account

# A store picks its handler by the method and the names in the query together, so only these exact pairs pass.
_OBJECT_CALLS = {
    (method, frozenset(names.split()))
    for method, names in (
        *(("GET", ""), ("HEAD", ""), ("PUT", ""), ("DELETE", "")),
        *(("POST", "uploads"), ("PUT", "partNumber uploadId"), ("POST", "uploadId"), ("DELETE", "uploadId")),
    )
}
_VALUES = {"uploads": "", "partNumber": "[0-9]{1,5}", "uploadId": r"(?!.*\.\.)[\w.~+=-]+"}
_LIST_V1 = {"delimiter", "marker", "max-keys", "prefix"}
_LIST_V2 = {"continuation-token", "delimiter", "list-type", "max-keys", "prefix"}
# SDKs name the operation in the first. A client decodes keys only if the answer says that they are encoded.
_IGNORED = ("x-id", "encoding-type")
_READ = (layout.ENGINE, layout.LEASE, layout.PREPARE_FAILURE)
_ONLY_PLAIN_CALLS = "This key can only get, put, delete and list objects."
ElementTree.register_namespace("", "http://s3.amazonaws.com/doc/2006-03-01/")


class DeniedError(Exception):
    """Says why a request is refused."""


@dataclass(frozen=True)
class Forwarded:
    """A request as the store is to get it."""

    key: str
    """The key of the object, or an empty text for the bucket."""
    query: Mapping[str, str]
    body: bytes | None = None
    """The body for the bucket. An object's body passes on as it is."""


@dataclass(frozen=True)
class TenantScope:
    """The part of a bucket that one key reaches."""

    account: Account
    base: str = ""
    """What all keys of the store start with in its bucket."""
    has_opaque_tokens: bool = False
    """False for the bundled SeaweedFS, whose token for the next page of a listing is a key."""

    def of_object(self, method: str, key: str, query: Mapping[str, str], *, has_body: bool = False) -> Forwarded:
        query = {name: value for name, value in query.items() if name not in _IGNORED}
        is_known = (method, frozenset(query)) in _OBJECT_CALLS
        if not (is_known and all(re.fullmatch(_VALUES[name], value, re.ASCII) for name, value in query.items())):
            raise DeniedError(_ONLY_PLAIN_CALLS)
        if key.endswith("/"):
            raise DeniedError("The name of an object does not end in a slash.")
        if method not in ("GET", "HEAD"):
            self._must_write(key, is_empty=not (query or has_body))
        return Forwarded(self._stored(key), query)

    def of_bucket(self, method: str, query: Mapping[str, str], body: bytes) -> Forwarded:
        query = {name: value for name, value in query.items() if name not in _IGNORED}
        if method == "POST" and query == {"delete": ""}:
            return Forwarded("", query, self._deletion(body))
        if method == "HEAD" and not query:  # KServe asks whether the bucket is there.
            return Forwarded("", query)
        if method != "GET" or not query.keys() <= (_LIST_V2 if query.get("list-type") == "2" else _LIST_V1):
            raise DeniedError(_ONLY_PLAIN_CALLS)
        query["prefix"] = prefix = self._stored(query.get("prefix", ""), is_listed=True)
        if query.get("marker"):
            query["marker"] = self._stored(query["marker"], is_listed=True)
        # SeaweedFS goes on from the key in a marker or a token, wherever that lies.
        token = query.get("continuation-token", "")
        starts = [query.get("marker"), "" if self.has_opaque_tokens else token]
        if _has_detour(token) or not all(start.startswith(prefix) and _is_plain(start) for start in starts if start):
            raise DeniedError("The continuation token is not from this listing.")
        return Forwarded("", query)

    def answer(self, call: Forwarded, content: bytes) -> bytes:
        """Returns the answer to a call on the bucket, with the keys as the tenant knows them."""
        root = ElementTree.fromstring(content)
        if prefix := call.query.get("prefix"):
            self._cut_off(root, prefix)
        moved = f"{self.base}{self.account.tenant.home}/"
        for name in () if self.account.tenant.id else ("Key", "Prefix", "Marker", "NextMarker"):
            for element in root.iterfind(f".//{{*}}{name}"):
                if (element.text or "").startswith(moved):
                    element.text = self.base + (element.text or "").removeprefix(moved)
        answer: bytes = ElementTree.tostring(root)
        return answer

    def _cut_off(self, page: ElementTree.Element, prefix: str) -> None:
        """Ends a listing with its prefix. A later page of SeaweedFS can run on from the folder `a` into `ab`."""
        entries = [*page.findall("{*}Contents"), *page.findall("{*}CommonPrefixes")]
        beyond = [e for e in entries if not e.findtext("{*}Key", e.findtext("{*}Prefix", "")).startswith(prefix)]
        markers, tokens = page.findall("{*}NextMarker"), page.findall("{*}NextContinuationToken")
        keys = markers if self.has_opaque_tokens else markers + tokens
        if beyond or any(key.text and not key.text.startswith(prefix) for key in keys):
            for element in (*beyond, *markers, *tokens):
                page.remove(element)
            page.findall("{*}IsTruncated")[0].text = "false"
            for count in page.findall("{*}KeyCount"):
                count.text = str(len(entries) - len(beyond))

    @property
    def _root(self) -> str:
        """What the keys of the tenant's own store start with."""
        tenant = self.account.tenant
        return f"{self.base}{tenant.home}/" if tenant.id else self.base

    def _stored(self, key: str, *, is_listed: bool = False) -> str:
        """Returns the key in the bucket for one that the tenant names, or refuses it."""
        if not _is_plain(key):
            raise DeniedError("A name here holds no dot segment, backslash, escaped slash or unprintable character.")
        tenant, writes = self.account.tenant, self.account.writes
        owned = [self._folder(form) for form in (layout.OWNED if writes else _READ)]
        if key.startswith(tuple(owned)):
            return key
        # A study holds no samples, but the rest of a job's folder does.
        is_study = is_listed or layout.JOURNAL_ENTRY.parse(key.removeprefix(self._root))
        if is_study and key.startswith(self._folder(layout.JOB)):
            return key
        # At the top of a store, all jobs would share these. Each tenant there is given its own in their place.
        if writes and key.startswith(tuple(map(self._folder, layout.SHARED))):
            return key if tenant.id else f"{self.base}{tenant.home}/{key.removeprefix(self.base)}"
        raise DeniedError(f"This key reaches only {', '.join(owned)}.")

    def _folder(self, form: layout.Form) -> str:
        return f"{self._root}{form.listing(namespace=self.account.tenant.namespace)}/"

    def _must_write(self, key: str, *, is_empty: bool = True) -> None:
        """Refuses a write with a server's key, but for the empty objects that are its leases."""
        if not (self.account.writes or (is_empty and layout.LEASE.parse(key.removeprefix(self._root)))):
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
    """True if SeaweedFS keeps the key at the path that it spells, and lists it. Some folders' names are its own."""
    return key.isprintable() and not (_has_detour(key) or re.search(r"//|(/\.uploads|\.versions)(/|$)", key))


def _has_detour(text: str) -> bool:
    return re.search(r"(^|/)\.\.?(/|$)|\\|%(2e|2f|5c|25)", text, re.IGNORECASE) is not None
