"""What only running an image can tell: who its user is, and what its entry point does with a command."""

import hashlib
import os
import shlex
from contextlib import suppress

import msgspec

from task_agent.backend import Job, PrepareFailed
from task_agent.host.files import write_whole
from task_agent_backends.containers.arguments import Mount
from task_agent_backends.containers.containers import Containers
from task_agent_backends.containers.control import INSIDE, command
from task_agent_backends.containers.engine import Refused, Spec
from task_agent_backends.containers.images import cancellable

ENTRYPOINT_TIMEOUT_S = 45.0
_DECISIVE = ("image", "user", "userns_mode", "cap_drop", "cap_add", "privileged", "read_only")
_PROBE = f"""\
: >{INSIDE}/out/owner
{{
    echo "user $(id -u):$(id -g)"
    echo "shell $(command -v bash || echo /bin/sh)"
    [ -w "$HOME" ] && echo "home $HOME"
    [ -w {INSIDE}/out/locked ] && echo unhindered
}} >>{INSIDE}/record
"""


class Habits(msgspec.Struct):
    user: str  # "UID:GID" inside
    host_uid: int  # of the files that it makes
    unhindered: bool  # it can use the agent's files as they are
    home: str  # empty if it has none to write to
    shell: str
    passes_command: bool  # its entry point runs its arguments


def habits(containers: Containers, job: Job, spec: Spec, entrypoint: list[str]) -> Habits:
    """Found once for each image and user."""
    facts = [containers.engine.host, os.geteuid(), _PROBE, entrypoint, *map(spec.get, _DECISIVE)]
    key = hashlib.sha256(repr([*facts, spec["environment"].get("HOME")]).encode()).hexdigest()[:32]
    note = containers.context.paths.cache / "notes" / f"image-{key}"
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(note.read_bytes(), type=Habits)
    found, certain = _observe(containers, job, spec, entrypoint)
    if certain:
        note.parent.mkdir(parents=True, exist_ok=True)
        write_whole(note, msgspec.json.encode(found), durable=False)
    return found


def _observe(containers: Containers, job: Job, spec: Spec, entrypoint: list[str]) -> tuple[Habits, bool]:
    """The entry point may be any program, so it gets no network, no GPU and nothing to write to."""
    engine, name = containers.engine, containers.name(job.attempt, "probe")
    control = containers.control(job.attempt, "probe")
    control.create(f"{_PROBE}exec {shlex.join([*entrypoint, '/bin/sh', '-c', f'echo passed >>{INSIDE}/record'])}")
    out = control.path / "out"
    out.mkdir()
    out.chmod(0o777)
    control.put("out/locked", b"", 0o600)
    own = map(containers.outside, [*control.mounts(), Mount("bind", str(out), f"{INSIDE}/out")])
    probe = {key: spec[key] for key in (*_DECISIVE, "security_opt") if key in spec}
    probe |= {"entrypoint": command(), "network_mode": "none", "working_dir": "/"}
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
        if "shell" not in record:
            raise Refused(control.read("log") or engine.output(name) or "it printed nothing")
    except Refused as error:
        hint = "an image needs /bin/sh and this machine's architecture, and the engine must see the agent's folders"
        raise PrepareFailed(f"the image cannot run a command: {error.message}", hint) from error
    finally:
        engine.remove(name)
    passes = "passed" in record or not entrypoint
    if not passes:
        job.setup.say(control.read("log"))
    host_uid = (out / "owner").lstat().st_uid
    found = Habits(record["user"], host_uid, "unhindered" in record, record.get("home", ""), record["shell"], passes)
    # An entry point that failed may only have lacked this task's variables or mounts.
    return found, passes or not ended or record.get("exited") == "0"
