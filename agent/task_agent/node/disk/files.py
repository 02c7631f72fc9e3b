"""File operations that are safe against crashes, and against whatever a task does to its folders."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import MsgspecError, json

from task_agent.model.errors import InvalidSpec

T = TypeVar("T")


def read_json(path: Path, kind: type[T]) -> T | None:
    """Return the file's JSON as a value of this type, or None if the file is missing, unreadable or damaged."""
    try:
        return json.decode(path.read_bytes(), type=kind)
    except (OSError, MsgspecError, UnicodeDecodeError):
        return None


def write_atomically(path: Path, data: bytes, mode: int = 0o600, durable: bool = True) -> None:
    """Replace a file so that readers, also after a crash, see either the old contents or the new.

    Args:
        path: The file. Its folder must exist.
        data: The new contents.
        mode: The new file's permissions.
        durable: Also sync the folder, so that a power cut cannot bring the old file back.
    """
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    if durable:
        fsync_path(path.parent)


def fsync_path(path: Path) -> None:
    """Flush a file, or the entries of a folder, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def append(path: Path, data: bytes) -> None:
    """Append to a log file, which is created if need be."""
    with open(open_log(path), "ab") as file:
        file.write(data)


def open_log(path: Path) -> int:
    """Return a descriptor that appends to the file. A new file is readable only by its owner."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def path_inside(root: Path, relative: str, what: str) -> Path:
    """Return `root / relative`, having checked that it stays within `root`.

    Args:
        root: The folder that must not be left.
        relative: A path from a task, which is not trusted.
        what: What the error calls that path, such as "the working folder".

    Raises:
        InvalidSpec: `..` or a symbolic link leads out of `root`.
    """
    if "\0" in relative or not (root / relative).resolve().is_relative_to(root.resolve()):
        raise InvalidSpec(f"{what} {relative!r} points outside the task's folder", "give a path below the code's root")
    return Path(os.path.normpath(root / relative))


def walk(root: str | Path, skip: tuple[str, ...] = ()) -> Iterator[os.DirEntry[str]]:
    """Yield everything below `root`, each folder before its contents. Follow no link, and omit names in `skip`."""
    pending = [os.fspath(root)]
    while pending:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.name not in skip:
                    yield entry
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)


def restore_access(folder: Path) -> None:
    """Give the owner full access to a folder, in case a task has removed it."""
    mode = folder.lstat().st_mode
    if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
        folder.chmod(stat.S_IMODE(mode) | stat.S_IRWXU)


def move_aside(path: Path) -> Path | None:
    """Rename a file or folder to NAME-before-XXXXXXXX. Return the new path, or None if there was nothing."""
    with suppress(FileNotFoundError):
        return path.rename(path.with_name(f"{path.name}-before-{os.urandom(4).hex()}"))
    return None


def remove_tree(root: Path) -> None:
    """Remove a file or a folder, however deep it is and whatever its modes are. Do nothing if it is already gone."""
    if not os.path.lexists(root):
        return
    if not stat.S_ISDIR(root.lstat().st_mode):
        return root.unlink()
    with suppress(RecursionError):
        shutil.rmtree(root, ignore_errors=True)
    with suppress(FileNotFoundError):
        _remove_flattened(root)


def _remove_flattened(root: Path) -> None:
    """Remove a tree by moving each folder up to `root` before emptying it, so that no path grows too long."""
    restore_access(root)
    pending = [root]
    while pending:
        folder = pending.pop()
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                path = Path(entry.path)
                restore_access(path)
                pending.append(path.rename(root / os.urandom(8).hex()))
            else:
                os.unlink(entry.path)
        if folder != root:
            folder.rmdir()
    root.rmdir()


def move_to_trash(path: Path, trash: Path) -> None:
    """Move a folder into `trash`, which is instant however large it is. Do nothing if it is already gone."""
    trash.mkdir(exist_ok=True)
    with suppress(FileNotFoundError, NotADirectoryError):
        restore_access(path.parent)
        restore_access(path)  # moving a folder rewrites its `..`
        path.rename(trash / os.urandom(8).hex())
