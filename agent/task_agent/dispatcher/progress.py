"""Recording the progress that workers report: in the database, the daemon's log and the metrics' totals."""

import logging
from functools import lru_cache
from typing import Any

from task_agent.dispatcher.lifecycle import Lifecycle
from task_agent.dispatcher.recovery.database import DatabaseRecovery
from task_agent.dispatcher.store import StoreFailed
from task_agent.model.attempt import Attempt, Progress
from task_agent.model.views import Statistics

log = logging.getLogger(__name__)


class ProgressRecorder:
    def __init__(self, lifecycle: Lifecycle, recovery: DatabaseRecovery) -> None:
        self.statistics = Statistics()  # since this dispatcher started
        self._lifecycle, self._store, self._recovery = lifecycle, lifecycle.store, recovery

    def record(self, attempt_id: str, progress: Progress) -> None:
        """Store a worker's report of one attempt. A failure is only logged, since the worker reports it again."""
        if attempt_id not in self._store.open_attempts and not progress.ended_at:
            self._recovery.adopt_live_attempts()
        before = self._store.open_attempts.get(attempt_id)
        try:
            self._lifecycle.advance(attempt_id, progress)
        except Exception as error:
            cause = error.message if isinstance(error, StoreFailed) else repr(error)
            return _log_once(f"task {attempt_id.partition('.')[0]}: its progress is not recorded yet: {cause}")
        after = self._store.open_attempts.get(attempt_id)
        if before and after and after.state is not before.state:
            self._count(before, after)
            log.info("task %s, attempt %d, on %s: %s", after.task, after.number, after.worker, after.state)

    def _count(self, before: Attempt, after: Attempt) -> None:
        totals, queue, progress = self.statistics, after.queue.name, after.progress
        if progress.started_at and not before.progress.started_at:
            submitted_at = self._store.task(after.task).submitted_at
            _add(totals.started, queue)
            _add(totals.wait_s, queue, max(0, after.created_at - submitted_at))  # the clock may have been set back
            _add(totals.setup_s, queue, max(0, progress.started_at - after.created_at))
            reused = progress.facts.environment_reused
            if reused is not None:
                _add(totals.environments_reused if reused else totals.environments_built, queue)
        if after.outcome:
            _add(totals.outcomes.setdefault(queue, {}), after.outcome.reason)


def _add(totals: dict[Any, Any], key: str, amount: float = 1) -> None:
    totals[key] = totals.get(key, 0) + amount


@lru_cache(64)
def _log_once(line: str) -> None:
    log.error("%s", line)
