"""An image that holds a task's code and environment, and none of the secrets that it was built with."""

import json
import os
import re
import shlex
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

from task_agent import envs
from task_agent.backend import PrepareFailed
from task_agent.model.logs import Part
from task_agent.model.secrets import mask_secrets
from task_agent.node.logs.secret_list import read_secrets
from task_agent_backends.containers.containers import Lent
from task_agent_backends.containers.control import INSIDE, command, exports
from task_agent_backends.containers.engine import Spec
from task_agent_backends.containers.sandbox import Sandbox, never_ready
from task_agent_backends.containers.values import Mount

# Nothing here ends up in the image's configuration.
_FOR_THE_BUILD = ("image", "user", "network_mode", "dns", "dns_search", "extra_hosts", "shm_size", "ulimits")
# What belongs to one run, one shell or one site's network.
_PASSING = re.compile(
    r"_|container|HOME|HOSTNAME|LC_CTYPE|(OLD)?PWD|PYTHONPATH|SHLVL|SSH_AUTH_SOCK|TERM|(CUDA|NVIDIA)_VISIBLE_DEVICES"
    r"|TASK_AGENT_(ATTEMPT|TASK_ID)|(PIP|UV)_.*|(?i:.*_proxy)"
)
_DISTINCT_LENGTH = 8  # a shorter secret would be found by chance in what a script installs
_BUILD = """\
TASK_AGENT_UV={inside}/uv UV_CACHE_DIR={inside}/work sh {inside}/bundle/build.sh {home}/code {home}/env {flags} || exit
. {home}/env/activate.sh
[ ! -s {inside}/secrets ] || find / -xdev -path {home}/env -prune -o -type f \\
    '(' -newer {inside}/secrets -o -path {home}/code/'*' ')' \\
    -exec grep -lFf {inside}/secrets {{}} + >{inside}/work/leaks 2>/dev/null
[ $? != 127 ] || {{ echo "task-agent: the image lacks find, so it cannot be searched for secrets"; exit 1; }}
cat /proc/self/environ >{inside}/work/variables
"""


def export(sandbox: Sandbox, target: str, globally: bool) -> Path:
    """Returns the folder in the image that stands for the attempt's: it has `code`, `tools`, `env` and `output`."""
    job, engine = sandbox.job, sandbox.engine
    home = Path("/opt/task-agent", job.attempt.partition(".")[0])
    name = sandbox.containers.name(job.attempt, "build")

    def moved(text: object) -> str:
        return job.folder.relocate(str(text), home)

    given = {key: moved(value) for key, value in (sandbox.way_out | sandbox.spec["environment"]).items()}
    argv = [moved(word) for word in job.spec.command.argv("python3")]
    try:
        built = _build(sandbox, name, home, moved(job.cwd), given, globally)
        # Other tasks that use the image as their base must not find this one's modules.
        argv = ["env", f"PYTHONPATH={built['PYTHONPATH']}", *argv] if "PYTHONPATH" in built else argv
        if mask_secrets(argv, read_secrets(job.folder)) != argv:
            raise PrepareFailed("the task's command holds a secret", "pass it in a variable, with `docker run -e`")
        final: Spec = {"environment": _lasting(sandbox, given | built), "working_dir": moved(job.cwd)}
        if sandbox.entrypoint:  # it may need the image's own folder, leave it, or split its arguments again
            script = f"cd {shlex.quote(final.pop('working_dir'))} && exec {shlex.join(argv)}\n"
            start = sandbox.containers.control(job.attempt, "build").put("start.sh", os.fsencode(script))
            _copy_in(sandbox, name, home, {"start.sh": start})
            argv = ["/bin/sh", f"{home}/start.sh"]
        filled = engine.commit(name)
        # Made only to be committed: unlike Dockerfile lines, a container's configuration takes any text.
        engine.create(name, {**final, "image": filled, "entrypoint": ["/bin/sh"], "use_config_proxy": False})
        entrypoint = sandbox.entrypoint or ["env"]  # Docker takes an empty one for "as before"
        engine.commit(name, target, [f"ENTRYPOINT {json.dumps(entrypoint)}", f"CMD {json.dumps(argv)}"])
    finally:
        sandbox.containers.clear(job.attempt)
    return home


