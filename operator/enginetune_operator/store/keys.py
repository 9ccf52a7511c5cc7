"""A tenant's keys to the gateway. They follow from the installation's own, so nobody has to keep a list of them."""

import hmac
from dataclasses import dataclass
from typing import Self

from enginetune.store.tenant import Tenant


@dataclass(frozen=True)
class Account:
    """Whom a key is for: a tenant's jobs, which write, or its servers and people, who only read results."""

    tenant: Tenant
    writes: bool

    @classmethod
    def of_key_id(cls, key_id: str) -> Self | None:
        name, _, role = key_id.rpartition(".")
        tenant = Tenant.named(name)
        return cls(tenant, role == "write") if tenant and role in ("read", "write") else None

    @property
    def key_id(self) -> str:
        return f"{self.tenant}.{'write' if self.writes else 'read'}"

    def secret_key(self, root_secret: str) -> str:
        return hmac.new(root_secret.encode(), f"enginetune tenant {self.key_id}".encode(), "sha256").hexdigest()
