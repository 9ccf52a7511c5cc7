"""Whose data is where in a cluster's store. A tenant is one life of a namespace, from its creation to its deletion.

Each tenant has a folder of its own, named after the namespace's uid, which is laid out like a whole store. So a
namespace that takes an old name starts empty. The namespaces that are older than the installation keep their data at
the top of the store, where 0.2.0 put it.
"""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from enginetune.api import labels
from enginetune.api.base import GROUP
from enginetune.store import layout

TABLE = "enginetune-tenants"
"""The ConfigMap that names a tenant for the uid of each namespace that does not have the tenant of its own uid."""
KEY_ID, SECRET_KEY = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
EARLIER_SECRET_KEYS = "EARLIER_SECRET_KEYS"
"""In the installation's Secret: the secret keys from before a rotation that is not finished, with spaces between."""
ACCESS_LABEL = f"{GROUP}/store-access"
"""Marks the pods that the store's NetworkPolicy admits."""
READER_LABEL = f"{GROUP}/store-keys"
"""Marks the Secret with which a namespace reads its own data. Its annotations are the next three."""
READER_STORE, READER_IMAGE, READER_PULL_SECRETS = (f"{GROUP}/{name}" for name in ("store", "image", "pull-secrets"))

_ID_DIGITS = 12
_NAME = re.compile(rf"([a-z0-9](?:[-a-z0-9]*[a-z0-9])?)(?:\.([0-9a-f]{{{_ID_DIGITS}}}))?")


def new_keys() -> dict[str, str]:
    """Returns keys for an installation. Those of all its tenants are derived from them."""
    return {KEY_ID: secrets.token_hex(10).upper(), SECRET_KEY: secrets.token_hex(20)}


@dataclass(frozen=True, order=True)
class Tenant:
    """The owner of a part of the store and of the catalog."""

    namespace: str
    id: str = ""
    """The start of the uid of its first namespace. It is empty if the tenant's data is at the top of the store."""

    def __str__(self) -> str:
        return f"{self.namespace}.{self.id}" if self.id else self.namespace

    @classmethod
    def named(cls, name: str) -> Self | None:
        found = _NAME.fullmatch(name)
        return cls(found[1], found[2] or "") if found else None

    @classmethod
    def of_namespace(cls, metadata: Mapping[str, Any], table: Mapping[str, str]) -> Self:
        listed = cls.named(table.get(metadata["uid"], ""))
        if listed and listed.namespace == metadata["name"]:
            return listed
        return cls(metadata["name"], metadata["uid"].replace("-", "")[:_ID_DIGITS])

    @classmethod
    def of_engine(cls, marks: Mapping[str, str]) -> Self:
        """Returns the tenant of an Engine with these labels."""
        return cls(marks.get(labels.NAMESPACE) or marks.get(labels.FORMER_NAMESPACE, ""), marks.get(labels.TENANT, ""))

    @classmethod
    def of_key(cls, key: str) -> Self | None:
        """Returns the tenant in whose folders a key of the whole store lies, if there is one."""
        _, name, *_ = [*key.split("/"), ""]
        tenant = cls.named(name)
        return tenant if tenant and key.startswith(tuple(f"{folder}/" for folder in tenant.folders)) else None

    @property
    def home(self) -> str:
        return layout.TENANT(tenant=str(self))

    @property
    def folders(self) -> list[str]:
        """The folders of the whole store that hold its data, and nobody else's."""
        return [self.home, *(() if self.id else (form.listing(namespace=self.namespace) for form in layout.OWNED))]

    def root(self, store_uri: str) -> str:
        """Returns the URI that its jobs are given as their store."""
        return f"{store_uri.rstrip('/')}/{self.home}" if self.id else store_uri

    @property
    def labels(self) -> dict[str, str]:
        """The labels that its Engines have besides that of the namespace."""
        return {labels.TENANT: self.id} if self.id else {}

    @property
    def selector(self) -> str:
        """Selects its Engines among those of its namespace's name."""
        return f"{labels.TENANT}={self.id}" if self.id else f"!{labels.TENANT}"
