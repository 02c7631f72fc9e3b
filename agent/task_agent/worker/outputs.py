"""Listing the files that a task wrote, and deleting only what it was given and left untouched."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from task_agent.model.attempt import Progress
from task_agent.model.task import TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.attempts.inventory import Inventory, list_files
from task_agent.node.attempts.layout_migration import format_1_records
from task_agent.node.disk.files import remove_tree
from task_agent.node.paths import Paths


class Outputs(NamedTuple):
    files: tuple[str, ...] = ()
    kept: bool = False  # some of the task's files are left on disk, if only in its environment or its `.git`


def take_inventory(spec: TaskSpec, folder: AttemptFolder, paths: Paths) -> None:
    """Record the files that the task is given. Call it last before the launch."""
    Inventory.take([folder.tree, folder.layer, *_paths_in_other_tasks(spec, folder, paths)]).save(folder)


def collect(spec: TaskSpec, folder: AttemptFolder, paths: Paths, progress: Progress) -> Outputs:
    """List the files that the task wrote. Delete its checkout and its environment, each if it wrote nothing there."""
    if not progress.launched_at:
        _delete([folder.code, folder.layer] if progress.setups else [], folder)
        return Outputs()
    inventory = Inventory.load(folder)
    # All attempts share the output folder, so what earlier ones left there is listed too.
    in_output = list_files(folder.output)
    written = list(inventory.written(folder.tree, skip=[folder.output, *format_1_records(folder)]))
    written += [path for root in _paths_in_other_tasks(spec, folder, paths) for path in inventory.written(root)]
    in_layer = list(inventory.written(folder.layer))
    untouched = [
        root
        for root in (folder.code, folder.layer)
        if inventory.exact and not _is_needed_by(root, [*in_output, *written, *in_layer])
    ]
    _delete(untouched, folder)
    written = [path for path in written if "/.git/" not in path.removeprefix(str(paths.tasks))]
    files = (*sorted(in_output), *sorted(written, key=lambda path: (path.count("/"), path)))
    if paths.tasks.stat().st_mode & stat.S_IRGRP:
        _make_group_readable(files, folder.tree)
    return Outputs(files, kept=bool(files) or any(map(os.path.lexists, (folder.code, folder.layer))))


def _paths_in_other_tasks(spec: TaskSpec, folder: AttemptFolder, paths: Paths) -> list[Path]:
    """Return the places in other tasks' folders that this task links to or runs in."""
    real = {Path(os.path.realpath(place)) for place in spec.host_paths}
    return sorted(path for path in real if paths.tasks in path.parents and not path.is_relative_to(folder.tree))


def _is_needed_by(root: Path, written: list[str]) -> bool:
    """Return whether one of the written files is below `root`, or is a link to something there."""
    prefix = f"{root}/"
    if any(f"{path}/".startswith(prefix) for path in written):
        return True
    return any(f"{os.path.realpath(path)}/".startswith(prefix) for path in written if os.path.islink(path))


def _delete(untouched: list[Path], folder: AttemptFolder) -> None:
    """Delete these now, not through the trash, so that the sync that follows does not first write them to disk."""
    for path in untouched:
        remove_tree(path)
    for path in (folder.output, folder.workspace):
        with suppress(OSError):
            path.rmdir()  # only if it is empty


def _make_group_readable(files: tuple[str, ...], top: Path) -> None:
    """Let submitters who are not the daemon's user read the files. Checkpoints written atomically have mode 600."""
    folders = {parent for file in files for parent in Path(file).parents if parent.is_relative_to(top)}
    for path in (*folders, *map(Path, files)):
        with suppress(OSError):
            status = os.lstat(path)
            wanted = stat.S_IRGRP | (stat.S_IXGRP if stat.S_ISDIR(status.st_mode) else 0)
            # A link's mode is its target's, which is not the task's to share.
            is_link = stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1)
            if not is_link and status.st_mode & wanted != wanted:
                os.chmod(path, stat.S_IMODE(status.st_mode) | wanted)
