"""The `files` section of clearml.conf: files that must exist before a task starts."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from task_agent.config.tree import get
from task_agent.node.disk.files import write_atomically


def write_files(config: Mapping[str, Any]) -> list[str]:
    """Write the files, and return a warning for each one that could not be written."""
    warnings = []
    for name, entry in get(config, "files", {}).items():
        try:
            path = Path(entry["path"]).resolve()
            if path.exists() and not entry.get("overwrite", True):
                continue
            # These are mostly keys and logins, so a new file is private unless the entry says otherwise.
            mode = int(str(entry["mode"]), 8) if entry.get("mode") else path.stat().st_mode if path.exists() else 0o600
            contents = _contents(entry)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, contents, durable=False)
            path.chmod(mode & 0o7777)
        except (OSError, ValueError, TypeError) as error:
            warnings.append(f"files.{name} of clearml.conf was not written: {error}")
    return warnings


def _contents(entry: Mapping[str, Any]) -> bytes:
    contents = get(entry, "contents", "")
    if entry.get("format") == "base64":
        return base64.b64decode(contents)
    if isinstance(contents, str):
        return contents.encode()
    if entry.get("target_format") in ("yaml", "yml"):
        import yaml

        return yaml.safe_dump(contents, allow_unicode=True, sort_keys=False).encode()
    return json.dumps(contents, indent=2, ensure_ascii=False).encode()
