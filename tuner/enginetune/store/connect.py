"""Makes an obstore client from a URI and the environment, and tells a store's refusals from its outages."""

import functools
import html
import logging
import os
import re
import textwrap
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError, UnknownConfigurationKeyError
from obstore.store import LocalStore, ObjectStore, S3Store, from_url

from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import redact
from enginetune.store.variables import CLOUD_SCHEMES, ClientSettings, client_settings

logger = logging.getLogger(__name__)

SILENCE_SECONDS = 60.0
"""How long a server may send nothing."""
_SLOWEST_UPLOAD = 128 * 2**10
"""The slowest upload, in bytes a second. A server is silent until it has a whole request, so uploads get longer."""
_STATUS = re.compile(r"status code: (\d{3})")
_ANSWER = re.compile(r"<Code>(?P<code>\w+)</Code>\s*<Message>(?P<message>[^<]*)</Message>")
_PASSING_STATUSES = {408, 409, 412, 429, 499}
# S3 gives 400 for an upload that was cut short or damaged on its way.
_PASSING_CODES = re.compile(r"<Code>(RequestTimeout|IncompleteBody|BadDigest|NoSuchUpload)</Code>")
_ADVICE = {
    re.compile(
        r"redirect without LOCATION|status code: 3\d\d|AuthorizationHeaderMalformed|IllegalLocationConstraint"
    ): ("The bucket is in another region, or at another endpoint. Set AWS_REGION to the bucket's region."),
    re.compile(r"ExpiredToken|TokenRefreshRequired|InvalidToken"): (
        "The session token has expired, or is not that of the keys. Renew the keys and AWS_SESSION_TOKEN."
    ),
    re.compile(r"status code: 50[15]"): (
        "The server lacks a feature of the request, such as create-if-absent (If-None-Match: *). "
        "Upgrade it or use another store."
    ),
}
_ACCESS = "Check the bucket's name, and the credentials (in a cluster, in the Secret that secretRef names)."
_LONGEST_CAUSE = 400


def local_path(uri: str) -> Path | None:
    """Returns the absolute path that a file:// URI or a plain path names, or None for any other URI."""
    if uri.startswith("file://"):
        return Path(unquote(urlsplit(uri).path))
    if "://" in uri:
        return None
    path = Path(uri).expanduser()
    return path.absolute() if is_in_another_container(path) else path.resolve()


def is_in_another_container(path: Path) -> bool:
    """True for a path through /proc/PID/root. The kernel follows that link, but its text leads into our own files."""
    return os.access(path, os.F_OK) and not (os.access(real := path.resolve(), os.F_OK) and path.samefile(real))


def connect(
    uri: str, role: str, retry_timeout: float, variables: Mapping[str, str] | None = None, *, sending: int = 0
) -> ObjectStore:
    """Returns a client for everything below `uri`, which retries with back-off for `retry_timeout` seconds.

    The cloud's usual variables apply. ENGINETUNE_<role>_ before one's name overrides it, so that
    the model and the store can be in two accounts of one cloud. `variables` override both.
    `sending` is the most bytes that it will have on their way at once.
    """
    if path := local_path(uri):
        return LocalStore(path, automatic_cleanup=True)
    scheme = urlsplit(uri).scheme
    if scheme not in CLOUD_SCHEMES:
        raise InvalidSpecError(f"{redact(uri)} is not a store; give a folder, or an s3://, gs:// or az:// URI.")
    settings = client_settings(uri, role, variables or {})
    try:
        return _client(uri, settings, retry_timeout, SILENCE_SECONDS + sending / _SLOWEST_UPLOAD)
    except BaseError as error:
        cause = redact(str(error).splitlines()[0])
        raise InvalidSpecError(f"Cannot use {redact(uri)}: {cause}. Check the URI and its Secret's keys.") from None


def _client(uri: str, settings: ClientSettings, retry_timeout: float, silence: float) -> ObjectStore:
    options: dict[str, Any] = {
        "credential_provider": settings.credential_provider,
        "client_options": {
            "allow_http": True,  # Plain HTTP can only come from an endpoint that the user spelled with http://.
            "connect_timeout": "5s",
            "read_timeout": timedelta(seconds=silence),
            "timeout": "7d",  # A transfer that moves may take any time.
        },
        "retry_config": {
            "backoff": {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=4), "base": 2},
            "max_retries": 1000 if retry_timeout else 0,
            "retry_timeout": timedelta(seconds=retry_timeout),
        },
    }
    config: Any = settings.config
    try:
        client = from_url(uri, config=config, **options)
    except UnknownConfigurationKeyError:
        # A Secret that other programs share has keys for them too, such as AWS_PROFILE.
        config = {name: value for name, value in config.items() if _is_setting(urlsplit(uri).scheme, name)}
        client = from_url(uri, config=config, **options)
    if isinstance(client, S3Store) and "endpoint" in client.config and "AWS_ENDPOINT_URL_S3" in os.environ:
        # That variable outranks the config's endpoint, and only the constructor takes the setting of its name.
        config = {**client.config, "aws_endpoint_url_s3": client.config["endpoint"]}
        return S3Store(prefix=client.prefix, config=config, **options)
    return client


@functools.cache
def _is_setting(scheme: str, name: str) -> bool:
    """Returns whether obstore knows a setting, and warns once if it does not."""
    config: Any = {name: ""}
    try:
        from_url(f"{scheme}://bucket", config=config)
    except UnknownConfigurationKeyError:
        logger.warning("%s is ignored: the store's client has no such setting.", name.upper())
        return False
    except BaseError:
        pass  # It knows the name, and objects only to the value.
    return True


def advice_on_refusal(error: Exception) -> str | None:
    """Returns what to do about an error of obstore, or None if the same request may succeed later."""
    text = _message(error)
    if advice := next((advice for pattern, advice in _ADVICE.items() if pattern.search(text)), None):
        return advice
    if isinstance(error, PermissionDeniedError | UnauthenticatedError | PermissionError | FileNotFoundError):
        return _ACCESS
    if "AccessDenied" in text:  # A deletion is refused inside an answer of 200.
        return _ACCESS
    status = int(found[1]) if (found := _STATUS.search(text)) else 0
    return _ACCESS if status // 100 == 4 and not (status in _PASSING_STATUSES or _PASSING_CODES.search(text)) else None


def is_outage(error: Exception) -> bool:
    """Returns whether the server was away or busy, as opposed to refusing or to answering nonsense."""
    return bool(re.search("HTTP error|status code", _message(error))) and not advice_on_refusal(error)


def cause_of(error: Exception) -> str:
    """Returns the error in one short line, without credentials."""
    text = _message(error)
    # The rest of a store's answer is noise, and S3 repeats there the token that it refuses.
    if answer := _ANSWER.search(text):
        status = f"status code: {found[1]}, " if (found := _STATUS.search(text)) else ""
        text = f"{status}{answer['code']}: {html.unescape(answer['message']).removesuffix('.')}"
    cause = redact(re.sub(r"<Token-\d+>.*</Token-\d+>", "", text))
    return textwrap.shorten(cause, _LONGEST_CAUSE, placeholder=" ...", break_on_hyphens=False)


def _message(error: Exception) -> str:
    return " ".join(str(error).split("Debug source")[0].split())
