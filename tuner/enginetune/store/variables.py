"""Decides which of a cloud's variables apply to one client: those of the environment, of a role, or of a caller."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from enginetune.api.errors import InvalidSpecError


@dataclass(frozen=True)
class _Cloud:
    """The names of a cloud's variables, without their prefix."""

    prefix: str
    identities: frozenset[str]
    """Each of these names an account or a key, or says that there is none."""
    with_identity: frozenset[str]
    """The other parts of a login."""
    endpoints: tuple[str, ...]
    """The spellings of the endpoint. The first that is given counts, and the last is the one in a config."""
    regions: tuple[str, ...]
    buckets: frozenset[str]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CLOUDS = {
    "s3": _Cloud(
        "AWS_",
        identities=_names("ACCESS_KEY_ID ROLE_ARN SKIP_SIGNATURE"),
        with_identity=_names("SECRET_ACCESS_KEY SESSION_TOKEN TOKEN"),
        endpoints=("ENDPOINT_URL_S3", "ENDPOINT", "ENDPOINT_URL"),
        regions=("REGION", "DEFAULT_REGION"),
        buckets=_names("BUCKET BUCKET_NAME"),
    ),
    "gs": _Cloud(
        "GOOGLE_",
        identities=_names(
            "APPLICATION_CREDENTIALS BEARER_TOKEN SERVICE_ACCOUNT SERVICE_ACCOUNT_KEY SERVICE_ACCOUNT_PATH "
            "SKIP_SIGNATURE"
        ),
        with_identity=frozenset(),
        endpoints=("BASE_URL",),
        regions=(),
        buckets=_names("BUCKET BUCKET_NAME"),
    ),
    "az": _Cloud(
        "AZURE_",
        identities=_names(
            "CLIENT_ID SKIP_SIGNATURE STORAGE_ACCESS_KEY STORAGE_ACCOUNT_KEY STORAGE_CLIENT_ID STORAGE_MASTER_KEY "
            "STORAGE_SAS_KEY STORAGE_SAS_TOKEN STORAGE_TOKEN"
        ),
        with_identity=_names("CLIENT_SECRET CREDENTIAL_TYPE STORAGE_CLIENT_SECRET USE_AZURE_CLI"),
        endpoints=("STORAGE_ENDPOINT", "ENDPOINT"),
        regions=(),
        buckets=_names("CONTAINER_NAME"),
    ),
}
CLOUD_SCHEMES = frozenset(_CLOUDS)
_GOOGLE_ACCOUNT_FILES = ("SERVICE_ACCOUNT", "SERVICE_ACCOUNT_PATH")
_AZURE_LOGINS = {
    "bearer_token": _names("STORAGE_TOKEN"),
    "access_key": _names("STORAGE_ACCESS_KEY STORAGE_ACCOUNT_KEY STORAGE_MASTER_KEY"),
    "client_secret": _names("CLIENT_SECRET STORAGE_CLIENT_SECRET"),
    "sas_token": _names("STORAGE_SAS_KEY STORAGE_SAS_TOKEN"),
    "workload_identity": _names("FEDERATED_TOKEN_FILE"),
    "azure_cli": _names("USE_AZURE_CLI"),
}


@dataclass(frozen=True)
class ClientSettings:
    """What one obstore client is given. It takes precedence over the environment, which obstore always reads."""

    config: dict[str, str]
    credential_provider: Callable[[], Any] | None = None


@dataclass(frozen=True)
class _Variables:
    """The variables of one client, without the cloud's prefix."""

    own: dict[str, str]
    inherited: dict[str, str]
    """The variables of the environment that apply too."""
    excluded: set[str]
    """The variables of the environment that must not apply."""

    def get(self, *names: str) -> str | None:
        return next((layer[name] for layer in (self.own, self.inherited) for name in names if name in layer), None)


def client_settings(uri: str, role: str, explicit: Mapping[str, str]) -> ClientSettings:
    """Returns a client's settings. ENGINETUNE_<role>_ before a name overrides the environment, and `explicit` both.

    Whoever brings keys of their own gets no part of another's login, and not its endpoint either. obstore cannot unset
    what it finds in the environment, so each such variable is outranked by a setting, or else refused.
    """
    scheme, bucket = urlsplit(uri)[:2]
    cloud = _CLOUDS[scheme]
    own: dict[str, str] = {}
    replaced: set[str] = set()
    for layer in (_below(os.environ, f"ENGINETUNE_{role}_{cloud.prefix}"), _below(explicit, cloud.prefix)):
        names = _replaced_by(layer, cloud)
        own = {name: value for name, value in own.items() if name not in names} | layer
        replaced |= names
    ambient = _below(os.environ, cloud.prefix)
    # Even an empty variable counts for obstore.
    excluded = {name for name in replaced if cloud.prefix + name in os.environ}
    variables = _Variables(own, {name: ambient[name] for name in ambient.keys() - replaced}, excluded)

    # obstore refuses two spellings of one setting, and would let a variable's bucket replace the URI's.
    unused = {*cloud.endpoints, *cloud.regions, *cloud.buckets, "ALLOW_HTTP"}
    config = {name: value for name, value in own.items() if name not in unused}
    if region := next((own[name] for name in cloud.regions if name in own), None):
        config[cloud.regions[0]] = region
    if endpoint := next((own[name] for name in cloud.endpoints if name in own), None):
        config[cloud.endpoints[-1]] = endpoint
    elif excluded & {*cloud.endpoints, "SERVICE_ACCOUNT_KEY", *_GOOGLE_ACCOUNT_FILES}:  # An account can name one too.
        config[cloud.endpoints[-1]] = _default_endpoint(scheme, bucket, variables)

    provider = None
    if "SKIP_SIGNATURE" in excluded:
        config.setdefault("SKIP_SIGNATURE", "false")
    if _has_login(own, cloud) and not _is_true(own.get("SKIP_SIGNATURE")):
        if scheme == "s3":
            provider = _amazon_login(variables, role)
        elif scheme == "az":
            config["CREDENTIAL_TYPE"] = _azure_login(variables)
        else:
            _check_google_login(variables, role)
    return ClientSettings({(cloud.prefix + name).lower(): value for name, value in config.items()}, provider)