def _build(sandbox: Sandbox, name: str, home: Path, cwd: str, given: dict[str, str], globally: bool) -> dict[str, str]:
    """Returns the variables that the task would have found. Secrets reach the container in mounts alone."""
    job, containers = sandbox.job, sandbox.containers
    control, log = containers.control(job.attempt, "build"), sandbox.open_log(Part.SETUP)
    body = _BUILD.format(inside=INSIDE, home=shlex.quote(str(home)), flags="--globally" if globally else "")
    variables = exports({key: value for key, value in given.items() if key.isidentifier()})
    control.create(body, cwd, [variables, *sandbox.scripts])
    envs.write_bundle(job, control.path / "bundle", image=True, gpus=bool(job.gpus))
    control.put("uv", b"")
    lines = {line for secret in read_secrets(job.folder) for line in secret.splitlines()}
    control.put("secrets", "\n".join(line for line in lines if len(line) >= _DISTINCT_LENGTH).encode())
    (work := control.path / "work").mkdir()
    sandbox.open_to_user(work, control.path / "bundle")
    containers.lend(job.attempt, Lent(sandbox.image.id, [str(work)]))

    [uv] = sandbox.binds([envs.Mount(Path(envs.uv_path()))])
    own = [*control.mounts(log), uv._replace(target=f"{INSIDE}/uv"), Mount("bind", str(work), f"{INSIDE}/work")]
    links = (Path(link) for link in job.queue.packages.find_links)
    own += sandbox.binds(envs.Mount(link) for link in links if link.is_absolute() and link.exists())
    spec: Spec = {key: sandbox.spec[key] for key in _FOR_THE_BUILD if key in sandbox.spec}
    spec["mounts"] = [*(m for m in sandbox.spec["mounts"] if m.kind == "bind"), *map(containers.outside, own)]
    spec |= {"entrypoint": command(sandbox.habits.shell, sandbox.entrypoint), "use_config_proxy": False}
    sandbox.engine.create(name, spec)
    _copy_in(sandbox, name, home, {"code": job.root, "tools": job.folder.path / "tools", "output": job.folder.output})
    code = sandbox.run_to_end(name)
    containers.take_back(job.attempt)
    if code or "ready" not in control.record():
        failed = "the environment cannot be built; the reason is above"
        raise PrepareFailed(failed if "ready" in control.record() else never_ready(code))
    if leaks := control.read("work/leaks").splitlines():
        hint = "pass it in a variable instead, or mount the file with -v"
        raise PrepareFailed(f"the image would hold a secret in {', '.join(leaks)}", hint)
    return dict(item.partition("=")[::2] for item in control.read("work/variables").split("\0") if item)


def _copy_in(sandbox: Sandbox, container: str, home: Path, paths: Mapping[str, Path]) -> None:
    def owned(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid = (int(number or 0) for number in sandbox.habits.user.split(":"))
        member.uname = member.gname = ""
        member.mode = member.mode & 0o755 | (0o755 if member.isdir() else 0o444)  # also for `docker run --user`
        return member

    with tempfile.TemporaryFile(dir=sandbox.job.folder.scratch) as archive:
        with tarfile.open(fileobj=archive, mode="w") as members:
            members.add(sandbox.job.root, str(home), recursive=False, filter=owned)
            for name, path in paths.items():
                if path.exists():
                    members.add(path, str(home / name), filter=owned)
        archive.seek(0)
        sandbox.engine.unpack(container, archive)


def _lasting(sandbox: Sandbox, variables: dict[str, str]) -> dict[str, str]:
    before = sandbox.image.environment
    new = {key: value for key, value in variables.items() if not _PASSING.fullmatch(key) and before.get(key) != value}
    shown = mask_secrets(new, read_secrets(sandbox.job.folder))
    if secret := [key for key in new if shown[key] != new[key]]:
        sandbox.job.setup.say(f"left out of the image as secret, for `docker run -e` to supply: {', '.join(secret)}")
    return {key: value for key, value in new.items() if key not in secret}
