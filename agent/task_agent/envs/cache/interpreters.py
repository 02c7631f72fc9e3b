"""The interpreters that uv has downloaded. Each is sealed and checked as a base is."""

from pathlib import Path

from task_agent.backend.setup import Setup
from task_agent.envs.cache import integrity
from task_agent.envs.portable.cache import fingerprints, seals
from task_agent.envs.portable.protocol import Interpreter
from task_agent.node.cache.entries import CacheEntry
from task_agent.node.disk.files import remove_tree


def entry(setup: Setup, for_containers: bool) -> CacheEntry:
    return CacheEntry.of(setup.paths.cache, "python", "for-containers" if for_containers else "for-host")


def home_of(python: Interpreter) -> Path:
    return Path(python.executable).parent.parent


def is_sound(store: CacheEntry, python: Interpreter) -> bool:
    """True also for an interpreter that is not in the store."""
    home = home_of(python)
    return home.parent != store.path or (bool(seals.sealed_at(home)) and not integrity.changes(home))


def drop_unsound(setup: Setup, store: CacheEntry) -> None:
    """Delete the interpreters that are damaged, so that they are downloaded again. Hold the store's lock.

    One without a seal is another task's new download, unless an earlier boot left it.
    """
    mark = store.path / f".boot-{fingerprints.boot_id()}"
    with setup.lock(store.path / ".check", "the check of the interpreters"):
        for home in store.path.glob("[!.]*/"):
            if not home.is_symlink() and (integrity.changes(home) if seals.sealed_at(home) else not mark.exists()):
                setup.say(f"the downloaded {home.name} is damaged; deleting it")
                seals.retire(home)
                remove_tree(home)
        mark.touch()


def seal(setup: Setup, store: CacheEntry, python: Interpreter) -> None:
    """Seal the interpreter if it has just been downloaded. Hold the store's lock."""
    home = home_of(python)
    if home.parent == store.path:
        with setup.lock(store.path / ".check", "the check of the interpreters"):
            if not seals.sealed_at(home):
                home.chmod(home.stat().st_mode | 0o200)
                seals.seal(home)
