"""Having the kernel report changes below a folder, so that one that nobody has touched need not be looked at again."""

import ctypes
import os
import struct
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVE, _CREATE, _DELETE = 0x2, 0x4, 0x8, 0xC0, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _DONT_FOLLOW = 0x400, 0x800, 0x2000000
# A folder does not hear of a write through another hard link, so each file is watched too. Not for its attributes,
# which change whenever another base links it.
_OF_A_FILE = _MODIFY | _CLOSE_WRITE | _DONT_FOLLOW
_OF_A_FOLDER = _OF_A_FILE | _ATTRIB | _MOVE | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF
_EVENT = struct.Struct("iIII")
# The kernel's limits are for all of a user's processes, which include the other workers, and editors.
_MOST_FOLDERS, _MOST_WATCHES, _SHARE_OF_LIMIT = 8, 150_000, 4

_libc = ctypes.CDLL(None)
_watches: "OrderedDict[Path, Watch]" = OrderedDict()  # the least recently used first
_table_lock = threading.Lock()


class Watch:
    """An inotify instance for one folder. It hears nothing of what other machines write to a network file system."""

    def __init__(self, root: Path) -> None:
        self.root, self.lock = root, threading.Lock()
        self.paths: dict[int, str] = {}  # relative, by watch descriptor
        self._descriptor = -1
        self._identity = (0, 0)

    def start(self, entries: Iterable[tuple[str, bool]]) -> None:
        """Watch the folder and these paths in it, each with whether it is a folder. Past the limits, watch nothing."""
        entries = [("", True), *entries]
        if not _make_room(self, len(entries)):
            return self.stop()
        if self._descriptor < 0:
            self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._identity = _identity(self.root)
        self.add(entries)

    def add(self, entries: Iterable[tuple[str, bool]]) -> None:
        for path, is_folder in entries:
            events = _OF_A_FOLDER if is_folder else _OF_A_FILE
            number = _libc.inotify_add_watch(self._descriptor, os.fsencode(f"{self.root}/{path}"), events)
            if number < 0:
                return self.stop()
            self.paths[number] = path

    def changes(self) -> set[str] | None:
        """The paths that were touched since the last call, or None if that is not known."""
        if self._descriptor < 0:
            return None
        events = list(self._events())
        if self._identity != _identity(self.root) or any(number not in self.paths for number, _ in events):
            self.stop()  # it is another folder by now, or the kernel's queue ran over
            return None
        return {os.path.join(self.paths[number], name).rstrip("/") for number, name in events}

    def stop(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self.paths = -1, {}

    def _events(self) -> Iterator[tuple[int, str]]:
        with suppress(BlockingIOError):
            while data := os.read(self._descriptor, 1 << 16):
                offset = 0
                while offset < len(data):
                    number, _, _, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    yield number, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))


@contextmanager
def watch_of(root: Path) -> Iterator[Watch]:
    """This process's watch on the folder, for one thread at a time. An error stops it, as changes may go unhandled."""
    with _table_lock:
        watch = _watches.setdefault(root, Watch(root))
        _watches.move_to_end(root)
    with watch.lock:
        try:
            yield watch
        except BaseException:
            watch.stop()
            raise


def _make_room(own: Watch, count: int) -> bool:
    """Stop the least recently used watches until `count` paths fit. Return whether they do."""
    if count > _budget():
        return False
    with _table_lock:
        others = [watch for watch in _watches.values() if watch is not own and watch.paths]
    while others and (len(others) >= _MOST_FOLDERS or count + sum(len(other.paths) for other in others) > _budget()):
        oldest = others.pop(0)
        if oldest.lock.acquire(blocking=False):
            oldest.stop()
            oldest.lock.release()
    return True


@cache
def _budget() -> int:
    try:
        return min(int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // _SHARE_OF_LIMIT, _MOST_WATCHES)
    except OSError:
        return 0


def _identity(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_dev, status.st_ino
