"""Telling the files that a task wrote from those that it was given. No clock has a say, and doubt counts as written."""

import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import MsgspecError, Struct, msgpack

from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.files import reopen

# Inode, size, and the times of the last write and of the last change. Times are only compared for equality.
Stamp = tuple[int, int, int, int]
_UNKNOWN: Stamp = (0, 0, 0, 0)


class Inventory(Struct, frozen=True):
    """The files below some folders, just before a launch."""

    stamps: dict[bytes, Stamp]
    exact: bool = True  # otherwise it is good enough to list files, but not to delete any

    @classmethod
    def take(cls, roots: Iterable[Path]) -> "Inventory":
        return cls({path: stamp for root in roots for path, stamp in scan(root) if stamp != _UNKNOWN})

    @classmethod
    def load(cls, folder: AttemptFolder) -> "Inventory":
        """If it is missing or damaged, every file counts as written."""
        try:
            return msgpack.decode(folder.inventory.read_bytes(), type=cls)
        except (OSError, MsgspecError, UnicodeDecodeError):
            return cls({}, exact=False)

    def save(self, folder: AttemptFolder) -> None:
        """Returns once any further write would change a file's stamp: the file system's time moves in ticks."""
        folder.inventory.write_bytes(msgpack.encode(self))
        tick = folder.inventory.stat().st_ctime_ns
        folder.inventory.touch()
        while folder.inventory.stat().st_ctime_ns == tick:
            time.sleep(0.001)
            folder.inventory.touch()

    def written(self, root: Path, skip: Collection[Path] = ()) -> Iterator[str]:
        """The files below `root` that are new or changed, and any folder that cannot be looked into."""
        return (os.fsdecode(path) for path, stamp in scan(root, skip) if self.stamps.get(path) != stamp)


def scan(root: Path, skip: Collection[Path] = ()) -> Iterator[tuple[bytes, Stamp]]:
    """Everything below `root` but folders, bytecode, git's index and what is in `skip`."""
    skipped = set(map(os.fsencode, skip))
    pending = [(os.fsencode(root), False)]
    while pending:
        folder, in_git = pending.pop()
        try:
            entries = _entries(folder)
        except FileNotFoundError:
            continue
        except NotADirectoryError:
            yield folder, _stamp(Path(os.fsdecode(folder)), in_git)
            continue
        except OSError:  # another user's, or deeper than a path can say
            yield folder, _UNKNOWN
            continue
        in_bytecode_cache = folder.endswith(b"/__pycache__")
        for entry in entries:
            if entry.path in skipped:
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.append((entry.path, in_git or entry.name == b".git"))
            elif in_bytecode_cache and entry.name.endswith(b".pyc"):
                continue
            elif not (in_git and entry.name == b"index"):  # merely asking git for the status rewrites that
                yield entry.path, _stamp(entry, in_git)


def _entries(folder: bytes) -> list[os.DirEntry[bytes]]:
    if not os.access(folder, os.R_OK | os.X_OK):
        with suppress(OSError):
            reopen(Path(os.fsdecode(folder)))
    with os.scandir(folder) as entries:
        return list(entries)


def _stamp(entry: os.DirEntry[bytes] | Path, in_git: bool) -> Stamp:
    try:
        status = entry.stat(follow_symlinks=False)
    except OSError:
        return _UNKNOWN
    # git's objects may be hard links, whose ctime every other checkout changes.
    return status.st_ino, status.st_size, status.st_mtime_ns, 0 if in_git else status.st_ctime_ns
