"""launch.sh, which carries out a launch on a compute node."""

import shlex
from pathlib import Path

from task_agent import envs
from task_agent.backend import LaunchSpec, install_view
from task_agent_backends.shell import command_line, exports

_REFUSAL = "task-agent: the shared environment was changed while this job waited; `task-agent retry` builds it anew"


def launch_script(launch: LaunchSpec, environment: envs.Environment, scratch: Path) -> str:
    """Return the script's text, and put the helper that it needs into `scratch`."""
    lines = ["set -e\n", command_line("cd", launch.cwd), exports(launch.variables)]
    if environment.damage_marker:
        marker = shlex.quote(str(environment.damage_marker))
        lines.append(f"if [ -e {marker} ]; then echo {shlex.quote(_REFUSAL)}; exit 1; fi\n")
    if launch.view:
        in_view = install_view(launch.view, scratch, environment.python)
        # An interpreter that was compiled without libffi has no ctypes.
        lines.append(f"{shlex.quote(environment.python)} -IBS -c 'import _ctypes' 2>/dev/null &&\n")
        lines.append(command_line("exec", "--", *in_view, *launch.argv))
    return "".join([*lines, command_line("exec", "--", *launch.argv)])
