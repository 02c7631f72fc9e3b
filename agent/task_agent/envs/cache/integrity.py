"""Verify that what tasks share is still as it was built.

A private view keeps a task's writes to itself. But not every system allows one, and disks fail, so each sealed folder
is also compared with its fingerprint before use. An inotify watch makes that free while nothing touches the folder.
"""

import logging
import os
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from task_agent.envs.portable.cache import fingerprints, seals
from task_agent.envs.portable.cache.downloads import DownloadCache
from task_agent.model.logs import Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.cache.entries import BASE_KINDS, DOWNLOAD_KINDS, CacheEntry, entries_of
from task_agent.node.cache.watches import TreeWatcher
from task_agent.node.disk.files import append, remove_tree
from task_agent.node.paths import Paths

log = logging.getLogger(__name__)

DAMAGE_MARKER = f"{fingerprints.META}/changed"  # a file in a damaged base, which lists the first few changed paths

_watcher = TreeWatcher()
# A thread that finds no change must not overtake the one that took the news of a change and is still checking.
_checking: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)


def changes(root: Path, written_elsewhere: bool = False) -> list[str]:
    """Return the paths that differ in a sealed folder. `written_elsewhere` says that another machine has used it."""
    with _checking[root]:
        touched = None if written_elsewhere else _watcher.take_changes(root)
        if touched is not None and not touched:
            return []
        if touched and seals.is_intact_bytecode(root, touched):
            _watcher.watch_more(root, [(path, False) for path in touched if (root / path).is_file()])
            return []
        # Watched first, so that a change during the check is noticed next time.
        entries = fingerprints.walk(root, seals.is_exempt)
        _watcher.watch(root, ((path, entry.is_dir(follow_symlinks=False)) for path, entry in entries))
        try:
            changed = seals.check(root)
        except BaseException:
            _watcher.forget(root)
            raise
        if changed:
            _watcher.forget(root)
        return changed


def verify(cache: Path, base: Path, written_elsewhere: bool = False) -> bool:
    """Return whether the base is sealed and unchanged. If it has changed, retire it and repair the download caches.

    A base that is already retired is checked too, since tasks may still be running on it.
    """
    if not (seals.sealed_at(base) or (base / fingerprints.FINGERPRINT).exists()):
        return False
    changed = changes(base, written_elsewhere)
    if not changed:
        return bool(seals.sealed_at(base))
    names = ", ".join(changed[:5])
    log.warning("%s was changed, and will be built anew: %s", base, names)
    seals.retire(base)
    with suppress(OSError):
        if changed != [fingerprints.FINGERPRINT]:  # a lost fingerprint says nothing against the packages
            (base / DAMAGE_MARKER).write_bytes(os.fsencode(names))
    with suppress(OSError):
        _repair_downloads(cache)
    return False


def verify_bases_in_use(cache: Path) -> None:
    """Verify each base that a task is running on. The others were verified when their last task ended."""
    for entry in entries_of(cache, ["envs"]):
        if entry.in_use():
            verify(cache, entry.path)


def release(paths: Paths, folder: AttemptFolder, ran_elsewhere: bool = False) -> None:
    """Verify the bases that an attempt has used, and delete those that are damaged or retired. Safe to repeat.

    If one was changed, a warning goes into the attempt's log.

    Args:
        paths: The agent's folders.
        folder: The attempt's folder. Its task must have ended.
        ran_elsewhere: Whether the task used the bases from another machine, through a shared file system.
    """
    for entry in entries_of(paths.cache, BASE_KINDS):
        if not entry.is_pinned_by(folder) or verify(paths.cache, entry.path, ran_elsewhere):
            continue
        names = fingerprints.read_or_empty(entry.path / DAMAGE_MARKER)
        if names:
            warning = b"task-agent: WARNING: files of the shared environment changed while this task used it: "
            with suppress(OSError):
                append(folder.log(Part.CLOSING), warning + names + b"\n")
        entry.unpin(folder)
        _delete_if_idle(entry)


def retire(entry: CacheEntry) -> None:
    """Never hand the base out again, and delete it now unless it is in use."""
    seals.retire(entry.path)
    _delete_if_idle(entry)


def flush(cache: Path) -> None:
    """Write new bases and downloads to disk, so that they need not be read again after a reboot."""
    entries = [entry.path for entry in entries_of(cache, BASE_KINDS + DOWNLOAD_KINDS)]
    for root in (*entries, *cache.glob("python/*/*/")):
        fingerprints.flush(root)


def _delete_if_idle(entry: CacheEntry) -> None:
    with entry.if_idle() as idle:
        if idle and not seals.sealed_at(entry.path):  # it may have been built anew meanwhile
            remove_tree(entry.path)


def _repair_downloads(cache: Path) -> None:
    """Repair the download caches after a base was changed, since its files are hard links into one.

    A cache that is in use is left to the next installation, which will check all of it.
    """
    for entry in entries_of(cache, DOWNLOAD_KINDS):
        downloads = DownloadCache(entry.path, log.warning)
        downloads.distrust()
        with entry.if_idle() as idle:
            if idle and entry.path.is_dir():
                downloads.repair()
