"""The shell code that runs a queue's and a task's setup scripts in a container, before its command."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

# The scripts are sourced, so that what they export stays. One that ends its shell with `exit 0` is followed by the
# rest in a new one, since no shell runs an EXIT trap twice. With -p, bash does not read BASH_ENV again.
_RUN = """\
_step=${{_resume:-0}} _agent_scripts={inside}
unset _resume
while _step=$((_step + 1)); cd {cwd} || exit; [ -e "$_agent_scripts/setup-$_step.sh" ]; do
    trap '[ $? = 0 ] && export _resume=$_step && exec "${{BASH:-/bin/sh}}" ${{BASH:+-p}} "$_agent_scripts/run.sh"' EXIT
    set -e
    . "$_agent_scripts/setup-$_step.sh"
    {{ set +eux; }} 2>/dev/null
done
trap - EXIT
{body}
"""


def script_files(folder: str, cwd: Path | str, scripts: Sequence[str], body: str) -> dict[str, bytes]:
    """Return the files to put in a container's `folder`, by name. run.sh runs the scripts in `cwd`, and then `body`."""
    files = {f"setup-{number}.sh": script for number, script in enumerate(scripts, 1)}
    files["run.sh"] = _RUN.format(inside=shlex.quote(folder), cwd=shlex.quote(str(cwd)), body=body)
    return {name: os.fsencode(text) for name, text in files.items()}
