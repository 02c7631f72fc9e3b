"""Giving a container's user access to folders, and finding the files that this user wrote."""

import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from task_agent.backend import PrepareFailed, walk

# The kernel's form of a POSIX ACL: a version, then (tag, permissions, id) entries in the order of their tags.
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 0x01, 0x02, 0x04, 0x10, 0x20
_NO_ID = 0xFFFFFFFF
_VERSION = struct.pack("<I", 2)
_ENTRY = struct.Struct("<HHI")


def grant(root: Path, uid: int) -> None:
    """Give one more user the owner's rights on the agent's files. Unlike a mode, an ACL opens them to nobody else."""
    agent = os.geteuid()
    for path in (str(root), *(entry.path for entry in walk(root))):
        with suppress(FileNotFoundError):
            status = os.lstat(path)
            mode = status.st_mode
            if status.st_uid == agent and mode >> 6 & ~mode & 7:  # its owner may do more than others
                _add_entry(path, "system.posix_acl_access", mode, uid)
                if stat.S_ISDIR(mode):  # keeps new files usable once the agent owns them
                    _add_entry(path, "system.posix_acl_default", mode, uid)


@lru_cache
def _with_user(acl: bytes, mode: int, uid: int) -> bytes:
    """Return `acl`, which is empty if the file has none, with an entry for `uid`. Cached, as most files are alike."""
    rights, group = mode >> 6 & 7, mode >> 3 & 7
    entries = {(tag, who): bits for tag, bits, who in _ENTRY.iter_unpack(acl[len(_VERSION) :])}
    entries = entries or {(_OWNER, _NO_ID): rights, (_GROUP, _NO_ID): group, (_OTHERS, _NO_ID): mode & 7}
    entries |= {(_USER, uid): rights, (_MASK, _NO_ID): rights | group}
    return _VERSION + b"".join(_ENTRY.pack(tag, bits, who) for (tag, who), bits in sorted(entries.items()))


def _add_entry(path: str, attribute: str, mode: int, uid: int) -> None:
    try:
        acl = os.getxattr(path, attribute) if attribute in os.listxattr(path) else b""
        wanted = _with_user(acl, mode, uid)
        if wanted != acl:
            os.setxattr(path, attribute, wanted, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        raise PrepareFailed(
            f"the image's user cannot be given access to {path}: its file system has no ACLs",
            f"add --user={os.geteuid()} to the container's arguments, or move the agent's folders",
        ) from error


def owned_by_others(root: Path) -> Iterator[str]:
    """Yield the topmost entries in a folder that another user owns. Make the agent's own entries readable."""
    pending = [str(root)]
    while pending:
        path = pending.pop()
        with suppress(FileNotFoundError):
            status = os.lstat(path)
            if status.st_uid != os.geteuid():
                yield path
                continue
            readable = 0o500 if stat.S_ISDIR(status.st_mode) else 0o400
            if status.st_mode & readable != readable:
                os.chmod(path, status.st_mode | readable)
            if stat.S_ISDIR(status.st_mode):
                pending += (entry.path for entry in os.scandir(path))


def created_by(root: Path, uid: int, since: float) -> Iterator[str]:
    """Yield the topmost entries that `uid` has created since then, in a shared folder that may be huge."""
    pending = [str(root)]
    while pending:
        folder = pending.pop()
        with suppress(OSError):
            own = os.stat(folder)
            changed = own.st_mtime >= since
            if not changed and own.st_nlink == 2:  # it has no subfolders, so a data set's files need no listing
                continue
            for entry in list(os.scandir(folder)):
                status = entry.stat(follow_symlinks=False) if changed else None
                if status and status.st_uid == uid and status.st_ctime >= since and _all_new(entry, since):
                    yield entry.path
                elif entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)


def _all_new(top: os.DirEntry[str], since: float) -> bool:
    below = walk(top.path) if top.is_dir(follow_symlinks=False) else ()
    try:
        return all(entry.stat(follow_symlinks=False).st_ctime >= since for entry in below)
    except PermissionError:  # as in what `mkdtemp` makes
        return True
