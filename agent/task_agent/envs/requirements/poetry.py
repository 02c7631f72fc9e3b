"""Translate Poetry's dependencies and sources into standard requirement lines and uv's indexes."""

import re
from collections.abc import Iterator
from pathlib import Path

from task_agent.envs.portable.lines import canonical
from task_agent.envs.requirements.toml_tables import Table, by_name, direct_reference, with_extras, with_markers


def dependencies(poetry: Table, folder: Path, main: bool, groups: list[str], extras: list[str]) -> Iterator[str]:
    """Yield the lines of the table [tool.poetry]. Without `main`, yield only those of the groups."""
    tables = [poetry] if main else []
    tables += [by_name(poetry.get("group", {})).get(group, {}) for group in groups]
    in_extras = {canonical(name) for extra in extras for name in by_name(poetry.get("extras", {})).get(extra, [])}
    for table in tables:
        for name, rules in table.get("dependencies", {}).items():
            for rule in rules if isinstance(rules, list) else [rules]:
                rule = rule if isinstance(rule, dict) else {"version": rule}
                if name != "python" and (not rule.get("optional") or canonical(name) in in_extras):
                    yield _line(name, rule, folder)


def indexes(poetry: Table) -> list[Table]:
    """Return the sources as uv's indexes. Primary ones take the public index's place, unless that is listed too."""
    sources = poetry.get("source", [])
    if any(source.get("name", "").lower() == "pypi" for source in sources):
        return [{"url": source.get("url", "")} for source in sources]
    primary = [source for source in sources if source.get("priority") in ("default", "primary")]
    return [{**source, "default": True} if [source] == primary[-1:] else source for source in sources]


def is_package(poetry: Table, name: str, folder: Path) -> bool:
    """Return whether `poetry install` would install the project itself."""
    module = (name or poetry.get("name", "")).replace("-", "_").lower()
    there = poetry.get("packages") or (folder / module).is_dir() or (folder / "src" / module).exists()
    return bool(module and there and poetry.get("package-mode", True))


def specifier(text: str) -> str:
    """Translate a constraint such as ^1.2, ~1.2, 1.2 or *. One with `||` has no equivalent, and allows anything."""
    parts = []
    for operator, version in re.findall(r"([<>=!~^]*)\s*(\d[\w.*+!-]*)", "" if "|" in text else text):
        numbers = [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
        if operator in ("^", "~"):
            first_set = next((index for index, number in enumerate(numbers) if number), len(numbers) - 1)
            last = first_set if operator == "^" else min(1, len(numbers) - 1)
            parts += [f">={version}", "<" + ".".join(map(str, [*numbers[:last], numbers[last] + 1]))]
        else:
            parts.append(("==" if operator in ("", "=") else operator) + version)
    return ",".join(parts)


def _line(name: str, rule: Table, folder: Path) -> str:
    pythons = re.findall(r"([<>=!~]+)([^,]+)", specifier(rule.get("python", "")))
    markers = [f"python_full_version {operator} '{version}'" for operator, version in pythons]
    if "platform" in rule:
        markers.append(f"sys_platform == '{rule['platform']}'")
    name = with_extras(name, rule.get("extras", []))
    line = direct_reference(name, rule, folder) or name + specifier(rule.get("version", ""))
    return with_markers(line, *markers, rule.get("markers", ""))
