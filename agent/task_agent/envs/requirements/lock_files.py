"""Read uv.lock, poetry.lock and pylock.toml as requirement lines."""

import hashlib
import os
import re
from collections import Counter
from pathlib import Path

from packaging.requirements import Requirement

from task_agent.backend import Job
from task_agent.envs.cache.memo import cache_key, memoize
from task_agent.envs.portable.lines import canonical, name_of, without_options
from task_agent.envs.requirements.pip_format import RequirementList
from task_agent.envs.requirements.pyproject import Pyproject, load, reading
from task_agent.envs.requirements.toml_tables import Table, direct_reference, git_url, with_markers
from task_agent.envs.requirements.validation import check_lock
from task_agent.node.cache.uv import uv_path

LOCKS = ("uv.lock", "poetry.lock", "pylock.toml")


def read_lock(job: Job, path: Path, folder: Path) -> RequirementList:
    """Read a lock file. `folder` is the project's, which for a workspace's member is not where the lock is."""
    pyproject = folder / "pyproject.toml"

    def read() -> RequirementList:
        with reading(job, path) as name:
            project, lock = Pyproject(job, name, folder, load(pyproject) if pyproject.exists() else {}), load(path)
            check_lock(path.name, lock)
            if path.name == "pylock.toml":
                _read_pylock(project, lock)
            elif not pyproject.exists():
                raise ValueError("there is no pyproject.toml beside it, to say which of its packages are needed")
            elif _unmet_dependencies(project, lock):
                _read_stale_lock(project, lock)
            elif path.name == "uv.lock":
                _read_uv_lock(project, lock)
            else:
                _read_poetry_lock(project, lock)
            return project.wanted

    # Reading a lock takes long enough to be worth doing once.
    files = filter(Path.is_file, [path, path.with_name("pyproject.toml"), pyproject])
    digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    places = [os.path.relpath(place, job.root) for place in (path, folder)]
    key = cache_key(places, digests, job.queue.packages.extras, job.queue.packages.groups)
    return memoize(job.setup, key, RequirementList, read)


def _read_uv_lock(project: Pyproject, lock: Table) -> None:
    # With its configuration, uv would refuse a project that pins uv's own version.
    argv = [uv_path(), "export", "--no-config", "--frozen", "--offline", "--no-cache", "--no-header"]
    argv += [f"--extra={extra}" for extra in project.extras] + [f"--group={group}" for group in project.groups]
    exported = project.job.setup.run(argv, cwd=project.folder, capture=True, quiet=True)
    project.reader.read(exported.stdout.decode(), "uv.lock", project.root)
    overridden = set(map(name_of, project.overrides))
    project.wanted.overrides += [without_options(line) for line in project.wanted.lines if name_of(line) in overridden]
    project.add_indexes([package["source"].get("registry", "") for package in lock.get("package", [])])
    project.wanted.complete, project.wanted.python = True, str(lock.get("requires-python", ""))


def _read_poetry_lock(project: Pyproject, lock: Table) -> None:
    """Take the dependencies from the project and their versions from the lock.

    Older locks do not say which platform a package is for, so the lock alone cannot choose them.
    """
    wanted, packages = project.declared(), _packages(lock)
    versions = Counter(name for name, _ in packages)
    for name, package in packages:
        source, markers = package.get("source", {}), package.get("markers", "")
        marker = markers.get("main", "") if isinstance(markers, dict) else markers
        if source.get("type") == "git":
            wanted.lines = [line for line in wanted.lines if name_of(line) != name]
            project.add(f"{name} @ {git_url(source['url'], source['resolved_reference'], source.get('subdirectory'))}")
        elif source.get("type") in (None, "legacy") and (versions[name] == 1 or marker):
            pin = with_markers(f"{name}=={package['version']}", marker if versions[name] > 1 else "")
            hashes = [file.get("hash", "") for file in package.get("files", [])]
            wanted.constraints.append(pin + "".join(f" --hash={one}" for one in hashes if one.startswith("sha256:")))


def _read_pylock(project: Pyproject, lock: Table) -> None:
    settings = project.job.queue.packages
    chosen = {"extras": settings.extras, "dependency_groups": (*lock.get("default-groups", ()), *settings.groups)}

    def decide(match: re.Match[str]) -> str:
        """Replace a test of `extras` or `dependency_groups`, which requirement lines lack, with a constant one."""
        wanted = canonical(match[1]) in map(canonical, chosen[match[3]])
        return f"python_version {'>' if wanted != bool(match[2]) else '<'} '0'"

    indexes = []
    for package in lock.get("packages", []):
        name, marker = package["name"], package.get("marker", "")
        marker = re.sub(r"""['"]([\w.-]+)['"] (not )?in (extras|dependency_groups)""", decide, marker)
        vcs, place = package.get("vcs"), package.get("directory") or package.get("archive")
        if vcs:
            project.add(
                with_markers(f"{name} @ {git_url(vcs['url'], vcs['commit-id'], vcs.get('subdirectory'))}", marker)
            )
        elif place:
            project.add(with_markers(direct_reference(name, place, project.folder), marker) + _hashes([place]))
        else:
            files = [*package.get("wheels", []), *filter(None, [package.get("sdist")])]
            project.add(with_markers(f"{name}=={package['version']}", marker) + _hashes(files))
            paths = (file.get("path") or file.get("url", "").partition("file://")[2] for file in files)
            indexes += [package.get("index", ""), *(str(Path(path).parent) for path in paths if path)]
    project.add_indexes(indexes)
    project.wanted.complete, project.wanted.python = True, str(lock.get("requires-python", ""))


def _hashes(files: list[Table]) -> str:
    digests = filter(None, (file.get("hashes", {}).get("sha256") for file in files))
    return "".join(f" --hash=sha256:{digest}" for digest in digests)


def _packages(lock: Table) -> list[tuple[str, Table]]:
    return [(canonical(package["name"]), package) for package in lock.get("package", [])]


def _unmet_dependencies(project: Pyproject, lock: Table) -> list[str]:
    """Return the project's dependencies of which the lock has no fitting version."""
    packages, overridden = _packages(lock), set(map(name_of, project.overrides))
    unmet = []
    for line in project.dependencies():
        name = name_of(line)
        if not name or name in overridden:
            continue
        asked = Requirement(line)
        if asked.marker:  # a lock may rightly lack it
            continue
        versions = [package.get("version") for locked, package in packages if locked == name]
        if not any(not version or asked.specifier.contains(version, prereleases=True) for version in versions):
            unmet.append(name)
    return unmet


def _read_stale_lock(project: Pyproject, lock: Table) -> None:
    """Take the dependencies from the project, which has moved on from its lock, with the pins that still fit."""
    unmet = _unmet_dependencies(project, lock)
    wanted, packages = project.declared(), _packages(lock)
    wanted.remarks.append(f"{wanted.source} is out of date for {', '.join(unmet)}: pyproject.toml decides on those")
    versions = Counter(name for name, _ in packages)
    kept = [(name, package.get("version")) for name, package in packages if name not in unmet and versions[name] == 1]
    wanted.hints = [f"{name}=={version}" for name, version in kept if version]
