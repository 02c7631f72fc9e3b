"""The cache of uv, pip or conda, kept sound. None of them checks what it takes from its own cache.

The cache has a fingerprint. Before an installation, whatever differs from it is deleted, so that the installer fetches
it again. Afterwards, what the installer added is recorded.
"""

import fcntl
import os
import re
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, TypeVar

from . import fingerprints, seals
from .fingerprints import NOTES, Stamps

T = TypeVar("T")

_UV_PACKAGE = re.compile(r"archive-v\d+/[^/]+")
_CONDA_PACKAGE = re.compile(r"(.*?-[^/]*)/info/(?:index|repodata_record)\.json")
_UV_SOURCES = re.compile(r"git-v\d+|sdists-v\d+/.*?/src(?=/|$)")  # builds and fetches write into these
_UV_TEMPORARY = re.compile(r"builds-v\d+|\.tmp\w+|\.lock|(wheels|sdists|simple|git)-v\d+/.*(\.lock|/\.tmp\w+)")
_NEVER_REWRITTEN = re.compile(r"[\w-]+-v\d+/|pip/")  # uv and pip put a new file in the place of an old one
_TRIES = 3
_FEW_FILES = 2000  # which cost nothing to read again after the installer has linked them


class _Damage(NamedTuple):
    """What must go, by relative path."""

    packages: "set[str]"  # unpacked; these never change, and an installer may be linking from one
    sources: "set[str]"  # these may only seem damaged, because an installer is at work in them
    files: "set[str]"  # an installer does without any one of these, at any time


class DownloadCache:
    def __init__(self, root: Path, say: "Callable[[str], None]", pause: "Callable[[float], None]" = time.sleep) -> None:
        """`pause` is called while another installation is in the way, and may raise."""
        self.root, self._say, self._pause = root, say, pause
        self.stamps: Stamps = {}  # as of the last look at the whole cache
        self._doubtful: set[str] = set()  # sources that could not be deleted, since the cache was in use

    def install(self, run: "Callable[[], T]") -> T:
        """Call `run` with the cache checked, and again if a package in it was damaged meanwhile."""
        for _ in range(_TRIES):
            self.repair()
            with self._locked("users", fcntl.LOCK_SH):
                try:
                    result = run()
                except Exception:
                    if self._record():
                        raise
                    continue
                if self._record():
                    return result
        raise OSError(f"the packages in {self.root} keep changing: check that disk, and what else writes there")

    def install_quickly(self, run: "Callable[[], T]", builds: int) -> T:
        """Like `install`, for the `builds` packages that every task builds anew.

        It looks at the whole cache only after a boot, a failure or a download.
        """
        if not self._mark().exists():
            self.repair()
        try:
            with self._locked("users", fcntl.LOCK_SH):
                unpacked = self._count_unpacked()
                result = run()
                if self._count_unpacked() > unpacked + builds:
                    self._record()
                return result
        except Exception:
            if not self.repair():
                raise
        return self.install(run)

    def repair(self) -> bool:
        """Delete what is damaged, or may not have reached the disk before a power cut. Return whether there was any."""
        with self._locked("fingerprint", fcntl.LOCK_EX):
            damage = self._delete_damaged(alone=False)
        self._doubtful = damage.sources
        if damage.packages:
            self._say("some cached downloads fail their check; deleting them once no other task is installing")
        if damage.packages or damage.sources:
            with self._locked("users", fcntl.LOCK_EX, wait=bool(damage.packages)) as alone:
                if alone:
                    with self._locked("fingerprint", fcntl.LOCK_EX):
                        self._delete_damaged(alone=True)
                    self._doubtful = set()
        return any(damage)

    def _delete_damaged(self, alone: bool) -> _Damage:
        """Packages and sources are deleted only if `alone`, which says that no installer is at work."""
        before, this_boot, damage = self._survey()
        now = self.stamps
        if damage.packages and not alone:
            return damage
        doomed = damage.packages | damage.files | (damage.sources if alone else set())
        for path in doomed:
            with suppress(PermissionError):  # it belongs to the user of a container that is installing just now
                seals.remove(self.root / path)
        doomed |= self._delete_dangling_pointers(now)
        sound = {path: stamp for path, stamp in now.items() if path in before and not _is_within(path, doomed)}
        kept = _with_old_stamps(sound, before, damage.sources - doomed)
        if kept != before or not this_boot:
            fingerprints.save(self.root, kept)
        if not self._mark().exists():
            for earlier in self.root.glob(f"{NOTES}/checked-*"):
                earlier.unlink()
            self._mark().touch()
        return damage

    def _survey(self) -> "tuple[Stamps, bool, _Damage]":
        """Renew `stamps`. Return the recorded stamps, whether they are from this boot, and the damage."""
        fingerprint = fingerprints.load(self.root)
        if not fingerprint:  # nothing is worth reading then
            self.stamps = {}
            return {}, False, _Damage(set(os.listdir(self.root)) - {NOTES}, set(), set())
        self.stamps = fingerprints.scan(self.root, [*self.stamps.values(), *fingerprint.trusted], _is_temporary)
        damage = _damage(fingerprint.stamps, self.stamps, added_is_sound=fingerprint.this_boot)
        if not fingerprint.this_boot:  # its sources are waited for, as packages are: nobody would doubt them again
            damage = _Damage(damage.packages | damage.sources, set(), damage.files)
        return fingerprint.stamps, fingerprint.this_boot, damage

    def _delete_dangling_pointers(self, stamps: Stamps) -> "set[str]":
        """uv fails on a pointer to a package that has gone. Each has a link of the same name beside it."""
        links = (path for path, stamp in stamps.items() if stamp.is_link and path.startswith(("wheels-v", "sdists-v")))
        dangling = [link for link in links if not _UV_SOURCES.match(link) and not os.path.exists(self.root / link)]
        pointers = {link + ending for link in dangling for ending in ("", ".rev", ".http")}
        for pointer in pointers:
            seals.remove(self.root / pointer)
        return pointers

    def _record(self) -> bool:
        """Add what the installer wrote to the fingerprint. Return whether the packages in it are still sound."""
        with self._locked("fingerprint", fcntl.LOCK_EX):
            fingerprint = fingerprints.load(self.root)
            before = fingerprint.stamps if fingerprint else {}
            known = [*before.values(), *self.stamps.values()]
            self.stamps = fingerprints.scan(self.root, known, _is_temporary, just_linked=len(before) > _FEW_FILES)
            damage = _damage(before, self.stamps, added_is_sound=True)
            rewritten = {path for path in damage.files if before[path].inode == self.stamps[path].inode}
            doubtful = damage.packages | self._doubtful | set(filter(_NEVER_REWRITTEN.match, rewritten))
            fingerprints.save(self.root, _with_old_stamps(self.stamps, before, doubtful))
        return not damage.packages

    def _count_unpacked(self) -> int:
        return sum(len(os.listdir(folder)) for folder in self.root.glob("archive-v*/"))

    def _mark(self) -> Path:
        return self.root / NOTES / f"checked-{fingerprints.boot_id()}"

    @contextmanager
    def _locked(self, name: str, mode: int, wait: bool = True) -> "Iterator[bool]":
        """Yield whether the lock is held."""
        (self.root / NOTES).mkdir(parents=True, exist_ok=True)
        with open(self.root / NOTES / f"{name}.lock", "a+") as lock:
            held = False
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, mode | fcntl.LOCK_NB)
                    held = True
                if held or not wait:
                    break
                self._pause(0.02)
            yield held


