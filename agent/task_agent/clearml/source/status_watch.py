"""Watching a task's status on the server, and what that means for its attempt."""

import math
import threading
import time

from msgspec.structs import replace

from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.source.api import ClearmlApi
from task_agent.clearml.source.status import CLAIM_KEY, TaskStatus, read_status
from task_agent.dispatcher.sources.contract import SourceContext
from task_agent.model.attempt import Attempt, Reason, Stop

STOP_REQUESTED = "stopped on the ClearML server"
MARKED_FAILED = "marked failed on the ClearML server"
UPLOADS_S = 10.0  # after its callback the SDK finishes uploading, waits two seconds, and kills itself


def stop_for(status: TaskStatus, taken: bool) -> Stop | None:
    """Return the stop that this status calls for. A task that was marked completed may run on."""
    if taken:
        return Stop(Reason.ABORTED, "another agent has taken the task over")
    if status.stop_requested:
        return Stop(Reason.ABORTED, STOP_REQUESTED)
    if status.open or status.name == "completed":
        return None
    if status.name == "failed":
        return Stop(Reason.MARKED_FAILED, MARKED_FAILED)
    if status.stopped_by_script:
        return Stop(Reason.ABORTED, status.reason)
    what = {"created": "reset or dequeued", "queued": "enqueued again"}
    return Stop(Reason.ABORTED, f"{what.get(status.name, status.name)} on the ClearML server")


class StatusWatch:
    """An attempt as the dispatcher and the server last had it, for all threads. Stops it if its status says so."""

    def __init__(self, context: SourceContext, attempt: Attempt, options: ClearmlOptions, worker: str) -> None:
        self.attempt = attempt  # the dispatcher's thread replaces it
        self.options, self.worker = options, worker
        self.status: TaskStatus | None = None
        self.stop: Stop | None = None  # kept once seen, since the SDK's next status call would erase it
        self.taken = False  # by another agent
        self.read_only = False  # the task on the server is gone, wiped or another's: nothing more is written to it
        self._signal_at = math.inf
        self._finish_by: float | None = None
        self._context = context
        self._lock = threading.Lock()

    @property
    def is_claiming(self) -> bool:
        return self.attempt.spec is None and not self.attempt.outcome

    def refresh(self, api: ClearmlApi) -> TaskStatus:
        self.observe(status := read_status(api, self.attempt.task))
        return status

    def observe(self, status: TaskStatus) -> None:
        with self._lock:
            self.status, attempt = status, self.attempt
            # A pinned task may run on several machines at once: `execute` is how each rank of a job starts.
            self.taken = status.taken_from(attempt) and not (self.options.task and attempt.spec)
            marked = attempt.spec is not None and CLAIM_KEY in status.runtime
            self.read_only |= self.taken or not (marked or status.open)
            if attempt.outcome:
                return
            if not self._may_finish(status):
                self.stop = self.stop or stop_for(status, self.taken)
            if self.stop:
                self._request_stop(self.stop, self._delay_s(status))

    def _may_finish(self, status: TaskStatus) -> bool:
        """A script that has stopped or published its task has the queue's grace to end by itself, or to restart it.

        The worker is not told meanwhile, since a stop would outrank the script's exit code.
        """
        if self.taken or not (status.stopped_by_script or status.name in ("publishing", "published")):
            self._finish_by = None
            return False
        self._finish_by = self._finish_by or time.monotonic() + self.attempt.queue.stop_grace_s
        return self._has_launched and time.monotonic() < self._finish_by

    @property
    def _has_launched(self) -> bool:
        """Not `started_at` alone: a script may be quicker to change its status than the worker is to report it."""
        return bool(self.attempt.progress.launched_at or self.attempt.progress.started_at)

    def _request_stop(self, stop: Stop, delay_s: float) -> None:
        """Tell the dispatcher, unless it has a stop that is due as early."""
        signal_at = time.monotonic() + delay_s if delay_s else 0
        if signal_at < self._signal_at:
            self._context.stop(self.attempt.id, replace(stop, delay_s=delay_s))
            self._signal_at = signal_at

    def _delay_s(self, status: TaskStatus) -> float:
        """How long to hold SIGTERM back. A script that marks its task failed is usually on its way out."""
        if self.taken or not self._has_launched:
            return 0
        return max(self._callback_s(status), self.attempt.queue.stop_grace_s if status.name == "failed" else 0)

    def _callback_s(self, status: TaskStatus) -> float:
        """How long an abort callback may take. The SDK finds out by polling, and takes `queued` for no abort."""
        timeout_s = status.number("_abort_callback_timeout")
        if timeout_s <= 0 or status.name == "queued":
            return 0
        if status.runtime.get("_abort_callback_completed"):
            return UPLOADS_S
        return min(timeout_s + status.number("_abort_poll_freq"), self.options.abort_callback_limit_s)
