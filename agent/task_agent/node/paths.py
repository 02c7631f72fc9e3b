"""Where configuration, state, caches and sockets live."""

import os
from functools import cache as memoize
from pathlib import Path
from typing import NamedTuple

from task_agent.model.errors import TaskAgentError

SERVICE_USER = "task-agent"  # and its group
SERVICE_STATE = "/var/lib/task-agent"
SERVICE_CONFIG = "/etc/task-agent"
_PACKAGE = "/usr/lib/task-agent/pyvenv.cfg"  # unlike those folders, it goes when the package is removed


class Paths(NamedTuple):
    config: Path
    state: Path
    cache: Path

    @classmethod
    def find(cls) -> "Paths":
        """Where the package is installed, everyone means its service: a second daemon would double-book the GPUs."""
        config, state = os.environ.get("TASK_AGENT_CONFIG_DIR"), os.environ.get("TASK_AGENT_STATE_DIR")
        if not state and os.path.exists(_PACKAGE):
            state = SERVICE_STATE
        if state == SERVICE_STATE:
            config = config or SERVICE_CONFIG
            if os.path.isdir(state) and not os.access(state, os.X_OK):
                raise _not_a_member()
        cache = os.environ.get("TASK_AGENT_CACHE_DIR") or (state and f"{state}/cache")
        if not (config and state and cache):
            from platformdirs.unix import Unix

            xdg = Unix("task-agent")
            config, state, cache = (
                config or xdg.user_config_dir,
                state or xdg.user_state_dir,
                cache or xdg.user_cache_dir,
            )
        found = cls(*(Path(os.path.abspath(os.path.expanduser(path))) for path in (config, state, cache)))
        return found._replace(cache=_resolved(found.cache))

    def environment(self) -> dict[str, str]:
        """Makes `find` give these paths in a child process."""
        return {
            "TASK_AGENT_CONFIG_DIR": str(self.config),
            "TASK_AGENT_STATE_DIR": str(self.state),
            "TASK_AGENT_CACHE_DIR": str(self.cache),
        }

    def create(self) -> None:
        """Folders that exist keep their modes: those of `run` and `tasks` decide who else may use the daemon."""
        for folder in (self.state, self.cache, self.run, self.spool, self.internal, self.tasks):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    @property
    def packaged(self) -> bool:
        """Whether these belong to the packaged service, which a user of its own runs."""
        return str(self.state) == SERVICE_STATE

    @property
    def start_command(self) -> str:
        return "sudo systemctl start task-agent" if self.under_systemd else "task-agent daemon --detached"

    @property
    def under_systemd(self) -> bool:
        """The package may also be installed in a container image, which has no systemd."""
        return self.packaged and os.path.isdir("/run/systemd/system")

    @property
    def run(self) -> Path:
        """Holds the control socket."""
        return self.state / "run"

    @property
    def spool(self) -> Path:
        """Where clients leave the objects of a snapshot."""
        return self.run / "spool"

    @property
    def internal(self) -> Path:
        """For the daemon's user alone: database, snapshots, profiles, and the sockets of workers and circus."""
        return self.state / "internal"

    @property
    def tasks(self) -> Path:
        return _resolved(self.state / "tasks")

    @property
    def records(self) -> Path:
        """The agent's tree, with a folder for each attempt. It shares a file system with the tasks' own trees."""
        return self.tasks / ".agent" / "attempts"

    @property
    def live(self) -> Path:
        """Has a file for each attempt that a worker holds."""
        return self.tasks / ".agent" / "live"

    @property
    def interrupted(self) -> Path:
        """Holds the boot id from `drain --interrupt` on. While that is this boot's, nothing is started."""
        return self.internal / "interrupted"

    @property
    def snapshots(self) -> Path:
        return self.internal / "snapshots"

    @property
    def trash(self) -> Path:
        """What is moved here is deleted in the background."""
        return self.tasks / ".trash"


@memoize
def _resolved(path: Path) -> Path:
    """A folder may be a link to another disk. Containers and cluster nodes know it only by the real path."""
    return Path(os.path.realpath(path))


def _not_a_member() -> TaskAgentError:
    import grp
    import pwd

    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = "USER"
    if user in grp.getgrgid(os.stat(SERVICE_STATE).st_gid).gr_mem:
        hint = f"log in again, or run: newgrp {SERVICE_USER}"
        return TaskAgentError(f"you joined the group {SERVICE_USER} after this session began", hint)
    return TaskAgentError(
        f"this machine runs task-agent as a service, which only the group {SERVICE_USER} may use",
        f"run `sudo usermod -aG {SERVICE_USER} {user}`, then log in again",
    )
