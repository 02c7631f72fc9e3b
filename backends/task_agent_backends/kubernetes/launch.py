"""launch.sh: what the task's container does once the code has arrived."""

import hashlib
import os
import shlex
from collections.abc import Sequence

from task_agent.backend import Job
from task_agent_backends.clusters import exports, line
from task_agent_backends.kubernetes.manifests import BUNDLE, CACHE, CONTROL, UV

_PRELUDE = f"""\
[ -w "$HOME" ] || {{ export HOME={CONTROL}/home; mkdir -p "$HOME"; }}
[ -w "${{TMPDIR:-/tmp}}" ] || {{ export TMPDIR={CONTROL}/tmp; mkdir -p "$TMPDIR"; }}
[ ! -e {UV} ] || export TASK_AGENT_UV={UV}
_need() {{
    [ -e "$1" ] && return
    echo "task-agent: $1 is not in the pod; mount it there, at that path, in kubernetes.template"
    exit 1
}}
"""
# The scripts are sourced, so that what they export stays. One that ends with `exit 0` is followed by the rest.
_STEPS = """\
_proceed() {{
    while _step=$((_step + 1)); cd {cwd} || exit; [ $_step -le {count} ]; do
        set -e
        eval "eval \\"\\$_script$_step\\""
        {{ set +eux; }} 2>/dev/null
    done
    trap - EXIT
    TASK_AGENT_IMAGE_ID="$(cat {control}/image) {digest}" sh {bundle}/build.sh {root} {layer} || exit
    . {layer}/activate.sh
    [ ! -e {control}/stopped ] || exit 143
    cp {layer}/facts.json {control}/setup.result
    touch {control}/launched {control}/setup.end
    sleep 0.01 # file times tick slowly, and what the task writes must be newer
    exec >{control}/output 2>&1
    exec {command}
}}
_step=0
trap '[ $? = 0 ] && _proceed' EXIT
_proceed
"""


def launch_script(job: Job, given: dict[str, str], scripts: Sequence[str], keep_environments: bool) -> str:
    """`given` are the variables among the container's arguments."""
    variables = job.environment | given | ({"TASK_AGENT_ENV_CACHE": CACHE} if keep_environments else {})
    variables.pop("PYTHONPATH", None)
    python_path = os.pathsep.join(filter(None, (job.environment.get("PYTHONPATH"), given.get("PYTHONPATH"))))
    carried = job.root.is_relative_to(job.folder.code)
    steps = _STEPS.format(
        cwd=shlex.quote(str(job.cwd)),
        root=shlex.quote(str(job.root)),
        layer=shlex.quote(str(job.folder.layer)),
        control=CONTROL,
        bundle=BUNDLE,
        count=len(scripts),
        digest=hashlib.sha256(repr(scripts).encode()).hexdigest()[:16],
        command=line(*job.spec.command.argv("python")),
    )
    return "".join(
        [
            exports(variables),
            f'export PYTHONPATH={shlex.quote(python_path)}"${{PYTHONPATH:+:$PYTHONPATH}}"\n' if python_path else "",
            _PRELUDE,
            *(line("_need", path) for path in (*job.spec.links.values(), *([] if carried else [job.root]))),
            *(f"_script{number}={line(script)}" for number, script in enumerate(scripts, 1)),
            steps,
        ]
    )
