"""`keep_outputs`: discarding a task's files some time after its end. Its logs and its row stay."""

import logging
import math
from contextlib import suppress

from msgspec.structs import replace

from task_agent.dispatcher import task_files
from task_agent.dispatcher.coroutines import IDLE, Coroutine
from task_agent.dispatcher.dispatcher import Dispatcher
from task_agent.dispatcher.store import StoreFailed
from task_agent.model.attempt import Moment

TASKS_A_STEP = 50
log = logging.getLogger(__name__)


class OutputExpiry:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._paths, self._store, self._clock = dispatcher.paths, dispatcher.store, dispatcher.clock
        self._first_seen = self._store.retry_after_rebuild(self._first_moment_of_boot)

    def run(self) -> Coroutine[None]:
        """Discard all files that have expired."""
        # Format 1 kept logs among a task's files. They are moved out first.
        while self._move_old_records():
            yield 0
        while self._dispatcher.recovery.in_doubt:
            yield IDLE
        while not self._dispatcher.recovery.in_doubt and self._expire_outputs():
            yield 0

    def _move_old_records(self) -> bool:
        """Move some attempts' records, and return whether there were any. Those that fail to move are read in place."""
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
        """Discard the files of some expired tasks, and return whether there were any."""
        unreported = {attempt.task for attempt in self._store.open_attempts.values()}
        expired = []
        for name, placement in self._dispatcher.queues.placements.items():
            keep_s = placement.queue.keep_outputs_s
            if keep_s is None:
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
                    self._store.update_task(task, has_files=False)
        return bool(expired)

    def _first_moment_of_boot(self) -> Moment:
        """Return when a dispatcher first looked at the clock since the machine started."""
        first = self._store.recall("boot", Moment)
        if not first or first.boot_id != self._clock.boot_id():
            first = self._clock.now()
            with suppress(StoreFailed):
                self._store.remember("boot", first)
        return first

    def _ago(self, seconds: float) -> Moment:
        """Return the moment that many seconds ago.

        Its wall time is only for tasks that ended before this boot, and ignores forward steps of the clock since.
        """
        moment = self._clock.now(plus_s=-seconds)
        if moment.uptime > self._first_seen.uptime:  # all that came before is longer ago, whatever the clock said
            return replace(moment, wall=math.inf)
        return replace(moment, wall=min(moment.wall, self._first_seen.wall + moment.uptime - self._first_seen.uptime))
