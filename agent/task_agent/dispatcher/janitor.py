"""Keeping the disk in order: caches, expired outputs and removed tasks. Slow parts run on threads."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from task_agent.cache.eviction import prune, usage
from task_agent.dispatcher.core import Dispatcher
from task_agent.envs import flush
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.disk import short_of_room
from task_agent.host.files import discard, remove_tree
from task_agent.model.settings import DiskSettings

DAY_S = 86400.0
SPARED_S = 3600.0


class Janitor:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._paths, self._store, self._loop = dispatcher.paths, dispatcher.store, dispatcher.loop
        self._spared: dict[str, float] = {}
        self._pruned_at_revision = -1
        dispatcher.loop.every(5, self._keep_room)
        dispatcher.loop.every(5, self._expire_outputs)
        dispatcher.loop.every(60, self._cap_cache)
        dispatcher.loop.every(3600, self._drop_leftovers)

    def spare(self, snapshot_store: str) -> None:
        """A submit is under way, whose tasks are not in the database yet."""
        self._spared[snapshot_store] = time.time()

    def delete_files_of(self, tasks: Iterable[str]) -> None:
        for task in tasks:
            if self._store.task(task).state.ended and not self._dispatcher.ledger.open_attempt_of(task):
                remove_tree(self._paths.tasks / task)
                remove_tree(self._paths.records / task)

    def discard_removed(self, tasks: Iterable[str]) -> None:
        for task in tasks:
            if task.isalnum() and not self._store.find(task):
                discard(self._paths.tasks / task, self._paths.trash)
                discard(self._paths.records / task, self._paths.trash)
        self._drop_leftovers()
        self._keep_room()

    def _keep_room(self) -> None:
        settings = self._dispatcher.config.agent.disk
        if (self._paths.trash.exists() and os.listdir(self._paths.trash)) or short_of_room(self._paths, settings):
            self._loop.one_at_a_time("room", lambda: self._make_room(settings))

    def _make_room(self, settings: DiskSettings) -> None:
        for discarded in self._paths.trash.glob("*"):
            self._loop.guarded(remove_tree, discarded)
        same_disk = self._paths.cache.stat().st_dev == self._paths.tasks.stat().st_dev
        while (short := short_of_room(self._paths, settings)) and (same_disk or short == self._paths.cache):
            size = sum(entry.bytes for entry in usage(self._paths.cache))
            if not prune(self._paths.cache, size * 3 // 4):
                break

    def _cap_cache(self) -> None:
        if self._pruned_at_revision != self._store.revision:  # it grows only when tasks run
            self._pruned_at_revision = self._store.revision
            max_size = self._dispatcher.config.agent.cache.max_size
            self._loop.one_at_a_time("cap", lambda: prune(self._paths.cache, max_size))
        self._loop.one_at_a_time("flush", lambda: flush(self._paths.cache))

    def _expire_outputs(self) -> None:
        """`keep_outputs` takes a task's files, and leaves its logs and its record."""
        for name, placement in self._dispatcher.placements.items():
            keep_s = placement.queue.keep_outputs_s
            for task in self._store.with_files(name, time.time() - keep_s) if keep_s is not None else ():
                for number in range(self._store.task(task).attempts):
                    folder = AttemptFolder.of(self._paths, f"{task}.{number + 1}")
                    for path in (folder.tree, folder.layer):
                        discard(path, self._paths.trash)
                with self._store.transaction(durable=False):
                    self._store.change(task, has_files=False)

    def _drop_leftovers(self) -> None:
        now = time.time()
        for store in self._paths.snapshots.glob("*"):
            if not self._store.uses_snapshots(store.name) and now - self._spared.get(store.name, 0) > SPARED_S:
                remove_tree(store)  # a few packs, so quick
        for pack in self._paths.spool.iterdir():
            with suppress(FileNotFoundError):
                if now - pack.stat().st_mtime > DAY_S:
                    pack.unlink()
        self._store.forget_old("request/", now - DAY_S)
