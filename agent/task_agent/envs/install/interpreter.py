"""Find the interpreter for a task, on this machine or in its image."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from task_agent.backend import Job
from task_agent.envs.cache.interpreters import InterpreterStore
from task_agent.envs.cache.memo import cache_key, memoize
from task_agent.envs.errors import NoPython
from task_agent.envs.install.program import portable_program
from task_agent.envs.install.runner import ContainerRunner, Mount
from task_agent.envs.plan import python_version
from task_agent.envs.plan.packages import PlanSet
from task_agent.envs.plan.python_version import ANY, OWN_VERSION, VERSION, fits
from task_agent.envs.portable.interpreters import base_executable
from task_agent.envs.portable.protocol import Interpreter, PythonRequest
from task_agent.model.errors import PrepareFailed

_LOOK_AGAIN_S = 3600  # for a preferred version that was missing


class FoundInterpreter(Struct):
    """The result of a search, which is cached for later tasks."""

    python: Interpreter
    own_packages: bool  # its packages count as installed
    downloaded: bool  # it is in the agent's cache
    mtimes: list[int]  # of its executable and package folders, as far as the agent can see them
    found_at: float

    @property
    def identity(self) -> object:
        """What a base that is built on this interpreter depends on."""
        python = self.python
        return python.executable, python.version, self.mtimes[:1], self.own_packages and (python.sites, python.packages)

    def mounts(self) -> list[Mount]:
        """Return what a container needs in order to run it."""
        return [Mount(self.python.home)] if self.downloaded else []


def own_packages_count(job: Job, image: bool) -> bool:
    """Return whether the packages that the interpreter already has count as installed."""
    settings = job.queue.packages
    if settings.source == "none":
        return True
    return image if settings.system_packages is None else settings.system_packages


def needs_python(job: Job, plan_set: PlanSet) -> bool:
    asks_for_version = python_version.required(job, plan_set.python) != ANY
    return not plan_set.empty or asks_for_version or job.spec.command.kind == "python"


def activated_python(job: Job) -> Path | None:
    """Return the interpreter of the submitter's activated environment, unless the task asks for another version."""
    if not job.spec.requirements.activated:
        return None
    path, required = Path(job.spec.requirements.activated), python_version.required(job)
    if required == ANY or fits(_search(job, None, [ANY], path, needed=False).python.version, required):
        return path
    return None


def python_request(job: Job, choices: list[str], needed: bool, bundle: Path) -> PythonRequest:
    """Return the request for an interpreter, and leave the files in `bundle` that tell its shell scripts the same.

    If a Python is `needed` and there is none to run the program on, those scripts download one, or fail.
    """
    may_download = job.queue.packages.python_downloads
    if needed:
        (bundle / "needs-python").touch()
        if may_download:
            (bundle / "download").write_text(f"{OWN_VERSION if choices[0] == ANY else choices[0]}\n")
    return PythonRequest([(choice, python_version.prefixes(choice)) for choice in choices], may_download)


def find_interpreter(
    job: Job, runner: ContainerRunner | None, plan_set: PlanSet, given: Path | None
) -> FoundInterpreter:
    """Return the interpreter to build on. If one is `given`, no other is considered, and its packages count.

    Raise PrepareFailed if its version is not the task's, unless the queue allows that.
    """
    required = python_version.required(job, plan_set.python)
    choices = [ANY] if given else python_version.choices(job, required)
    found = _search(job, runner, choices, given, needed=not given and needs_python(job, plan_set))
    _check_version(job, found.python, required, preferred=choices[0])
    return found


def _search(
    job: Job, runner: ContainerRunner | None, choices: list[str], given: Path | None, needed: bool
) -> FoundInterpreter:
    """Have the portable program find the interpreter. Its answer is reused until that interpreter changes."""
    setup, own_packages = job.setup, bool(given) or own_packages_count(job, bool(runner))
    first = str(given) if given else _configured_python(job, runner, own_packages)
    store = InterpreterStore(setup, for_containers=bool(runner))

    def mtimes(python: Interpreter) -> list[int]:
        paths = [python.executable, *(python.sites if own_packages else [])]
        return [_mtime(path) for path in paths if not runner or Path(path).is_relative_to(store.path)]

    def probe() -> FoundInterpreter:
        variables = {"TASK_AGENT_PYTHON": first or "", "UV_PYTHON_INSTALL_DIR": str(store.path)}
        with store.verified(), portable_program(job, runner) as program:
            if given:
                (program.folder / "only").touch()
            request = python_request(job, choices, needed, program.folder)
            try:
                python = Interpreter(*program.call("probe", request, variables, [Mount(store.path, True)]))
            except NoPython as error:
                if not given:
                    raise
                hint = "correct the path, or let the agent's user read that environment"
                raise PrepareFailed(f"the agent cannot run {given} as Python 3.6 or later", hint) from error
            store.seal(python)
        return FoundInterpreter(python, own_packages, store.holds(python), mtimes(python), time.time())

    def is_valid(found: FoundInterpreter) -> bool:
        good_enough = fits(found.python.version, choices[0]) or time.time() - found.found_at < _LOOK_AGAIN_S
        return good_enough and found.mtimes == mtimes(found.python) and not store.is_damaged(found.python)

    if runner:
        system: object = runner.identity
    else:  # with the real path, since an environment may be made anew on another interpreter
        system = [first and os.path.realpath(first), setup.environment.get("PATH"), setup.environment.get("HOME")]
    found = memoize(setup, cache_key(system, first, choices, own_packages), FoundInterpreter, probe, is_valid)
    if found.downloaded:
        store.pin()
    return found


def _check_version(job: Job, python: Interpreter, required: str, preferred: str) -> None:
    if fits(python.version, required):
        if not fits(python.version, preferred):
            job.setup.say(f"Python {preferred} is preferred, but is not available; using {python.version}")
    elif job.queue.packages.python_mismatch == "fail":
        raise PrepareFailed(
            f"the task asks for Python {required}, and the environment at {python.prefix} has {python.version}",
            'ask for that version, or set packages.python_mismatch = "fallback" for the queue',
        )
    else:
        job.setup.substituted(
            f"Python {python.version} is used in place of {required}, as packages.python_mismatch allows"
        )


def _configured_python(job: Job, runner: ContainerRunner | None, own_packages: bool) -> str | None:
    """Return the interpreter to try first: the queue's, or else the agent's own. None means the first on PATH."""
    configured = job.queue.packages.python
    if configured and not VERSION.fullmatch(configured):
        if not runner and not shutil.which(os.path.expanduser(configured), path=job.setup.environment.get("PATH")):
            raise PrepareFailed(
                f"packages.python is {configured!r}, which is not a version or an interpreter here", "correct it"
            )
        return os.path.expanduser(configured)
    return None if runner or own_packages else base_executable()


def _mtime(path: str) -> int:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0
