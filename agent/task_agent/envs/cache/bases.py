"""The bases in the agent's own cache, and the download caches that they are built from.

An attempt pins its base, which keeps that from eviction until the attempt ends.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from task_agent.backend.setup import Setup
from task_agent.envs.cache import integrity
from task_agent.envs.errors import IndexUnreachable
from task_agent.envs.portable.cache.bases import BaseCache
from task_agent.envs.portable.cache.downloads import DownloadCache
from task_agent.node.cache.entries import CacheEntry


class LocalBases(BaseCache):
    """One attempt's access to the bases of one kind."""

    network_error = IndexUnreachable

    def __init__(self, setup: Setup, kind: str) -> None:
        super().__init__(setup.paths.cache / kind, setup.say)
        self._setup = setup

    def _lock(self, path: Path, shared: bool) -> AbstractContextManager[object]:
        waiting_for = "the environment" if shared else "another task, which is building the same environment"
        return self._setup.lock(CacheEntry(path).lock, waiting_for, shared)

    def _verify(self, path: Path) -> bool:
        return integrity.verify(self._setup.paths.cache, path)

    def _retire(self, path: Path) -> None:
        integrity.retire(CacheEntry(path))

    def _pin(self, path: Path) -> None:
        CacheEntry(path).pin(self._setup.folder)

    def _unpin(self, path: Path) -> None:
        CacheEntry(path).unpin(self._setup.folder)

    def _in_use(self, path: Path) -> bool:
        return CacheEntry(path).in_use()


@contextmanager
def hold_downloads(setup: Setup, entry: CacheEntry, waiting_for: str, shared: bool) -> Iterator[DownloadCache]:
    """Lock the entry, which keeps it from eviction, and yield it as a cache to install from."""
    with setup.lock(entry.lock, waiting_for, shared):
        entry.touch()
        yield DownloadCache(entry.path, setup.say, setup.check)
