"""The Secrets that give a namespace its keys to the default store."""

import base64

from enginetune.api.base import GROUP, fingerprint
from enginetune_operator.kube.client import Manifest
from enginetune_operator.settings import Settings
from enginetune_operator.store.keys import KEY_ID, SECRET_KEY, Tenant


def secret_data(settings: Settings, tenant: Tenant) -> dict[str, str]:
    """Returns a tenant's keys. Only the bundled store has some for each tenant; any other's pass as they are."""
    assert settings.store_credentials
    data = {path.name: path.read_bytes() for path in settings.store_credentials.iterdir() if path.is_file()}
    if settings.reader_secret:
        data = {name: value for name, value in data.items() if name in ("AWS_ENDPOINT", "AWS_REGION")} | {
            KEY_ID: tenant.key_id.encode(),
            SECRET_KEY: tenant.secret_key(data[SECRET_KEY].decode()).encode(),
        }
    return {name: base64.b64encode(value).decode() for name, value in data.items()}


def keys_digest(settings: Settings) -> str:
    return (
        fingerprint(sorted(secret_data(settings, Tenant("", writes=True)).items()))
        if settings.store_credentials
        else ""
    )


def reader_secret(settings: Settings, namespace: str) -> Manifest:
    """Returns the Secret for a namespace's servers. It has no owner, since servers outlive jobs."""
    metadata = {"name": settings.reader_secret, "labels": {f"{GROUP}/store-keys": "read"}}
    data = secret_data(settings, Tenant(namespace, writes=False))
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}
