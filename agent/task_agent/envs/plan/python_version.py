"""Which versions of Python a task may get, and which it prefers."""

import re
import sys
from functools import lru_cache
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from task_agent.backend import Job
from task_agent.envs.portable import interpreters as pythons
from task_agent.envs.requirements.pip_format import read_text
from task_agent.envs.requirements.selection import folders
from task_agent.model.errors import InvalidSpec

ANY = "3"
OWN_VERSION = "{}.{}".format(*sys.version_info)
VERSION = re.compile(r"(?:python|cpython[-@]?)?(\d+(?:\.\d+){0,2})")
_PINNED = re.compile(r"""["']?(?:c?python[-@]?|==)?(3\.\d+)(?![\dt])""", re.IGNORECASE)  # as uv and pyenv take it


def required(job: Job, specifier: str) -> str:
    """What the task cannot do without: its own version, or else its project's range."""
    asked = job.spec.requirements.python
    if not asked:
        return specifier.replace(" ", "") or ANY
    if match := VERSION.fullmatch(asked.strip()):
        return match[1]
    raise InvalidSpec(f"{asked!r} is not a Python version", "write it as 3.11")


def requests(job: Job, need: str) -> list[str]:
    """What to look for, best first."""
    settings = job.queue.packages
    own = VERSION.fullmatch(settings.python)
    default = [own[1]] if own else []
    if settings.python_mismatch == "ignore":
        return default or [ANY]
    preferred = [version for version in _pinned_by_project(job) + default if fits(version, need)]
    if need == ANY and default:
        return preferred
    return [*preferred, need, *((default or [ANY]) if settings.python_mismatch == "fallback" else [])]


def fits(version: str, request: str) -> bool:
    return pythons.fits(version, accepted(request))


@lru_cache
def accepted(request: str) -> list[str]:
    """The beginnings of the versions that meet it, which is all that the portable program can compare."""
    if VERSION.fullmatch(request):
        return [request]
    try:
        specifier = SpecifierSet(request)
    except InvalidSpecifier as error:
        raise InvalidSpec(f"{request!r} is not a range of Python versions", 'write it as ">=3.11"') from error
    beginnings = []
    for minor in range(6, 25):
        patches = list(specifier.filter(f"3.{minor}.{patch}" for patch in range(26)))
        beginnings += [f"3.{minor}"] if len(patches) == 26 else patches
    return beginnings


def _pinned_by_project(job: Job) -> list[str]:
    """Return the version in the nearest .python-version, unless the task asks for one itself."""
    files = (folder / ".python-version" for folder in folders(job))
    file = None if job.spec.requirements.python else next(filter(Path.is_file, files), None)
    words = re.sub(r"#.*", "", read_text(file)).split() if file else []
    if pinned := next(filter(None, map(_PINNED.match, words)), None):
        return [pinned[1]]
    if words and words[0][0].isdigit() and words[0] != ANY:
        raise InvalidSpec(f".python-version has {words[0]!r}, which is no version of Python 3", "write it as 3.11")
    if words:  # such as the name of one of pyenv's environments
        job.setup.say(f".python-version has {words[0]!r}, which names no version, so it does not count")
    return []
