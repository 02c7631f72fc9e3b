"""Finding the interpreter for a task, here or in its image."""

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from task_agent.backend import Job
from task_agent.envs.cache import interpreters as python_store
from task_agent.envs.cache.memo import cache_key, memoize
from task_agent.envs.install.program import NoPython, program
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.envs.plan.packages import PlanSet
from task_agent.envs.plan.python_version import ANY, OWN_VERSION, VERSION, accepted, fits, requests, required
from task_agent.envs.portable.protocol import Interpreter
from task_agent.model.errors import PrepareFailed

_LOOK_AGAIN_S = 3600  # for a preferred version that was missing


class FoundInterpreter(Struct):
    python: Interpreter
    own_packages: bool  # whether they count as installed
    stamps: list[int]
    found_at: float

    @property
    def identity(self) -> object:
        python = self.python
        return python.executable, python.version, self.stamps[:1], self.own_packages and (python.sites, python.packages)

    def mounts(self, job: Job) -> list[Mount]:
        """The interpreter's folder, if uv provided it."""
        home = python_store.home_of(self.python)
        return [Mount(home)] if home.is_relative_to(job.setup.paths.cache / "python") else []


def own_packages_count(job: Job, image: bool) -> bool:
    settings = job.queue.packages
    return settings.source == "none" or (image if settings.system_packages is None else settings.system_packages)


def essential(job: Job, planned: PlanSet) -> bool:
    """Whether the task cannot do without a Python."""
    return not planned.empty or required(job, planned.python) != ANY or job.spec.command.kind == "python"


def activated(job: Job) -> Path | None:
    """The submitter's interpreter, unless the task asks for another version."""
    if not (path := job.spec.requirements.activated):
        return None
    need = required(job, "")
    return Path(path) if need == ANY or fits(_found(job, None, None, [ANY], Path(path)).python.version, need) else None


def order(job: Job, planned: PlanSet | None, wishes: list[str], bundle: Path) -> dict[str, object]:
    """What the portable program needs for finding the interpreter. What its shell scripts need goes into files."""
    downloads = job.queue.packages.python_downloads
    if planned and essential(job, planned):
        (bundle / "needs-python").touch()
        if downloads:
            (bundle / "download").write_text(f"{OWN_VERSION if wishes[0] == ANY else wishes[0]}\n")
    return {"requests": [(wish, accepted(wish)) for wish in wishes], "downloads": downloads}


def find(job: Job, runner: ContainerRunner | None, planned: PlanSet, given: Path | None) -> FoundInterpreter:
    """`given` is the only interpreter to consider, and its packages count."""
    need = required(job, planned.python)
    wishes = [ANY] if given else requests(job, need)
    found = _found(job, runner, planned, wishes, given)
    _compare(job, found.python, need, wishes[0])
    return found


def _found(
    job: Job, runner: ContainerRunner | None, planned: PlanSet | None, wishes: list[str], given: Path | None
) -> FoundInterpreter:
    """Asks a process only the first time, or after a change."""
    setup, own_packages = job.setup, bool(given) or own_packages_count(job, bool(runner))
    first = str(given or _default(job, runner, own_packages))
    store = python_store.entry(setup, for_containers=bool(runner))

    def stamps(python: Interpreter) -> list[int]:
        paths = [python.executable, *(python.sites if own_packages else [])]
        return [_stamp(path) for path in paths if not runner or Path(path).is_relative_to(store.path)]

    def probe() -> FoundInterpreter:
        variables = {"TASK_AGENT_PYTHON": first, "UV_PYTHON_INSTALL_DIR": str(store.path)}
        with setup.lock(store.lock, "the cache of interpreters", shared=True), program(job, runner) as run:
            python_store.drop_unsound(setup, store)
            if given:
                (run.folder / "only").touch()
            orders = order(job, None if given else planned, wishes, run.folder)
            try:
                python = Interpreter(*run.call("probe", orders, variables, [Mount(store.path, True)]))
            except NoPython as error:
                if not given:
                    raise
                hint = "correct the path, or let the agent's user read that environment"
                raise PrepareFailed(f"the agent cannot run {given} as Python 3.6 or later", hint) from error
            python_store.seal(setup, store, python)
        return FoundInterpreter(python, own_packages, stamps(python), time.time())

    def holds(found: FoundInterpreter) -> bool:
        settled = fits(found.python.version, wishes[0]) or time.time() - found.found_at < _LOOK_AGAIN_S
        return settled and found.stamps == stamps(found.python) and python_store.is_sound(store, found.python)

    # The first is resolved, since an environment may be made anew on another interpreter.
    place = (
        runner.identity
        if runner
        else [os.path.realpath(first) if first else "", *map(setup.environment.get, ("PATH", "HOME"))]
    )
    found = memoize(setup, cache_key(place, first, wishes, own_packages), FoundInterpreter, probe, holds)
    if found.mounts(job):
        with setup.lock(store.lock, "the cache of interpreters", shared=True):
            store.pin(setup.folder)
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


def _default(job: Job, runner: ContainerRunner | None, own_packages: bool) -> str:
    configured = job.queue.packages.python
    if configured and not VERSION.fullmatch(configured):
        if not runner and not shutil.which(os.path.expanduser(configured), path=job.setup.environment.get("PATH")):
            raise PrepareFailed(
                f"packages.python is {configured!r}, which is not a version or an interpreter here", "correct it"
            )
        return os.path.expanduser(configured)
    if runner or own_packages:
        return ""  # the first on PATH
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _stamp(path: str) -> int:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0
