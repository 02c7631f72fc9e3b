"""Check a project's files, in which a misspelt key or a wrong type would silently give another list of packages.

Each raises ValueError. A key that is merely unknown passes, since it may belong to a newer tool.
"""

import difflib
from collections.abc import Collection

import msgspec
from msgspec import Struct

from task_agent.envs.requirements.toml_tables import Table

_OTHER_TOOLS_KEYS = {
    **dict.fromkeys(("deps", "install-requires", "packages", "requirements", "requires"), "dependencies"),
    "python-requires": "requires-python",
}
_PROJECT_KEYS = ("dependencies", "optional-dependencies", "requires-python", "dynamic")
_UV_KEYS = ("sources", "index", "index-url", "extra-index-url", "constraint-dependencies", "override-dependencies")
_OTHER_UV_KEYS = ("no-sources", "no-index", "dev-dependencies", "build-constraint-dependencies", "exclude-dependencies")
_POETRY_RULE_KEYS = ("version", "extras", "markers", "python", "optional", "git", "branch", "tag", "rev", "path", "url")


class _ProjectTable(Struct, rename="kebab"):
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}
    requires_python: str = ""
    dynamic: list[str] = []
    urls: dict[str, str] = {}  # a `dependencies` written below one of these headings lands in it
    scripts: dict[str, str] = {}


class _UvTable(Struct, rename="kebab"):
    constraint_dependencies: list[str] = []
    override_dependencies: list[str] = []
    extra_index_url: list[str] = []


class _ToolTable(Struct):
    uv: _UvTable | None = None


class _RootTable(Struct, rename="kebab"):
    project: _ProjectTable | None = None
    dependency_groups: dict[str, list[str | dict[str, str]]] = {}
    tool: _ToolTable | None = None


def check_spelling(table: Table, keys: Collection[str], others: Collection[str] = ()) -> None:
    """Refuse a key that looks like one of `keys` which the table lacks. `others` look alike too, and are right."""
    missing = [key for key in keys if key not in table]
    for key in sorted(table.keys() - {*keys, *others}):
        plain = key.lower().replace("_", "-")
        meant = difflib.get_close_matches(_OTHER_TOOLS_KEYS.get(plain, plain), missing, n=1, cutoff=0.8)
        if meant:
            raise ValueError(f"it has the key {key!r}, which would be ignored; write {meant[0]!r}")


def check_pyproject(pyproject: Table) -> None:
    """Check the parts of a pyproject.toml that decide on packages."""
    try:
        msgspec.convert(pyproject, _RootTable)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error
    project, tool = pyproject.get("project", {}), pyproject.get("tool", {})
    if "dependencies" not in project and "dependencies" in {*pyproject, *pyproject.get("build-system", {})}:
        raise ValueError("its 'dependencies' would be ignored; move them below [project]")
    check_spelling(pyproject, ("project", "tool", "dependency-groups"))
    check_spelling(project, _PROJECT_KEYS, others=("dev-dependencies", "packages"))
    check_spelling(tool, ("poetry",))
    check_spelling(tool.get("uv", {}), _UV_KEYS, _OTHER_UV_KEYS)
    poetry = tool.get("poetry", {})
    check_spelling(poetry, ("dependencies", "source"), others=("dev-dependencies", "packages"))
    for rule in poetry.get("dependencies", {}).values():
        if isinstance(rule, dict):
            check_spelling(rule, _POETRY_RULE_KEYS)


def check_lock(name: str, lock: Table) -> None:
    """Check that a lock file is one, since one without its table of packages would lock nothing."""
    packages, header = {
        "uv.lock": ("package", "version"),
        "poetry.lock": ("package", "metadata"),
        "pylock.toml": ("packages", "lock-version"),
    }[name]
    if packages not in lock and (header not in lock or {"package", "packages"} & set(map(str.lower, lock))):
        raise ValueError(f"it has no [[{packages}]]; have its tool write it again")
