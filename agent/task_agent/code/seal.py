"""Detecting that a git folder has changed since the agent last wrote it, without reading all of it."""

import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import json

from task_agent.node.disk.files import fsync_path, read_json, walk

_NAME = "seal.json"
_UNFINISHED = ("tmp_", ".tmp")  # how git names the files that it is still writing
_Stamps = dict[str, list[int]]  # by each file's path below the folder


class Seal:
    """A record of the size, mode and times of each file below `folder`, apart from those with a name in `skip`.

    Set `linked` if the files get hard links elsewhere, since each new link changes their ctime.
    """

    def __init__(self, folder: Path, skip: Iterable[str] = (), linked: bool = False) -> None:
        self.path = folder / _NAME
        self._folder, self._skip, self._linked = folder, (*skip, _NAME), linked

    def is_intact(self) -> bool:
        """Return whether the folder holds exactly the files that were sealed, unchanged."""
        with suppress(OSError):
            return read_json(self.path, _Stamps) == self._stamps()
        return False

    def renew(self) -> None:
        """Record the folder as it is now. New files are synced first, so that the record is true after a power cut."""
        stamps, recorded = self._stamps(), read_json(self.path, _Stamps) or {}
        new = [self._folder / name for name, stamp in stamps.items() if stamp != recorded.get(name)]
        for path in (*new, *{path.parent for path in new}):
            fsync_path(path)
        self.path.write_bytes(json.encode(stamps))  # not synced: losing it costs only a thorough check

    def _stamps(self) -> _Stamps:
        stamps = {}
        for entry in walk(self._folder, self._skip):
            if entry.is_dir(follow_symlinks=False) or entry.name.startswith(_UNFINISHED):
                continue
            status = entry.stat()
            stamp = [status.st_size, status.st_mode, status.st_uid, status.st_mtime_ns]
            if not self._linked:
                stamp.append(status.st_ctime_ns)
            # Git notices a failing disk when it unpacks an object, but trusts the index that says where it is.
            if entry.name.endswith(".idx"):
                with open(entry.path, "rb") as index:
                    stamp.append(zlib.crc32(index.read()))
            stamps[entry.path.removeprefix(f"{self._folder}{os.sep}")] = stamp
        return stamps
