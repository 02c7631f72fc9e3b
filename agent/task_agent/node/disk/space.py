"""Checking that the agent's folders have free space and can be written."""

import errno
import os
import tempfile
from pathlib import Path

from task_agent.model.settings import DiskSettings
from task_agent.node.disk.files import restore_access
from task_agent.node.paths import Paths

# Below this, a failed write is blamed on the disk.
_FULL = DiskSettings(min_free=16 << 20, min_free_inodes=100)


def folder_low_on_space(paths: Paths, needed: DiskSettings) -> Path | None:
    """Return the tasks' or the cache's folder if its file system has too few bytes or inodes free, or else None."""
    for folder in (paths.tasks, paths.cache):
        folder.mkdir(parents=True, exist_ok=True)  # people do delete caches
        status = os.statvfs(folder)
        lacks_bytes = status.f_bavail * status.f_frsize < needed.min_free
        lacks_inodes = status.f_files > 0 and status.f_favail < needed.min_free_inodes  # some do not count inodes
        if lacks_bytes or lacks_inodes:
            return folder
    return None


def read_only_disk(paths: Paths) -> str | None:
    """Return a message if a disk of the agent's folders is read-only or has failed. Quick, and creates no file."""
    for folder in (paths.internal, paths.tasks, paths.cache):
        try:
            os.utime(folder)  # a file system that has given up after an error may still be listed as writable
        except OSError as error:
            if error.errno in (errno.EROFS, errno.EIO):
                return f"the disk that holds {folder} is read-only or has failed; `dmesg` says why"
    return None


def storage_problem(paths: Paths) -> str | None:
    """Return why the disks allow no attempt to be set up just now, or None if they do. This tries a write."""
    try:
        restore_access(paths.tasks)
        if full := folder_low_on_space(paths, _FULL):
            return f"the disk that holds {full} is full"
        for folder in (paths.tasks, paths.cache):
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"?")
    except OSError as error:
        return read_only_disk(paths) or f"the agent's folders cannot be written: {error}"
    return None
