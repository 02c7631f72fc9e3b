"""Decide which versions of Python a task may get, and which it prefers.

A choice is a version, such as `3.11`, or a range, such as `>=3.9`.
"""

import re
import sys
from functools import lru_cache
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from task_agent.backend import Job
from task_agent.envs.portable import interpreters
from task_agent.envs.requirements.pip_format import read_text
from task_agent.envs.requirements.selection import project_folders
from task_agent.model.errors import InvalidSpec

ANY = "3"  # the version that every interpreter meets
OWN_VERSION = "{}.{}".format(*sys.version_info)
VERSION = re.compile(r"(?:python|cpython[-@]?)?(\d+(?:\.\d+){0,2})")
_PINNED = re.compile(r"""["']?(?:c?python[-@]?|==)?(3\.\d+)(?![\dt])""", re.IGNORECASE)  # as uv and pyenv take it


def required(job: Job, specifier: str | None = None) -> str:
    """Return the choice that the task must get: its own version, or else `specifier`, its project's range."""
    asked = job.spec.requirements.python
    if not asked:
        return (specifier or "").replace(" ", "") or ANY
    match = VERSION.fullmatch(asked.strip())
    if match:
        return match[1]
    raise InvalidSpec(f"{asked!r} is not a Python version", "write it as 3.11")


def choices(job: Job, required: str) -> list[str]:
    """Return the choices to look for, best first."""
    settings = job.queue.packages
    configured = VERSION.fullmatch(settings.python)
    default = [configured[1]] if configured else []
    if settings.python_mismatch == "ignore":
        return default or [ANY]
    preferred = [version for version in _pinned_by_project(job) + default if fits(version, required)]
    if required == ANY and default:
        return preferred
    return [*preferred, required, *((default or [ANY]) if settings.python_mismatch == "fallback" else [])]


def fits(version: str, choice: str) -> bool:
    return interpreters.fits(version, prefixes(choice))


@lru_cache
def prefixes(choice: str) -> list[str]:
    """Return the version prefixes that meet the choice. The portable program cannot compare ranges."""
    if VERSION.fullmatch(choice):
        return [choice]
    try:
        specifier = SpecifierSet(choice)
    except InvalidSpecifier as error:
        raise InvalidSpec(f"{choice!r} is not a range of Python versions", 'write it as ">=3.11"') from error
    found = []
    for minor in range(6, 25):
        patches = list(specifier.filter(f"3.{minor}.{patch}" for patch in range(26)))
        found += [f"3.{minor}"] if len(patches) == 26 else patches
    return found


def _pinned_by_project(job: Job) -> list[str]:
    """Return the version in the nearest .python-version, unless the task asks for one itself."""
    files = (folder / ".python-version" for folder in project_folders(job))
    file = None if job.spec.requirements.python else next(filter(Path.is_file, files), None)
    words = re.sub(r"#.*", "", read_text(file)).split() if file else []
    pinned = next(filter(None, map(_PINNED.match, words)), None)
    if pinned:
        return [pinned[1]]
    if words and words[0][0].isdigit() and words[0] != ANY:
        raise InvalidSpec(f".python-version has {words[0]!r}, which is no version of Python 3", "write it as 3.11")
    if words:  # such as the name of one of pyenv's environments
        job.setup.say(f".python-version has {words[0]!r}, which names no version, so it does not count")
    return []
