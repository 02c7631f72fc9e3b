"""How a job on a node keeps its changes to the shared environment to itself, and stays clear of another job's."""

import json
import shlex
import shutil

from task_agent import envs
from task_agent.backend import Job
from task_agent_backends import views
from task_agent_backends.clusters import line

_REFUSAL = "task-agent: the shared environment was changed while this job waited; `task-agent retry` builds it anew"


def exec_line(job: Job, environment: envs.Environment) -> str:
    """Shell text that becomes the task's command."""
    argv = job.spec.command.argv(environment.python)
    lines = []
    if environment.shared:
        changed = shlex.quote(str(environment.damage_marker))
        lines.append(f"if [ -e {changed} ]; then echo {shlex.quote(_REFUSAL)}; exit 1; fi\n")
        if view := envs.private_view(job, environment.shared):
            job.folder.scratch.mkdir(exist_ok=True)
            program = shutil.copy(views.__file__, job.folder.scratch)  # the agent is not installed on the nodes
            python = [environment.python, "-IBS"]
            # An interpreter that was compiled without libffi has no ctypes.
            lines.append(f"{shlex.join(python)} -c 'import _ctypes' 2>/dev/null &&\n")
            lines.append(line("exec", "--", *python, program, json.dumps(view), *argv))
    return "".join([*lines, line("exec", "--", *argv)])
