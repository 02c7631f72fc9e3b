"""The installers' download caches, as entries of the agent's own cache."""

from collections.abc import Iterator
from contextlib import contextmanager

from task_agent.backend.setup import Setup
from task_agent.envs.portable.cache.downloads import DownloadCache
from task_agent.node.cache.entries import CacheEntry


@contextmanager
def hold_downloads(setup: Setup, entry: CacheEntry, waiting_for: str, shared: bool) -> Iterator[DownloadCache]:
    """Lock the entry, which keeps it from eviction, and yield it as a cache to install from."""
    with setup.lock(entry.lock, waiting_for, shared):
        entry.touch()
        yield DownloadCache(entry.path, setup.say, setup.check)
