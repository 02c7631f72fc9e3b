"""Flushing whole file systems, so that what a task wrote survives a power cut."""

import ctypes
import os
from collections.abc import Iterable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from task_agent.threads import in_background

OTHER_DISKS_TIMEOUT_S = 60.0
_libc = ctypes.CDLL(None, use_errno=True)


def sync_file_system(path: Path) -> None:
    """Flush the file system that holds `path`, and wait. Raise OSError if it could not write everything."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        if _libc.syncfs(descriptor):
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number), os.fspath(path))
    finally:
        os.close(descriptor)


def sync_disks(places: Iterable[Path]) -> None:
    """Flush the file systems that hold `places`. Raise OSError if one of them fails.

    A task may write to any absolute path, so the other local disks are flushed too. Most have nothing to do with
    it, so their errors are ignored, and they are waited for no longer than OTHER_DISKS_TIMEOUT_S.
    """
    own = _by_file_system(_openable(place) for place in places)
    mounted = (Path(each.mountpoint) for each in psutil.disk_partitions() if "rw" in each.opts.split(","))
    others = [path for device, path in _by_file_system(mounted).items() if device not in own]
    syncing = [in_background(partial(sync_file_system, path)) for path in others]
    for path in own.values():
        sync_file_system(path)
    wait(syncing, OTHER_DISKS_TIMEOUT_S)


def _openable(place: Path) -> Path:
    """Return the place itself, or the nearest folder above it if the task has removed it or made it unreadable."""
    real = Path(os.path.realpath(place))
    return next(path for path in (real, *real.parents) if os.path.isdir(path) and os.access(path, os.R_OK))


def _by_file_system(paths: Iterable[Path]) -> dict[int, Path]:
    """Return one of the paths for each device."""
    found: dict[int, Path] = {}
    for path in paths:
        with suppress(FileNotFoundError, PermissionError):
            found.setdefault(path.stat().st_dev, path)
    return found
