"""Keeping what tasks share as it was built.

The first line is a private view, in which a task's writes stay its own. Not every system allows one, and disks fail, so
a sealed folder is also compared with its fingerprint before each use. A watch makes that free while nothing happens.
"""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from task_agent.backend import Job, View
from task_agent.envs.portable.cache import fingerprints, seals
from task_agent.envs.portable.cache.downloads import DownloadCache
from task_agent.model.logs import Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.cache.entries import CacheEntry, entries_of
from task_agent.node.cache.watches import TreeWatcher
from task_agent.node.disk.files import append, remove_tree
from task_agent.node.paths import Paths

log = logging.getLogger(__name__)

CHANGED = f"{fingerprints.NOTES}/changed"  # in a base that was found damaged: the first few paths
_BASES, _DOWNLOADS = ("envs", "conda"), ("uv", "packages")  # kinds of cache entries

_watcher = TreeWatcher()
# A thread that finds no change must not overtake the one that took the news of a change and is still checking.
_checking: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)


def private_view(job: Job, shared: Iterable[Path]) -> View | None:
    """The view for a task that runs on these folders. What it changes in them is kept with its layer."""
    setting, cache = job.queue.packages.private_view, job.setup.paths.cache
    if setting == "never":
        return None
    read_only = [str(cache / kind) for kind in (*_BASES, *_DOWNLOADS, "python")]
    changes, work = job.folder.layer / ".changes", job.folder.scratch / "view"
    return View(list(dict.fromkeys(map(str, shared))), read_only, str(changes), str(work), setting == "always")


def changes(root: Path, written_elsewhere: bool = False) -> list[str]:
    """Return the paths that differ in a sealed folder. `written_elsewhere` says that another machine has used it."""
    with _checking[root]:
        touched = None if written_elsewhere else _watcher.take_changes(root)
        if touched is not None and not touched:
            return []
        if touched and seals.is_sound_bytecode(root, touched):
            _watcher.watch_more(root, [(path, False) for path in touched if (root / path).is_file()])
            return []
        # Watched first, so that what happens during the check is heard of next time.
        entries = fingerprints.walk(root, seals.is_exempt)
        _watcher.watch(root, ((path, entry.is_dir(follow_symlinks=False)) for path, entry in entries))
        changed = [fingerprints.NOTES]
        try:
            changed = seals.check(root)
        finally:
            if changed:
                _watcher.forget(root)
        return changed


def verify(cache: Path, base: Path, written_elsewhere: bool = False) -> bool:
    """Return whether the base is sealed and unchanged. Retire it if it has changed."""
    if not seals.sealed_at(base):
        return False
    changed = changes(base, written_elsewhere)
    if not changed:
        return True
    names = ", ".join(changed[:5])
    log.warning("%s was changed, and will be built anew: %s", base, names)
    seals.retire(base)
    with suppress(OSError):
        if changed != [fingerprints.NOTES]:  # a lost fingerprint says nothing against the packages
            (base / CHANGED).write_bytes(os.fsencode(names))
        _repair_downloads(cache)
    return False


def release(paths: Paths, folder: AttemptFolder, ran_elsewhere: bool = False) -> None:
    """After an attempt: check its bases, and delete those that are retired. Safe to repeat."""
    for entry in _entries(paths.cache, _BASES):
        if not entry.is_pinned_by(folder) or verify(paths.cache, entry.path, ran_elsewhere):
            continue
        if names := fingerprints.read_or_empty(entry.path / CHANGED):
            warning = b"task-agent: WARNING: files of the shared environment changed while this task used it: "
            with suppress(OSError):
                append(folder.log(Part.CLOSING), warning + names + b"\n")
        entry.unpin(folder)
        _delete_if_idle(entry)


def retire(entry: CacheEntry) -> None:
    """It is never handed out again, and is deleted now unless it is in use."""
    seals.retire(entry.path)
    _delete_if_idle(entry)


def flush(cache: Path) -> None:
    """Write new bases and downloads to disk, so that they need not be read again after a reboot."""
    for root in (*(entry.path for entry in _entries(cache, (*_BASES, *_DOWNLOADS))), *cache.glob("python/*/*/")):
        fingerprints.flush(root)


def _delete_if_idle(entry: CacheEntry) -> None:
    with entry.if_idle() as idle:
        if idle and not seals.sealed_at(entry.path):  # it may have been built anew meanwhile
            remove_tree(entry.path)


def _repair_downloads(cache: Path) -> None:
    """A file that was written in place is also the installer's copy. A cache that is in use is checked by its user."""
    for entry in _entries(cache, _DOWNLOADS):
        with entry.if_idle() as idle:
            if idle and entry.path.is_dir():
                DownloadCache(entry.path, log.warning).repair()


def _entries(cache: Path, kinds: Iterable[str]) -> Iterator[CacheEntry]:
    for kind in kinds:
        yield from entries_of(cache / kind)
