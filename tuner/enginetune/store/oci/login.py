"""Finds a registry's login as Docker does, and answers the registry's challenge with it."""

import base64
import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import requests

from enginetune.api.errors import BadInputError, RegistryError
from enginetune.api.messages import redact

DOCKER_HUB = "docker.io"
TIMEOUT_SECONDS = (10, 120)
_DOCKER_HUB_NAMES = (DOCKER_HUB, "index.docker.io", "registry-1.docker.io")
_DOCKER_HUB_LOGIN = "https://index.docker.io/v1/"
_HELPER_SECONDS = 120


def registry_named(address: str) -> str:
    """Returns the host in an address, which in Docker's config.json may be a URL. Docker Hub has several."""
    host = address.rpartition("://")[2].partition("/")[0]
    return DOCKER_HUB if host in _DOCKER_HUB_NAMES else host


@dataclass(frozen=True)
class Login:
    """What `docker login` has stored for a registry. It is empty for one that is used without a login."""

    user: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)
    """An OAuth 2 refresh token in place of the password, as `az acr login` leaves."""

    @classmethod
    def stored_for(cls, host: str) -> Self:
        file = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
        try:
            config = json.loads(file.read_bytes()) if file.is_file() else {}
            helpers = {registry_named(name): helper for name, helper in config.get("credHelpers", {}).items()}
            if (helper := helpers.get(host, config.get("credsStore"))) and (login := cls._from_helper(helper, host)):
                return login
            entries = (each for name, each in config.get("auths", {}).items() if each and registry_named(name) == host)
            entry: dict[str, str] = next(entries, {})
            user, _, password = base64.b64decode(entry.get("auth", "")).decode().partition(":")
            return cls(
                user or entry.get("username", ""), password or entry.get("password", ""), entry.get("identitytoken", "")
            )
        except (ValueError, TypeError, AttributeError, KeyError, OSError):
            raise BadInputError(f"Cannot read {file}. Log in again, or correct DOCKER_CONFIG.") from None

    @classmethod
    def _from_helper(cls, helper: str, host: str) -> Self | None:
        """Returns None if the helper has no login for the host, or is not on this machine."""
        program, address = f"docker-credential-{helper}", _DOCKER_HUB_LOGIN if host == DOCKER_HUB else host
        try:
            done = subprocess.run(
                [program, "get"], input=address.encode(), capture_output=True, timeout=_HELPER_SECONDS
            )
        except FileNotFoundError:
            return None
        except subprocess.TimeoutExpired:
            raise RegistryError(
                f"{program} gives no login for {host}. Check that `docker login {host}` works."
            ) from None
        if done.returncode:
            return None
        found = json.loads(done.stdout)
        return (
            cls(identity_token=found["Secret"])
            if found["Username"] == "<token>"
            else cls(found["Username"], found["Secret"])
        )

    def answer(self, challenge: requests.Response, scope: str, session: requests.Session) -> str | None:
        """Returns the value for the header Authorization, or None if the registry will not have this login."""
        scheme, _, rest = challenge.headers.get("Www-Authenticate", "").partition(" ")
        basic = f"Basic {base64.b64encode(f'{self.user}:{self.password}'.encode()).decode()}" if self.password else None
        if scheme.lower() != "bearer":
            return basic
        fields = {
            name.lower(): quoted or bare for name, quoted, bare in re.findall(r'(\w+)=(?:"([^"]*)"|([^,\s]*))', rest)
        }
        realm = fields.get("realm", "")
        if urlsplit(realm).scheme not in ("https", urlsplit(challenge.url).scheme):
            raise RegistryError(f"The registry asks for the login at {redact(realm)!r}, which is not an https:// URL.")
        # The challenge names what this one request needs, and by a name that the registry may have rewritten.
        resource, _, actions = scope.rpartition(":")
        resource = fields.get("scope", "").partition(" ")[0].rpartition(":")[0] or resource
        asked = {"scope": f"{resource}:{actions}"} | ({"service": fields["service"]} if "service" in fields else {})
        if self.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": self.identity_token, "client_id": "enginetune"}
            answer = session.post(realm, data=asked | grant, timeout=TIMEOUT_SECONDS, allow_redirects=False)
        else:
            headers = {"Authorization": basic} if basic else {}
            answer = session.get(realm, params=asked, headers=headers, timeout=TIMEOUT_SECONDS)
        if answer.status_code in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return None
        try:
            tokens = answer.json()
            return f"Bearer {tokens.get('token') or tokens['access_token']}"
        except (ValueError, LookupError, AttributeError):
            raise RegistryError(
                f"{redact(realm)} answered {answer.status_code}, but with no token. Try again."
            ) from None
