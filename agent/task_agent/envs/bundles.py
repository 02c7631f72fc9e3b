"""Write a task's environment as a bundle: a folder that builds it later and elsewhere, with no agent present."""

from pathlib import Path

from task_agent.backend import Job
from task_agent.envs import machine
from task_agent.envs.cache.memo import cache_key
from task_agent.envs.install.interpreter import needs_python, own_packages_count, python_request
from task_agent.envs.install.program import write_program, write_request
from task_agent.envs.plan import git, python_version
from task_agent.envs.plan.packages import install_options, local_digests, make_plans
from task_agent.envs.portable.protocol import StandaloneRequest


def write_bundle(job: Job, into: Path, image: bool, gpus: bool) -> bool:
    """Write a folder with which the task's environment can be built on another machine.

    There, `sh INTO/build.sh CODE_ROOT ENV_DIR` builds it. `ENV_DIR/activate.sh` then enters it, and
    `ENV_DIR/facts.json` has its `python`, `packages` and `substitutions`. The script reads these variables:

    - TASK_AGENT_UV: the path of uv, if that is not on PATH. Without uv, it uses pip.
    - TASK_AGENT_ENV_CACHE: a folder that keeps bases, downloads and interpreters for later tasks.
    - TASK_AGENT_IMAGE_ID: identifies the image, so that each has its own entries in that cache.

    Args:
        job: The attempt, with its code in place.
        into: The folder to write, which need not exist. It may get the passwords of indexes, so keep it private.
        image: Whether it will be built in a container image, whose own packages then count as installed.
        gpus: Whether the task will have GPUs there.

    Returns:
        Whether the build may install something, and so gains from having uv.

    Raises:
        InvalidSpec: The task's requirements cannot be read.
        PrepareFailed: A git requirement cannot be checked out.
    """
    setup, plan_set = job.setup, make_plans(job)
    required = python_version.required(job, plan_set.python)
    choices = python_version.choices(job, required)
    plan_set.log_changes(setup)
    setup.say(plan_set.description)
    write_program(into)

    plans = git.pin_commits(job, plan_set.plans, installed=[])
    pip_defaults = machine.index_settings(setup.environment, folders=False)
    options = install_options(job, own_packages_count(job, image), gpus, pip_defaults, elsewhere=True)
    request = StandaloneRequest(
        python=python_request(job, choices, needs_python(job, plan_set), into),
        required_python=(required, python_version.prefixes(required)),
        options=options,
        plans=git.check_out(job, plans, into),
        use_as_is=plan_set.empty and options.on_own_packages,
        key=cache_key(plans, local_digests(job, plans), options),
        max_age_s=plan_set.max_age_s(job),
    )
    write_request(into, request)

    installs = not plan_set.empty or choices[0] != python_version.ANY
    if installs:
        machine.copy_certificates(setup.environment, into)
    return installs
