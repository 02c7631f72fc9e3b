"""Finding, moving and discarding a task's two folders: its own files, and the agent's records of it."""

import logging
import os
from pathlib import Path

from task_agent.dispatcher.store import TaskRow
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.attempts.layout_migration import move_format_1_records
from task_agent.node.disk.files import move_aside, move_to_trash, restore_access
from task_agent.node.paths import Paths

log = logging.getLogger(__name__)


def move_foreign_folders_aside(paths: Paths, task: str) -> None:
    """Rename whatever already has a new task's id: another task wrote it, or a database that was lost knew it.

    It must not be taken for this task's result, nor be deleted with that.
    """
    for folder in (paths.tasks / task, paths.records / task):
        kept_as = move_aside(folder)
        if kept_as:
            log.info("task %s: what was there under its id is kept as %s", task, kept_as)


def folders_of(paths: Paths, row: TaskRow) -> list[Path]:
    """Return the task's folders. One without attempts has none: whatever has its id is somebody else's."""
    return [paths.tasks / row.id, paths.records / row.id] if row.attempts else []


def discard_files(paths: Paths, row: TaskRow) -> None:
    """Move the task's own files and its environments to the trash, and keep its logs."""
    for number in range(1, row.attempts + 1):
        attempt_id = f"{row.id}.{number}"
        if AttemptFolder.of(paths, attempt_id).has_format_1:
            move_old_records(paths, attempt_id)
        move_to_trash(AttemptFolder.of(paths, attempt_id).layer, paths.trash)
    move_to_trash(paths.tasks / row.id, paths.trash)


def move_old_records(paths: Paths, attempt_id: str) -> None:
    """Move a closed format 1 attempt's records to the agent's tree. Safe to repeat."""
    folder = AttemptFolder.of(paths, attempt_id)
    for closable in (folder.tree, folder.workspace):
        if os.path.lexists(closable):
            restore_access(closable)
    move_format_1_records(paths, attempt_id)
