"""The interpreters that uv has downloaded into the agent's own cache."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from task_agent.backend.setup import Setup
from task_agent.envs.cache import integrity
from task_agent.envs.portable.cache import fingerprints, python_store, seals
from task_agent.envs.portable.protocol import Interpreter
from task_agent.node.cache.entries import CacheEntry


class InterpreterStore:
    """One attempt's access to the folder that uv downloads interpreters into. Containers have one of their own."""

    def __init__(self, setup: Setup, for_containers: bool) -> None:
        self._setup = setup
        self._entry = CacheEntry.of(setup.paths.cache, "python", "for-containers" if for_containers else "for-host")
        self.path = self._entry.path

    def holds(self, python: Interpreter) -> bool:
        return python.home.parent == self.path

    def is_damaged(self, python: Interpreter) -> bool:
        """Return whether the interpreter is one of the store's, and is not as it was sealed."""
        return self.holds(python) and not (seals.sealed_at(python.home) and not integrity.changes(python.home))

    @contextmanager
    def verified(self) -> Iterator[None]:
        """Delete the damaged interpreters, and keep the store from eviction while the block searches it."""
        with self._lock_against_eviction():
            with self._lock_against_checks():
                # Once the store was checked in this boot, an interpreter without a seal is another task's new download.
                marker = self.path / f".boot-{fingerprints.boot_id()}"
                python_store.delete_damaged(self.path, integrity.changes, lambda _: marker.exists(), self._setup.say)
                marker.touch()
            yield

    def seal(self, python: Interpreter) -> None:
        """Seal the interpreter if it has just been downloaded. Call this within `verified`."""
        if self.holds(python):
            with self._lock_against_checks():
                python_store.seal_if_new(python.home)

    def pin(self) -> None:
        with self._lock_against_eviction():
            self._entry.pin(self._setup.folder)

    def _lock_against_eviction(self) -> AbstractContextManager[None]:
        return self._setup.lock(self._entry.lock, "the cache of interpreters", shared=True)

    def _lock_against_checks(self) -> AbstractContextManager[None]:
        return self._setup.lock(self.path / ".check", "the check of the interpreters")
