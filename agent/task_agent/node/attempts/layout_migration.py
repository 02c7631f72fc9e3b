"""Migrating attempts from stored format 1, which kept their records beside their code, to the two trees.

A running task, its container or its batch job knows those records by their paths. So the migration only puts a link
to the old folder in the agent's tree, and `move_format_1_records` moves them once the attempt has ended.
"""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import MsgspecError, json

from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.attempts.inventory import Inventory
from task_agent.node.clock import Clock
from task_agent.node.disk.files import fsync_path, remove_tree, write_atomically
from task_agent.node.paths import Paths

_SECRETS = ("secrets", ".secrets.spare", ".secrets.lock")
_RECORDS = ("setup.log", "task.log", "task.log.gap", "closing.log", *_SECRETS, "progress.json")
_WHILE_LIVE = (".git-logins", "backend", "env", "inventory", "launched", "private", "reserve")


def format_1_records(folder: AttemptFolder) -> list[Path]:
    """Return the agent's files within the task's tree. There are none unless the attempt has format 1."""
    return [folder.workspace / name for name in (*_RECORDS, *_WHILE_LIVE)] if folder.has_format_1 else []


def link_format_1(paths: Paths, attempt_id: str, live: bool) -> None:
    """Link a format 1 attempt into the agent's tree. Safe to repeat; the caller syncs the file system."""
    task, _, number = attempt_id.rpartition(".")
    paths.records.parent.mkdir(mode=0o700, exist_ok=True)
    (paths.records / task).mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (paths.records / task / number).symlink_to(f"../../../{task}/{number}")
    if live:
        folder = AttemptFolder.of(paths, attempt_id)
        # What cannot be converted is treated like any other damaged record.
        with suppress(OSError, MsgspecError, ValueError):
            _convert_progress(folder, attempt_id)
        with suppress(OSError):
            _convert_launch_mark(folder)


def move_format_1_records(paths: Paths, attempt_id: str) -> None:
    """Move the records of an ended format 1 attempt out of the task's tree. Do nothing for any other attempt."""
    folder = AttemptFolder.of(paths, attempt_id)
    link = paths.records / folder.tree.name / folder.workspace.name
    new = link.with_suffix(".new")
    if new.exists() and not link.exists():  # a crash fell between the two steps below
        new.rename(link)
    if not folder.has_format_1:
        return
    # Hard links, so that a reader finds a log and its secrets together at every moment.
    remove_tree(new)
    new.mkdir()
    for name in _RECORDS:
        with suppress(FileNotFoundError):
            os.link(folder.workspace / name, new / name)
    fsync_path(new)
    link.unlink()
    new.rename(link)
    fsync_path(link.parent)
    for name in _RECORDS:
        (folder.workspace / name).unlink(missing_ok=True)


def _convert_progress(folder: AttemptFolder, attempt_id: str) -> None:
    """Add the attempt's id to its record, and convert its deadlines to the boot's clock."""
    record, clock = json.decode(folder.progress.read_bytes(), type=dict), Clock()
    if "attempt" not in record:
        record["attempt"] = attempt_id
        for old, new in (("started_at", "running_since"), ("kill_at", "kill_due")):
            if record.get(old):
                record[new] = clock.now(plus_s=record[old] - clock.wall())
        write_atomically(folder.progress, json.encode(record))


def _convert_launch_mark(folder: AttemptFolder) -> None:
    """Make an inventory of the files older than format 1's launch mark. It trusts the clock, so it is not exact."""
    launched_ns = (folder.workspace / "launched").stat().st_mtime_ns
    found = Inventory.take([folder.code, folder.layer])
    given = {
        parent: {name: stamp for name, stamp in files.items() if max(stamp[2:]) < launched_ns}
        for parent, files in found.stamps.items()
    }
    Inventory(given, exact=False).save(folder)