def _default_endpoint(scheme: str, bucket: str, variables: _Variables) -> str:
    if scheme == "s3":
        host = f"s3.{variables.get(*_CLOUDS[scheme].regions) or 'us-east-1'}.amazonaws.com"
        is_virtual = _is_true(variables.get("VIRTUAL_HOSTED_STYLE_REQUEST"))
        return f"https://{bucket}.{host}" if is_virtual else f"https://{host}"
    if scheme == "az":
        domain = "fabric.microsoft.com" if _is_true(variables.get("USE_FABRIC_ENDPOINT")) else "core.windows.net"
        return f"https://{variables.get('STORAGE_ACCOUNT_NAME')}.blob.{domain}"
    with suppress(OSError, ValueError, LookupError, TypeError):  # obstore reports an account that it cannot read.
        path = variables.get(*_GOOGLE_ACCOUNT_FILES)
        account = Path(path).read_text() if path else variables.get("SERVICE_ACCOUNT_KEY") or ""
        return str(json.loads(account)["gcs_base_url"])
    return "https://storage.googleapis.com"


def _amazon_login(variables: _Variables, role: str) -> Callable[[], Any] | None:
    """Returns a provider of the client's own keys. Unlike keys in a config, these get no token from the environment."""
    if not (key := variables.get("ACCESS_KEY_ID")):
        _refuse(variables.excluded & {"ACCESS_KEY_ID", "SECRET_ACCESS_KEY"}, "AWS_", role)
        return None
    if not (secret := variables.get("SECRET_ACCESS_KEY")):
        raise InvalidSpecError(f"The {role.lower()}'s login has AWS_ACCESS_KEY_ID alone. Add AWS_SECRET_ACCESS_KEY.")
    token = variables.get("SESSION_TOKEN", "TOKEN")
    return lambda: {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": None}


def _azure_login(variables: _Variables) -> str:
    """Returns the kind of the client's own login. Left to choose, obstore might prefer the environment's."""
    kinds = [kind for kind, names in _AZURE_LOGINS.items() if (variables.get(*names) or "false") != "false"]
    kinds.append("managed_identity")
    return asked if (asked := variables.get("CREDENTIAL_TYPE") or "") in kinds else kinds[0]


def _check_google_login(variables: _Variables, role: str) -> None:
    """Refuses a login that obstore would pass over: it prefers a token to an account, and that to the default file."""
    if not variables.get("BEARER_TOKEN"):
        groups = ({"BEARER_TOKEN"}, {"SERVICE_ACCOUNT_KEY"}, set(_GOOGLE_ACCOUNT_FILES))
        rivals = {name for names in groups if not variables.get(*names) for name in names}
        _refuse(variables.excluded & rivals, "GOOGLE_", role)


def _refuse(names: set[str], prefix: str, role: str) -> None:
    if names:
        raise InvalidSpecError(
            f"The environment's {' and '.join(prefix + name for name in sorted(names))} would replace the "
            f"{role.lower()}'s own login. Put ENGINETUNE_MODEL_, ENGINETUNE_SAMPLES_ or ENGINETUNE_STORE_ before "
            "each name, for whichever needs it."
        )


def _is_true(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "on", "yes", "y")


def _has_login(layer: Mapping[str, str], cloud: _Cloud) -> bool:
    return any(layer.get(name, "false").lower() != "false" for name in cloud.identities)


def _below(variables: Mapping[str, str], prefix: str) -> dict[str, str]:
    # A Secret made from a file usually ends in a newline, which no header may hold.
    found = {name.removeprefix(prefix): value.strip() for name, value in variables.items() if name.startswith(prefix)}
    return {name: value for name, value in found.items() if value}


def _replaced_by(layer: Mapping[str, str], cloud: _Cloud) -> set[str]:
    names = {name for group in (cloud.endpoints, cloud.regions) if layer.keys() & set(group) for name in group}
    if _has_login(layer, cloud):
        names |= {*cloud.identities, *cloud.with_identity, *cloud.endpoints}
    return names
