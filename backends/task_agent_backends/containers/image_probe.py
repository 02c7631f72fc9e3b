"""Running an image once, to learn who its user is and what its entry point does with a command."""

import os
import shlex
from functools import partial
from pathlib import Path

import msgspec

from task_agent import envs
from task_agent.backend import Job, PrepareFailed
from task_agent_backends.containers.control import INSIDE, init_command
from task_agent_backends.containers.engine import ContainerSpec, EngineError
from task_agent_backends.containers.manager import ContainerManager
from task_agent_backends.images.values import ContainerMount

ENTRYPOINT_TIMEOUT_S = 45.0
_RELEVANT_KEYS = ("image", "user", "userns_mode", "cap_drop", "cap_add", "privileged", "read_only")
# Run before the entry point, and again by it, since it may change the user. Its argument says which.
_PROBE = f"""\
: >{INSIDE}/out/$1
{{
    echo "user $(id -u):$(id -g)"
    echo "home $HOME"
    echo "writable $([ -w "$HOME" ] && echo yes)"
    echo "unlocked $([ -w {INSIDE}/out/locked ] && echo yes)"
    echo "$1 $(command -v bash || echo /bin/sh)"
}} >>{INSIDE}/record
"""


class ImageProbe(msgspec.Struct):
    """What a trial run has shown about an image and its user."""

    user: str  # "UID:GID" inside
    host_uid: int  # of the files that it makes
    has_agents_rights: bool  # it can use the agent's files without an ACL
    home: str | None  # None if it has none that it can use
    shell: str
    passes_command: bool  # its entry point runs its arguments
    cacheable: bool  # not if the entry point failed: it may only have lacked this task's variables or mounts


def probe_image(containers: ContainerManager, job: Job, spec: ContainerSpec, entrypoint: list[str]) -> ImageProbe:
    """Return what a trial run shows. It is cached for each image, user and set of mount points."""
    mount_points = sorted(mount.target for mount in spec["mounts"])
    relevant = [*map(spec.get, _RELEVANT_KEYS), spec["environment"].get("HOME"), mount_points, entrypoint]
    key = envs.cache_key("image probe", containers.engine.host, os.geteuid(), relevant)
    run_trial = partial(_run_trial, containers, job, spec, entrypoint)
    return envs.memoize(job.setup, key, ImageProbe, run_trial, lambda found: found.cacheable)


def _run_trial(containers: ContainerManager, job: Job, spec: ContainerSpec, entrypoint: list[str]) -> ImageProbe:
    """Run the trial. The entry point may be any program, so it gets no network, no GPU and nothing to write to."""
    engine, name = containers.engine, containers.name(job.attempt, "probe")
    control = containers.control(job.attempt, "probe")
    # As for a task: in the image's own folder, and with words that survive an unquoted $@.
    run_probe = f"/bin/sh {INSIDE}/probe.sh"
    control.create(f"{run_probe} before; exec {shlex.join(entrypoint)} {run_probe} after", cwd=".")
    control.put("probe.sh", _PROBE.encode())
    out = control.path / "out"
    out.mkdir()
    out.chmod(0o777)
    control.put("out/locked", b"", 0o600)
    own = map(containers.for_engine, [*control.mounts(), ContainerMount("bind", str(out), f"{INSIDE}/out")])
    probe = {key: spec[key] for key in (*_RELEVANT_KEYS, "security_opt") if key in spec}
    probe |= {"entrypoint": init_command(), "network_mode": "none"}
    probe["environment"] = {**spec["environment"], "NVIDIA_VISIBLE_DEVICES": "void"}
    probe["mounts"] = [
        *(mount._replace(read_only=mount.kind == "bind") for mount in spec["mounts"] if mount.kind != "volume"),
        *own,
    ]
    engine.create(name, probe)
    try:
        engine.start(name)
        ended = job.setup.wait_for(lambda: engine.wait(name), ENTRYPOINT_TIMEOUT_S)
        record = control.notes()
        if "before" not in record:
            raise EngineError(control.read("log") or engine.output(name) or "it printed nothing")
    except EngineError as error:
        hint = "an image needs /bin/sh and this machine's architecture, and the engine must see the agent's folders"
        raise PrepareFailed(f"the image cannot run a command: {error.message}", hint) from error
    finally:
        engine.remove(name)
    passes = "after" in record or not entrypoint
    if not passes:
        job.setup.say(control.read("log"))
    host_uid = (out / ("after" if "after" in record else "before")).lstat().st_uid
    home = record["home"] if record["writable"] or _is_chosen(record["home"], spec) else None
    exit = control.exit_record()
    cacheable = passes or not ended or bool(exit and exit.code == 0)
    return ImageProbe(record["user"], host_uid, bool(record["unlocked"]), home, record["before"], passes, cacheable)


def _is_chosen(home: str, spec: ContainerSpec) -> bool:
    """Return whether the arguments name or mount this home. It is then kept, though the trial cannot write to it."""
    targets = [Path(mount.target) for mount in spec["mounts"]]
    mounted = any(target.is_relative_to(home) or Path(home).is_relative_to(target) for target in targets)
    return "HOME" in spec["environment"] or (mounted and home not in ("", "/"))
