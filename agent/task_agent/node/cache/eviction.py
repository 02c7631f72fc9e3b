"""Measure the cache, and keep it under its size cap."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from task_agent.node.cache import uv
from task_agent.node.cache.entries import DOWNLOAD_KINDS, CacheEntry, entries_of
from task_agent.node.disk.files import move_to_trash, remove_tree, walk, write_atomically

log = logging.getLogger(__name__)

_TRASH = ".trash"
_ESTIMATE = ".sizes.json"
_REMEASURE_AFTER_S = 600
_KEEP_ANSWERS_S = 30 * 24 * 3600


class CacheUsage(msgspec.Struct, frozen=True):
    """One entry, as `task-agent cache` lists it."""

    kind: str
    key: str
    bytes: int  # a file that entries share counts toward the one that will be evicted last
    last_used: float
    in_use: bool


@dataclass(eq=False)
class _Evictable:
    """An entry, or one package within the entry that is an installer's cache."""

    entry: CacheEntry
    path: Path
    last_used: float
    busy: bool = False
    bytes: int = 0
    packages: list["_Evictable"] = field(default_factory=list)  # those that no entry needs once this one has gone


class _Estimate(msgspec.Struct):
    """An upper bound of the cache's size. It saves `prune` the walk while the cache is known to be under its cap."""

    total: int = 0  # the last exact figure plus all growth since, whether or not that shares files
    sizes: dict[str, tuple[int, float, bool]] = {}  # by entry: its bytes, when measured, and whether it was busy


def usage(cache: Path) -> list[CacheUsage]:
    """Return each entry's size, the most recently used first. This walks the whole cache."""
    parts = [part for item in _measure_all(cache) for part in (item, *item.packages)]
    sizes = dict.fromkeys((part.entry for part in parts), 0)
    for part in parts:
        sizes[part.entry] += part.bytes
    entries = sorted((part for part in parts if part.path == part.entry.path), key=lambda part: -part.last_used)
    return [CacheUsage(e.path.parent.name, e.path.name, sizes[e.entry], e.last_used, e.busy) for e in entries]


def prune(cache: Path, max_bytes: int) -> int:
    """Evict the least recently used entries that nobody holds, down to `max_bytes`. Return the bytes freed."""
    _empty_trash(cache)  # what a killed `prune` left
    _drop_old_answers(cache)
    estimate = _estimate(cache)
    freed = 0
    if estimate.total > max_bytes:
        items = _measure_all(cache)
        total = sum(part.bytes for item in items for part in (item, *item.packages))
        for item in reversed(items):
            if total - freed > max_bytes and not item.busy:
                freed += _evict([item], cache)
                if not item.path.exists():
                    freed += _evict(item.packages, cache)
        estimate.total = total - freed
        estimate.sizes = {name: size for name, size in estimate.sizes.items() if (cache / name).exists()}
        _empty_trash(cache)  # last: it is slow, and what is built again meanwhile must count as new
    for entry in _entries(cache):
        if not entry.path.exists():
            entry.remove_leftovers()
    with suppress(OSError):  # on a full disk
        write_atomically(cache / _ESTIMATE, msgspec.json.encode(estimate), durable=False)
    return freed


def _drop_old_answers(cache: Path) -> None:
    """Delete old memoized answers. They are too small to count as entries, and quick to find again."""
    for answer in cache.glob("notes/*"):
        with suppress(FileNotFoundError):
            if answer.stat().st_mtime < time.time() - _KEEP_ANSWERS_S:
                answer.unlink()


def _entries(cache: Path) -> list[CacheEntry]:
    return entries_of(cache, [kind.name for kind in cache.glob("[!.]*/")])


def _items(cache: Path) -> Iterator[_Evictable]:
    for entry in filter(lambda entry: entry.path.is_dir(), _entries(cache)):
        with suppress(FileNotFoundError):  # another `prune` is at work
            with entry.if_idle() as idle:
                item = _Evictable(entry, entry.path, entry.lock.stat().st_mtime, busy=not idle)
            yield item


def _estimate(cache: Path) -> _Estimate:
    """Load the estimate, and add the growth of each entry that may have changed."""
    try:
        known = msgspec.json.decode((cache / _ESTIMATE).read_bytes(), type=_Estimate)
    except (OSError, ValueError, msgspec.DecodeError):
        known = _Estimate()
    estimate = _Estimate(known.total)
    for item in _items(cache):
        name, now = str(item.path.relative_to(cache)), time.time()
        size, measured_at, was_busy = known.sizes.get(name, (0, 0.0, True))
        may_have_grown = was_busy or item.last_used >= measured_at
        # One that was measured while busy may have been half built.
        if may_have_grown and (abs(now - measured_at) > _REMEASURE_AFTER_S or (was_busy and not item.busy)):
            _measure(item, {})
            estimate.total += max(0, item.bytes - size)
            size, measured_at, was_busy = item.bytes, now, item.busy
        estimate.sizes[name] = (size, measured_at, was_busy)
    return estimate


