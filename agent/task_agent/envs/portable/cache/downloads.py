"""Verify and repair the download cache of uv, pip or conda. None of them checks what it takes from its own cache.

The cache has a fingerprint. Before an installation, whatever differs from it is deleted, so that the installer fetches
it again. Afterwards, what the installer added is recorded.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, ContextManager, Iterator, NamedTuple, TypeVar

from . import fingerprints, seals
from .fingerprints import META, FileStamps
from .locks import locked

T = TypeVar("T")

_UV_PACKAGE = re.compile(r"archive-v\d+/[^/]+")
_CONDA_PACKAGE = re.compile(r"(.*?-[^/]*)/info/(?:index|repodata_record)\.json")
_UV_SOURCES = re.compile(r"git-v\d+|sdists-v\d+/.*?/src(?=/|$)")  # builds and fetches write into these
_UV_TEMPORARY = re.compile(r"builds-v\d+|\.tmp\w+|\.lock|(wheels|sdists|simple|git)-v\d+/.*(\.lock|/\.tmp\w+)")
_NEVER_REWRITTEN = re.compile(r"[\w-]+-v\d+/|pip/")  # uv and pip put a new file in the place of an old one
_TRIES = 3
_FEW_FILES = 2000  # which cost nothing to read again after the installer has linked them


class _Damage(NamedTuple):
    """What must be deleted from the cache, by relative path."""

    packages: "set[str]"  # unpacked; these never change, and an installer may be linking from one
    sources: "set[str]"  # these may only seem damaged, because an installer is at work in them
    files: "set[str]"  # an installer does without any one of these, at any time


class DownloadCache:
    """One installer's cache folder, which several installations may use at once."""

    def __init__(self, root: Path, say: "Callable[[str], None]", pause: "Callable[[float], None]" = time.sleep) -> None:
        """Open the cache at `root`. `pause` is called while another installation is in the way, and may raise."""
        self.root, self._say, self._pause = root, say, pause
        self.stamps: FileStamps = {}  # as of the last look at the whole cache
        self._suspect: set[str] = set()  # sources that could not be deleted, since the cache was in use

    def install(self, run: "Callable[[], T]") -> T:
        """Repair the cache, call `run`, and return its result. Repeat that if a package was damaged meanwhile."""
        for _ in range(_TRIES):
            self.repair()
            with self._locked("users", shared=True):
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
        """Like `install`, for a `run` that builds `builds` local packages, as it does for every task.

        It checks the whole cache only after a boot, a failure, a download or `distrust`.
        """
        if not self._boot_marker().exists():
            self.repair()
        try:
            with self._locked("users", shared=True):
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
        with self._locked("fingerprint"):
            damage = self._delete_damaged(exclusive=False)
        self._suspect = damage.sources
        if damage.packages:
            self._say("some cached downloads fail their check; deleting them once no other task is installing")
        if damage.packages or damage.sources:
            with self._locked("users", wait=bool(damage.packages)) as exclusive:
                if exclusive:
                    with self._locked("fingerprint"):
                        self._delete_damaged(exclusive=True)
                    self._suspect = set()
        return any(damage)

    def distrust(self) -> None:
        """Have the next `install_quickly` check the whole cache."""
        for marker in self.root.glob(f"{META}/checked-*"):
            with suppress(FileNotFoundError):
                marker.unlink()

    def _delete_damaged(self, exclusive: bool) -> _Damage:
        """Delete damaged files, and return all damage. Packages and sources need `exclusive` use of the cache."""
        before, this_boot, damage = self._scan()
        now = self.stamps
        if damage.packages and not exclusive:
            return damage
        to_delete = damage.packages | damage.files | (damage.sources if exclusive else set())
        for path in to_delete:
            with suppress(PermissionError):  # it belongs to the user of a container that is installing just now
                seals.remove(self.root / path)
        to_delete |= self._delete_dangling_pointers(now)
        sound = {path: stamp for path, stamp in now.items() if path in before and not _is_within(path, to_delete)}
        kept = _with_old_stamps(sound, before, damage.sources - to_delete)
        if kept != before or not this_boot:
            fingerprints.save(self.root, kept)
        if not self._boot_marker().exists():
            self.distrust()
            self._boot_marker().touch()
        return damage

    def _scan(self) -> "tuple[FileStamps, bool, _Damage]":
        """Renew `stamps`. Return the recorded stamps, whether they are from this boot, and the damage."""
        fingerprint = fingerprints.load(self.root)
        if not fingerprint:  # nothing is worth reading then
            self.stamps = {}
            return {}, False, _Damage(set(os.listdir(self.root)) - {META}, set(), set())
        self.stamps = fingerprints.scan(self.root, [*self.stamps.values(), *fingerprint.trusted], _is_temporary)
        damage = _find_damage(fingerprint.stamps, self.stamps, added_is_sound=fingerprint.this_boot)
        if not fingerprint.this_boot:  # its sources are waited for, as packages are: no later check would suspect them
            damage = _Damage(damage.packages | damage.sources, set(), damage.files)
        return fingerprint.stamps, fingerprint.this_boot, damage

    def _delete_dangling_pointers(self, stamps: FileStamps) -> "set[str]":
        """Delete uv's pointers to packages that are gone, on which it would fail. Return their paths.

        Each pointer has a symbolic link of the same name beside it.
        """
        links = (path for path, stamp in stamps.items() if stamp.is_link and path.startswith(("wheels-v", "sdists-v")))
        dangling = [link for link in links if not _UV_SOURCES.match(link) and not os.path.exists(self.root / link)]
        pointers = {link + ending for link in dangling for ending in ("", ".rev", ".http")}
        for pointer in pointers:
            seals.remove(self.root / pointer)
        return pointers

    def _record(self) -> bool:
        """Add what the installer wrote to the fingerprint. Return whether the packages in it are still sound."""
        with self._locked("fingerprint"):
            fingerprint = fingerprints.load(self.root)
            before = fingerprint.stamps if fingerprint else {}
            known = [*before.values(), *self.stamps.values()]
            self.stamps = fingerprints.scan(self.root, known, _is_temporary, just_linked=len(before) > _FEW_FILES)
            damage = _find_damage(before, self.stamps, added_is_sound=True)
            rewritten = {path for path in damage.files if before[path].inode == self.stamps[path].inode}
            suspect = damage.packages | self._suspect | set(filter(_NEVER_REWRITTEN.match, rewritten))
            fingerprints.save(self.root, _with_old_stamps(self.stamps, before, suspect))
        return not damage.packages

    def _count_unpacked(self) -> int:
        return sum(len(os.listdir(folder)) for folder in self.root.glob("archive-v*/"))

    def _boot_marker(self) -> Path:
        """Return the file whose presence says that the cache was checked since this machine started."""
        return self.root / META / f"checked-{fingerprints.boot_id()}"

    def _locked(self, name: str, shared: bool = False, wait: bool = True) -> "ContextManager[bool]":
        return locked(self.root / META / f"{name}.lock", shared, self._pause if wait else None)


