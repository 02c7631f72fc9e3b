"""Telling the files that a task wrote from those that it was given."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.files import walk


def mark_launch(folder: AttemptFolder) -> None:
    """Whatever changes after this has a ctime of the mark's or later, and whatever changed before has an earlier one.

    The file system's own clock is used. It ticks only every few milliseconds, and on a server it is not ours.
    """
    mark = folder.launched
    mark.touch()
    before = mark.stat().st_mtime_ns
    mark.touch()
    while mark.stat().st_mtime_ns == before:
        time.sleep(0.001)
        mark.touch()


def collect(folder: AttemptFolder) -> tuple[list[str], list[Path]]:
    """The files that the task wrote, and the folders that hold nothing of its own."""
    mark = folder.launched
    since = mark.stat().st_mtime_ns if mark.exists() else None
    try:
        written = list(_changed(folder.code, since))
        untouched = [] if written else [folder.code]
        if not any(_changed(folder.layer, since)):
            untouched.append(folder.layer)
        # What it wrote to `../results` lies beside the code.
        strays = [
            path
            for stray in folder.strays()
            for path in (_changed(stray, 0) if stray.is_dir() and not stray.is_symlink() else [str(stray)])
        ]
        files = [
            *sorted(_changed(folder.output, 0)),
            *sorted((*written, *strays), key=lambda path: (path.count("/"), path)),
        ]
        files = [path for path in files if "/.git/" not in path]
    except PermissionError as error:  # what cannot be looked at is kept
        return [error.filename], []
    if folder.path.parent.parent.stat().st_mode & stat.S_IRGRP:
        _share(files, folder.path.parent)
    return files, untouched


def forget_launch(folder: AttemptFolder) -> None:
    folder.launched.unlink(missing_ok=True)


def _changed(root: Path, since: int | None) -> Iterator[str]:
    if since is None:
        return
    for entry in walk(root):
        is_bytecode = entry.name.endswith(".pyc") and "/__pycache__/" in entry.path
        in_git = "/.git/" in entry.path
        # Merely asking git for the status rewrites its index.
        if not (entry.is_dir(follow_symlinks=False) or is_bytecode or (in_git and entry.name == "index")):
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                # git's objects are hard links, whose ctime every other checkout changes.
                if (status.st_mtime_ns if in_git else status.st_ctime_ns) >= since:
                    yield entry.path


def _share(files: list[str], top: Path) -> None:
    """Where submitters are other users than the daemon's. Checkpoints that are written atomically have mode 600."""
    folders = {parent for file in files for parent in Path(file).parents if parent.is_relative_to(top)}
    for path in (*folders, *map(Path, files)):
        with suppress(OSError):
            status = os.lstat(path)
            wanted = stat.S_IRGRP | (stat.S_IXGRP if stat.S_ISDIR(status.st_mode) else 0)
            # A link's mode is its target's, which is not the task's to share.
            is_link = stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1)
            if not is_link and status.st_mode & wanted != wanted:
                os.chmod(path, stat.S_IMODE(status.st_mode) | wanted)
