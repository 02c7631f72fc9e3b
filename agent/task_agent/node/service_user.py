"""Acting as the packaged service's user."""

import os
import pwd

from task_agent.node.paths import Paths


def is_service_user(paths: Paths) -> bool:
    return not paths.packaged or os.geteuid() == paths.state.stat().st_uid


def become_service_user(paths: Paths) -> bool:
    """Returns whether this process now is that user. Root's own files in the state folder would lock the daemon out."""
    if not is_service_user(paths) and os.geteuid() == 0:
        user = pwd.getpwuid(paths.state.stat().st_uid)
        os.chdir("/")
        os.initgroups(user.pw_name, user.pw_gid)
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)
        os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
    return is_service_user(paths)
