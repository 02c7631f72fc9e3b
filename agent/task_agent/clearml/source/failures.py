"""Telling a failure that concerns one task from an outage, and keeping it to that task."""

import logging
import time
from collections.abc import Callable

from task_agent.clearml.source.api import MAX_INTERNAL_ERRORS, InternalError, Rejected, ServerError, backoff_s
from task_agent.model.errors import TaskAgentError

log = logging.getLogger(__name__)


def is_outage(error: Exception) -> bool:
    """Whether the server is away for everyone, so that waiting is the cure."""
    return isinstance(error, ServerError) and not isinstance(error, InternalError)


def log_failure(task: str, what: str, error: Exception) -> None:
    """Log the error with the task's id, and with a traceback if it may be a bug."""
    expected = isinstance(error, TaskAgentError | OSError)
    log.warning("task %s: %s: %s", task, what, error, exc_info=None if expected else error)


class RetriedWrite:
    """One kind of write about a task. If it fails or is refused, the server still gets the others."""

    def __init__(self, task: str, what: str) -> None:
        self.problem = ""
        self.abandoned = False  # no later try would succeed
        self._task, self._what = task, what
        self._failures, self._again_at = 0, 0.0

    @property
    def stuck(self) -> bool:
        return self.abandoned or self._failures >= MAX_INTERNAL_ERRORS

    def run(self, write: Callable[[], object]) -> None:
        """Call `write`, unless it is backing off or abandoned. Raises only in an outage."""
        if self.abandoned or time.monotonic() < self._again_at:
            return
        try:
            write()
            self.problem, self._failures = "", 0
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
        self._failures += 1
        self._again_at = time.monotonic() + backoff_s(self._failures)
        # The server's storage may be mended at any time. A file here that stays unreadable is not waited for.
        self.abandoned = isinstance(error, Rejected) or (self.stuck and not by_server)
