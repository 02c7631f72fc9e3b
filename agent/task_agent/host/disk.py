"""How much room is left."""

import os
from pathlib import Path

from task_agent.host.paths import Paths
from task_agent.model.settings import DiskSettings

# Below this, a failed write is put down to the disk.
FULL = DiskSettings(min_free=16 << 20, min_free_inodes=100)


def short_of_room(paths: Paths, needed: DiskSettings) -> Path | None:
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
