"""Record what a folder holds, so that any later change or damage can be found.

A fingerprint has a checksum of every file. A file is read again only if its inode or times differ from the record (no
process can set a ctime back), or if a power cut may have kept those and lost the contents.
"""

import json
import os
import stat
import subprocess
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Callable, Dict, Iterable, Iterator, NamedTuple

META = ".notes"  # the agent's own files within a folder that has a fingerprint
FINGERPRINT, _SYNCED = f"{META}/fingerprint", f"{META}/synced"
_LARGE_BYTES = 1 << 20
_KIND_AND_ACCESS = 0o170500  # sealing takes away the right to write, which is no change


class FileStamp(NamedTuple):
    """The status and checksum of one file, folder or link."""

    inode: int
    mtime_ns: int
    ctime_ns: int
    size: int
    mode: int
    checksum: "int | None"  # None if the file cannot be read

    @staticmethod
    def of(status: os.stat_result, checksum: "int | None") -> "FileStamp":
        mode = status.st_mode & _KIND_AND_ACCESS
        if not stat.S_ISREG(mode):
            return FileStamp(0, 0, 0, 0, mode, checksum)
        return FileStamp(status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size, mode, checksum)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    def same_contents(self, other: "FileStamp | None") -> bool:
        if other is None or self.checksum is None:
            return False
        return (self.size, self.mode, self.checksum) == (other.size, other.mode, other.checksum)


FileStamps = Dict[str, FileStamp]  # by relative path


class Fingerprint(NamedTuple):
    """The stamps of all that a folder held when it was recorded."""

    stamps: FileStamps
    this_boot: bool  # it was saved since the machine started
    synced: bool  # all that it lists has reached the disk

    @property
    def trusted(self) -> "Iterable[FileStamp]":
        """The stamps whose checksum still holds for any file that has the same inode, times and size."""
        return self.stamps.values() if self.this_boot or self.synced else ()


def scan(
    root: Path, known: "Iterable[FileStamp]", skip: "Callable[[str], bool]", just_linked: bool = False
) -> FileStamps:
    """Stamp everything below `root`. A file that matches one of `known` is not read.

    A new hard link changes a file's ctime. With `just_linked`, no file is read again for that alone.
    """
    by_inode = {stamp.inode: stamp for stamp in known}
    stamps: FileStamps = {}
    large: dict[int, list[tuple[str, os.stat_result]]] = {}  # the large files to read: their links, by inode
    for path, entry in walk(root, skip):
        try:
            status = entry.stat(follow_symlinks=False)
            target = os.readlink(entry.path) if entry.is_symlink() else ""
        except OSError:  # it has just gone
            continue
        old = by_inode.get(status.st_ino)
        if not stat.S_ISREG(status.st_mode):
            stamps[path] = FileStamp.of(status, zlib.crc32(os.fsencode(target)))
        elif old and old[1:4] == (status.st_mtime_ns, status.st_ctime_ns, status.st_size):
            stamps[path] = old
        elif old and just_linked and (old.mtime_ns, old.size) == (status.st_mtime_ns, status.st_size):
            stamps[path] = by_inode[status.st_ino] = FileStamp.of(status, old.checksum)
        elif status.st_size > _LARGE_BYTES:
            large.setdefault(status.st_ino, []).append((path, status))
        else:
            stamps[path] = by_inode[status.st_ino] = FileStamp.of(status, checksum(entry.path))
    checksums = _checksums_in_parallel([f"{root}/{links[0][0]}" for links in large.values()])
    for links, value in zip(large.values(), checksums):
        stamps.update((path, FileStamp.of(status, value)) for path, status in links)
    return stamps


def differences(before: FileStamps, now: FileStamps) -> "set[str]":
    """Return the paths that were added, removed or changed."""
    changed = {path for path, stamp in now.items() if not stamp.same_contents(before.get(path))}
    return changed | (before.keys() - now.keys())


def checksum(path: str) -> "int | None":
    """Return the file's CRC-32, or None if it cannot be read."""
    value = 0
    try:
        with open(path, "rb", buffering=0) as file:
            for block in iter(lambda: file.read(1 << 18), b""):
                value = zlib.crc32(block, value)
    except OSError:
        return None
    return value


def load(root: Path) -> "Fingerprint | None":
    """Return the folder's fingerprint, or None if it is missing or damaged."""
    header, _, body = read_or_empty(root / FINGERPRINT).partition(b"\n")
    if header != _header(body):
        return None
    boot, stamps = json.loads(body)
    synced = read_or_empty(root / _SYNCED) == header
    return Fingerprint(dict(zip(stamps, map(FileStamp._make, stamps.values()))), boot == boot_id(), synced)


def save(root: Path, stamps: FileStamps) -> None:
    body = json.dumps([boot_id(), stamps], separators=(",", ":")).encode()
    (root / META).mkdir(exist_ok=True)
    temporary = root / f"{FINGERPRINT}.{os.urandom(4).hex()}"
    try:
        with open(temporary, "wb") as file:
            file.write(_header(body) + b"\n" + body)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave an empty one, and all that it listed would be lost
        temporary.rename(root / FINGERPRINT)
    except OSError:
        with suppress(FileNotFoundError):
            temporary.unlink()
        raise


def flush(root: Path) -> None:
    """Write all that the fingerprint lists to disk and record that, so that it need not be read after a reboot."""
    with suppress(OSError), open(root / FINGERPRINT, "rb") as file:
        header = file.readline().strip()
        if read_or_empty(root / _SYNCED) == header:
            return
        # After a power cut, only a check can tell what was kept. That saves the fingerprint again.
        fingerprint = load(root)
        if fingerprint and fingerprint.this_boot and not subprocess.run(["sync", "-f", str(root)]).returncode:
            (root / _SYNCED).write_bytes(header)


def read_or_empty(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def walk(root: Path, skip: "Callable[[str], bool]") -> "Iterator[tuple[str, os.DirEntry[str]]]":
    """Yield the relative path and entry of all that is below `root`, except META and the paths that `skip` picks."""
    pending, start = [str(root)], len(str(root)) + 1
    while pending:
        try:
            entries = list(os.scandir(pending.pop()))
        except OSError:  # its contents then count as missing
            continue
        for entry in entries:
            path = entry.path[start:]
            if path != META and not skip(path):
                yield path, entry
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)


def _checksums_in_parallel(paths: "list[str]") -> "list[int | None]":
    if not paths:
        return []
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        return list(pool.map(checksum, paths))


def _header(body: bytes) -> bytes:
    return b"%d %d" % (len(body), zlib.crc32(body))


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
