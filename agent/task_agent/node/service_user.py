"""Acting as the user that owns the packaged service."""

import os
import pwd

from task_agent.node.paths import Paths


def is_service_user(paths: Paths) -> bool:
    """Return whether this process runs as the daemon's user. It always does for a daemon that is not packaged."""
    return not paths.packaged or os.geteuid() == paths.state.stat().st_uid


def become_service_user(paths: Paths) -> bool:
    """Switch from root to the service's user, and return whether this process now runs as that user.

    Files that root made in the state folder would lock the daemon out.
    """
    if not is_service_user(paths) and os.geteuid() == 0:
        user = pwd.getpwuid(paths.state.stat().st_uid)
        os.chdir("/")
        os.initgroups(user.pw_name, user.pw_gid)
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)
        os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
    return is_service_user(paths)
