"""Read the requirements that a pyproject.toml declares, or a script's inline metadata."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from packaging.requirements import Requirement

from task_agent.backend import Job
from task_agent.envs.machine import public_index
from task_agent.envs.portable.lines import canonical, name_of
from task_agent.envs.requirements import poetry
from task_agent.envs.requirements.pip_format import RequirementList, RequirementsParser, normalize, read_text
from task_agent.envs.requirements.toml_tables import Table, by_name, direct_reference, with_extras, with_markers
from task_agent.envs.requirements.validation import check_pyproject
from task_agent.model.errors import InvalidSpec

_OWN_FOLDER = re.compile(r"file:///?\$\{PROJECT_ROOT\}|\{root:uri\}")  # as PDM and Hatch write it
_INLINE = re.compile(r"^# /// script\s*$((?:\n#(?: .*)?)*?)\n# ///\s*$", re.MULTILINE)
_INLINE_OPENING = re.compile(r"^# */// *scripts?[ \t]*$", re.MULTILINE | re.IGNORECASE)  # also as it is mistyped


def read_pyproject(job: Job, path: Path) -> RequirementList:
    """Read a pyproject.toml. The list has no lines if the file only configures tools."""
    with reading(job, path) as name:
        return Pyproject(job, name, path.parent, load(path)).declared()


def read_inline(job: Job, script: Path) -> RequirementList | None:
    """Read a script's inline metadata, if it has any."""
    text = read_text(script)
    opening = _INLINE_OPENING.search(text)
    if not opening:
        return None
    with reading(job, script) as name:
        block = _INLINE.match(text, opening.start())
        if not block:
            raise ValueError("its metadata must run from '# /// script' to '# ///', with '# ' before each line")
        table = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1]))
        pyproject = {"project": table, "tool": table.get("tool", {})}
        return Pyproject(job, f"the metadata in {name}", script.parent, pyproject).declared()


def workspace_root(job: Job, folder: Path) -> Path:
    """Return the root of the uv workspace that the project in `folder` belongs to, or else that folder."""
    for root in (parent for parent in folder.parents if parent.is_relative_to(job.root)):
        pyproject = root / "pyproject.toml"
        if pyproject.is_file() and "workspace" in read_text(pyproject):
            with reading(job, pyproject):
                if folder in _members(root):
                    return root
    return folder


