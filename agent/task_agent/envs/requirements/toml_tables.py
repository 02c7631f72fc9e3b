"""Build requirement lines from the tables of a project's TOML files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from task_agent.envs.portable.lines import canonical

Table = dict[str, Any]  # of a TOML file


def by_name(table: Table) -> Table:
    """Return the table with canonical keys, since packages, extras and groups go by any spelling of their names."""
    return {canonical(name): value for name, value in table.items()}


def with_extras(name: str, extras: Sequence[str]) -> str:
    return f"{name}[{','.join(extras)}]" if extras else name


def with_markers(line: str, *markers: str) -> str:
    """Append environment markers to the line, all of which must hold. Empty ones are left out."""
    given = [marker.strip() for marker in markers if marker]
    if len(given) > 1:
        given = [f"({marker})" for marker in given]
    return f"{line} ; {' and '.join(given)}" if given else line


def git_url(url: str, ref: str, subdirectory: str | None) -> str:
    address = f"git+{url}@{ref}" if ref else f"git+{url}"
    return f"{address}#subdirectory={subdirectory}" if subdirectory else address


def direct_reference(name: str, source: Table, folder: Path) -> str:
    """Return the line for a package from git, a URL or a path. It is empty for one from an index.

    uv, Poetry and pylock.toml use the same keys in `source`.
    """
    if "git" in source:
        ref = source.get("rev") or source.get("tag") or source.get("branch", "")
        return f"{name} @ {git_url(source['git'], ref, source.get('subdirectory'))}"
    if "url" in source:
        return f"{name} @ {source['url']}"
    if "path" in source:
        line = str(folder / source["path"]) + "".join(name.partition("[")[1:])
        return f"-e {line}" if source.get("editable") or source.get("develop") else line
    return ""
