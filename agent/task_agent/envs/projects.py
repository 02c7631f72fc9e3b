"""pyproject.toml, its lock files, and a script's inline metadata, as requirement lines."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from task_agent.envs.context import Job
from task_agent.envs.machine import public_index
from task_agent.envs.portable.orders import canonical, name_of
from task_agent.envs.program import uv_path
from task_agent.envs.requirements import Reader, Wanted, normal, read_text
from task_agent.model.errors import InvalidSpec

Table = dict[str, Any]


def read_project(job: Job, path: Path, folder: Path, script_metadata: str = "") -> Wanted:
    """`folder` is the project's, which for a workspace's member is not where the lock is.

    No lines and no Python version mean that a pyproject.toml only configures tools.
    """
    name = str(path.relative_to(job.root)) if path.is_relative_to(job.root) else path.name
    reader = Reader(Wanted(f"the metadata in {name}" if script_metadata else name), job.root, {})
    with _reading(name):
        if script_metadata:
            table = tomllib.loads(script_metadata)
            _Project(job, reader, folder, {"project": table, "tool": table.get("tool", {})}).declared()
            return reader.wanted
        pyproject = folder / "pyproject.toml"
        project = _Project(job, reader, folder, _load(pyproject) if pyproject.exists() else {})
        if path.name == "pyproject.toml":
            project.declared()
        else:
            {"uv.lock": project.uv_lock, "poetry.lock": project.poetry_lock, "pylock.toml": project.pylock}[path.name](
                _load(path)
            )
    return reader.wanted


def workspace_root(job: Job, folder: Path) -> Path:
    """Of the uv workspace that the project in `folder` is a member of; else that folder."""
    for root in (parent for parent in folder.parents if parent.is_relative_to(job.root)):
        if (pyproject := root / "pyproject.toml").is_file() and "workspace" in read_text(pyproject):
            with _reading(str(pyproject.relative_to(job.root))):
                if folder in _members(root):
                    return root
    return folder


def _members(root: Path) -> set[Path]:
    workspace = _load(root / "pyproject.toml").get("tool", {}).get("uv", {}).get("workspace", {})
    members, excluded = (
        {file.parent for pattern in workspace.get(key, []) for file in root.glob(f"./{pattern}/pyproject.toml")}
        for key in ("members", "exclude")
    )
    return members - excluded | {root}


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, OSError, RecursionError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        hint = "correct it, or name another source with --requirements or packages.source"
        raise InvalidSpec(f"{name} cannot be read: {reason}", hint) from error


def _load(path: Path) -> Table:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InvalidSpec(f"{path.name} is not valid TOML: {error}", "correct the file") from error


class _Project:
    def __init__(self, job: Job, reader: Reader, folder: Path, pyproject: Table) -> None:
        self._job, self._reader, self._wanted, self._folder = job, reader, reader.wanted, folder
        self._pyproject, self._project = pyproject, pyproject.get("project", {})
        self._uv, self._poetry = (pyproject.get("tool", {}).get(tool, {}) for tool in ("uv", "poetry"))
        self._extras, self._groups = job.queue.packages.extras, job.queue.packages.groups
        self._root = workspace_root(job, folder)
        shared = pyproject if self._root == folder else _load(self._root / "pyproject.toml")
        self._shared_uv = shared.get("tool", {}).get("uv", {})

    def declared(self) -> None:
        poetry_python = _poetry_specifier(self._poetry.get("dependencies", {}).get("python", ""))
        self._wanted.python = str(self._project.get("requires-python") or poetry_python)
        for line in self._dependencies():
            for located in self._with_uv_sources(line):
                self._add(located)
        self._wanted.constraints += map(normal, self._shared_uv.get("constraint-dependencies", []))
        self._wanted.overrides += map(normal, self._shared_uv.get("override-dependencies", []))
        for index in self._uv.get("index", []) + self._shared_uv.get("index", []) + self._poetry.get("source", []):
            self._index(index.get("url", public_index()))
        if self._is_package():
            extras = [extra for extra in self._extras if extra in self._project.get("optional-dependencies", {})]
            self._add("-e ." + f"[{','.join(extras)}]" * bool(extras))

    def uv_lock(self, lock: Table) -> None:
        if self._stale(lock):
            return
        # With its configuration, uv would refuse a project that pins uv's own version.
        argv = [uv_path(), "export", "--no-config", "--frozen", "--offline", "--no-cache", "--no-header"]
        argv += [
            f"--extra={extra}" for extra in self._extras if extra in self._project.get("optional-dependencies", {})
        ]
        argv += [f"--group={group}" for group in self._groups if group in self._pyproject.get("dependency-groups", {})]
        exported = self._job.setup.run(argv, cwd=self._folder, capture=True, quiet=True)
        self._reader.read(exported.stdout.decode(), "uv.lock", self._root)
        for package in lock.get("package", []):
            self._index(package["source"].get("registry", public_index()))
        self._wanted.complete, self._wanted.python = True, str(lock.get("requires-python", ""))

    def poetry_lock(self, lock: Table) -> None:
        """Older locks do not say which platform a package is for, so the project chooses and the lock pins."""
        if self._stale(lock):
            return
        self.declared()
        names = [canonical(package["name"]) for package in lock.get("package", [])]
        for name, package in zip(names, lock.get("package", []), strict=True):
            source, markers = package.get("source", {}), package.get("markers", "")
            marker = markers.get("main", "") if isinstance(markers, dict) else markers
            if source.get("type") == "git":
                self._wanted.lines = [line for line in self._wanted.lines if name_of(line) != name]
                self._add(_git_line(name, source["url"], source["resolved_reference"], source.get("subdirectory")))
            elif source.get("type") in (None, "legacy") and (names.count(name) == 1 or marker):
                hashes = [file.get("hash", "") for file in package.get("files", [])]
                pin = f"{name}=={package['version']}" + f"; {marker}" * (names.count(name) > 1)
                checks = [f"--hash={value}" for value in hashes if value.startswith("sha256:")]
                self._wanted.constraints.append(" ".join([pin, *checks]))

    def pylock(self, lock: Table) -> None:
        chosen = {"extras": self._extras, "dependency_groups": (*lock.get("default-groups", ()), *self._groups)}

        def decide(match: re.Match[str]) -> str:
            """Requirement lines do not know these two variables."""
            return f"python_version {'>' if (match[1] in chosen[match[3]]) != bool(match[2]) else '<'} '0'"

        for package in lock.get("packages", []):
            marker = re.sub(
                r"""['"]([\w.-]+)['"] (not )?in (extras|dependency_groups)""", decide, package.get("marker", "")
            )
            name, marker = package["name"], f" ; {marker}" * bool(marker)
            files = [*package.get("wheels", []), *filter(None, [package.get("sdist")])]
            if vcs := package.get("vcs"):
                self._add(_git_line(name, vcs["url"], vcs["commit-id"], vcs.get("subdirectory")) + marker)
            elif place := package.get("directory") or package.get("archive"):
                where = f"{name} @ {place['url']}" if "url" in place else str(self._folder / place["path"])
                self._add("-e " * place.get("editable", False) + where + marker)
            else:
                hashes = [
                    f" --hash=sha256:{file['hashes']['sha256']}" for file in files if "sha256" in file.get("hashes", {})
                ]
                self._add(f"{name}=={package['version']}{marker}{''.join(hashes)}")
                self._index(package.get("index", public_index()))
                for file in files:
                    if path := file.get("path") or file.get("url", "").partition("file://")[2]:
                        self._index(str(Path(path).parent))
        self._wanted.complete, self._wanted.python = True, str(lock.get("requires-python", ""))

    def _stale(self, lock: Table) -> bool:
        """If the project has moved on from its lock, it is taken as declared, with the pins that still fit."""
        locked = [(canonical(package["name"]), package.get("version")) for package in lock.get("package", [])]
        overridden = set(map(name_of, self._shared_uv.get("override-dependencies", [])))
        unmet = [
            canonical(asked.name)
            for asked in (Requirement(line) for line in self._dependencies() if name_of(line))
            if canonical(asked.name) not in overridden
            and not any(
                name == canonical(asked.name) and (not version or asked.specifier.contains(version, True))
                for name, version in locked
            )
            and not asked.marker
        ]
        if unmet:
            remark = f"{self._wanted.source} is out of date for {', '.join(unmet)}: pyproject.toml decides on those"
            self._wanted.remarks.append(remark)
            self.declared()
            names = [name for name, _ in locked]
            kept = [
                (name, version) for name, version in locked if version and name not in unmet and names.count(name) == 1
            ]
            self._wanted.hints = [f"{name}=={version}" for name, version in kept]
        return bool(unmet)

    def _dependencies(self) -> Iterator[str]:
        yield from self._project.get("dependencies", [])
        for extra in self._extras:
            yield from self._project.get("optional-dependencies", {}).get(extra, [])
        for group in self._groups:
            yield from self._group(group)
        tables = [] if "dependencies" in self._project else [self._poetry.get("dependencies", {})]
        tables += [self._poetry.get("group", {}).get(group, {}).get("dependencies", {}) for group in self._groups]
        extra_names = {name for extra in self._extras for name in self._poetry.get("extras", {}).get(extra, [])}
        for name, rules in (item for table in tables for item in table.items() if item[0] != "python"):
            for rule in rules if isinstance(rules, list) else [rules]:
                rule = rule if isinstance(rule, dict) else {"version": rule}
                if not rule.get("optional") or name in extra_names:
                    yield self._poetry_line(name, rule)

    def _group(self, name: str) -> Iterator[str]:
        for item in self._pyproject.get("dependency-groups", {}).get(name, []):
            yield from [item] if isinstance(item, str) else self._group(item["include-group"])

    def _poetry_line(self, name: str, rule: Table) -> str:
        pythons = re.findall(r"([<>=!~]+)([^,]+)", _poetry_specifier(rule.get("python", "")))
        markers = [f"python_full_version {operator} '{version}'" for operator, version in pythons]
        markers += [f"({rule['markers']})"] if "markers" in rule else []
        markers += [f"sys_platform == '{rule['platform']}'"] if "platform" in rule else []
        name += f"[{','.join(rule['extras'])}]" if rule.get("extras") else ""
        line = _located(name, rule, self._folder) or name + _poetry_specifier(rule.get("version", ""))
        return line + f" ; {' and '.join(markers)}" * bool(markers)

    def _with_uv_sources(self, line: str) -> Iterator[str]:
        """An index must not be asked for these: a stranger may have published a package of the same name."""
        name = re.match(r"[\w.-]*(\[[^]]*\])?", line)
        assert name
        everywhere = False
        for folder, source in self._uv_sources(name_of(line)):
            if source.get("workspace"):
                source = {**source, "path": self._member(name_of(line)), "editable": True}
            if located := _located(name[0], source, folder):
                markers = [f"({marker.strip()})" for marker in (line.partition(";")[2], source.get("marker")) if marker]
                everywhere |= "marker" not in source
                yield located + f" ; {' and '.join(markers)}" * bool(markers)
        if not everywhere:
            yield line

    def _uv_sources(self, name: str) -> list[tuple[Path, Table]]:
        for folder, table in ((self._folder, self._uv), (self._root, self._shared_uv)):
            if found := {canonical(key): value for key, value in table.get("sources", {}).items()}.get(name):
                return [
                    (folder, source)
                    for source in (found if isinstance(found, list) else [found])
                    if source.get("extra") in (None, *self._extras) and source.get("group") in (None, *self._groups)
                ]
        return []

    def _member(self, name: str) -> Path:
        for folder in _members(self._root):
            if canonical(_load(folder / "pyproject.toml").get("project", {}).get("name", "")) == name:
                return folder
        raise ValueError(f"no member of its workspace is named {name}")

    def _is_package(self) -> bool:
        """Whether `uv sync` or `poetry install` would install the project itself."""
        if "dependencies" in self._project.get("dynamic", []) and not self._poetry:
            return True
        if self._poetry:
            module = (self._project.get("name") or self._poetry.get("name", "")).replace("-", "_").lower()
            there = (
                self._poetry.get("packages")
                or (self._folder / module).is_dir()
                or (self._folder / "src" / module).exists()
            )
            return bool(module and there and self._poetry.get("package-mode", True))
        return bool(self._project) and bool(self._uv.get("package", "build-system" in self._pyproject))

    def _index(self, url: str) -> None:
        if url.rstrip("/") != public_index():
            self._add(f"--extra-index-url {url}" if "://" in url else f"--find-links {url}")

    def _add(self, line: str) -> None:
        self._reader.add(line, self._folder)


def _located(name: str, source: Table, folder: Path) -> str:
    """The line for a package that is not from an index. uv and Poetry use the same keys."""
    if "git" in source:
        ref = source.get("rev") or source.get("tag") or source.get("branch", "")
        return _git_line(name, source["git"], ref, source.get("subdirectory"))
    if "path" in source:
        extras = "".join(name.partition("[")[1:])
        return "-e " * bool(source.get("editable") or source.get("develop")) + str(folder / source["path"]) + extras
    return f"{name} @ {source['url']}" if "url" in source else ""


def _git_line(name: str, url: str, ref: str, subdirectory: str | None) -> str:
    return f"{name} @ git+{url}" + f"@{ref}" * bool(ref) + f"#subdirectory={subdirectory}" * bool(subdirectory)


def _poetry_specifier(text: str) -> str:
    """Poetry's ^1.2, ~1.2, 1.2 and *, in the standard's terms. Those have no alternatives, so `||` leaves it open."""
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
