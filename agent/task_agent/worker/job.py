"""From a task's spec to the Job that a backend gets."""

import os
from collections.abc import Callable

from task_agent.backend import Job
from task_agent.backend.setup import Setup
from task_agent.code.checkout import code_root, place_code
from task_agent.code.credentials import git_environment
from task_agent.model.attempt import Attempt
from task_agent.model.errors import PrepareFailed
from task_agent.model.logs import Part
from task_agent.model.secrets import secrets_in
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import path_inside
from task_agent.node.logs.secret_list import add_secrets
from task_agent.node.paths import Paths
from task_agent.plugins import load_plugin


def task_environment(attempt: Attempt, folder: AttemptFolder, its_own: bool = True) -> dict[str, str]:
    assert attempt.spec
    return {
        "PYTHONUNBUFFERED": "1",  # also for a Python that a shell script starts
        **attempt.queue.environment,
        **(attempt.spec.environment if its_own else {}),
        "TASK_AGENT_TASK_ID": attempt.task,
        "TASK_AGENT_ATTEMPT": str(attempt.number),
        "TASK_AGENT_OUTPUT_DIR": str(folder.output),
    }


def make_setup(
    attempt: Attempt, paths: Paths, on_phase: Callable[[str], None] = lambda name: None, part: Part = Part.SETUP
) -> Setup:
    folder = AttemptFolder.of(paths, attempt.id)
    # A task that is to run in a container must not steer git on this machine through PATH or GIT_SSH_COMMAND.
    environment = task_environment(attempt, folder, its_own=_runs_here(attempt))
    return Setup(paths, folder, environment, on_phase, part, attempt.queue.inherited)


def make_job(attempt: Attempt, setup: Setup) -> Job:
    """Puts the code in place. Safe to repeat until the command has started."""
    spec, folder = attempt.spec, setup.folder
    assert spec
    spec.check()
    folder.create()
    add_secrets(folder, secrets_in(setup.environment))
    setup.environment.update(git_environment(attempt.queue.git, setup))
    place_code(spec, attempt.queue.git, setup)
    root = code_root(spec, folder)
    cwd = path_inside(root, spec.workdir, "the working folder")
    if not cwd.is_dir():
        raise PrepareFailed(
            f"the working folder {spec.workdir!r} is not in the code", "check the folder and the commit"
        )
    environment = task_environment(attempt, folder)
    if spec.python_path:
        given = filter(None, [(setup.environment if _runs_here(attempt) else environment).get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(
            [*(os.path.normpath(root / path) for path in spec.python_path), *given]
        )
    return Job(attempt.id, spec, attempt.queue, attempt.gpus, folder, root, cwd, environment, setup)


def _runs_here(attempt: Attempt) -> bool:
    backend = load_plugin("backend", attempt.queue.backend)
    return not (backend.runs_images or backend.places_tasks)
