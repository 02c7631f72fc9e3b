"""A cgroup for each attempt, where the daemon was given one to manage. No process can leave it by forking."""

import os
import signal
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from task_agent.node.attempts.processes import KILL_PATIENCE_S, Unkillable


@cache
def _delegated() -> Path | None:
    """Return the daemon's own cgroup, if it may create cgroups there."""
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    for mount in ("/sys/fs/cgroup", "/sys/fs/cgroup/unified"):
        path = Path(mount, own)
        with suppress(OSError):
            # Root may write to any cgroup, but only one that systemd marked is its to manage.
            marked = os.getuid() != 0 or any(name.endswith(".delegate") for name in os.listxattr(path))
            if marked and (path / "cgroup.controllers").exists() and os.access(path / "cgroup.procs", os.W_OK):
                return path
    return None


def create(name: str) -> str | None:
    """Create a cgroup and return its path, or None if the daemon may not create any."""
    parent = _delegated()
    if parent:
        with suppress(OSError):
            (parent / name).mkdir(exist_ok=True)
            return str(parent / name)
    return None


def remove(name: str) -> None:
    """Kill the processes in a cgroup and remove it. Raise Unkillable if one survives."""
    deadline = time.monotonic() + KILL_PATIENCE_S
    parent = _delegated()
    if parent and (parent / name).exists():
        groups = sorted((members.parent for members in (parent / name).rglob("cgroup.procs")), reverse=True)
        for group in groups:
            while pids := (group / "cgroup.procs").read_text().split():
                if time.monotonic() > deadline:
                    raise Unkillable(map(int, pids))
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
                time.sleep(0.01)
            with suppress(OSError):
                group.rmdir()
