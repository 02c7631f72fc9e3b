"""Freeing disk space: removed tasks, unused snapshots, the trash and the cache. Slow parts run on threads."""

import math
import os
import threading
from collections.abc import Sequence
from contextlib import suppress

from task_agent.backoff import Backoff
from task_agent.dispatcher import task_files
from task_agent.dispatcher.coroutines import Coroutine
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.output_expiry import OutputExpiry
from task_agent.dispatcher.store import StoreFailed, TaskRow
from task_agent.envs.cache.integrity import flush
from task_agent.model.secrets import task_secrets
from task_agent.model.settings import DiskSettings
from task_agent.node.cache.eviction import prune, usage
from task_agent.node.disk.files import move_to_trash, remove_tree
from task_agent.node.disk.space import folder_low_on_space

DAY_S = 86400.0
MAX_SUBMIT_S = 3600.0  # the longest that a submit is taken to last
KEPT_REPLIES = 1000
REMOVED_SECRETS = "removed secrets"  # a key in the store, set until the database has been rewritten without them


class Janitor:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._paths, self._store, self._loop = dispatcher.paths, dispatcher.store, dispatcher.loop
        self._clock = dispatcher.clock
        self._snapshot_trash = self._paths.internal / "trash"  # the tasks' may be on another disk
        self._protected_at: dict[str, float] = {}
        self._pruned_at_revision: int | None = None
        self._emptying = threading.Lock()
        self._scrub_due = 0.0  # an uptime. At once, since the last dispatcher may have died just after an `rm`
        self._scrub_backoff = Backoff(5, 600)
        expiry = OutputExpiry(dispatcher)
        self._loop.every(5, self._free_space_if_needed)
        self._loop.every(5, lambda: dispatcher.coroutines.start(expiry.run(), "expiry"))
        self._loop.every(5, self._scrub_database)
        self._loop.every(60, self._limit_cache)
        self._loop.every(3600, self._drop_leftovers)

    def protect_snapshot(self, snapshot_store: str) -> None:
        """Keep a snapshot store for a submit that is under way, whose tasks are not in the database yet."""
        self._protected_at[snapshot_store] = self._clock.uptime()

    def has_secrets(self, row: TaskRow) -> bool:
        """Return whether the task may have had a secret, so that its removal must rewrite the whole database."""
        if spec := self._store.spec(row.id):
            return bool(task_secrets(spec))
        # A server's task has its spec here only while it is under way.
        return bool(row.attempts)

    def discard_tasks(self, rows: Sequence[TaskRow]) -> None:
        """Move the tasks' folders to the trash."""
        for row in rows:
            for folder in task_files.folders_of(self._paths, row):
                move_to_trash(folder, self._paths.trash)

    def delete_tasks_now(self, rows: Sequence[TaskRow]) -> Coroutine[None]:
        """Delete the tasks' folders and empty the trash. For a full disk, on which even a rename may fail."""

        def delete() -> None:
            for row in rows:
                for folder in task_files.folders_of(self._paths, row):
                    remove_tree(folder)
            self._empty_trash()

        yield from self._dispatcher.coroutines.on_thread(delete)

    def clear_up_after_removal(self) -> Coroutine[None]:
        """Free what removed tasks used, and erase their rows from the database's files. Waits 10 s for readers."""
        self._drop_snapshots()
        self._free_space_if_needed()
        self._scrub_due = 0.0
        deadline = self._clock.uptime() + 10
        while self._scrub_database() and self._clock.uptime() < deadline:
            yield 0.05

    def _scrub_database(self) -> bool:
        """Erase removed rows from the database's files. Return whether a reader was in the way."""
        if self._clock.uptime() < self._scrub_due:
            return False
        try:
            if self._store.recall(REMOVED_SECRETS, bool):
                self._store.db.vacuum()
                self._store.remember(REMOVED_SECRETS, None)
            if not self._store.db.checkpoint():
                return True
            self._scrub_due = math.inf
            self._scrub_backoff.reset()
        except StoreFailed:
            # A rewrite that runs out of space holds up the loop as long as any, and leaves a log that fills the disk.
            self._scrub_due = self._clock.uptime() + self._scrub_backoff.next_s()
            with suppress(StoreFailed):
                self._store.db.checkpoint()
        return False

    def _free_space_if_needed(self) -> None:
        settings = self._dispatcher.config.agent.disk
        if self._has_trash() or folder_low_on_space(self._paths, settings):
            self._loop.one_at_a_time("room", lambda: self._free_space(settings))

    def _has_trash(self) -> bool:
        for trash in (self._paths.trash, self._snapshot_trash):
            with suppress(FileNotFoundError), os.scandir(trash) as entries:
                if any(entries):
                    return True
        return False

    def _empty_trash(self) -> None:
        with self._emptying:
            for trash in (self._paths.trash, self._snapshot_trash):
                for discarded in trash.glob("*"):
                    self._loop.run_guarded(remove_tree, discarded)

    def _free_space(self, settings: DiskSettings) -> None:
        self._empty_trash()
        same_disk = self._paths.cache.stat().st_dev == self._paths.tasks.stat().st_dev
        while short := folder_low_on_space(self._paths, settings):
            if not (same_disk or short == self._paths.cache):  # pruning the cache would not help
                break
            size = sum(entry.bytes for entry in usage(self._paths.cache))
            if not prune(self._paths.cache, size * 3 // 4):
                break

    def _limit_cache(self) -> None:
        if self._pruned_at_revision != self._store.revision:  # it grows only when tasks run
            self._pruned_at_revision = self._store.revision
            max_size = self._dispatcher.config.agent.cache.max_size
            self._loop.one_at_a_time("cap", lambda: prune(self._paths.cache, max_size))
        self._loop.one_at_a_time("flush", lambda: flush(self._paths.cache))

    def _drop_snapshots(self) -> None:
        in_sweeps = {getattr(sweep.template.code, "store", None) for sweep in self._store.unwritten_sweeps()}
        for store in self._paths.snapshots.glob("*"):
            is_protected = self._clock.uptime() - self._protected_at.get(store.name, -math.inf) < MAX_SUBMIT_S
            if not (is_protected or store.name in in_sweeps or self._store.uses_snapshots(store.name)):
                move_to_trash(store, self._snapshot_trash)

    def _drop_leftovers(self) -> None:
        self._drop_snapshots()
        self._store.forget_old("request/", self._clock.wall() - DAY_S, keep=KEPT_REPLIES)
