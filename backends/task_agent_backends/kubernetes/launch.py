"""launch.sh: what the task's container does once the code has arrived."""

from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from task_agent.backend import Job
from task_agent.envs import cache_key
from task_agent_backends.clusters import exports, line
from task_agent_backends.containers.control import script_files
from task_agent_backends.containers.surroundings import join_paths
from task_agent_backends.kubernetes.manifests import BUNDLE, CACHE, CONTROL, POD_SCRIPT, UV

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


def launch_script(job: Job, given: dict[str, str], scripts: Sequence[str], bundle: Path, cached: bool) -> str:
    """`given` are the variables among the container's arguments. The setup scripts are put into `bundle`."""
    variables = job.environment | given | ({"TASK_AGENT_ENV_CACHE": CACHE} if cached else {})
    variables.pop("PYTHONPATH", None)
    python_path = join_paths(job.environment.get("PYTHONPATH"), given.get("PYTHONPATH"))
    in_place = [] if job.root.is_relative_to(job.folder.code) else [job.root]
    root, layer = quote(str(job.root)), quote(str(job.folder.layer))
    body = f"""\
    TASK_AGENT_IMAGE_ID="$(cat {CONTROL}/image) {cache_key(scripts)}" sh {BUNDLE}/build.sh {root} {layer} || exit
    . {layer}/activate.sh
    [ ! -e {CONTROL}/stopped ] || exit 143
    cp {layer}/facts.json {CONTROL}/setup.result
    sh {POD_SCRIPT} inventory {quote(str(job.folder.tree))} 2>/dev/null
    touch {CONTROL}/setup.end
    exec >{CONTROL}/output 2>&1
    exec {line(*job.spec.command.argv("python"))}"""
    for name, text in script_files(BUNDLE, job.cwd, scripts, body).items():
        (bundle / name).write_bytes(text)
    return "".join(
        [
            exports(variables),
            f'export PYTHONPATH={quote(python_path)}"${{PYTHONPATH:+:$PYTHONPATH}}"\n' if python_path else "",
            _PRELUDE,
            *(line("_need", path) for path in (*job.spec.linked, *in_place)),
            line(".", f"{BUNDLE}/run.sh"),
        ]
    )
