"""launch.sh, which carries out a launch in the task's container once the code has arrived."""

from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from task_agent import envs
from task_agent.backend import Job, LaunchSpec
from task_agent_backends.images.setup_scripts import script_files
from task_agent_backends.kubernetes.manifests import BUNDLE, CONTROL, POD_SCRIPT, UV
from task_agent_backends.shell import command_line, exports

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


def launch_script(job: Job, launch: LaunchSpec, scripts: Sequence[str], bundle: Path) -> str:
    """Return the script's text, and put the setup scripts into `bundle`."""
    root, layer = quote(str(job.root)), quote(str(job.folder.layer))
    image_id = f"$(cat {CONTROL}/image) {envs.cache_key(scripts)}"
    body = f"""\
    TASK_AGENT_IMAGE_ID="{image_id}" sh {BUNDLE}/build.sh {root} {layer} || exit
    . {layer}/activate.sh
    [ ! -e {CONTROL}/stopped ] || exit 143
    cp {layer}/facts.json {CONTROL}/setup.result
    sh {POD_SCRIPT} inventory {quote(str(job.folder.tree))} 2>/dev/null
    touch {CONTROL}/setup.end
    exec >{CONTROL}/output 2>&1
    exec {command_line(*launch.argv)}"""
    for name, text in script_files(BUNDLE, launch.cwd, scripts, body).items():
        (bundle / name).write_bytes(text)
    variables = dict(launch.variables)
    python_path = variables.pop("PYTHONPATH", None)  # the image's is kept after it, and only the pod knows that
    return "".join(
        [
            exports(variables),
            f'export PYTHONPATH={quote(python_path)}"${{PYTHONPATH:+:$PYTHONPATH}}"\n' if python_path else "",
            _PRELUDE,
            *(command_line("_need", path) for path in launch.external_paths),
            command_line(".", f"{BUNDLE}/run.sh"),
        ]
    )
