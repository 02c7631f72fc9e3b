"""Telling a server's outage from a failure that concerns one task, and keeping the latter to that task."""

import logging
import time
from collections.abc import Callable

from task_agent.clearml.source.api import MAX_INTERNAL_ERRORS, InternalError, Rejected, ServerError, server_backoff
from task_agent.model.errors import TaskAgentError

log = logging.getLogger(__name__)


def is_outage(error: Exception) -> bool:
    """Return whether the server is unavailable for all tasks, so that the only thing to do is to wait."""
    return isinstance(error, ServerError) and not isinstance(error, InternalError)


def log_failure(task: str, what: str, error: Exception) -> None:
    """Log the error with the task's id, and with a traceback if it may be a bug."""
    expected = isinstance(error, TaskAgentError | OSError)
    log.warning("task %s: %s: %s", task, what, error, exc_info=None if expected else error)


class RetriedWrite:
    """One kind of write about a task, with its own back-off, so that its failure does not block the other kinds."""

    def __init__(self, task: str, what: str) -> None:
        self.problem: str | None = None
        self.abandoned = False  # no later try would succeed
        self._task, self._what = task, what
        self._backoff, self._again_at = server_backoff(first_s=0.2), 0.0

    @property
    def stuck(self) -> bool:
        """Whether it has failed so often that the final status should not wait for it."""
        return self.abandoned or self._backoff.failures >= MAX_INTERNAL_ERRORS

    def run(self, write: Callable[[], object]) -> None:
        """Call `write`, unless it is backing off or abandoned. Raises only in an outage."""
        if self.abandoned or time.monotonic() < self._again_at:
            return
        try:
            write()
            self.problem = None
            self._backoff.reset()
        except Exception as error:
            if is_outage(error):
                raise
            self._failed(error)

    def _failed(self, error: Exception) -> None:
        by_server = isinstance(error, InternalError | Rejected)
        what = f"the server does not take {self._what}" if by_server else f"the worker cannot send {self._what}"
        if not self.problem:
            log_failure(self._task, what, error)
        self.problem = f"{what} ({error})"
        self._again_at = time.monotonic() + self._backoff.next_s()
        # The server's storage may be fixed at any time. A file here that stays unreadable is not waited for.
        self.abandoned = isinstance(error, Rejected) or (self.stuck and not by_server)
