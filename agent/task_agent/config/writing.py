"""Plain data to HOCON text that reads back the same."""

import json
import re
from collections.abc import Mapping
from typing import Any


def format_hocon(data: Mapping[str, Any], indent: str = "") -> str:
    lines = []
    for name, value in data.items():
        key = name if re.fullmatch(r"[A-Za-z_][\w-]*", name) else json.dumps(name, ensure_ascii=False)
        if isinstance(value, Mapping) and value:
            lines.append(f"{indent}{key} {{\n{format_hocon(value, indent + '    ')}{indent}}}\n")
        else:  # pyhocon does not read \u escapes
            lines.append(f"{indent}{key} = {json.dumps(value, ensure_ascii=False, default=str)}\n")
    return "".join(lines)
