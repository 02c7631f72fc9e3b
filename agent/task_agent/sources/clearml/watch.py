"""Watching a task's status on the server, and what that means for its attempt."""

import math
import threading
import time

from task_agent.config.clearml.options import ClearmlOptions
from task_agent.model.attempt import Attempt, Reason, Stop
from task_agent.sources.clearml.api import Api
from task_agent.sources.clearml.status import CLAIM_KEY, Status, read_status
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
    """An attempt as the dispatcher and the server last had it, for all threads. Stops it if its status says so."""

    def __init__(self, context: SourceContext, attempt: Attempt, options: ClearmlOptions, worker: str) -> None:
        self.attempt = attempt  # the dispatcher's thread replaces it
        self.options, self.worker = options, worker
        self.status: Status | None = None
        self.abort = ""  # kept once seen, since the SDK's next status call would erase it
        self.taken = False  # by another agent
        self.silenced = False  # the task on the server is gone, wiped or another's: nothing more is written to it
        self._signal_at = math.inf
        self._context = context
        self._lock = threading.Lock()

    @property
    def is_claiming(self) -> bool:
        return self.attempt.spec is None and not self.attempt.outcome

    def look(self, api: Api) -> Status:
        self.see(status := read_status(api, self.attempt.task))
        return status

    def see(self, status: Status) -> None:
        with self._lock:
            self.status, attempt = status, self.attempt
            # A pinned task may run on several machines at once: `execute` is how each rank of a job starts.
            self.taken = status.taken_from(attempt) and not (self.options.task and attempt.spec)
            marked = attempt.spec is not None and CLAIM_KEY in status.runtime
            self.silenced |= self.taken or not (marked or status.open)
            if attempt.outcome:
                return
            self.abort = self.abort or abort_reason(status, self.taken)
            wait_s = self._callback_s(status) if attempt.progress.started_at and not self.taken else 0
            if self.abort and (signal_at := wait_s and time.monotonic() + wait_s) < self._signal_at:
                self._context.stop(attempt.id, Stop(Reason.ABORTED, self.abort, delay_s=wait_s))
                self._signal_at = signal_at

    def _callback_s(self, status: Status) -> float:
        """How long to hold SIGTERM back. The SDK finds out by polling, and takes `queued` for no abort."""
        timeout_s = status.number("_abort_callback_timeout")
        if timeout_s <= 0 or status.name == "queued":
            return 0
        if status.runtime.get("_abort_callback_completed"):
            return UPLOADS_S
        return min(timeout_s + status.number("_abort_poll_freq"), self.options.abort_callback_limit_s)
