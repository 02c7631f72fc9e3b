"""Where configuration, state, caches and sockets live."""

import os
from functools import cache as memoize
from pathlib import Path
from typing import NamedTuple

from task_agent.model.errors import TaskAgentError

SERVICE_USER = "task-agent"  # and its group
SERVICE_STATE = "/var/lib/task-agent"
SERVICE_CONFIG = "/etc/task-agent"
_PACKAGE_MARKER = "/usr/lib/task-agent/pyvenv.cfg"  # unlike those folders, it is removed with the package


class Paths(NamedTuple):
    """The agent's three top folders, and the places within them."""

    config: Path
    state: Path
    cache: Path

    @classmethod
    def find(cls) -> "Paths":
        """Return the folders from TASK_AGENT_*_DIR, else the packaged service's, else this user's.

        Where the package is installed, everyone uses its service, since a second daemon would double-book the GPUs.
        Raises TaskAgentError if this user may not use that service.
        """
        config, state = os.environ.get("TASK_AGENT_CONFIG_DIR"), os.environ.get("TASK_AGENT_STATE_DIR")
        if not state and os.path.exists(_PACKAGE_MARKER):
            state = SERVICE_STATE
        if state == SERVICE_STATE:
            config = config or SERVICE_CONFIG
            if os.path.isdir(state) and not os.access(state, os.X_OK):
                raise _not_in_group_error()
        cache = os.environ.get("TASK_AGENT_CACHE_DIR") or (state and f"{state}/cache")
        if not (config and state and cache):
            from platformdirs.unix import Unix

            xdg = Unix("task-agent")
            config = config or xdg.user_config_dir
            state = state or xdg.user_state_dir
            cache = cache or xdg.user_cache_dir
        found = cls(*(Path(os.path.abspath(os.path.expanduser(path))) for path in (config, state, cache)))
        return found._replace(cache=_resolved(found.cache))

    def environment(self) -> dict[str, str]:
        """Return the variables that make `find` return these paths in a child process."""
        return {
            "TASK_AGENT_CONFIG_DIR": str(self.config),
            "TASK_AGENT_STATE_DIR": str(self.state),
            "TASK_AGENT_CACHE_DIR": str(self.cache),
        }

    def create(self) -> None:
        """Create the folders. Existing ones keep their modes: `run` and `tasks` decide who may use the daemon."""
        for folder in (self.state, self.cache, self.run, self.internal, self.tasks):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    @property
    def packaged(self) -> bool:
        """Whether these are the folders of the packaged service, which runs as a user of its own."""
        return str(self.state) == SERVICE_STATE

    @property
    def start_command(self) -> str:
        """The command that starts this daemon, for hints."""
        return "sudo systemctl start task-agent" if self.under_systemd else "task-agent daemon --detached"

    @property
    def under_systemd(self) -> bool:
        """Whether systemd runs this daemon. The package may also be installed in a container, which has no systemd."""
        return self.packaged and os.path.isdir("/run/systemd/system")

    @property
    def run(self) -> Path:
        """The folder of the control socket."""
        return self.state / "run"

    @property
    def internal(self) -> Path:
        """The daemon's private files: database, snapshots, profiles, and the sockets of workers and circus."""
        return self.state / "internal"

    @property
    def tasks(self) -> Path:
        """The folder with each task's own files, by task id."""
        return _resolved(self.state / "tasks")

    @property
    def records(self) -> Path:
        """The agent's records, in a folder for each attempt. They are on the same file system as the tasks' files."""
        return self.tasks / ".agent" / "attempts"

    @property
    def live(self) -> Path:
        """The folder with a file for each attempt that a worker holds."""
        return self.tasks / ".agent" / "live"

    @property
    def interrupted(self) -> Path:
        """The file in which `drain --interrupt` writes the boot id. While that is this boot's, nothing is started."""
        return self.internal / "interrupted"

    @property
    def snapshots(self) -> Path:
        """The folder with each project's snapshot store."""
        return self.internal / "snapshots"

    @property
    def trash(self) -> Path:
        """The folder whose contents are deleted in the background."""
        return self.tasks / ".trash"


@memoize
def _resolved(path: Path) -> Path:
    """Return the real path. A folder may be a link to another disk, which containers and cluster nodes lack."""
    return Path(os.path.realpath(path))


def _not_in_group_error() -> TaskAgentError:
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
