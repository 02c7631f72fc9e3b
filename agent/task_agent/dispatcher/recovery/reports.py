"""What the user is told after the database was rebuilt. Each report lies in a folder `internal/recovery-*`."""

import logging
import os
import time
from pathlib import Path

from msgspec import json

from task_agent.dispatcher.recovery.from_folders import RestoredTasks
from task_agent.dispatcher.store.connection import Rebuild
from task_agent.dispatcher.store.files import MISSING, DatabaseFiles
from task_agent.model.base import Value
from task_agent.model.units import format_list
from task_agent.node.disk.files import read_json, write_atomically
from task_agent.node.paths import Paths

log = logging.getLogger(__name__)
_LOST_WITH_TABLE = {
    "tasks": "some tasks' rows",
    "specs": "some tasks' commands",
    "attempts": "some attempts' records",
    "sweeps": "some sweeps' records",
    "dependencies": "which tasks come after which",
    "file_uses": "which tasks use others' files",
    "memory": "a drain, and queues from `daemon --queue`, if there were any",
}


class RecoveryReport(Value, frozen=True):
    text: str
    lost_something: bool


def recovery_reports(paths: Paths) -> list[RecoveryReport]:
    """Return the report of each recovery whose folder has not been deleted."""
    reports = [read_json(file, RecoveryReport) for file in sorted(paths.internal.glob("recovery-*/report.json"))]
    return [report for report in reports if report]


def write_report(files: DatabaseFiles, rebuild: Rebuild, is_older_copy: bool, restored: RestoredTasks) -> None:
    """Save and log what a recovery has restored and what it has lost."""
    kept_in = rebuild.kept_in
    folder = Path(kept_in) if kept_in and os.path.isdir(kept_in) else files.new_recovery_folder()
    losses = [what for table, what in _LOST_WITH_TABLE.items() if table in rebuild.damaged_tables]
    if is_older_copy or (rebuild.damage == MISSING and not kept_in):
        losses.append("what only it held, such as queued tasks, a drain and queues from `daemon --queue`")
    if restored.missing:
        losses.append(f"task {format_list(restored.missing)}, unless removed before")
    sentences = [f"the database was rebuilt on {time.strftime('%Y-%m-%d at %H:%M')}: {rebuild.damage}"]
    for tasks, heading in (
        (restored.live, "Found again under way"),
        (restored.ended, "Restored from their folders"),
        (restored.failed, "Failed as interrupted, since nothing shows whether they should still run"),
    ):
        if tasks:
            sentences.append(f"{heading}: task {format_list(tasks)}")
    sentences.append(f"Lost: {'; '.join(losses)}" if losses else "No task was lost")
    sentences.append(f"Deleting {folder}{', which has the old file,' if kept_in else ''} ends this notice")
    report = RecoveryReport(". ".join(sentences), lost_something=bool(losses or restored.failed))
    write_atomically(folder / "report.json", json.encode(report))
    log.warning("%s", report.text)