def _find_damage(before: FileStamps, now: FileStamps, added_is_sound: bool) -> _Damage:
    """Sort the differences into kinds of damage. With `added_is_sound`, new files are an installer's work."""
    damage = _Damage(set(), set(), set())
    different = fingerprints.differences(before, now)
    records = (_CONDA_PACKAGE.fullmatch(path) for path in (*before, *now) if path.endswith(".json"))
    conda_packages = {match.group(1) for match in records if match}
    for path in different:
        in_sources = _UV_SOURCES.match(path)
        in_uv = in_sources or _UV_PACKAGE.match(path)
        in_conda = (folder for folder in _path_and_parents(path) if folder in conda_packages)
        package = in_uv.group() if in_uv else next(in_conda, None)
        unit = package or path  # what is deleted as a whole
        evicted, is_new = unit not in now, unit not in before
        if evicted or (is_new and added_is_sound):
            continue
        if in_sources:
            damage.sources.add(unit)
        elif package:
            damage.packages.add(unit)
        else:
            damage.files.add(unit)
    return damage


def _with_old_stamps(now: FileStamps, before: FileStamps, suspect: "set[str]") -> FileStamps:
    """Return `now`, with the old stamps for what is `suspect`, so that the next check finds it again."""
    stamps = {path: stamp for path, stamp in now.items() if not _is_within(path, suspect)}
    stamps.update((path, stamp) for path, stamp in before.items() if _is_within(path, suspect))
    return stamps


def _path_and_parents(path: str) -> "Iterator[str]":
    while path:
        yield path
        path = path.rpartition("/")[0]


def _is_within(path: str, folders: "set[str]") -> bool:
    return bool(folders) and not folders.isdisjoint(_path_and_parents(path))


def _is_temporary(path: str) -> bool:
    return not path.startswith(("archive-v", "files-v")) and bool(_UV_TEMPORARY.fullmatch(path))
