"""Complete a task's conda lists with the queue's settings and a Python, and work out what they leave to pip."""

import dataclasses
import re
from collections.abc import Sequence

from msgspec.structs import replace

from task_agent.backend import Job
from task_agent.envs.plan import python_version
from task_agent.envs.plan.packages import make_plans
from task_agent.envs.plan.python_version import ANY, OWN_VERSION
from task_agent.envs.portable.lines import name_of
from task_agent.envs.requirements.conda_selection import CondaList, select_conda_lists
from task_agent.envs.requirements.conda_specs import spec_name, spec_version
from task_agent.envs.requirements.pip_format import RequirementList, parse


def conda_lists(
    job: Job, packages: Sequence[str] = (), channels: Sequence[str] = (), base_python: str | None = None
) -> list[CondaList]:
    """Return what the task asks of conda.

    Args:
        job: The attempt, with its code in place.
        packages: Specs to add, unless the task names the same package.
        channels: Channels to search after the task's own.
        base_python: The version of Python in the environment that the packages go on top of. Without one, each list
            gets a spec for Python.

    Returns:
        The list that counts, followed by those to fall back to, in order, if it cannot be solved here.

    Raises:
        InvalidSpec: The task's list or its environment file cannot be read.
    """
    added = () if job.queue.packages.source == "none" else packages
    lists = []
    for found in select_conda_lists(job, base_python or job.spec.requirements.python or OWN_VERSION):
        named = set(map(spec_name, found.specs))
        specs = [*found.specs, *(spec for spec in added if spec_name(spec) not in named)]
        if not base_python:
            listed = next((spec for spec in specs if spec_name(spec) == "python"), None)
            specs = [spec for spec in specs if spec != listed] + [_python_spec(job, found, listed)]
        lists.append(found._replace(specs=tuple(specs), channels=tuple(dict.fromkeys([*found.channels, *channels]))))
    return lists


def pip_part(job: Job, conda: CondaList) -> tuple[Job, RequirementList | None]:
    """Return the job with only the requirements that are left for pip, and the `pip:` section if that counts."""
    job = dataclasses.replace(job, spec=replace(job.spec, requirements=conda.for_pip))
    if not conda.pip_section:
        return job, None
    options = conda.for_pip.packages  # from --package, which wins for the same name
    named = set(map(name_of, options)) - {""}
    lines = [*(line for line in conda.pip_section if name_of(line) not in named), *options]
    source = f"the pip section of {conda.source}"
    return job, parse("\n".join(lines), source, job.root, job.setup.environment, conda.folder)


def _python_spec(job: Job, conda: CondaList, listed: str | None) -> str:
    """Return the spec for the task's own version, else the one that is `listed`, else the project's or the queue's."""
    asked = python_version.required(job)
    if listed and spec_version(listed):
        version = re.match(r"=*([\d.]*)", spec_version(listed))
        if asked == ANY or (version and f"{version[1]}.".startswith(f"{asked}.")):
            return listed
    projects_range = make_plans(*pip_part(job, conda)).python
    best = python_version.choices(job, python_version.required(job, projects_range))[0]
    if best[0].isdigit() and best != ANY:
        return f"python={best}"
    if not conda.specs and python_version.fits(f"{OWN_VERSION}.0", best):
        return f"python={OWN_VERSION}"  # the newest, which conda would take, may lack wheels
    return "python" if best == ANY else f"python{best}"
