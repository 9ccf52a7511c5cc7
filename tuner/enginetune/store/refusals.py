"""Tells a store's refusal, which no retry mends, from an outage. obstore has types for few of them."""

import re

from obstore.exceptions import PermissionDeniedError, UnauthenticatedError

from enginetune.api.messages import redact

_STATUS = re.compile(r"status code: (\d{3})")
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
    # S3 repeats the token that it refuses.
    return redact(re.sub(r"<Token-\d+>.*</Token-\d+>", "", _message(error)))[:_LONGEST_CAUSE]


def _message(error: Exception) -> str:
    return " ".join(str(error).split("Debug source")[0].split())
