"""Noticing that the database is lost, damaged or an older copy, having it rebuilt, and telling what that cost."""

import logging
import os
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import MsgspecError, json

from task_agent.dispatcher.lifecycle import Ledger
from task_agent.dispatcher.recovery.from_folders import Findings, Reconciler
from task_agent.dispatcher.store import StoreFailed
from task_agent.dispatcher.store.connection import Rebuild
from task_agent.dispatcher.store.files import MISSING, OLDER_COPY
from task_agent.model.base import Value
from task_agent.model.units import format_list
from task_agent.node.clock import Clock
from task_agent.node.disk.files import write_atomically
from task_agent.node.paths import Paths
from task_agent.protocol.loop import Loop

MAX_REBUILDS_A_MINUTE = 5  # each keeps a copy of the file
log = logging.getLogger(__name__)
_LOST_WITH = {
    "tasks": "some tasks' rows",
    "specs": "some tasks' commands",
    "attempts": "some attempts' records",
    "sweeps": "some sweeps' records",
    "dependencies": "which tasks come after which",
    "file_uses": "which tasks use others' files",
    "memory": "a drain, and queues from `daemon --queue`, if there were any",
}


class RecoveryReport(Value, frozen=True):
    text: str
    lost_something: bool


def recovery_reports(paths: Paths) -> list[RecoveryReport]:
    """One for each recovery whose folder has not been deleted."""
    reports = []
    for file in sorted(paths.internal.glob("recovery-*/report.json")):
        with suppress(OSError, MsgspecError, UnicodeDecodeError):
            reports.append(json.decode(file.read_bytes(), type=RecoveryReport))
    return reports


class Recovery:
    def __init__(self, paths: Paths, loop: Loop, ledger: Ledger, clock: Clock) -> None:
        self._paths, self._loop, self._ledger, self._clock = paths, loop, ledger, clock
        self._store, self._db = ledger.store, ledger.store.db
        self._rebuilt_at: deque[float] = deque(maxlen=MAX_REBUILDS_A_MINUTE)
        self._is_checking = False
        self.problem = ""  # why the database is still not repaired
        self._rebuilds_reconciled = -1
        self._store.despite_damage(self._reconcile)
        loop.every(1, self._db.look_at_files)
        loop.every(3600, self._ask_for_check)

    @property
    def _is_reconciled(self) -> bool:
        return self._rebuilds_reconciled == self._db.rebuilds

    @property
    def in_doubt(self) -> bool:
        """Whether the rows may be wrong, so that no task should be started from them just now."""
        return bool(self._db.damage or self._db.needs_check or self._is_checking or not self._is_reconciled)

    def keep_up(self) -> None:
        """Repairs what has been found, and starts a check that is due."""
        self.repair()
        if self._db.needs_check and not self._is_checking and not self._db.damage:
            self._db.needs_check, self._is_checking = False, True
            check = partial(self._db.files.find_damage, self._db.counters.commits)
            self._loop.background(check, partial(self._checked, self._db.rebuilds))

    def _ask_for_check(self) -> None:
        self._db.needs_check = True

    def _checked(self, rebuilds: int, damage: Future[str]) -> None:
        self._is_checking = False
        if rebuilds == self._db.rebuilds:  # or else it is about a file that is gone
            self._db.damage = self._db.damage or damage.result()

    def repair(self) -> bool:
        """Returns whether the database is sound, as far as is known."""
        if self._is_reconciled and not self._db.damage:
            return True
        now = self._clock.uptime()
        if len(self._rebuilt_at) == MAX_REBUILDS_A_MINUTE and now - self._rebuilt_at[0] < 60:
            self.problem = self.problem or f"the database is damaged again and again: {self._db.damage}; check its disk"
            return False
        self._rebuilt_at.append(now)
        try:
            if self._db.damage:
                self._db.rebuild(self._db.damage)
            self._reconcile()
        except (StoreFailed, OSError) as error:
            self.problem = f"the database is damaged, and is yet to be repaired: {error}".replace("\nhint: ", "; ")
            log.error("%s", self.problem)
            return False
        self.problem = ""
        return True

    def adopt_live_attempts(self) -> None:
        """Gives their leases back to attempts that a worker holds and the database does not know."""
        with self._store.transaction():
            Reconciler(self._paths, self._ledger, self._clock).put_back_live()

    def _reconcile(self) -> None:
        """Holds the rows against the attempts' folders, if there is a reason to."""
        rebuild, seen = self._store.recall("rebuild", Rebuild), self._db.files.read_counters()
        reconciler = Reconciler(self._paths, self._ledger, self._clock)
        damaged_tables = rebuild.damaged_tables if rebuild else frozenset()
        # Counters that were lost with their page say nothing about the age of the rest.
        knows_age = self._db.counters.commits or "memory" not in damaged_tables
        is_older = bool(seen and knows_age and seen.commits > self._db.counters.commits)
        missed_withdrawals = bool(is_older and seen and seen.withdrawals > self._db.counters.withdrawals)
        with self._store.transaction():
            if rebuild or is_older:
                findings = reconciler.reconcile(seen, missed_withdrawals, damaged_tables)
                self._report(rebuild or Rebuild(OLDER_COPY), is_older, findings)
                self._store.remember("rebuild", None)
            else:
                if seen is None:
                    reconciler.skip_used_ids(None)
                reconciler.put_back_live()
        self._rebuilds_reconciled = self._db.rebuilds

    def _report(self, rebuild: Rebuild, is_older: bool, findings: Findings) -> None:
        if rebuild.damage == MISSING and not (is_older or rebuild.kept_in or self._db.counters.last_seq):
            return  # a first start
        folder = Path(rebuild.kept_in) if os.path.isdir(rebuild.kept_in) else self._db.files.new_recovery_folder()
        losses = [what for table, what in _LOST_WITH.items() if table in rebuild.damaged_tables]
        if is_older or (rebuild.damage == MISSING and not rebuild.kept_in):
            losses.append("what only it held, such as queued tasks, a drain and queues from `daemon --queue`")
        if findings.missing:
            losses.append(f"task {format_list(findings.missing)}, unless removed before")
        parts = [f"the database was rebuilt on {time.strftime('%Y-%m-%d at %H:%M')}: {rebuild.damage}"]
        for tasks, words in (
            (findings.live, "Found again under way"),
            (findings.ended, "Restored from their folders"),
            (findings.failed, "Failed as interrupted, since nothing shows whether they should still run"),
        ):
            if tasks:
                parts.append(f"{words}: task {format_list(tasks)}")
        parts.append(f"Lost: {'; '.join(losses)}" if losses else "No task was lost")
        parts.append(f"Deleting {folder}{', which has the old file,' * bool(rebuild.kept_in)} ends this notice")
        report = RecoveryReport(". ".join(parts), lost_something=bool(losses or findings.failed))
        write_atomically(folder / "report.json", json.encode(report))
        log.warning("%s", report.text)