def _measure_all(cache: Path) -> list[_Evictable]:
    """Measure everything, and return it with what is to be evicted first at the end."""

    def rank(item: _Evictable) -> tuple[bool, float]:
        return not item.busy, -item.last_used

    items = sorted(_items(cache), key=rank)
    installers = [item for item in items if item.path.parent.name in DOWNLOAD_KINDS]
    owners: dict[int, _Evictable] = {}
    for item in items:
        if item not in installers:
            _measure(item, owners)
    for installer in installers:
        for package in _packages(installer, installer.path, owners):
            users = [user for user in _measure(package, owners) if user.entry != installer.entry]
            if users:
                min(users, key=rank).packages.append(package)
            else:
                items.append(package)
    return sorted(items, key=rank)


def _packages(installer: _Evictable, folder: Path, owners: dict[int, _Evictable]) -> Iterator[_Evictable]:
    """Yield the packages in an installer's cache that can be evicted singly. Count the rest toward `installer`."""
    with suppress(OSError):
        for path in folder.iterdir():
            with suppress(OSError):
                status = path.lstat()
                is_folder = path.is_dir() and not path.is_symlink()
                if (
                    _uv_package(path)
                    or path.name.endswith((".conda", ".tar.bz2"))
                    or (is_folder and (path / "info/repodata_record.json").exists())
                ):
                    last_used = min(status.st_mtime, installer.last_used - 1)  # so that it goes before the whole cache
                    yield _Evictable(installer.entry, path, last_used, installer.busy)
                    continue
                installer.bytes += 0 if status.st_ino in owners else status.st_blocks * 512
                if is_folder:
                    yield from _packages(installer, path, owners)


def _measure(item: _Evictable, owners: dict[int, _Evictable]) -> set[_Evictable]:
    """Count the files that have no owner yet toward `item`, and return the owners of the others."""
    others = set()
    paths: list[Path | os.DirEntry[str]] = [item.path]
    with suppress(OSError):  # a task may have closed a folder, or made one that is too deep to name
        paths.extend(walk(item.path))
    for path in paths:
        with suppress(OSError):
            status = os.lstat(path)
            if status.st_nlink > 1 and status.st_ino in owners:
                others.add(owners[status.st_ino])
                continue
            item.bytes += status.st_blocks * 512
            if status.st_nlink > 1:
                owners[status.st_ino] = item
    return others


def _evict(items: list[_Evictable], cache: Path) -> int:
    """Evict the items and return the bytes freed. Skip any that is held, or was used since it was measured."""
    freed = 0
    for entry in {item.entry for item in items}:
        with entry.if_idle() as idle:
            to_delete = [item for item in items if idle and item.entry == entry and item.path.exists()]
            names = set(filter(None, (_uv_package(item.path) for item in to_delete)))
            if names:
                uv.remove_packages(entry.path, names)
            else:
                for item in to_delete:
                    if item.path != entry.path or entry.lock.stat().st_mtime == item.last_used:
                        _discard(item.path, cache)
            freed += sum(item.bytes for item in to_delete if not item.path.exists())
    return freed


def _uv_package(path: Path) -> str | None:
    """Return the package's name, if `path` is one that uv has unpacked."""
    found = path.glob("*.dist-info") if path.parent.name.startswith("archive-v") else ()
    return next((info.name.partition("-")[0] for info in found), None)


def _discard(path: Path, cache: Path) -> None:
    """Move it to the trash. That is a rename, so no crash leaves half of it in its place."""
    try:
        path.chmod(0o700)  # a read-only folder cannot be moved to another
        move_to_trash(path, cache / _TRASH)
    except OSError as error:
        log.warning("cannot evict %s: %s", path, error)


def _empty_trash(cache: Path) -> None:
    with suppress(OSError):  # kept, since a full disk has no room for a new folder
        (cache / _TRASH).mkdir(exist_ok=True)
    for path in cache.glob(f"{_TRASH}/*"):
        try:
            remove_tree(path)
        except FileNotFoundError:
            pass  # another `prune` is at work
        except OSError as error:
            log.warning("cannot delete %s: %s", path, error)
