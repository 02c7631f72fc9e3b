"""The placeholders that a sweep replaces with its values."""

import re
from functools import lru_cache


@lru_cache
def placeholders(keys: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern for `{KEY}` with any of these keys. It skips a shell's `${KEY}` and a template's `{{KEY}}`."""
    names = "|".join(map(re.escape, keys)) or "(?!)"
    return re.compile(rf"(?<!\$)(?!(?<=\{{)\{{(?:{names})\}}\}})\{{({names})\}}")
