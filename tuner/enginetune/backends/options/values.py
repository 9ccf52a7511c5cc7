"""The sets of values that options take, each of which parses what a user wrote into one spelling."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from enginetune.api.units import to_bytes

DEFAULT = "default"
"""The value that leaves a choice to the runtime."""


@dataclass(frozen=True)
class Values:
    """A set of values. All are text, as they are in a stored engine."""

    description: str
    """The set in words, which continue "it takes"."""
    parse: Callable[[str], str | None]
    """Gives the one spelling of a value, or None for one outside the set."""
    listed: tuple[str, ...] = ()
    """All the values, where they are few."""

    def or_default(self) -> "Values":
        return Values(
            f"{DEFAULT} or {self.description}",
            lambda text: DEFAULT if text.lower() == DEFAULT else self.parse(text),
            (DEFAULT, *self.listed) if self.listed else (),
        )


def one_of(*words: str) -> Values:
    """Returns a set of a few words, which are accepted in upper or lower case and searched in this order."""
    spellings = {word.lower(): word for word in words}
    return Values(f"one of {', '.join(sorted(words))}", lambda text: spellings.get(text.lower()), words)


def whole_number(low: int, high: int) -> Values:
    def parse(text: str) -> str | None:
        return str(int(text)) if re.fullmatch("[0-9]{1,20}", text) and low <= int(text) <= high else None

    return Values(f"a number from {low} to {high}", parse)


def matching(pattern: str, description: str) -> Values:
    return Values(description, lambda text: text if re.fullmatch(pattern, text) else None)


def _parse_size(text: str) -> str | None:
    try:
        return text if to_bytes(text) < 2**63 else None
    except (ValueError, OverflowError):
        return None


SWITCH = Values("0 or 1", lambda text: {"0": "0", "false": "0", "1": "1", "true": "1"}.get(text.lower()), ("0", "1"))
SIZE = Values("a size, such as 512Mi or 4Gi", _parse_size)
