"""What all stages of one attempt share: its record, its backend, and waits that a stop request interrupts."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from task_agent.backend import Backend
from task_agent.backoff import Backoff
from task_agent.model.attempt import Attempt, Handle, Outcome, Progress, Stop
from task_agent.model.errors import BackendUnavailable, Cancelled, TaskAgentError
from task_agent.model.secrets import mask_secrets
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.clock import Clock
from task_agent.node.logs.secret_list import read_secrets
from task_agent.node.paths import Paths
from task_agent.threads import in_background
from task_agent.worker.poller import HUNG_AFTER_S, StatusPoller
from task_agent.worker.record import ProgressRecord

T = TypeVar("T")
log = logging.getLogger(__name__)


class AttemptContext:
    """The state of one attempt in its worker. Other threads may call only `reassign` and `wake`."""

    def __init__(
        self,
        attempt: Attempt,
        paths: Paths,
        clock: Clock,
        get_poller: Callable[[], StatusPoller],
        on_change: Callable[[], None],
    ) -> None:
        assert attempt.spec
        self.attempt, self.spec, self.paths, self.clock = attempt, attempt.spec, paths, clock
        self.folder = AttemptFolder.of(paths, attempt.id)
        self.record = ProgressRecord(attempt, self.folder, clock, on_change)
        self.sigterm_due: float | None = None  # the uptime at which a requested stop's delay is over
        self._get_poller = get_poller
        self._wakeup = threading.Event()
        self._last_assigned_stop: Stop | None = None
        self._last_logged_error: str | None = None

    @property
    def progress(self) -> Progress:
        return self.record.progress

    @property
    def poller(self) -> StatusPoller:
        """The poller of the attempt's backend. Raises if the backend cannot be loaded."""
        return self._get_poller()

    @property
    def backend(self) -> Backend[Any, Any]:
        return self.poller.backend

    # Waiting and stopping

    def reassign(self, attempt: Attempt) -> None:
        """Take the dispatcher's latest copy of the attempt, which may hold a stop request."""
        self.attempt = attempt
        self.wake()

    def wake(self) -> None:
        self._wakeup.set()

    def sleep(self, at_most_s: float) -> None:
        """Sleep until `wake` is called or the time is up, then copy any new stop request into the record."""
        self.clock.wait(self._wakeup, at_most_s)
        self._wakeup.clear()
        stop = self.attempt.stop
        if stop and stop != self._last_assigned_stop:
            self._last_assigned_stop = stop
            self.request_stop(stop)

    def backoff(self, max_s: float = 10.0) -> Backoff:
        """Return a back-off whose pauses end early when the attempt is woken."""
        return Backoff(0.2, max_s, self.sleep)

    def request_stop(self, stop: Stop) -> None:
        """Record that the attempt is to stop. Its current stage acts on that."""
        due = self.clock.uptime() + stop.delay_s
        self.sigterm_due = due if self.sigterm_due is None else min(self.sigterm_due, due)
        self.record.update(stop=stop.merged_with(self.progress.stop, self.attempt.queue.stop_grace_s))

    def raise_if_stopped(self) -> None:
        self.sleep(0)
        if self.progress.stop:
            raise Cancelled

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        """Run a call that may hang on another thread, so that this one can keep deadlines. Its end wakes this one."""
        future = in_background(work)
        future.add_done_callback(lambda _: self.wake())
        return future

    def wait_for(self, future: Future[Any], at_most_s: float, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Wait for the future, and return whether it is done. `give_up` is asked each time the attempt is woken."""
        deadline = self.clock.uptime() + at_most_s
        while not (future.done() or give_up()) and self.clock.uptime() < deadline:
            self.sleep(deadline - self.clock.uptime())
        return future.done()

    def call_with_timeout(self, work: Callable[[], T]) -> T:
        """Return the result of a call that should be quick. If it hangs, abandon it and raise TimeoutError."""
        future = self.in_background(work)
        if not self.wait_for(future, HUNG_AFTER_S):
            raise TimeoutError(f"it has not returned within {HUNG_AFTER_S:g} s")
        return future.result()

    # Reporting

    def show_waiting(self, why: str) -> None:
        """Tell users why the attempt cannot go on just now. The next change of the record clears that."""
        self.record.update(waiting=self._sanitize(why))

    def show_error(self, action: str, error: Exception) -> None:
        """Show the error as the reason for waiting, and log it unless the backend is merely unavailable."""
        if isinstance(error, BackendUnavailable):
            self.show_waiting(error.message)
        else:
            self.show_waiting(f"{action} failed: {str(error) or repr(error)}")
            self.log_error(action, error)

    def log_error(self, action: str, error: BaseException) -> None:
        """Write the error to the daemon's log, unless it repeats the last one."""
        text = f"{action} failed: {error!r}"
        if text != self._last_logged_error:
            self._last_logged_error = text
            is_bug = not isinstance(error, TaskAgentError | OSError)
            log.error("%s", self._sanitize(text), exc_info=error if is_bug else None)

    def save_outcome(self, outcome: Outcome, handle: Handle | None = None, files_in_boot: str | None = None) -> None:
        """Save how the attempt ended, which begins its clean-up. Its command must no longer be running.

        `handle` and `files_in_boot` are fields of Progress, which are saved in the same write.
        """
        self.folder.reserve.unlink(missing_ok=True)
        outcome = replace(outcome, message=self._sanitize(outcome.message))
        # Saved before `destroy`, which takes the backend's own record of the result with it.
        self.record.save("cleanup", outcome=outcome, handle=handle or self.progress.handle, files_in_boot=files_in_boot)

    def _sanitize(self, text: object) -> str:
        """Return a plugin's or a tool's message as valid UTF-8, with the attempt's secrets masked."""
        if not text:
            return ""
        secrets: set[str] = set()
        with suppress(OSError):
            secrets = read_secrets(self.folder)
        return str(mask_secrets(str(text), secrets)).encode(errors="replace").decode()
