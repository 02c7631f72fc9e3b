"""Conda environments in the agent's own cache. They are sealed, shared and verified like any other base."""

from collections.abc import Callable, Iterable
from pathlib import Path

from task_agent.backend.setup import Setup
from task_agent.envs.cache.bases import LocalBases, hold_downloads
from task_agent.envs.errors import DamagedDownloads
from task_agent.envs.portable.cache import seals
from task_agent.envs.portable.cache.bases import Base
from task_agent.envs.portable.cache.fingerprints import FileStamp
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.disk.files import remove_tree


def obtain_prefix(setup: Setup, key: str, create: Callable[[Path, Path], None], max_age_s: float | None) -> Base:
    """Find a conda environment in the cache, or have `create` make it. The attempt keeps it until `release`.

    Of several tasks that ask for the same key at once, one creates the environment and the others wait for it.

    Args:
        setup: The attempt's setup.
        key: The `cache_key` of all that decides the environment's contents.
        create: Is called with the prefix to create, which does not exist yet, and a folder to use as the package
            cache. That folder is verified, and no other task uses it meanwhile. It may be called more than once.
        max_age_s: An older environment is made again. None if its list always gives the same packages.

    Returns:
        The environment, which is read-only and unchanged since it was made.

    Raises:
        PrepareFailed: What `create` raised, unless that is an `IndexUnreachable` or a `DamagedDownloads` that could be
            worked around.
    """
    entry = CacheEntry.of(setup.paths.cache, "packages", "conda")

    def create_read_only(prefix: Path) -> None:
        remove_tree(prefix)
        create(prefix, entry.path)
        (prefix / seals.FONT_CACHE).mkdir(parents=True, exist_ok=True)
        seals.make_files_read_only(prefix)

    def build(prefix: Path) -> Iterable[FileStamp]:
        # Not shared: two conda processes that unpack into one cache spoil it.
        with hold_downloads(setup, entry, "another task's conda packages", shared=False) as downloads:
            had_cache = entry.path.exists()
            try:
                downloads.install(lambda: create_read_only(prefix))
            except DamagedDownloads:
                if not had_cache:
                    raise
                setup.say("conda's package cache may be damaged; trying again without it")
                remove_tree(entry.path)
                downloads.install(lambda: create_read_only(prefix))
            return downloads.stamps.values()

    return LocalBases(setup, "conda").obtain(key, build, max_age_s)
