"""Making a finished base read-only, and telling later whether it has changed all the same: root ignores file modes."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Iterator

_SEAL = ".sealed"  # holds the fingerprint; a base without it is unfinished or retired
NOTES = ".notes"  # the one folder that the agent writes to afterwards
FONT_CACHE = "var/cache/fontconfig"  # conda's matplotlib, ffmpeg and the like fill it when they run; like bytecode


def seal(root: Path) -> None:
    """Bytecode folders stay writable, so that what a task compiles is kept."""
    (root / NOTES).mkdir(exist_ok=True)
    entries = list(_walk(str(root)))
    for folder in {os.path.dirname(entry.path) for entry in entries if entry.name.endswith(".py")}:
        os.makedirs(folder + "/__pycache__", exist_ok=True)
    for entry in entries:
        mode = entry.stat(follow_symlinks=False).st_mode
        if mode & 0o222 and not entry.is_symlink():
            os.chmod(entry.path, mode & 0o5555)
    temporary = root / NOTES / "fingerprint"
    temporary.write_text(json.dumps(_fingerprint(root, entries)))
    temporary.rename(root / NOTES / _SEAL)
    root.chmod(root.stat().st_mode & 0o5555)


def sealed_at(root: Path) -> "float | None":
    try:
        return os.stat(f"{root}/{NOTES}/{_SEAL}").st_mtime
    except OSError:
        return None


def retire(root: Path) -> None:
    with suppress(FileNotFoundError):
        (root / NOTES / _SEAL).unlink()


def changes(root: Path) -> "list[str]":
    """The paths below `root` that were added, removed or written to since it was sealed."""
    before, now = json.loads((root / NOTES / _SEAL).read_bytes()), _fingerprint(root, _walk(str(root)))
    return [] if before == now else sorted(path for path in {*before, *now} if before.get(path) != now.get(path))


def _fingerprint(root: Path, entries: "Iterable[os.DirEntry[str]]") -> "dict[str, str]":
    found, start = {}, len(str(root)) + 1
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            found[entry.path[start:]] = ""
        else:
            stat = entry.stat(follow_symlinks=False)
            found[entry.path[start:]] = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_mode & 0o100}"
    return found


def _walk(root: str) -> "Iterator[os.DirEntry[str]]":
    pending, font_cache = [root], f"{root}/{FONT_CACHE}"
    while pending:
        for entry in list(os.scandir(pending.pop())):
            if entry.name not in ("__pycache__", NOTES) and entry.path != font_cache:
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
