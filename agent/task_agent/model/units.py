"""Durations, sizes and counts: their types in settings, and how to parse and print them."""

import re
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

Seconds = Annotated[float, Meta(ge=0, extra={"unit": "duration"})]  # 60s, "2h", 30
Retention = Annotated[float, Meta(ge=0, extra={"unit": "retention"})]  # a duration whose unit must be written
Bytes = Annotated[int, Meta(ge=0, extra={"unit": "size"})]  # "50GB", "512m"
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]

_SECONDS_PER_UNIT = {
    name: seconds
    for names, seconds in (
        (("ms",), 0.001),
        (("", "s", "sec", "secs", "second", "seconds"), 1),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hr", "hrs", "hour", "hours"), 3600),
        (("d", "day", "days"), 86400),
        (("w", "week", "weeks"), 7 * 86400),
    )
    for name in names
}
_NUMBER = r"(\d+(?:\.\d+)?)\s*"


def parse_duration(text: str) -> float:
    """Return the seconds in text such as "90", "1.5h" or "1h 30m". Raise ValueError for anything else."""
    text = text.strip().lower()
    terms = re.findall(rf"{_NUMBER}([a-z]*)", text)
    well_formed = re.fullmatch(rf"{_NUMBER}|({_NUMBER}[a-z]+\s*)+", text)
    if not well_formed or any(unit not in _SECONDS_PER_UNIT for _, unit in terms):
        raise ValueError(f"{text!r} is not a duration such as 30s, 15m, 2h or 7d")
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms)


def parse_size(text: str) -> int:
    """Return the bytes in text such as "512m", "50GB" or "1.5 GiB". As with docker, all units are powers of 1024.

    Raises:
        ValueError: The text is not a size.
    """
    match = re.fullmatch(rf"{_NUMBER}(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise ValueError(f'{text!r} is not a size such as "512MB" or "50GB"')
    number, unit = match.groups()
    power = "kmgt".index(unit) + 1 if unit else 0
    return int(float(number) * 1024**power)


def format_duration(seconds: float) -> str:
    """Return text such as "0.250s", "12.5s", "3m05s" or "2d04h"."""
    if seconds < 60:
        return f"{seconds:.{3 if seconds < 1 else 1}f}s"
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours < 1:
        return f"{minutes}m{int(seconds % 60):02}s"
    return f"{hours}h{minutes % 60:02}m" if hours < 48 else f"{hours // 24}d{hours % 24:02}h"


def format_size(size: float) -> str:
    """Return text such as "512 B" or "1.5 GiB" for a number of bytes."""
    steps = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**steps:.1f} {' KMGT'[steps]}iB" if steps else f"{int(size)} B"


def format_list(items: Sequence[str], total: int | None = None, limit: int = 8) -> str:
    """Join the first `limit` items, and say how many more there are. Pass `total` if `items` is itself incomplete."""
    shown = items[:limit]
    more = (total or len(items)) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")
