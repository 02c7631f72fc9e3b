"""Telling the files that a task wrote from those that it was given.

Files are compared with a list that was taken before the launch, never with a clock. In doubt, a file was written.
"""

import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import MsgspecError, Struct, msgpack

from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import restore_access

# Inode, size, and the times of the last write and of the last change. Times are only compared for equality.
FileStamp = tuple[int, int, int, int]
_UNKNOWN: FileStamp = (0, 0, 0, 0)


class Inventory(Struct, frozen=True):
    """The stamps of the files below some folders, just before a launch."""

    stamps: dict[bytes, dict[bytes, FileStamp]]  # by folder, and then by name
    exact: bool = True  # otherwise it is good enough to list files, but not to delete any

    @classmethod
    def take(cls, roots: Iterable[Path]) -> "Inventory":
        """Scan these folders."""
        stamps: dict[bytes, dict[bytes, FileStamp]] = {}
        for root in roots:
            for folder, files in _scan(root):
                stamps.setdefault(folder, {}).update(files)
        return cls(stamps)

    @classmethod
    def load(cls, folder: AttemptFolder) -> "Inventory":
        """Read the attempt's inventory. If it is missing or damaged, return one by which every file was written."""
        try:
            return msgpack.decode(folder.inventory.read_bytes(), type=cls)
        except (OSError, MsgspecError, UnicodeDecodeError):
            return cls({}, exact=False)

    def save(self, folder: AttemptFolder) -> None:
        """Write the inventory, and wait for the file system's next tick, so that any later write changes a stamp."""
        folder.inventory.write_bytes(msgpack.encode(self))
        tick = folder.inventory.stat().st_ctime_ns
        folder.inventory.touch()
        while folder.inventory.stat().st_ctime_ns == tick:
            time.sleep(0.001)
            folder.inventory.touch()

    def written(self, root: Path, skip: Collection[Path] = ()) -> Iterator[str]:
        """Yield the files below `root` that are new or changed, and any folder that cannot be read."""
        for folder, files in _scan(root, skip):
            given = self.stamps.get(folder, {})
            for name, stamp in files.items():
                if stamp == _UNKNOWN or given.get(name) != stamp:
                    yield os.fsdecode(folder + b"/" + name)


def list_files(root: Path) -> list[str]:
    """Return the files below `root` that an inventory would hold, and any folder that cannot be read."""
    return list(Inventory(stamps={}).written(root))


def _scan(root: Path, skip: Collection[Path] = ()) -> Iterator[tuple[bytes, dict[bytes, FileStamp]]]:
    """Yield each folder below `root` with the stamps of its files, except bytecode, git's index and `skip`."""
    skipped = set(map(os.fsencode, skip))
    pending = [(os.fsencode(root), False)]
    while pending:
        folder, in_git = pending.pop()
        parent, name = os.path.split(folder)
        try:
            folders, files = _read_folder(folder, in_git, skipped)
        except FileNotFoundError:
            continue
        except NotADirectoryError:
            yield parent, {name: _stamp(folder, None, in_git)}
            continue
        except OSError:  # another user's, or its path is too long
            yield parent, {name: _UNKNOWN}
            continue
        pending += [(path, in_git or path.endswith(b"/.git")) for path in folders]
        if name == b"__pycache__":
            files = {file: stamp for file, stamp in files.items() if not file.endswith(b".pyc")}
        if in_git:
            files.pop(b"index", None)  # merely asking git for the status rewrites that
        yield folder, files


def _read_folder(folder: bytes, in_git: bool, skipped: set[bytes]) -> tuple[list[bytes], dict[bytes, FileStamp]]:
    """Return the paths of its subfolders, and the stamps of all else by name."""
    if not os.access(folder, os.R_OK | os.X_OK):
        with suppress(OSError):
            restore_access(Path(os.fsdecode(folder)))
    folders, files = [], {}
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)  # spares the kernel the whole path for each file
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if skipped and entry.path in skipped:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                else:
                    files[entry.name] = _stamp(entry.name, descriptor, in_git)
    finally:
        os.close(descriptor)
    return folders, files


def _stamp(name: bytes, folder: int | None, in_git: bool) -> FileStamp:
    try:
        status = os.lstat(name, dir_fd=folder)
    except OSError:
        return _UNKNOWN
    # git's objects may be hard links, whose ctime every other checkout changes.
    return status.st_ino, status.st_size, status.st_mtime_ns, 0 if in_git else status.st_ctime_ns
