"""What all stages of one attempt work with: its record, its backend, and ways to wait."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from task_agent.backend import Backend
from task_agent.model.attempt import Attempt, Outcome, Progress, Stop
from task_agent.model.errors import BackendUnavailable, TaskAgentError
from task_agent.model.secrets import mask_secrets
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.clock import Clock
from task_agent.node.logs.secret_list import read_secrets
from task_agent.node.paths import Paths
from task_agent.threads import in_background
from task_agent.worker.poller import PATIENCE_S, StatusPoller
from task_agent.worker.record import ProgressRecord

T = TypeVar("T")
MAX_PAUSE_S = 10.0
log = logging.getLogger(__name__)


def growing_pauses() -> Iterator[float]:
    """Seconds to wait between tries, without end."""
    pause_s = 0.2
    while True:
        yield pause_s
        pause_s = min(pause_s * 2, MAX_PAUSE_S)


class AttemptContext:
    """Only `reassign` and `wake` may be called from other threads than the attempt's own."""

    def __init__(
        self,
        attempt: Attempt,
        paths: Paths,
        clock: Clock,
        get_watcher: Callable[[], StatusPoller],
        changed: Callable[[], None],
    ) -> None:
        assert attempt.spec
        self.attempt, self.spec, self.paths, self.clock = attempt, attempt.spec, paths, clock
        self.folder = AttemptFolder.of(paths, attempt.id)
        self.record = ProgressRecord(attempt, self.folder, clock, changed)
        self.signal_due = float("inf")  # the uptime at which the stop's delay is over
        self._get_watcher = get_watcher
        self._bell = threading.Event()
        self._stop_taken: Stop | None = None
        self._logged = ""

    @property
    def progress(self) -> Progress:
        return self.record.progress

    @property
    def watcher(self) -> StatusPoller:
        """Raises if the backend cannot be loaded."""
        return self._get_watcher()

    @property
    def backend(self) -> Backend[Any, Any]:
        return self.watcher.backend

    def reassign(self, attempt: Attempt) -> None:
        """Takes the dispatcher's latest copy, which may tell the attempt to stop."""
        self.attempt = attempt
        self.wake()

    def wake(self) -> None:
        self._bell.set()

    def pause(self, at_most_s: float) -> None:
        """Sleeps until something happens to this attempt. If that is a stop, it is in the record afterwards."""
        self.clock.wait(self._bell, at_most_s)
        self._bell.clear()
        if (stop := self.attempt.stop) and stop != self._stop_taken:
            self._stop_taken = stop
            self.request_stop(stop)

    def request_stop(self, stop: Stop) -> None:
        self.signal_due = min(self.signal_due, self.clock.uptime() + stop.delay_s)
        self.record.update(stop=stop.merged_with(self.progress.stop, self.attempt.queue.stop_grace_s))

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        """For whatever may hang. The attempt's own thread stays free to keep its deadlines, and is woken at the end."""
        future = in_background(work)
        future.add_done_callback(lambda _: self.wake())
        return future

    def wait_for(self, future: Future[Any], at_most_s: float) -> bool:
        """Returns whether it is done."""
        deadline = self.clock.uptime() + at_most_s
        while not future.done() and (left_s := deadline - self.clock.uptime()) > 0:
            self.pause(left_s)
        return future.done()

    def call(self, work: Callable[[], T]) -> T:
        """Makes a call that should be quick. Raises TimeoutError if it is not, and leaves it behind."""
        future = self.in_background(work)
        if not self.wait_for(future, PATIENCE_S):
            raise TimeoutError(f"it has not returned within {PATIENCE_S:g} s")
        return future.result()

    def show_waiting(self, why: str) -> None:
        self.record.update(waiting=self.presentable(why) if why else "")

    def show_error(self, doing: str, error: Exception) -> None:
        """Shows why the attempt cannot go on just now, and logs it unless it is the same as the last time."""
        if isinstance(error, BackendUnavailable):
            return self.show_waiting(error.message)
        self.show_waiting(f"{doing} failed: {str(error) or repr(error)}")
        self.log_error(doing, error)

    def log_error(self, doing: str, error: BaseException) -> None:
        if (text := f"{doing} failed: {error!r}") != self._logged:
            self._logged = text
            is_bug = not isinstance(error, TaskAgentError | OSError)
            log.error("%s", self.presentable(text), exc_info=error if is_bug else None)

    def presentable(self, text: object) -> str:
        """Any plugin's or tool's words, as valid UTF-8 without the attempt's secrets."""
        secrets: set[str] = set()
        with suppress(OSError):
            secrets = read_secrets(self.folder)
        return str(mask_secrets(str(text), secrets)).encode(errors="replace").decode()

    def conclude(self, outcome: Outcome, **fields: Any) -> None:
        """Saves how the attempt has ended. Nothing of its command may run any more."""
        self.folder.reserve.unlink(missing_ok=True)
        # Saved before `destroy`, which takes the backend's own record of the result with it.
        self.record.save("cleanup", outcome=replace(outcome, message=self.presentable(outcome.message)), **fields)
