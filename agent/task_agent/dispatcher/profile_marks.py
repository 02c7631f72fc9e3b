"""Marks: one small file for each profile, which says who added it and whether that command is still alive.

A profile is a named set of queues that a command line has added to the daemon. A command that stays in the foreground
keeps its mark locked. However it dies, the lock is released, and the dispatcher then drops the profile.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from task_agent.node.disk.files import write_atomically
from task_agent.node.disk.locks import try_lock
from task_agent.node.paths import Paths

_UNREADABLE = (OSError, msgspec.MsgspecError, UnicodeDecodeError)


class Mark(msgspec.Struct, frozen=True):
    profile: str
    worker: str = ""  # its id on the ClearML server
    queues: tuple[str, ...] = ()
    held: bool = True  # the profile lasts only while the mark is locked
    supervisor: str = ""  # the run of the daemon in which it was added


@contextmanager
def changing_marks(paths: Paths) -> Iterator[None]:
    """Lock all marks, so that commands that start together, as at boot, choose their names in turn."""
    _folder(paths).mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(_folder(paths), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def write_mark(paths: Paths, mark: Mark) -> int:
    """Write the mark, and return a descriptor that locks it. Its link count is 0 once it is replaced or removed."""
    draft = _file(paths, mark.profile).with_suffix(".new")
    write_atomically(draft, msgspec.json.encode(mark), durable=False)
    draft.chmod(0o644)  # the daemon may be another user's
    descriptor = os.open(draft, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    draft.replace(_file(paths, mark.profile))
    return descriptor


def abandon(paths: Paths, profile: str) -> None:
    """Leave the profile's mark unlocked, so that it is dropped, even by a daemon that is not running now."""
    os.close(write_mark(paths, Mark(profile)))


def remove_mark(paths: Paths, profile: str) -> None:
    _file(paths, profile).unlink(missing_ok=True)


def is_abandoned(paths: Paths, profile: str) -> bool:
    """Return whether the command that held the profile has ended."""
    try:
        return _live_mark(_file(paths, profile)) is None
    except _UNREADABLE:  # nothing says that its command has ended
        return False


def live_marks(paths: Paths) -> list[Mark]:
    marks = []
    for file in _folder(paths).glob("*.json"):
        with suppress(*_UNREADABLE):
            marks.append(_live_mark(file))
    return sorted(filter(None, marks), key=lambda mark: mark.profile)


def _live_mark(file: Path) -> Mark | None:
    with file.open("rb") as opened:
        mark = msgspec.json.decode(opened.read(), type=Mark)
        return None if mark.held and try_lock(opened.fileno(), shared=True) else mark


def _folder(paths: Paths) -> Path:
    return paths.run / "profiles"


def _file(paths: Paths, profile: str) -> Path:
    return _folder(paths) / f"{hashlib.sha256(profile.encode()).hexdigest()[:16]}.json"
