"""Where a sweep's values are put in."""

import re
from functools import lru_cache


@lru_cache
def placeholders(keys: tuple[str, ...]) -> re.Pattern[str]:
    """Matches `{KEY}` for each of these keys, but not `${KEY}` or `{{KEY}}`, which are a shell's or a template's."""
    names = "|".join(map(re.escape, keys)) or "(?!)"
    return re.compile(rf"(?<!\$)(?!(?<=\{{)\{{(?:{names})\}}\}})\{{({names})\}}")
