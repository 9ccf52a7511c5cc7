"""The installation's own keys, and the Secrets that give a namespace its keys to the default store."""

import base64
import logging
from http import HTTPStatus

from enginetune.api.base import fingerprint
from enginetune.store import tenant as tenants
from enginetune.store.tenant import KEY_ID, SECRET_KEY, new_keys
from enginetune_operator.kube.client import ApiError, Client, Manifest, get, path_of
from enginetune_operator.settings import Settings
from enginetune_operator.store.keys import Account

_ENDPOINT, _REGION = "AWS_ENDPOINT", "AWS_REGION"

log = logging.getLogger(__name__)


async def with_keys(client: Client, settings: Settings) -> Settings:
    """Returns the settings with the installation's keys, which it makes at its first start."""
    gateway = settings.gateway
    if gateway:
        place = {_ENDPOINT: gateway.endpoint, _REGION: "us-east-1"}
        secret = await get(client, "secrets", settings.namespace, gateway.secret)
        if not secret and not gateway.makes_secret:
            raise ValueError(f"there is no Secret {gateway.secret}. Create it, or correct store.existingSecret")
        if not secret:
            manifest = {"metadata": {"name": gateway.secret}, "stringData": new_keys() | place}
            secret = await client.call("POST", path_of("secrets", settings.namespace), manifest)
        keys = {name: base64.b64decode(value).decode().strip() for name, value in secret.get("data", {}).items()}
        if not keys.get(SECRET_KEY):
            raise ValueError(f"the Secret {gateway.secret} has no {SECRET_KEY}")
        gateway = gateway.replace(endpoint=keys.get(_ENDPOINT, gateway.endpoint), secret_key=keys[SECRET_KEY])
    if settings.store_credentials and not (settings.store_credentials / KEY_ID).exists():
        gateway = None  # Pods log in with their own workload identity, which the gateway does not have.
    settings = settings.replace(gateway=gateway)
    return settings.replace(keys_digest=fingerprint(sorted(secret_data(settings, writes=True).items())))


def secret_data(settings: Settings, *, writes: bool) -> dict[str, str]:
    """Returns the keys of the settings' tenant. Without a gateway, the store's own Secret passes as it is."""
    if gateway := settings.gateway:
        account = Account(settings.tenant, writes)
        keys = {KEY_ID: account.key_id, SECRET_KEY: account.secret_key(gateway.secret_key)}
        data = {n: v.encode() for n, v in (keys | {_ENDPOINT: gateway.endpoint, _REGION: "us-east-1"}).items()}
    else:
        files = settings.store_credentials.iterdir() if settings.store_credentials else ()
        data = {path.name: path.read_bytes() for path in files if path.is_file()}
    return {name: base64.b64encode(value).decode() for name, value in data.items()}


async def give_keys(client: Client, secret: Manifest, settings: Settings, *, writes: bool) -> bool:
    """Creates a Secret with the tenant's keys. Returns false if it was there already."""
    try:
        manifest = secret | {"data": secret_data(settings, writes=writes)}
        await client.call("POST", path_of("secrets", settings.tenant.namespace), manifest)
    except ApiError as error:
        if error.code != HTTPStatus.CONFLICT:
            raise
        return False
    return True


async def offer_reader_secret(client: Client, settings: Settings, *, create: bool) -> bool:
    """Brings the Secret for a namespace's servers and people up to date, or returns false. No job waits for it."""
    if not settings.gateway:
        return True
    namespace, secret = settings.tenant.namespace, _reader_secret(settings, settings.gateway.reader_secret)
    try:
        try:
            await client.call("PATCH", path_of("secrets", namespace, settings.gateway.reader_secret), secret)
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
            if create:
                await client.call("POST", path_of("secrets", namespace), secret)
    except ApiError as error:
        if error.code != HTTPStatus.CONFLICT:
            log.warning("Servers in %s get no keys to the store: %s", namespace, error.message)
            return False
    return True


def _reader_secret(settings: Settings, name: str) -> Manifest:
    """It has no owner, since servers outlive jobs."""
    pull_secrets = [*(settings.pods.all.image_pull_secrets or ()), *(settings.pods.prepare.image_pull_secrets or ())]
    notes = {
        tenants.READER_STORE: settings.store_uri,
        tenants.READER_IMAGE: settings.pods.prepare.image,
        tenants.READER_PULL_SECRETS: " ".join(secret.name for secret in pull_secrets),
    }
    metadata = {"name": name, "labels": {tenants.READER_LABEL: "read"}, "annotations": notes}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": secret_data(settings, writes=False)}
