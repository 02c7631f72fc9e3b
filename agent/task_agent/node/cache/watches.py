"""Watch folders with inotify, so that one that nobody has touched need not be checked again.

inotify does not report what other machines write to a network file system.
"""

import ctypes
import os
import select
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVE, _CREATE, _DELETE = 0x2, 0x4, 0x8, 0xC0, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _OVERFLOW, _IGNORED, _DONT_FOLLOW = 0x400, 0x800, 0x4000, 0x8000, 0x2000000
# A folder does not hear of a write through another hard link, so each file is watched too. Not for its attributes,
# which change whenever another base links it.
_FILE_EVENTS = _MODIFY | _CLOSE_WRITE | _DONT_FOLLOW
_FOLDER_EVENTS = _FILE_EVENTS | _ATTRIB | _MOVE | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF
_EVENT = struct.Struct("iIII")
# The kernel's limit is for all of a user's processes, which include the other workers, and editors.
_MAX_WATCHES, _SHARE_OF_LIMIT = 100_000, 3
_READ_EVERY_S = 0.05  # while events keep coming

_libc = ctypes.CDLL(None)


@dataclass
class _WatchedTree:
    identity: tuple[int, int]
    touched: set[str] = field(default_factory=set)


class TreeWatcher:
    """One inotify instance for many trees, so that a file that several of them link is watched once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._trees: dict[Path, _WatchedTree] = {}
        self._paths_by_watch: defaultdict[int, dict[Path, str]] = defaultdict(dict)  # one in each tree

    def watch(self, root: Path, entries: Iterable[tuple[str, bool]]) -> None:
        """Watch the folder and these paths in it, each with whether it is a folder, as far as the limits allow."""
        entries = [("", True), *entries]
        with self._lock:
            self._read_events()
            self._trees.pop(root, None)
            if len(entries) > _budget():
                return
            if not self._add(root, entries):
                self._reset()  # the other trees make room, and are watched again when they are next used
                if not self._add(root, entries):
                    self._reset()
                    return
            self._trees[root] = _WatchedTree(_identity(root))

    def watch_more(self, root: Path, entries: Iterable[tuple[str, bool]]) -> None:
        """Add paths to a tree that is watched."""
        with self._lock:
            if not self._add(root, entries):
                self._trees.pop(root, None)

    def forget(self, root: Path) -> None:
        """Count the tree's changes as unknown until it is watched again."""
        with self._lock:
            self._trees.pop(root, None)

    def take_changes(self, root: Path) -> set[str] | None:
        """Return the paths that were touched since the last call or `watch`, or None if that is not known."""
        with self._lock:
            self._read_events()
            tree = self._trees.get(root)
            if not tree or tree.identity != _identity(root):
                return None
            touched, tree.touched = tree.touched, set()
            return touched

    def _add(self, root: Path, entries: Iterable[tuple[str, bool]]) -> bool:
        """Add a watch for each entry, and return whether the limits allowed all of them."""
        budget, prefix = _budget(), os.fsencode(root) + b"/"
        if self._descriptor is None and not self._open():
            return False
        for path, is_folder in entries:
            events = _FOLDER_EVENTS if is_folder else _FILE_EVENTS
            number = _libc.inotify_add_watch(self._descriptor, prefix + os.fsencode(path), events)
            if number < 0 or len(self._paths_by_watch) > budget:
                return False
            self._paths_by_watch[number][root] = path
        return True

    def _open(self) -> bool:
        descriptor = int(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        if descriptor < 0:
            return False
        self._descriptor = descriptor
        threading.Thread(target=self._keep_reading, args=[descriptor], daemon=True).start()
        return True

    def _reset(self) -> None:
        """Drop every watch. The reading thread closes the instance."""
        if self._descriptor is not None and self._paths_by_watch:
            _libc.inotify_rm_watch(self._descriptor, next(iter(self._paths_by_watch)))  # this wakes that thread
            self._descriptor = None
        self._trees.clear()
        self._paths_by_watch.clear()

    def _keep_reading(self, descriptor: int) -> None:
        """Read events as they come. The kernel's queue is short: compiling or deleting one base would overrun it."""
        readable = select.poll()
        readable.register(descriptor, select.POLLIN)
        while True:
            readable.poll()
            with self._lock:
                if descriptor != self._descriptor:
                    os.close(descriptor)
                    return
                self._read_events()
            time.sleep(_READ_EVERY_S)

    def _read_events(self) -> None:
        if self._descriptor is None:
            return
        for number, mask, name in _events(self._descriptor):
            if mask & _OVERFLOW:
                self._trees.clear()
            for root, path in self._paths_by_watch.get(number, {}).items():
                if root in self._trees:
                    self._trees[root].touched.add(os.path.join(path, name) if name else path)
                if not path and mask & (_DELETE_SELF | _MOVE_SELF):
                    self._trees.pop(root, None)
            if mask & _IGNORED:  # the file has lost its last link
                self._paths_by_watch.pop(number, None)


def _events(descriptor: int) -> Iterator[tuple[int, int, str]]:
    """Yield the watch, mask and name of each event that is waiting."""
    with suppress(BlockingIOError):
        while data := os.read(descriptor, 1 << 16):
            offset = 0
            while offset < len(data):
                number, mask, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                yield number, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))


def _budget() -> int:
    """Return how many watches this process may use."""
    try:
        return min(int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // _SHARE_OF_LIMIT, _MAX_WATCHES)
    except OSError:
        return 0


def _identity(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_dev, status.st_ino
