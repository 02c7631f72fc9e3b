"""Repairing what a task or an accident has done to the daemon's own folders and small files."""

import logging
import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from task_agent.backend.loading import agent_id
from task_agent.dispatcher.store import Store, StoreDamaged, StoreFailed
from task_agent.node.disk.files import remove_tree
from task_agent.node.paths import Paths

log = logging.getLogger(__name__)


class FolderModes:
    """Keeps the shared folders open. A task runs as the daemon's user, so it can `chmod` those above its own."""

    def __init__(self, paths: Paths) -> None:
        # Each comes after the one that holds it.
        shared = (paths.state, paths.run, paths.internal, paths.cache, paths.tasks)
        self._folders = (*shared, paths.records.parent, paths.records, paths.live, paths.trash)
        self._last_good: dict[Path, int] = {}

    def restore(self) -> None:
        """Give each folder that its owner cannot use its last good mode, which also says who else may enter."""
        for folder in self._folders:
            with suppress(OSError):  # it is yet to be made, or its disk is read-only
                mode = stat.S_IMODE(os.stat(folder).st_mode)
                if mode & stat.S_IRWXU == stat.S_IRWXU:
                    self._last_good[folder] = mode
                else:
                    folder.chmod(self._last_good.get(folder, mode | stat.S_IRWXU))
                    log.warning("%s had been given the mode %03o, and is open again", folder, mode)


def repair_state_folder(paths: Paths) -> None:
    """Make the state folder usable, before the daemon starts."""
    FolderModes(paths).restore()
    paths.create()
    with suppress(OSError):
        remove_tree(paths.run / "spool")  # where the clients of protocol 1 left their snapshots
    _repair_files(paths)


def repair_files_and_agent_id(paths: Paths, store: Store) -> None:
    """Repair what can go wrong while the daemon runs. Raises StoreDamaged."""
    _repair_files(paths)
    try:
        _restore_agent_id(paths, store)
    except StoreDamaged:
        raise
    except (StoreFailed, OSError):  # the disk is full or read-only, which `status` reports
        return


def _repair_files(paths: Paths) -> None:
    """Remove whatever has taken the place of a lock, a socket or a marker file, and restore their owner's access."""
    expected: list[tuple[Path, str, Callable[[int], bool]]] = [
        (paths.run, "supervisor.pid", stat.S_ISREG),
        (paths.run, "*.restarts", stat.S_ISREG),
        (paths.run, "control", stat.S_ISSOCK),
        (paths.run, "profiles", stat.S_ISDIR),
        (paths.internal, "*.lock", stat.S_ISREG),
        (paths.internal, "interrupted", stat.S_ISREG),
        (paths.internal, "workers", stat.S_ISSOCK),
        (paths.internal, "circus*", stat.S_ISSOCK),
        (paths.internal, "tasks.db-*", stat.S_ISREG),
        (paths.internal, "tasks.db", lambda mode: True),  # only its mode; the store sees to the rest
        (paths.records.parent, "counters", stat.S_ISREG),
        (paths.tasks, paths.trash.name, stat.S_ISDIR),
    ]
    for folder, pattern, is_right_kind in expected:
        for path in folder.glob(pattern):
            with suppress(OSError):
                mode = path.stat().st_mode
                needed = stat.S_IRWXU if stat.S_ISDIR(mode) else stat.S_IRUSR | stat.S_IWUSR
                if not is_right_kind(mode):
                    remove_tree(path)
                    log.warning("%s was not what it should be, and has been removed", path)
                elif mode & needed != needed:
                    path.chmod(stat.S_IMODE(mode) | needed)


def _restore_agent_id(paths: Paths, store: Store) -> None:
    """Restore the link that holds the agent's id from its copy in the database. Backends find attempts by that id."""
    link, remembered = paths.internal / "agent-id", store.recall("agent id", str)
    current = os.readlink(link) if link.is_symlink() else None
    is_well_formed = current and re.fullmatch("[0-9a-f]{10}", current)
    if not is_well_formed or (remembered and current != remembered):
        if os.path.lexists(link):
            remove_tree(link)
        if remembered:
            link.symlink_to(remembered)
    if not remembered:
        store.remember("agent id", agent_id(paths))
