"""pyproject.toml, its lock files, and a script's inline metadata, as requirement lines."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from task_agent.envs.context import Job
from task_agent.envs.portable.indexes import PYPI
from task_agent.envs.portable.orders import bare, canonical, name_of
from task_agent.envs.program import uv_path
from task_agent.envs.requirements import Reader, Wanted, read_text
from task_agent.model.errors import InvalidSpec

Table = dict[str, Any]


def read_project(job: Job, path: Path, script_metadata: str = "") -> Wanted:
    """No lines and no Python version mean that a pyproject.toml only configures tools."""
    name = str(path.relative_to(job.root)) if path.is_relative_to(job.root) else path.name
    reader = Reader(Wanted(f"the metadata in {name}" if script_metadata else name), job.root, {})
    try:
        if script_metadata:
            table = tomllib.loads(script_metadata)
            _Project(job, reader, path.parent, {"project": table, "tool": table.get("tool", {})}).declared()
            return reader.wanted
        pyproject = path.with_name("pyproject.toml")
        project = _Project(job, reader, path.parent, _load(pyproject) if pyproject.exists() else {})
        if path.name == "pyproject.toml":
            project.declared()
        else:
            {"uv.lock": project.uv_lock, "poetry.lock": project.poetry_lock, "pylock.toml": project.pylock}[path.name](
                _load(path)
            )
    except (ValueError, KeyError, TypeError, AttributeError, OSError, RecursionError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        hint = "correct it, or name another source with --requirements or packages.source"
        raise InvalidSpec(f"{name} cannot be read: {reason}", hint) from error
    return reader.wanted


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

    def declared(self) -> None:
        poetry_python = _poetry_specifier(self._poetry.get("dependencies", {}).get("python", ""))
        self._wanted.python = str(self._project.get("requires-python") or poetry_python)
        for line in self._dependencies():
            self._add(self._with_uv_source(line))
        for index in self._uv.get("index", []) + self._poetry.get("source", []):
            self._index(index.get("url", PYPI))
        if self._is_package():
            extras = [extra for extra in self._extras if extra in self._project.get("optional-dependencies", {})]
            self._add("-e ." + f"[{','.join(extras)}]" * bool(extras))

    def uv_lock(self, lock: Table) -> None:
        if self._stale(lock):
            return
        argv = [uv_path(), "export", "--frozen", "--offline", "--no-cache", "--no-header", "--no-annotate"]
        argv += [
            f"--extra={extra}" for extra in self._extras if extra in self._project.get("optional-dependencies", {})
        ]
        argv += [f"--group={group}" for group in self._groups if group in self._pyproject.get("dependency-groups", {})]
        exported = self._job.setup.run(argv, cwd=self._folder, capture=True, quiet=True)
        self._reader.read(exported.stdout.decode(), "uv.lock", self._folder)
        for package in lock.get("package", []):
            self._index(package["source"].get("registry", PYPI))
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
                self._wanted.constraints.append(
                    f"{name}=={package['version']}" + f"; {marker}" * (names.count(name) > 1)
                )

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
                self._index(package.get("index", PYPI))
                for file in files:
                    if path := file.get("path") or file.get("url", "").partition("file://")[2]:
                        self._index(str(Path(path).parent))
        self._wanted.complete, self._wanted.python = True, str(lock.get("requires-python", ""))

    def _stale(self, lock: Table) -> bool:
        """If the project has moved on from its lock, it is taken as declared, with the pins that still fit."""
        locked = [(canonical(package["name"]), package.get("version")) for package in lock.get("package", [])]
        overridden = set(map(name_of, self._uv.get("override-dependencies", [])))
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
        line = self._located(name, rule) or name + _poetry_specifier(rule.get("version", ""))
        return line + f" ; {' and '.join(markers)}" * bool(markers)

    def _with_uv_source(self, line: str) -> str:
        source = {canonical(name): source for name, source in self._uv.get("sources", {}).items()}.get(name_of(line))
        name = re.match(r"[\w.-]*(\[[^]]*\])?", line)
        located = self._located(name[0], source) if name and isinstance(source, dict) else ""
        return located + "".join(re.findall(r"\s*;.*", bare(line))).replace(";", " ;", 1) if located else line

    def _located(self, name: str, source: Table) -> str:
        """The line for a package that is not from an index. uv and Poetry use the same keys."""
        if "git" in source:
            ref = source.get("rev") or source.get("tag") or source.get("branch", "")
            return _git_line(name, source["git"], ref, source.get("subdirectory"))
        if "path" in source:
            return "-e " * bool(source.get("editable") or source.get("develop")) + str(self._folder / source["path"])
        return f"{name} @ {source['url']}" if "url" in source else ""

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
        if url.rstrip("/") != PYPI:
            self._add(f"--extra-index-url {url}" if "://" in url else f"--find-links {url}")

    def _add(self, line: str) -> None:
        self._reader.add(line, self._folder)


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
