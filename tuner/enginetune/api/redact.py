"""Keeps credentials out of messages, logs and reports."""

import os
import re

from enginetune.api.messages import rendered

_USER_INFO = re.compile(r"(?<=://)[^/\s@]+@")
_QUERY = re.compile(r"(\w+://[^\s?\"']*)\?[^\s\"')]+")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|_KEY(_ID)?$|_SAS", re.IGNORECASE)


def redact(text: str) -> str:
    """Drops the user part and the query of every URL, and the value of every secret environment variable."""
    return rendered(text, lambda mention: _redacted(text[mention.start : mention.end]), _redacted)


def _redacted(text: str) -> str:
    text = _QUERY.sub(r"\1?...", _USER_INFO.sub("", text))
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, "[redacted]")
    return text
