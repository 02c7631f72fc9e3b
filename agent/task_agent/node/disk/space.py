"""How much room is left."""

import os
import tempfile
from pathlib import Path

from task_agent.model.settings import DiskSettings
from task_agent.node.disk.files import restore_access
from task_agent.node.paths import Paths

# Below this, a failed write is put down to the disk.
FULL = DiskSettings(min_free=16 << 20, min_free_inodes=100)


def folder_low_on_space(paths: Paths, needed: DiskSettings) -> Path | None:
    """The folder, state or cache, whose file system has fewer bytes or inodes free than are needed."""
    for folder in (paths.tasks, paths.cache):
        folder.mkdir(parents=True, exist_ok=True)  # people do delete caches
        room = os.statvfs(folder)
        counts_inodes = room.f_files > 0
        if room.f_bavail * room.f_frsize < needed.min_free or (
            counts_inodes and room.f_favail < needed.min_free_inodes
        ):
            return folder
    return None


def storage_problem(paths: Paths) -> str | None:
    """Why no attempt can be set up just now, through no fault of its own. It tries a write to find out."""
    try:
        restore_access(paths.tasks)
        if full := folder_low_on_space(paths, FULL):
            return f"the disk that holds {full} is full"
        for folder in (paths.tasks, paths.cache):
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"?")
    except OSError as error:
        return f"the agent's folders cannot be written: {error}"
    return None
