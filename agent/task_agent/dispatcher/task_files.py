"""A task's folders in both trees, as the dispatcher sets them aside and gives them up."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from task_agent.dispatcher.store import TaskRow
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.attempts.layout_migration import move_format_1_records
from task_agent.node.disk.files import move_to_trash, restore_access
from task_agent.node.paths import Paths

log = logging.getLogger(__name__)


def set_aside(paths: Paths, task: str) -> None:
    """Renames what already has a new task's id: another task wrote it, or a database that was lost knew it.

    It must not be taken for this task's result, nor be deleted with that.
    """
    suffix = f"-before-{time.time_ns()}"
    for folder in (paths.tasks / task, paths.records / task):
        with suppress(FileNotFoundError):
            log.info("task %s: what was there under its id is kept as %s", task, folder.rename(f"{folder}{suffix}"))


def folders_of(paths: Paths, row: TaskRow) -> list[Path]:
    """A task that never had an attempt has none: whatever has its id is somebody else's."""
    return [paths.tasks / row.id, paths.records / row.id] if row.attempts else []


def discard_files(paths: Paths, row: TaskRow) -> None:
    """Gives up the task's tree and its environments, and keeps its logs."""
    for number in range(1, row.attempts + 1):
        attempt_id = f"{row.id}.{number}"
        if AttemptFolder.of(paths, attempt_id).has_format_1:
            move_old_records(paths, attempt_id)
        move_to_trash(AttemptFolder.of(paths, attempt_id).layer, paths.trash)
    move_to_trash(paths.tasks / row.id, paths.trash)


def move_old_records(paths: Paths, attempt_id: str) -> None:
    """Moves a closed format 1 attempt's records to the agent's tree. Safe to repeat."""
    folder = AttemptFolder.of(paths, attempt_id)
    for closable in (folder.tree, folder.workspace):
        if os.path.lexists(closable):
            restore_access(closable)
    move_format_1_records(paths, attempt_id)
