"""Noticing that the database is lost, damaged or an older copy, and running its recovery.

A recovery has three steps. The store rebuilds the file from the rows that can still be read (`store.readable_rows`).
The attempts' folders then fill the gaps (`from_folders`), and the user is told what was lost (`reports`).
"""

import logging
from collections import deque
from concurrent.futures import Future
from functools import partial

from task_agent.dispatcher.lifecycle import Lifecycle
from task_agent.dispatcher.recovery.from_folders import RowRestorer
from task_agent.dispatcher.recovery.reports import write_report
from task_agent.dispatcher.store import StoreFailed
from task_agent.dispatcher.store.connection import Rebuild
from task_agent.dispatcher.store.files import MISSING, OLDER_COPY
from task_agent.model.errors import on_one_line
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from task_agent.protocol.loop import Loop

MAX_REBUILDS_A_MINUTE = 5  # each keeps a copy of the file
log = logging.getLogger(__name__)


class DatabaseRecovery:
    def __init__(self, paths: Paths, loop: Loop, lifecycle: Lifecycle, clock: Clock) -> None:
        self.problem: str | None = None  # why the database is still not repaired
        self._loop, self._clock, self._store, self._db = loop, clock, lifecycle.store, lifecycle.store.db
        self._new_restorer = partial(RowRestorer, paths, lifecycle, clock)
        self._rebuilt_at: deque[float] = deque(maxlen=MAX_REBUILDS_A_MINUTE)
        self._is_checking = False
        self._rebuilds_restored = 0  # how many of the database's rebuilds have had their rows restored
        self._store.retry_after_rebuild(self._restore_rows)
        loop.every(1, self._db.check_files)
        loop.every(3600, self._request_integrity_check)

    @property
    def in_doubt(self) -> bool:
        """Whether the rows may be wrong, so that no task should be started from them now."""
        return self._needs_repair or self._db.needs_check or self._is_checking

    @property
    def _needs_repair(self) -> bool:
        return bool(self._db.damage) or self._rebuilds_restored != self._db.rebuilds

    def step(self) -> None:
        """Repair any damage that has been found, and start an integrity check if one is due."""
        self.repair()
        if self._db.needs_check and not self._is_checking and not self._db.damage:
            self._db.needs_check, self._is_checking = False, True
            check = partial(self._db.files.find_damage, self._db.counters.commits)
            self._loop.background(check, partial(self._finish_integrity_check, self._db.rebuilds))

    def _request_integrity_check(self) -> None:
        self._db.needs_check = True

    def _finish_integrity_check(self, rebuilds: int, damage: Future[str | None]) -> None:
        self._is_checking = False
        if rebuilds == self._db.rebuilds:  # otherwise the result is about a file that is gone
            self._db.damage = self._db.damage or damage.result()

    def repair(self) -> bool:
        """Rebuild the database if it is known to be damaged. Return whether it is sound now."""
        if not self._needs_repair:
            return True
        now = self._clock.uptime()
        if len(self._rebuilt_at) == MAX_REBUILDS_A_MINUTE and now - self._rebuilt_at[0] < 60:
            self.problem = self.problem or f"the database is damaged again and again: {self._db.damage}; check its disk"
            return False
        self._rebuilt_at.append(now)
        try:
            if self._db.damage:
                self._db.rebuild(self._db.damage)
            self._restore_rows()
        except (StoreFailed, OSError) as error:
            self.problem = f"the database is damaged, and is yet to be repaired: {on_one_line(error)}"
            log.error("%s", self.problem)
            return False
        self.problem = None
        return True

    def adopt_live_attempts(self) -> None:
        """Restore the attempts that a worker holds and the database does not know, with their leases."""
        with self._store.transaction():
            self._new_restorer().restore_live_attempts()

    def _restore_rows(self) -> None:
        """Restore all rows from the folders if the database was rebuilt or is an older copy, else only live ones."""
        rebuild, restorer = self._store.recall("rebuild", Rebuild), self._new_restorer()
        damaged_tables = rebuild.damaged_tables if rebuild else frozenset()
        counters, last_seen = self._db.counters, self._db.files.read_counters()
        is_older_copy = missed_withdrawals = False
        # Counters that were lost with their page say nothing about the age of the rest.
        if last_seen and (counters.commits or "memory" not in damaged_tables):
            is_older_copy = last_seen.commits > counters.commits
            missed_withdrawals = is_older_copy and last_seen.withdrawals > counters.withdrawals
        with self._store.transaction():
            if rebuild or is_older_copy:
                restored = restorer.restore_all(last_seen, missed_withdrawals, damaged_tables)
                rebuild = rebuild or Rebuild(OLDER_COPY)
                had_database = is_older_copy or rebuild.kept_in or self._db.counters.last_seq
                if had_database or rebuild.damage != MISSING:  # otherwise this is a first start
                    write_report(self._db.files, rebuild, is_older_copy, restored)
                self._store.remember("rebuild", None)
            else:
                if last_seen is None:
                    restorer.skip_used_ids(None)
                restorer.restore_live_attempts()
        self._rebuilds_restored = self._db.rebuilds
