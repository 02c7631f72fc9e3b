"""Sealed bases: built once for each key, and shared by all tasks."""

import itertools
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from task_agent.backend.setup import Setup
from task_agent.envs.cache import integrity
from task_agent.envs.install.program import IndexUnreachable
from task_agent.envs.portable.cache import seals
from task_agent.envs.portable.cache.fingerprints import FileStamp
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.disk.files import remove_tree


class Base(NamedTuple):
    path: Path
    reused: bool


def obtain(
    setup: Setup, kind: str, key: str, build: Callable[[Path], Iterable[FileStamp]], refresh_s: float | None
) -> Base:
    """Find or build the base for this key, and pin it for this attempt.

    `build` is given a path at which there is nothing yet, and returns the stamps that it knows of the files there.
    A base that is retired or due may still be in use, so each key has numbered generations.
    """
    cache, asked_at = setup.paths.cache, time.time()

    def take(entry: CacheEntry, max_age_s: float | None) -> bool:
        sealed_at = seals.sealed_at(entry.path)
        if not sealed_at or (max_age_s is not None and sealed_at < asked_at - max_age_s):
            return False
        if not integrity.verify(cache, entry.path):
            return False
        entry.pin(setup.folder)
        return True

    def find(max_age_s: float | None) -> Base | None:
        for entry in filter(lambda entry: seals.sealed_at(entry.path), _generations(cache / kind, key)):
            with setup.lock(entry.lock, "the environment", shared=True):
                if take(entry, max_age_s):
                    return Base(entry.path, True)
        return None

    if base := find(refresh_s):
        return base
    for number in itertools.count():
        entry = CacheEntry.of(cache, kind, f"{key}-{number}")
        with setup.lock(entry.lock, "another task, which is building the same environment"):
            if take(entry, refresh_s):
                return Base(entry.path, True)
            if entry.in_use() or seals.sealed_at(entry.path):
                continue
            remove_tree(entry.path)
            entry.pin(setup.folder)  # now, since a lock file that is deleted keeps nobody out
            try:
                seals.seal(entry.path, build(entry.path))
            except BaseException as error:
                remove_tree(entry.path)
                entry.unpin(setup.folder)
                if isinstance(error, IndexUnreachable) and (base := find(None)):
                    setup.say("newer versions cannot be looked for just now; using the earlier environment")
                    return base
                raise
            break
    for older in _generations(cache / kind, key):
        if older != entry and (seals.sealed_at(older.path) or asked_at) < asked_at:
            integrity.retire(older)
    return Base(entry.path, False)


def _generations(folder: Path, key: str) -> list[CacheEntry]:
    return [CacheEntry(path) for path in folder.glob(f"{key}-*") if not path.suffix]
