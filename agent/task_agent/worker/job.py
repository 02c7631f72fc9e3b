"""Building the `Setup` and the `Job` that a backend is given for an attempt."""

import os
from collections.abc import Callable

from task_agent.backend import Job, Setup
from task_agent.backend.job import job_environment, join_paths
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


def make_setup(
    attempt: Attempt, paths: Paths, on_phase: Callable[[str], None] = lambda name: None, part: Part = Part.SETUP
) -> Setup:
    """Return a setup that logs to this part of the attempt's log."""
    assert attempt.spec
    folder = AttemptFolder.of(paths, attempt.id)
    # A task that is to run in a container must not steer git on this machine through PATH or GIT_SSH_COMMAND.
    own = attempt.spec.environment if _runs_on_host(attempt) else {}
    environment = job_environment(attempt.id, folder, attempt.queue, own)
    return Setup(paths, folder, environment, on_phase, part, attempt.queue.inherited)


def make_job(attempt: Attempt, setup: Setup) -> Job:
    """Put the task's code in place, and return its job. Safe to repeat until the command has started."""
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
    environment = job_environment(attempt.id, folder, attempt.queue, spec.environment)
    if spec.python_path:
        # On this machine, the PYTHONPATH that it extends may be the daemon's.
        given = (setup.environment if _runs_on_host(attempt) else environment).get("PYTHONPATH")
        environment["PYTHONPATH"] = join_paths(*(os.path.normpath(root / path) for path in spec.python_path), given)
    return Job(attempt.id, spec, attempt.queue, attempt.gpus, folder, root, cwd, environment, setup)


def _runs_on_host(attempt: Attempt) -> bool:
    return bool(load_plugin("backend", attempt.queue.backend).runs_on_host)
