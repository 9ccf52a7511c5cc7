"""Figures as people read them: three digits that count, and no exponent where a few zeros will do."""

import math


def number(value: float, digits: int = 3) -> str:
    if value == 0:
        return "0"
    if not 1e-6 <= abs(value) < 1e12:
        return f"{value:.1e}"
    magnitude = math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    return f"{value:,.{max(0, digits - 1 - magnitude)}f}"


def tick(value: float) -> str:
    """Writes a round number as briefly as possible."""
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size:
            return f"{value / size:g}{unit}"
    return f"{value:g}"


def times(value: float) -> str:
    return f"{value:.2f}\N{MULTIPLICATION SIGN}"


def percent(share: float) -> str:
    """Writes a share in percent, rounded down so that only a perfect score reads as 100%."""
    return f"{math.floor(round(share * 1000, 6)) / 10:g}%"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{number(seconds, 2)} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
