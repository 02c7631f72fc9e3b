"""Keeping the disk in order: caches, expired outputs and removed tasks. Slow parts run on threads."""

import logging
import math
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from task_agent.dispatcher import task_files
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.coroutines import IDLE, Job
from task_agent.dispatcher.store import StoreFailed, TaskRow
from task_agent.envs import flush
from task_agent.model.attempt import Moment
from task_agent.model.secrets import task_secrets
from task_agent.model.settings import DiskSettings
from task_agent.node.cache.eviction import prune, usage
from task_agent.node.disk.files import move_to_trash, remove_tree
from task_agent.node.disk.space import folder_low_on_space

DAY_S = 86400.0
SUBMIT_S = 3600.0  # the longest that a submit is taken to last
KEPT_REPLIES = 1000
TASKS_A_STEP = 50
REMOVED_SECRETS = "removed secrets"  # remembered until no trace of them is left
log = logging.getLogger(__name__)


class Janitor:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._paths, self._store, self._loop = dispatcher.paths, dispatcher.store, dispatcher.loop
        self._clock = dispatcher.clock
        self._snapshot_trash = self._paths.internal / "trash"  # the tasks' may be on another disk
        self._protected_at: dict[str, float] = {}
        self._spooled_since: dict[Path, float] = {}
        self._pruned_at_revision = -1
        self._emptying = threading.Lock()
        self._first_seen = self._store.despite_damage(self._first_moment_of_boot)
        self._log_has_removed = True  # the last dispatcher may have died just after an `rm`
        self._loop.every(5, self._keep_room)
        self._loop.every(5, lambda: dispatcher.jobs.start(self._tend_tasks_files(), "files"))
        self._loop.every(5, self._empty_database_log)
        self._loop.every(60, self._cap_cache)
        self._loop.every(3600, self._drop_leftovers)

    def protect_snapshot(self, snapshot_store: str) -> None:
        """A submit is under way, whose tasks are not in the database yet."""
        self._protected_at[snapshot_store] = self._clock.uptime()

    def has_secrets(self, row: TaskRow) -> bool:
        """Whether the task was given one, so that its removal is worth rewriting the whole database for."""
        if spec := self._store.spec(row.id):
            return bool(task_secrets(spec))
        # A server's task has its spec here only while it is under way.
        return bool(row.attempts)

    def discard_tasks(self, rows: Sequence[TaskRow]) -> None:
        for row in rows:
            for folder in task_files.folders_of(self._paths, row):
                move_to_trash(folder, self._paths.trash)

    def delete_tasks_now(self, rows: Sequence[TaskRow]) -> Job[None]:
        """For a full disk, on which even a rename may fail. Ends once the space is free."""

        def delete() -> None:
            for row in rows:
                for folder in task_files.folders_of(self._paths, row):
                    remove_tree(folder)
            self._empty_trash()

        yield from self._dispatcher.jobs.on_thread(delete)

    def clear_up_after_removal(self) -> Job[None]:
        """Ends once the removed rows are in neither of the database's files, unless a reader holds on to them."""
        self._drop_snapshots()
        self._keep_room()
        self._log_has_removed, deadline = True, self._clock.uptime() + 10
        while not self._empty_database_log() and self._clock.uptime() < deadline:
            yield 0.05

    def _empty_database_log(self) -> bool:
        """Returns False if it is worth trying again at once."""
        if self._log_has_removed:
            try:
                if self._store.recall(REMOVED_SECRETS, bool):
                    self._store.db.vacuum()
                    self._store.remember(REMOVED_SECRETS, None)
                self._log_has_removed = not self._store.db.checkpoint()
            except StoreFailed:
                return True
        return not self._log_has_removed

    def _keep_room(self) -> None:
        settings = self._dispatcher.config.agent.disk
        if self._has_trash() or folder_low_on_space(self._paths, settings):
            self._loop.one_at_a_time("room", lambda: self._make_room(settings))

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
                    self._loop.guarded(remove_tree, discarded)

    def _make_room(self, settings: DiskSettings) -> None:
        self._empty_trash()
        same_disk = self._paths.cache.stat().st_dev == self._paths.tasks.stat().st_dev
        while (short := folder_low_on_space(self._paths, settings)) and (same_disk or short == self._paths.cache):
            size = sum(entry.bytes for entry in usage(self._paths.cache))
            if not prune(self._paths.cache, size * 3 // 4):
                break

    def _cap_cache(self) -> None:
        if self._pruned_at_revision != self._store.revision:  # it grows only when tasks run
            self._pruned_at_revision = self._store.revision
            max_size = self._dispatcher.config.agent.cache.max_size
            self._loop.one_at_a_time("cap", lambda: prune(self._paths.cache, max_size))
        self._loop.one_at_a_time("flush", lambda: flush(self._paths.cache))

    def _tend_tasks_files(self) -> Job[None]:
        while self._move_old_records():
            yield 0
        while self._dispatcher.recovery.in_doubt:
            yield IDLE
        while not self._dispatcher.recovery.in_doubt and self._expire_outputs():
            yield 0

    def _move_old_records(self) -> bool:
        """Returns whether there were any. Records that cannot be moved are still read where they are."""
        attempt_ids = self._store.closed_in_old_layout(TASKS_A_STEP)
        for id in attempt_ids:
            try:
                task_files.move_old_records(self._paths, id)
            except OSError as error:
                log.warning("task %s: its records stay beside its code: %s", id.partition(".")[0], error)
        if attempt_ids:
            with self._store.transaction(durable=False):
                self._store.leave_old_layout(attempt_ids)
        return bool(attempt_ids)

    def _expire_outputs(self) -> bool:
        """`keep_outputs` takes a task's files, and leaves its logs and its record. Returns whether it took any."""
        unreported = {attempt.task for attempt in self._store.open_attempts.values()}
        expired = []
        for name, placement in self._dispatcher.placements.items():
            if (keep_s := placement.queue.keep_outputs_s) is None:
                continue
            for row in self._store.expired(name, self._ago(keep_s), TASKS_A_STEP + len(unreported)):
                if row.id in unreported:
                    continue
                try:
                    task_files.discard_files(self._paths, row)
                    expired.append(row.id)
                except OSError as error:
                    log.warning("task %s: keep_outputs cannot take its files: %s", row.id, error)
        if expired:
            with self._store.transaction(durable=False):
                for task in expired:
                    self._store.change(task, has_files=False)
        return bool(expired)

    def _first_moment_of_boot(self) -> Moment:
        """When a dispatcher first looked at the clock since the machine started."""
        first = self._store.recall("boot", Moment)
        if not first or first.boot_id != self._clock.boot_id():
            first = self._clock.now()
            with suppress(StoreFailed):
                self._store.remember("boot", first)
        return first

    def _ago(self, seconds: float) -> Moment:
        """Only its wall time reaches into earlier boots. That leaves out any jump forward since this one began."""
        moment = self._clock.now(plus_s=-seconds)
        if moment.uptime > self._first_seen.uptime:  # all that came before is longer ago, whatever the clock said
            return replace(moment, wall=math.inf)
        return replace(moment, wall=min(moment.wall, self._first_seen.wall + moment.uptime - self._first_seen.uptime))

    def _drop_snapshots(self) -> None:
        in_sweeps = {getattr(sweep.template.code, "store", None) for sweep in self._store.unwritten_sweeps()}
        for store in self._paths.snapshots.glob("*"):
            is_protected = self._clock.uptime() - self._protected_at.get(store.name, -math.inf) < SUBMIT_S
            if not (is_protected or store.name in in_sweeps or self._store.uses_snapshots(store.name)):
                move_to_trash(store, self._snapshot_trash)

    def _drop_leftovers(self) -> None:
        self._drop_snapshots()
        # Timed from when we first saw each: its own time would make it old at a jump of the clock.
        now = self._clock.uptime()
        self._spooled_since = {pack: self._spooled_since.get(pack, now) for pack in self._paths.spool.iterdir()}
        for pack, since in self._spooled_since.items():
            if now - since > SUBMIT_S:
                move_to_trash(pack, self._snapshot_trash)
        self._store.forget_old("request/", self._clock.wall() - DAY_S, keep=KEPT_REPLIES)
