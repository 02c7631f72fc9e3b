"""What a task's status on the server means for its attempt."""

import threading
import time

from task_agent.config.clearml.options import ClearmlOptions
from task_agent.model.attempt import Attempt, Reason, Stop
from task_agent.sources.clearml.status import CLAIM_KEY, Status
from task_agent.sources.contract import SourceContext

STOP_REQUESTED = "stopped on the ClearML server"
UPLOADS_S = 10.0  # after its callback the SDK finishes uploading, waits two seconds, and kills itself


def abort_reason(status: Status, taken: bool) -> str:
    """Empty if it may run on. A script that has marked its own task completed may."""
    if taken:
        return "another agent has taken the task over"
    if status.stop_requested:
        return STOP_REQUESTED
    if status.open or status.name == "completed":
        return ""
    what = {"created": "reset or dequeued", "queued": "enqueued again", "failed": "marked failed"}
    return f"{what.get(status.name, status.name)} on the ClearML server"


class Watch:
    """Remembers an abort, which the SDK's next status call would erase, and times the SDK's abort callback.

    The link's thread and the run's both call it.
    """

    def __init__(self, context: SourceContext, attempt: Attempt, options: ClearmlOptions) -> None:
        self.status: Status | None = None
        self.abort: str = attempt.source_state.get("abort", "")
        self.taken = False  # by another agent
        self.silenced = False  # the task on the server is gone, wiped or another's: nothing more is written to it
        self._stop_at: float = attempt.source_state.get("stop_at", 0.0)
        self._stopped = False
        self._context, self._options = context, options
        self._lock = threading.Lock()

    def see(self, status: Status, attempt: Attempt) -> None:
        with self._lock:
            self.status = status
            marked = attempt.spec is not None and CLAIM_KEY in status.runtime
            # A pinned task may run on several machines at once: `execute` is how each rank of a job starts.
            taken = status.taken_from(attempt) and not (self._options.task and attempt.spec)
            self.taken, self.silenced = taken, self.silenced or taken or not (marked or status.open)
            if attempt.outcome:
                return
            wait_s = self._callback_s(status) if attempt.progress.started_at and not self.silenced else 0
            if self.abort:
                self._stop_at = min(self._stop_at, time.time() + wait_s)
            elif why := abort_reason(status, taken):
                self.abort, self._stop_at = why, time.time() + wait_s
                if wait_s:
                    self._context.save(attempt.id, {"abort": why, "stop_at": self._stop_at})
        self.enforce(attempt)

    def enforce(self, attempt: Attempt) -> None:
        if self.abort and not self._stopped and time.time() >= self._stop_at:
            self._context.stop(attempt.id, Stop(Reason.ABORTED, self.abort))
            self._stopped = True

    def _callback_s(self, status: Status) -> float:
        """How long to hold SIGTERM back. The SDK finds out by polling, and takes `queued` for no abort."""
        timeout_s = status.number("_abort_callback_timeout")
        if timeout_s <= 0 or status.name == "queued":
            return 0
        if status.runtime.get("_abort_callback_completed"):
            return UPLOADS_S
        return min(timeout_s + status.number("_abort_poll_freq"), self._options.abort_callback_limit_s)