def _damage(before: Stamps, now: Stamps, added_is_sound: bool) -> _Damage:
    damage = _Damage(set(), set(), set())
    different = fingerprints.differences(before, now)
    records = (_CONDA_PACKAGE.fullmatch(path) for path in (*before, *now) if path.endswith(".json"))
    conda_packages = {match.group(1) for match in records if match}
    for path in different:
        in_sources = _UV_SOURCES.match(path)
        in_uv = in_sources or _UV_PACKAGE.match(path)
        whole = in_uv.group() if in_uv else next(filter(conda_packages.__contains__, _lineage(path)), "")
        evicted, is_new = (whole or path) not in now, (whole or path) not in before
        if evicted or (is_new and added_is_sound):
            continue
        (damage.sources if in_sources else damage.packages if whole else damage.files).add(whole or path)
    return damage


def _with_old_stamps(now: Stamps, before: Stamps, doubtful: "set[str]") -> Stamps:
    """What is `doubtful` stays in the fingerprint as it was, so that the next check finds it."""
    stamps = {path: stamp for path, stamp in now.items() if not _is_within(path, doubtful)}
    stamps.update((path, stamp) for path, stamp in before.items() if _is_within(path, doubtful))
    return stamps


def _lineage(path: str) -> "Iterator[str]":
    """The path and each folder above it."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def _is_within(path: str, folders: "set[str]") -> bool:
    return bool(folders) and not folders.isdisjoint(_lineage(path))


def _is_temporary(path: str) -> bool:
    return not path.startswith(("archive-v", "files-v")) and bool(_UV_TEMPORARY.fullmatch(path))
