"""The containers of one attempt: their names, and what must be undone after them."""

import logging
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from task_agent.backend import BackendContext
from task_agent.model.errors import TaskAgentError
from task_agent.node.disk.files import write_atomically
from task_agent_backends.containers import access
from task_agent_backends.containers.control import INSIDE, Control, command
from task_agent_backends.containers.engine import Engine, Refused, Spec
from task_agent_backends.containers.values import Mount

log = logging.getLogger(__name__)
_BACKGROUND = "background"
# Gives paths to the owner of a folder, by the numbers that hold inside the container. Its group may have none there.
_GIVE = """\
owner() { set -- $(ls -ndL "$1"); echo "$3:$4"; }
give() { _to=$(owner "$1"); shift; chown -hR "$_to" "$@" 2>/dev/null || chown -hR "${_to%:*}" "$@"; }
"""


class Lent(msgspec.Struct):
    """The folders that containers could write to. It is saved first, so that a later worker can take them back."""

    image: str
    own: list[str] = []
    shared: list[str] = []  # others write there too: only what `uid` has made there since `since` is touched
    uid: int = 0
    since: float = 0


@dataclass(frozen=True)
class Containers:
    """They are known by name, never by label: a label would pass into any image that is made from one of them."""

    engine: Engine
    context: BackendContext
    host_paths: dict[str, str]

    @property
    def _prefix(self) -> str:
        return f"task-agent-{self.context.agent_id}-"

    def name(self, attempt: str, role: str = "task") -> str:
        return f"{self._prefix}{attempt}-{role}"

    def control(self, attempt: str, role: str = "task") -> Control:
        return Control.of(self.context.folder(attempt), role)

    def outside(self, mount: Mount) -> Mount:
        """With the source as the engine knows it, for an agent that is itself in a container."""
        for inner, outer in self.host_paths.items():
            if Path(mount.source).is_relative_to(inner):
                return mount._replace(source=str(outer / Path(mount.source).relative_to(inner)))
        return mount

    def lend(self, attempt: str, lent: Lent) -> None:
        self._lent_file(attempt).parent.mkdir(exist_ok=True)
        write_atomically(self._lent_file(attempt), msgspec.json.encode(lent), durable=False)

    def clear(self, attempt: str) -> None:
        """Removes the attempt's containers, and makes what they wrote the agent's."""
        if self._lent_file(attempt).exists():
            for name in self.engine.names(self.name(attempt, "")):
                self.engine.remove(name)
            self.take_back(attempt)

    def take_back(self, attempt: str) -> None:
        lent = msgspec.json.decode(self._lent_file(attempt).read_bytes(), type=Lent)
        strays = {INSIDE: [path for folder in lent.own for path in access.foreign(Path(folder))]}
        for folder in lent.shared:
            if os.path.isdir(folder) and os.stat(folder).st_uid != lent.uid:
                strays[folder] = list(access.written(Path(folder), lent.uid, lent.since))
        if any(strays.values()):
            self._change_owners(attempt, lent, strays)

    def sweep(self, live: Callable[[str], bool]) -> None:
        for name in self.engine.names(self._prefix):
            attempt = name.removeprefix(self._prefix).partition("-")[0]
            if attempt == _BACKGROUND:
                state = self.engine.state(name)
                wanted = state is not None and state.running
            else:
                wanted = live(attempt)
            if not wanted:
                self.engine.remove(name)

    def in_background(self, image: str, argv: Sequence[str], mounts: Sequence[Mount]) -> None:
        """Work on the agent's caches that outlives the attempt, and tidies up after itself."""
        written = shlex.join(mount.target for mount in mounts if not mount.read_only)
        script = f'{_GIVE}"$@"; for _folder in {written}; do give "$_folder" "$_folder"; done'
        spec = self._as_root(image, ["/bin/sh", "-c", script, "sh", *argv], mounts)
        name = self.name(_BACKGROUND, os.urandom(4).hex())
        try:
            self.engine.create(name, {**spec, "auto_remove": True})
            self.engine.start(name)
        except TaskAgentError as error:
            log.warning("%s: %s", name, error)

    def _lent_file(self, attempt: str) -> Path:
        return self.context.folder(attempt).scratch / "lent"

    def _change_owners(self, attempt: str, lent: Lent, strays: dict[str, list[str]]) -> None:
        """Only root may give a file away, so a container does it."""
        batches = [[like, *paths[at : at + 200]] for like, paths in strays.items() for at in range(0, len(paths), 200)]
        control, name = self.control(attempt, "owner"), self.name(attempt, "owner")
        control.create(_GIVE + "\n".join(f"give {shlex.join(batch)}" for batch in batches))
        folders = [
            Mount("bind", os.path.realpath(path), path) for path in {*lent.own, *lent.shared} if os.path.exists(path)
        ]
        try:
            self.engine.create(name, self._as_root(lent.image, command(), [*control.mounts(), *folders]))
            self.engine.start(name)
            self.engine.wait(name)
        except Refused as error:
            control.put("log", error.message.encode())
        self.engine.remove(name)
        if left := [path for folder in lent.own for path in access.foreign(Path(folder))]:
            log.warning("%s still belongs to a container's user: %s", left[0], control.read("log"))

    def _as_root(self, image: str, argv: Sequence[str], mounts: Sequence[Mount]) -> Spec:
        return {
            "image": image,
            "entrypoint": argv,
            "user": "0:0",
            "userns_mode": "host",
            "network_mode": "none",
            "working_dir": "/",
            "environment": {"NVIDIA_VISIBLE_DEVICES": "void"},
            "mounts": [self.outside(mount) for mount in mounts],
        }
