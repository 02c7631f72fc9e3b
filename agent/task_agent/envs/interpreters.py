"""Which Python a task gets."""

import os
import re
import shutil
import sys
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from task_agent.cache.entries import Entry
from task_agent.envs.choosing import folders
from task_agent.envs.context import Job, Mount, Runner
from task_agent.envs.notes import key_of, remembered
from task_agent.envs.portable import pythons
from task_agent.envs.portable.orders import Interpreter
from task_agent.envs.program import program
from task_agent.envs.requirements import read_text
from task_agent.model.errors import InvalidSpec, PrepareFailed

ANY = "3"
OWN_VERSION = "{}.{}".format(*sys.version_info)
_VERSION = re.compile(r"(?:python|cpython[-@]?)?(\d+(?:\.\d+){0,2})")
_LOOK_AGAIN_S = 3600  # for a preferred version that was missing


class Found(Struct):
    python: Interpreter
    stamps: list[int]
    found_at: float

    @property
    def identity(self) -> tuple[str, str, list[int]]:
        return self.python.executable, self.python.version, self.stamps[:1]


def required(job: Job, specifier: str) -> str:
    """What the task cannot do without: its own version, or else its project's range."""
    asked = job.spec.requirements.python
    if not asked:
        return specifier.replace(" ", "") or ANY
    if match := _VERSION.fullmatch(asked.strip()):
        return match[1]
    raise InvalidSpec(f"{asked!r} is not a Python version", "write it as 3.11")


def requests(job: Job, need: str) -> list[str]:
    """What to look for, best first."""
    settings = job.queue.packages
    own = _VERSION.fullmatch(settings.python)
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
    if _VERSION.fullmatch(request):
        return [request]
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        specifier = SpecifierSet(request)
    except InvalidSpecifier as error:
        raise InvalidSpec(f"{request!r} is not a range of Python versions", 'write it as ">=3.11"') from error
    beginnings = []
    for minor in range(6, 25):
        patches = list(specifier.filter(f"3.{minor}.{patch}" for patch in range(26)))
        beginnings += [f"3.{minor}"] if len(patches) == 26 else patches
    return beginnings


def find(job: Job, runner: Runner | None, need: str, given: Path | None, own_packages: bool, essential: bool) -> Found:
    """`given` is the only interpreter to consider. Asks a process only the first time, or after a change.

    Unless it is `essential`, none is downloaded for an image that has none.
    """
    setup, settings = job.setup, job.queue.packages
    wishes = [ANY] if given else requests(job, need)
    first = str(given or _default(job, runner, own_packages))
    store = Entry.of(setup.paths.cache, "python", "containers" if runner else "host")

    def stamps(python: Interpreter) -> list[int]:
        paths = [python.executable, *python.sites * own_packages]
        return [_stamp(path) for path in paths if not runner or Path(path).is_relative_to(store.path)]

    def probe() -> Found:
        if given and not runner and not os.access(given, os.X_OK):
            hint = "correct the path, or let the agent's user read that environment"
            raise PrepareFailed(f"there is no interpreter that the agent can run at {given}", hint)
        orders = {"requests": [(wish, accepted(wish)) for wish in wishes], "downloads": settings.python_downloads}
        variables = {"TASK_AGENT_PYTHON": first, "UV_PYTHON_INSTALL_DIR": str(store.path)}
        with setup.lock(store.lock, "the cache of interpreters", shared=True), program(job, runner) as run:
            store.path.mkdir(exist_ok=True)
            if given:
                (run.folder / "only").touch()
            elif settings.python_downloads and essential:
                (run.folder / "download").write_text(f"{wishes[0] if wishes[0] != ANY else OWN_VERSION}\n")
            python = Interpreter(*run.call("probe", orders, variables, [Mount(store.path, True)]))
        return Found(python, stamps(python), time.time())

    def holds(found: Found) -> bool:
        settled = fits(found.python.version, wishes[0]) or time.time() - found.found_at < _LOOK_AGAIN_S
        return settled and found.stamps == stamps(found.python)

    place = runner.identity if runner else [setup.environment.get(name) for name in ("PATH", "HOME")]
    found = remembered(setup.paths.cache, key_of(place, first, wishes, own_packages), Found, probe, holds)
    if Path(found.python.executable).is_relative_to(store.path):
        with setup.lock(store.lock, "the cache of interpreters", shared=True):
            store.pin(setup.folder)
    _compare(job, found.python, need, wishes[0])
    return found


def _compare(job: Job, python: Interpreter, need: str, preferred: str) -> None:
    if fits(python.version, need):
        if not fits(python.version, preferred):
            job.setup.say(f"Python {preferred} is preferred, but cannot be had; using {python.version}")
    elif job.queue.packages.python_mismatch == "fail":
        raise PrepareFailed(
            f"the task asks for Python {need}, and the environment at {python.prefix} has {python.version}",
            'ask for that version, or set packages.python_mismatch = "fallback" for the queue',
        )
    else:
        job.setup.substituted(f"Python {python.version} is used in place of {need}, as packages.python_mismatch allows")


def _default(job: Job, runner: Runner | None, own_packages: bool) -> str:
    configured = job.queue.packages.python
    if configured and not _VERSION.fullmatch(configured):
        if not runner and not shutil.which(os.path.expanduser(configured), path=job.setup.environment.get("PATH")):
            raise PrepareFailed(
                f"packages.python is {configured!r}, which is not a version or an interpreter here", "correct it"
            )
        return os.path.expanduser(configured)
    if runner or own_packages:
        return ""  # the first on PATH
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _pinned_by_project(job: Job) -> list[str]:
    for folder in folders(job):
        with suppress(FileNotFoundError, IsADirectoryError):
            return re.findall(r"(?m)^(3\.\d+)(?:\.\d+)?\s*$", read_text(folder / ".python-version"))[:1]
    return []


def _stamp(path: str) -> int:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0
