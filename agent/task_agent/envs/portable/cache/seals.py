"""Seal a finished folder: make it read-only, and tell later whether it has changed all the same.

Only bytecode is added after the seal. The compiler first lists the checksum of each such file in a journal. Any other
bytecode is deleted when it is found, which harms nothing.
"""

import os
import re
import stat
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Iterable

from . import fingerprints
from .fingerprints import META, FileStamp, FileStamps

_SEAL = f"{META}/.sealed"  # a folder without it is unfinished or retired
JOURNAL = f"{META}/bytecode"  # lines of "CHECKSUM PATH"
COMPILED = f"{META}/compiled"  # exists once all bytecode is there
FONT_CACHE = "var/cache/fontconfig"  # conda's matplotlib, ffmpeg and the like fill it when they run


def seal(root: Path, known: "Iterable[FileStamp]" = ()) -> None:
    """Make `root` read-only and save its fingerprint. Files that match a stamp in `known` are not read."""
    (root / META).mkdir(exist_ok=True)
    entries = [entry for _, entry in fingerprints.walk(root, is_exempt)]
    for folder in {os.path.dirname(entry.path) for entry in entries if entry.name.endswith(".py")}:
        with suppress(FileExistsError):
            os.mkdir(folder + "/__pycache__", 0o555)
    _take_write_access(entries)
    fingerprints.save(root, fingerprints.scan(root, known, is_exempt))
    (root / _SEAL).touch()
    root.chmod(root.stat().st_mode & 0o5555)


def make_files_read_only(root: Path) -> None:
    """Do the part of `seal` that changes the ctime of linked files, before an installer's cache records it."""
    _take_write_access(entry for _, entry in fingerprints.walk(root, is_exempt) if entry.is_file())


def _take_write_access(entries: "Iterable[os.DirEntry[str]]") -> None:
    for entry in entries:
        mode = entry.stat(follow_symlinks=False).st_mode
        if mode & 0o222 and not entry.is_symlink():
            os.chmod(entry.path, mode & 0o5555)


def sealed_at(root: Path) -> "float | None":
    """Return when the folder was sealed, or None if it is unfinished or retired."""
    try:
        return os.stat(f"{root}/{_SEAL}").st_mtime
    except OSError:
        return None


def retire(root: Path) -> None:
    """Remove the seal, so that no later task is given the folder."""
    with suppress(FileNotFoundError):
        (root / _SEAL).unlink()


def check(root: Path) -> "list[str]":
    """Return the paths that were added, removed or changed since the seal. Bad bytecode is deleted instead.

    If the fingerprint itself is lost or damaged, its path is the only one returned.
    """
    fingerprint = fingerprints.load(root)
    if not fingerprint:
        return [fingerprints.FINGERPRINT]
    compiled = (root / COMPILED).exists()  # asked first: the compiler may finish during the scan
    before, now = fingerprint.stamps, fingerprints.scan(root, fingerprint.trusted, is_exempt)
    different = fingerprints.differences(before, now)
    changed = sorted(path for path in different if not is_bytecode(path))
    if changed:
        return changed
    journal, lost = read_journal(root), False
    for path in different.intersection(now):
        if (path, now[path].checksum) not in journal.items() and not _is_bytecode_folder(path, now):
            # A read-only file is the compiler's, whose line the journal has lost. It must be compiled again.
            lost = lost or _is_read_only(root / path)
            remove(root / path)
            del now[path]
    with suppress(OSError):  # on a full disk, the next check only takes longer
        if now != before or not (fingerprint.this_boot or fingerprint.synced):
            fingerprints.save(root, now)
        if compiled and (lost or not {*before, *journal}.issubset(now)):
            (root / COMPILED).unlink()
            (root / JOURNAL).unlink()
    return []


def is_intact_bytecode(root: Path, paths: "Iterable[str]") -> bool:
    """Return whether all of these paths are bytecode or its folders, and either as compiled or gone."""
    journal = read_journal(root)

    def is_intact(path: str) -> bool:
        place = f"{root}/{path}"
        if os.path.basename(path) == "__pycache__":
            return os.access(place + "/", os.R_OK | os.X_OK)
        return not os.path.lexists(place) or (path, fingerprints.checksum(place)) in journal.items()

    return all(is_bytecode(path) and is_intact(path) for path in paths)


def read_journal(root: Path) -> "dict[str, int]":
    """Return the checksum of each file that the compiler has added, by relative path."""
    text = os.fsdecode(fingerprints.read_or_empty(root / JOURNAL))
    return {path: int(checksum) for checksum, path in re.findall(r"(?m)^([0-9]{1,10}) (.*)$", text)}


def is_bytecode(path: str) -> bool:
    return "/__pycache__/" in f"/{path}/"


def is_exempt(path: str) -> bool:
    """Return whether tasks may write to this relative path."""
    return path == FONT_CACHE


def remove(path: Path) -> None:
    """Delete a file or a tree, also if it or the folder that holds it is read-only."""
    with suppress(FileNotFoundError):
        mode = path.parent.stat().st_mode
        closed = not os.access(path.parent, os.W_OK | os.X_OK)
        if closed:
            path.parent.chmod(mode | 0o700)
        if path.is_dir() and not path.is_symlink():
            # Only folders are opened: a file's mode is shared with its other links.
            script = 'chmod u+rwx "$0"; find "$0" -type d ! -perm -700 -exec chmod u+rwx {} \\; ; rm -rf "$0"'
            subprocess.run(["sh", "-c", script, str(path)])
        else:
            path.unlink()
        if closed:
            path.parent.chmod(mode)


def _is_read_only(path: Path) -> bool:
    try:
        return not path.lstat().st_mode & 0o222
    except OSError:
        return False


def _is_bytecode_folder(path: str, stamps: FileStamps) -> bool:
    return os.path.basename(path) == "__pycache__" and stamps[path].mode == stat.S_IFDIR | 0o500
