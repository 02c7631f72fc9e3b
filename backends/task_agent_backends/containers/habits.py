"""What only running an image can tell: who its user is, and what its entry point does with a command."""

import os
import shlex
from functools import partial
from pathlib import Path

import msgspec

from task_agent.backend import Job, PrepareFailed
from task_agent.envs import cache_key, memoize
from task_agent_backends.containers.containers import Containers
from task_agent_backends.containers.control import INSIDE, command
from task_agent_backends.containers.engine import Refused, Spec
from task_agent_backends.containers.images import cancellable
from task_agent_backends.containers.values import Mount

ENTRYPOINT_TIMEOUT_S = 45.0
_DECISIVE = ("image", "user", "userns_mode", "cap_drop", "cap_add", "privileged", "read_only")
# Run before the entry point, and again by it, since it may change the user. Its argument says which.
_PROBE = f"""\
: >{INSIDE}/out/$1
{{
    echo "user $(id -u):$(id -g)"
    echo "home $HOME"
    echo "writable $([ -w "$HOME" ] && echo yes)"
    echo "unhindered $([ -w {INSIDE}/out/locked ] && echo yes)"
    echo "$1 $(command -v bash || echo /bin/sh)"
}} >>{INSIDE}/record
"""


class Habits(msgspec.Struct):
    user: str  # "UID:GID" inside
    host_uid: int  # of the files that it makes
    unhindered: bool  # it can use the agent's files as they are
    home: str  # empty if it needs one
    shell: str
    passes_command: bool  # its entry point runs its arguments
    certain: bool  # not if the entry point failed: it may only have lacked this task's variables or mounts


def habits(containers: Containers, job: Job, spec: Spec, entrypoint: list[str]) -> Habits:
    """Found once for each image, user and set of mount points."""
    mount_points = sorted(mount.target for mount in spec["mounts"])
    decisive = [*map(spec.get, _DECISIVE), spec["environment"].get("HOME"), mount_points, entrypoint]
    key = cache_key("habits", containers.engine.host, os.geteuid(), decisive)
    observe = partial(_observe, containers, job, spec, entrypoint)
    return memoize(job.setup, key, Habits, observe, lambda found: found.certain)


def _observe(containers: Containers, job: Job, spec: Spec, entrypoint: list[str]) -> Habits:
    """The entry point may be any program, so it gets no network, no GPU and nothing to write to."""
    engine, name = containers.engine, containers.name(job.attempt, "probe")
    control = containers.control(job.attempt, "probe")
    # As for a task: in the image's own folder, and with words that survive an unquoted $@.
    look = f"/bin/sh {INSIDE}/probe.sh"
    control.create(f"{look} before; exec {shlex.join(entrypoint)} {look} after", cwd=".")
    control.put("probe.sh", _PROBE.encode())
    out = control.path / "out"
    out.mkdir()
    out.chmod(0o777)
    control.put("out/locked", b"", 0o600)
    own = map(containers.outside, [*control.mounts(), Mount("bind", str(out), f"{INSIDE}/out")])
    probe = {key: spec[key] for key in (*_DECISIVE, "security_opt") if key in spec}
    probe |= {"entrypoint": command(), "network_mode": "none"}
    probe["environment"] = {**spec["environment"], "NVIDIA_VISIBLE_DEVICES": "void"}
    probe["mounts"] = [
        *(mount._replace(read_only=mount.kind == "bind") for mount in spec["mounts"] if mount.kind != "volume"),
        *own,
    ]
    engine.create(name, probe)
    try:
        engine.start(name)
        ended = cancellable(job.setup, lambda: engine.wait(name), ENTRYPOINT_TIMEOUT_S)
        record = control.record()
        if "before" not in record:
            raise Refused(control.read("log") or engine.output(name) or "it printed nothing")
    except Refused as error:
        hint = "an image needs /bin/sh and this machine's architecture, and the engine must see the agent's folders"
        raise PrepareFailed(f"the image cannot run a command: {error.message}", hint) from error
    finally:
        engine.remove(name)
    passes = "after" in record or not entrypoint
    if not passes:
        job.setup.say(control.read("log"))
    host_uid = (out / ("after" if "after" in record else "before")).lstat().st_uid
    home = record["home"] if record["writable"] or _is_chosen(record["home"], spec) else ""
    certain = passes or not ended or record.get("exited") == "0"
    return Habits(record["user"], host_uid, bool(record["unhindered"]), home, record["before"], passes, certain)


def _is_chosen(home: str, spec: Spec) -> bool:
    """A home that the arguments name or furnish is kept, although the trial cannot write to it."""
    targets = [Path(mount.target) for mount in spec["mounts"]]
    mounted = any(target.is_relative_to(home) or Path(home).is_relative_to(target) for target in targets)
    return "HOME" in spec["environment"] or (mounted and home not in ("", "/"))