@contextmanager
def reading(job: Job, path: Path) -> Iterator[str]:
    """Yield the file's name for the log, and turn an error from a malformed value into InvalidSpec for that file."""
    name = str(path.relative_to(job.root)) if path.is_relative_to(job.root) else path.name
    try:
        yield name
    except (ValueError, KeyError, TypeError, AttributeError, OSError, RecursionError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        hint = "correct it, or name another source with --requirements or packages.source"
        raise InvalidSpec(f"{name} cannot be read: {reason}", hint) from error


def load(path: Path) -> Table:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InvalidSpec(f"{path.name} is not valid TOML: {error}", "correct the file") from error


def _uv_table(pyproject: Table) -> Table:
    return dict(pyproject.get("tool", {}).get("uv", {}))


def _uv_indexes(uv: Table) -> Iterator[Table]:
    yield from uv.get("index", [])
    yield from ({"url": url} for url in uv.get("extra-index-url", []))
    if "index-url" in uv:
        yield {"url": uv["index-url"], "default": True}


def _members(root: Path) -> set[Path]:
    """Return the folders of a workspace's projects."""
    workspace = _uv_table(load(root / "pyproject.toml")).get("workspace", {})
    members, excluded = (
        {file.parent for pattern in workspace.get(key, []) for file in root.glob(f"./{pattern}/pyproject.toml")}
        for key in ("members", "exclude")
    )
    return members - excluded | {root}


class Pyproject:
    """One project's pyproject.toml. What the project needs is collected in `wanted`."""

    def __init__(self, job: Job, source: str, folder: Path, pyproject: Table) -> None:
        check_pyproject(pyproject)
        self.job, self.folder, self.root = job, folder, workspace_root(job, folder)
        self.wanted = RequirementList(source)
        self.reader = RequirementsParser(self.wanted, job.root, {})
        self._pyproject, self._project = pyproject, pyproject.get("project", {})
        self._uv, self._poetry = _uv_table(pyproject), pyproject.get("tool", {}).get("poetry", {})
        self._shared_uv = self._uv if self.root == folder else _uv_table(load(self.root / "pyproject.toml"))
        self.overrides = self._shared_uv.get("override-dependencies", [])
        self._indexes = [*_uv_indexes(self._uv), *_uv_indexes(self._shared_uv), *poetry.indexes(self._poetry)]
        self._optional = by_name(self._project.get("optional-dependencies", {}))
        self._groups = by_name(pyproject.get("dependency-groups", {}))
        self._asked_extras = [*map(canonical, job.queue.packages.extras)]
        self._asked_groups = [*map(canonical, job.queue.packages.groups)]
        self.extras = [extra for extra in self._asked_extras if extra in self._optional]
        self.groups = [group for group in self._asked_groups if group in self._groups]

    def declared(self) -> RequirementList:
        """Add all that the file declares to `wanted`, and return that."""
        wanted = self.wanted
        poetry_python = poetry.specifier(self._poetry.get("dependencies", {}).get("python", ""))
        wanted.python = str(self._project.get("requires-python") or poetry_python)
        named_indexes = set()
        for dependency in self.dependencies():
            sources = self._uv_sources(name_of(dependency))
            named_indexes |= {source.get("index") for _, source in sources}
            for line in self._with_sources(dependency, sources):
                self.add(line)
        wanted.constraints += map(normalize, self._shared_uv.get("constraint-dependencies", []))
        wanted.overrides += map(normalize, self.overrides)
        used = [index for index in self._indexes if not index.get("explicit") or index.get("name") in named_indexes]
        self.add_indexes([index.get("url", "") for index in used])
        if self._is_package():
            self.add(with_extras("-e .", self.extras))
        return wanted

    def dependencies(self) -> Iterator[str]:
        """Yield the project's dependencies, with those of the extras and groups that the queue asks for."""
        lines = [*self._project.get("dependencies", [])]
        lines += [line for extra in self.extras for line in self._optional[extra]]
        lines += [line for group in self.groups for line in self._group(group)]
        yield from self._expand_own_extras(lines, {*self.extras})
        main = "dependencies" not in self._project
        yield from poetry.dependencies(self._poetry, self.folder, main, self._asked_groups, self._asked_extras)

    def add(self, line: str) -> None:
        self.reader.add(line, self.folder)

    def add_indexes(self, urls: list[str]) -> None:
        """Add the project's indexes. The public one stands for this site's main index, and is left out.

        If the project has a default index of its own, that replaces the main index.
        """
        default = next((index["url"] for index in self._indexes if index.get("default")), "")
        urls = [*filter(None, dict.fromkeys([*(url for url in urls if url != default), default]))]
        flat = [index["url"] for index in self._indexes if index.get("format") == "flat"]
        links = [url for url in urls if "://" not in url or url in flat]
        own = [url for url in urls if url not in links and url.rstrip("/") != public_index(self.job.setup)]
        main = []
        if default and {*links, *own} == {*urls}:
            main = [f"--index-url {own.pop()}" if own else "--no-index"]
        for line in [f"--find-links {url}" for url in links] + [f"--extra-index-url {url}" for url in own] + main:
            self.add(line)

    def _expand_own_extras(self, lines: list[str], within: set[str]) -> Iterator[str]:
        """Replace each line that names the project itself with the lines of the extras that it asks for.

        No index must be asked for that name. The extras `within` are already being expanded.
        """
        for line in lines:
            line = _OWN_FOLDER.sub(self.folder.as_uri(), line)
            if not name_of(line) or name_of(line) != canonical(self._project.get("name", "")):
                yield line
                continue
            own = Requirement(line)
            for extra in sorted({*map(canonical, own.extras)} - within):
                for inner in self._expand_own_extras(self._optional.get(extra, []), within | {extra}):
                    requirement, _, marker = inner.partition(";")
                    yield with_markers(requirement, marker, str(own.marker or ""))

    def _group(self, name: str) -> Iterator[str]:
        for item in self._groups.get(canonical(name), []):
            yield from [item] if isinstance(item, str) else self._group(item["include-group"])

    def _with_sources(self, line: str, sources: list[tuple[Path, Table]]) -> Iterator[str]:
        """Yield the line once for each of its uv sources, and as it is unless a source applies everywhere.

        An index must not be asked for such a package: a stranger may have published one of the same name.
        """
        name = re.match(r"[\w.-]*(\[[^]]*\])?", line)
        assert name
        everywhere = False
        for folder, source in sources:
            if source.get("workspace"):
                source = {**source, "path": self._member(name_of(line)), "editable": True}
            place = direct_reference(name[0], source, folder)
            if place:
                everywhere |= "marker" not in source
                yield with_markers(place, line.partition(";")[2], source.get("marker", ""))
        if not everywhere:
            yield line

    def _uv_sources(self, name: str) -> list[tuple[Path, Table]]:
        """Return the package's uv sources that apply, each with the folder that its paths start from."""

        def applies(source: Table) -> bool:
            asked = {"extra": self._asked_extras, "group": self._asked_groups}
            return all(canonical(source[key]) in names for key, names in asked.items() if key in source)

        for folder, table in ((self.folder, self._uv), (self.root, self._shared_uv)):
            found = by_name(table.get("sources", {})).get(name)
            if found:
                return [(folder, one) for one in (found if isinstance(found, list) else [found]) if applies(one)]
        return []

    def _member(self, name: str) -> Path:
        for folder in _members(self.root):
            if canonical(load(folder / "pyproject.toml").get("project", {}).get("name", "")) == name:
                return folder
        raise ValueError(f"no member of its workspace is named {name}")

    def _is_package(self) -> bool:
        """Return whether `uv sync` or `poetry install` would install the project itself."""
        if self._poetry:
            return poetry.is_package(self._poetry, self._project.get("name", ""), self.folder)
        if "dependencies" in self._project.get("dynamic", []):
            return True
        return bool(self._project) and bool(self._uv.get("package", "build-system" in self._pyproject))
