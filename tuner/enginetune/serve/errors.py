"""The ways in which a request fails. Each protocol has a status for each of them."""

from enum import StrEnum


class Failure(StrEnum):
    """Why a request was not answered. The values are those of the metrics' `outcome` label."""

    INVALID = "invalid"
    UNAUTHENTICATED = "unauthenticated"
    NOT_FOUND = "not_found"
    TOO_LARGE = "too_large"
    OVERLOADED = "overloaded"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


class RequestError(Exception):
    """A failed request, with a message for its sender."""

    def __init__(self, message: str, failure: Failure = Failure.INVALID) -> None:
        super().__init__(message)
        self.failure = failure


def quoted(text: str) -> str:
    """Quotes a sender's text for a message. It is cut short, since gRPC carries messages in a small header."""
    return repr(text if len(text) <= 100 else f"{text[:100]}...")
