"""Naming attempts' containers, removing them, and restoring the ownership of the files that they wrote."""

import logging
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from task_agent.backend import BackendContext, TaskAgentError, write_atomically
from task_agent_backends.containers import access
from task_agent_backends.containers.control import INSIDE, ControlFolder, init_command
from task_agent_backends.containers.engine import ContainerSpec, Engine, EngineError
from task_agent_backends.images.values import ContainerMount

log = logging.getLogger(__name__)
_BACKGROUND = "background"
# Gives paths to the owner of a folder, by the numbers that hold inside the container. Its group may have none there.
_CHOWN_FUNCTIONS = """\
owner() { set -- $(ls -ndL "$1"); echo "$3:$4"; }
give() { _to=$(owner "$1"); shift; chown -hR "$_to" "$@" 2>/dev/null || chown -hR "${_to%:*}" "$@"; }
"""


class WritableMounts(msgspec.Struct):
    """The folders that an attempt's containers may write to. It is saved first, so that a later worker can clean up."""

    image: str
    own: list[str] = []  # everything in these is given to the agent's user
    shared: list[str] = []  # others write there too: only what `uid` has made there since `since` is touched
    uid: int = 0
    since: float = 0


@dataclass(frozen=True)
class ContainerManager:
    """This agent's containers. They are found by name, since a label would pass into any image made from one."""

    engine: Engine
    context: BackendContext
    host_paths: dict[str, str]

    @property
    def _prefix(self) -> str:
        return f"task-agent-{self.context.agent_id}-"

    def name(self, attempt: str, role: str = "task") -> str:
        return f"{self._prefix}{attempt}-{role}"

    def control(self, attempt: str, role: str = "task") -> ControlFolder:
        return ControlFolder(self.context.folder(attempt).scratch / role)

    def for_engine(self, mount: ContainerMount) -> ContainerMount:
        """Return the mount with its source as the engine sees it, for an agent that is itself in a container."""
        for inner, outer in self.host_paths.items():
            if Path(mount.source).is_relative_to(inner):
                return mount._replace(source=str(outer / Path(mount.source).relative_to(inner)))
        return mount

    def record_mounts(self, attempt: str, writable: WritableMounts) -> None:
        self._mounts_file(attempt).parent.mkdir(exist_ok=True)
        write_atomically(self._mounts_file(attempt), msgspec.json.encode(writable), durable=False)

    def clear(self, attempt: str) -> None:
        """Remove the attempt's containers, and restore the ownership of what they wrote."""
        if self._mounts_file(attempt).exists():
            for name in self.engine.names(self.name(attempt, "")):
                self.engine.remove(name)
            self.restore_ownership(attempt)

    def restore_ownership(self, attempt: str) -> None:
        """Give the files that the containers' user wrote to the owners of the folders that hold them."""
        writable = msgspec.json.decode(self._mounts_file(attempt).read_bytes(), type=WritableMounts)
        to_chown = {INSIDE: [path for folder in writable.own for path in access.owned_by_others(Path(folder))]}
        for folder in writable.shared:
            if os.path.isdir(folder) and os.stat(folder).st_uid != writable.uid:
                to_chown[folder] = list(access.created_by(Path(folder), writable.uid, writable.since))
        if any(to_chown.values()):
            self._change_owners(attempt, writable, to_chown)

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

    def run_in_background(self, image: str, argv: Sequence[str], mounts: Sequence[ContainerMount]) -> None:
        """Start work on the agent's caches, in a container that outlives the attempt and cleans up after itself."""
        written = shlex.join(mount.target for mount in mounts if not mount.read_only)
        script = f'{_CHOWN_FUNCTIONS}"$@"; for _folder in {written}; do give "$_folder" "$_folder"; done'
        spec = self._as_root(image, ["/bin/sh", "-c", script, "sh", *argv], mounts)
        name = self.name(_BACKGROUND, os.urandom(4).hex())
        try:
            self.engine.create(name, {**spec, "auto_remove": True})
            self.engine.start(name)
        except TaskAgentError as error:
            log.warning("%s: %s", name, error)

    def _mounts_file(self, attempt: str) -> Path:
        return self.context.folder(attempt).scratch / "lent"

    def _change_owners(self, attempt: str, writable: WritableMounts, to_chown: dict[str, list[str]]) -> None:
        """Give each list of paths to the owner of its key. Only root may do that, so a container does."""
        batches = [
            [folder, *paths[at : at + 200]] for folder, paths in to_chown.items() for at in range(0, len(paths), 200)
        ]
        control, name = self.control(attempt, "owner"), self.name(attempt, "owner")
        control.create(_CHOWN_FUNCTIONS + "\n".join(f"give {shlex.join(batch)}" for batch in batches))
        folders = [
            ContainerMount("bind", os.path.realpath(path), path)
            for path in {*writable.own, *writable.shared}
            if os.path.exists(path)
        ]
        try:
            self.engine.create(name, self._as_root(writable.image, init_command(), [*control.mounts(), *folders]))
            self.engine.start(name)
            self.engine.wait(name)
        except EngineError as error:
            control.put("log", error.message.encode())
        self.engine.remove(name)
        left = [path for folder in writable.own for path in access.owned_by_others(Path(folder))]
        if left:
            log.warning("%s still belongs to a container's user: %s", left[0], control.read("log"))

    def _as_root(self, image: str, argv: Sequence[str], mounts: Sequence[ContainerMount]) -> ContainerSpec:
        return {
            "image": image,
            "entrypoint": argv,
            "user": "0:0",
            "userns_mode": "host",
            "network_mode": "none",
            "working_dir": "/",
            "environment": {"NVIDIA_VISIBLE_DEVICES": "void"},
            "mounts": [self.for_engine(mount) for mount in mounts],
        }
