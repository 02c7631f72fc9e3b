"""Files that must be whole after a crash, and folders that must stay within bounds."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from task_agent.model.errors import InvalidSpec


def write_whole(path: Path, data: bytes, mode: int = 0o600, durable: bool = True) -> None:
    """Readers see the old file or the new one. With `durable`, the new one also survives a power loss."""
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
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def append(path: Path, data: bytes) -> None:
    with open(open_log(path), "ab") as file:
        file.write(data)


def open_log(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def inside(root: Path, relative: str, what: str) -> Path:
    """`root / relative`, unless `..` or a symbolic link leads out of `root`."""
    if "\0" in relative or not (root / relative).resolve().is_relative_to(root.resolve()):
        raise InvalidSpec(f"{what} {relative!r} points outside the task's folder", "give a path below the code's root")
    return Path(os.path.normpath(root / relative))


def walk(root: str | Path, skip: tuple[str, ...] = ()) -> Iterator[os.DirEntry[str]]:
    """Everything below `root`, each folder before its contents. No link is followed, and no name in `skip`."""
    pending = [os.fspath(root)]
    while pending:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.name not in skip:
                    yield entry
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)


def remove_tree(root: Path) -> None:
    """Removes read-only folders too. One that is already gone is no error."""
    if root.is_symlink() or root.is_file():
        return root.unlink()
    shutil.rmtree(root, ignore_errors=True)
    if root.exists():
        root.chmod(stat.S_IRWXU)
        for entry in walk(root):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry.path, stat.S_IRWXU)
        shutil.rmtree(root)


def discard(path: Path, trash: Path) -> None:
    """Takes a folder away at once, however large it is."""
    trash.mkdir(exist_ok=True)
    with suppress(FileNotFoundError):
        path.rename(trash / os.urandom(8).hex())
