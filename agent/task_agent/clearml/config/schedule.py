"""Parsing uptime and downtime, which are lists of items like "17-20 SUN,TUE"."""

from functools import cache

DAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")


@cache
def weekly_hours(items: tuple[str, ...]) -> frozenset[tuple[int, int]]:
    """Return the (weekday, hour) pairs that the items cover. Raises ValueError for a malformed item."""
    covered: set[tuple[int, int]] = set()
    for item in items:
        try:
            hours, days = item.upper().split(maxsplit=1)
            covered.update((day, hour) for day in _days(days) for hour in _hours(hours))
        except ValueError:
            raise ValueError(f'the schedule {item!r} is not hours and days, as in "17-20 SUN,TUE-THU"') from None
    return frozenset(covered)


def _hours(text: str) -> list[int]:
    """Parse hours. "17-20" excludes 20, "20" runs to midnight, and "22-6" is the start and the end of the same day."""
    hours: list[int] = []
    for part in text.split(","):
        start, end = map(int, part.split("-") if "-" in part else (part, "24"))
        if not (0 <= start < 24 and 0 <= end <= 24) or start == end:
            raise ValueError(part)
        hours += (hour % 24 for hour in range(start, end if start < end else end + 24))
    return hours


def _days(text: str) -> list[int]:
    days: list[int] = []
    for part in text.split(","):
        first, last = (DAYS.index(name.strip()) for name in (part.split("-") if "-" in part else (part, part)))
        days += ((first + step) % 7 for step in range((last - first) % 7 + 1))
    return days
