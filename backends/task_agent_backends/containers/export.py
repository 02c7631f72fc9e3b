"""Building an image that holds a task's code and environment, and none of the secrets that it was built with."""

import json
import os
import re
import shlex
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

from task_agent import envs
from task_agent.backend import Part, PrepareFailed
from task_agent_backends.containers.control import INSIDE, init_command
from task_agent_backends.containers.engine import ContainerSpec
from task_agent_backends.containers.manager import WritableMounts
from task_agent_backends.containers.sandbox import Sandbox, never_ready_message
from task_agent_backends.images.values import ContainerMount
from task_agent_backends.shell import exports

# The keys of the task's spec that the build keeps. None of them ends up in the image's configuration.
_BUILD_KEYS = ("image", "user", "network_mode", "dns", "dns_search", "extra_hosts", "shm_size", "ulimits")
# Variables that belong to one run, one shell or one site's network.
_TRANSIENT = re.compile(
    r"_|container|HOME|HOSTNAME|LC_CTYPE|(OLD)?PWD|PYTHONPATH|SHLVL|SSH_AUTH_SOCK|TERM|(CUDA|NVIDIA)_VISIBLE_DEVICES"
    r"|TASK_AGENT_(ATTEMPT|ATTEMPT_DIR|TASK_ID)|(PIP|UV)_.*|(?i:.*_proxy)"
)
_MIN_SEARCHED_LENGTH = 8  # a shorter secret would be found by chance in what a script installs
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
    """Build the image `target`, and return the folder in it that holds `code`, `tools`, `env` and `output`."""
    job, engine = sandbox.job, sandbox.engine
    home = Path("/opt/task-agent", job.attempt.partition(".")[0])
    name = sandbox.containers.name(job.attempt, "build")

    def relocated(text: object) -> str:
        return job.folder.relocate(str(text), home)

    given = {key: relocated(value) for key, value in sandbox.compose(sandbox.proxy_variables).variables.items()}
    argv = [relocated(word) for word in job.spec.command.argv("python3")]
    try:
        built = _build(sandbox, name, home, relocated(job.cwd), given, globally)
        # Other tasks that use the image as their base must not find this one's modules.
        argv = ["env", f"PYTHONPATH={built['PYTHONPATH']}", *argv] if "PYTHONPATH" in built else argv
        if job.setup.mask(argv) != argv:
            raise PrepareFailed("the task's command holds a secret", "pass it in a variable, with `docker run -e`")
        final: ContainerSpec = {
            "environment": _image_variables(sandbox, given | built),
            "working_dir": relocated(job.cwd),
        }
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
    """Build the environment, and return the variables that the task would get. Secrets enter only through mounts."""
    job, containers = sandbox.job, sandbox.containers
    control, log = containers.control(job.attempt, "build"), sandbox.open_log(Part.SETUP)
    body = _BUILD.format(inside=INSIDE, home=shlex.quote(str(home)), flags="--globally" if globally else "")
    variables = exports({key: value for key, value in given.items() if key.isidentifier()})
    control.create(body, cwd, [variables, *sandbox.scripts])
    envs.write_bundle(job, control.path / "bundle", image=True, gpus=bool(job.gpus))
    control.put("uv", b"")
    lines = {line for secret in job.setup.known_secrets() for line in secret.splitlines()}
    control.put("secrets", "\n".join(line for line in lines if len(line) >= _MIN_SEARCHED_LENGTH).encode())
    work = control.path / "work"
    work.mkdir()
    sandbox.grant_access(work, control.path / "bundle")
    containers.record_mounts(job.attempt, WritableMounts(sandbox.image.id, [str(work)]))

    [uv] = sandbox.binds([envs.Mount(Path(envs.uv_path()))])
    own = [
        *control.mounts(log),
        uv._replace(target=f"{INSIDE}/uv"),
        ContainerMount("bind", str(work), f"{INSIDE}/work"),
    ]
    links = (Path(link) for link in job.queue.packages.find_links)
    own += sandbox.binds(envs.Mount(link) for link in links if link.is_absolute() and link.exists())
    spec: ContainerSpec = {key: sandbox.spec[key] for key in _BUILD_KEYS if key in sandbox.spec}
    spec["mounts"] = [*(m for m in sandbox.spec["mounts"] if m.kind == "bind"), *map(containers.for_engine, own)]
    spec |= {"entrypoint": init_command(sandbox.probe.shell, sandbox.entrypoint), "use_config_proxy": False}
    sandbox.engine.create(name, spec)
    _copy_in(sandbox, name, home, {"code": job.root, "tools": job.folder.path / "tools", "output": job.folder.output})
    code = sandbox.run_to_end(name)
    containers.restore_ownership(job.attempt)
    if code or "ready" not in control.notes():
        failed = "the environment cannot be built; the reason is above"
        raise PrepareFailed(failed if "ready" in control.notes() else never_ready_message(code))
    leaks = control.read("work/leaks").splitlines()
    if leaks:
        hint = "pass it in a variable instead, or mount the file with -v"
        raise PrepareFailed(f"the image would hold a secret in {', '.join(leaks)}", hint)
    return dict(item.partition("=")[::2] for item in control.read("work/variables").split("\0") if item)


def _copy_in(sandbox: Sandbox, container: str, home: Path, paths: Mapping[str, Path]) -> None:
    def owned(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid = (int(number or 0) for number in sandbox.probe.user.split(":"))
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


def _image_variables(sandbox: Sandbox, variables: dict[str, str]) -> dict[str, str]:
    """Return the variables to store in the image: those that are new, not secret, and not tied to one run."""
    before = sandbox.image.environment
    new = {key: value for key, value in variables.items() if not _TRANSIENT.fullmatch(key) and before.get(key) != value}
    shown = sandbox.job.setup.mask(new)
    secret = [key for key in new if shown[key] != new[key]]
    if secret:
        sandbox.job.setup.say(f"left out of the image as secret, for `docker run -e` to supply: {', '.join(secret)}")
    return {key: value for key, value in new.items() if key not in secret}
