"""Asks a backend about all its attempts in one call, and hands each attempt its own answer."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from task_agent.backend import Backend, BackendUnavailable, Exited, Lost, Status
from task_agent.backend.loading import make_backend
from task_agent.model.attempt import Handle
from task_agent.model.settings import QueueSettings
from task_agent.node.clock import Clock
from task_agent.node.paths import Paths
from task_agent.threads import in_background
from task_agent.worker.semaphore import FairSemaphore

PATIENCE_S = 10.0  # after this a call of the backend counts as hung, and others are made beside it
MAX_POLL_S = 2.0
RETRY_S = 1.0


@dataclass(eq=False)
class Subscription:
    """One attempt's subscription. `notify` is called whenever `answer` has changed."""

    handle: Handle
    notify: Callable[[], None]
    answer: Status | Exception | None = None
    alone: bool = False  # a call that it was part of failed, so it is asked about by itself
    call: Future[list[Status]] | None = None  # the latest that it is part of, until that returns
    due: float = 0.0  # when that call counts as hung; or, after a failure, when to ask again
    patience_s: float = PATIENCE_S


class StatusPoller:
    """If a call raises or hangs, each of its attempts is asked about alone, until it gets an answer.

    So an attempt that the backend cannot cope with costs the others one delay, and no result.
    """

    def __init__(self, queue: QueueSettings, paths: Paths, clock: Clock) -> None:
        self._bell = threading.Event()
        self.backend: Backend[Any, Any] = make_backend(queue, paths, self._ask_soon)
        self._clock = clock
        self._turns = FairSemaphore(1, clock, PATIENCE_S)
        self._lock = threading.RLock()
        self._watches: list[Subscription] = []
        self._poll_due = 0.0
        threading.Thread(target=self._keep_asking, daemon=True).start()

    def add(self, handle: Handle, notify: Callable[[], None]) -> Subscription:
        with self._lock:
            self._watches.append(watch := Subscription(handle, notify))
        self._ask_soon()
        return watch

    def remove(self, watch: Subscription) -> None:
        with self._lock:
            if watch in self._watches:
                self._watches.remove(watch)

    def stop(self, handle: Handle, grace_s: float) -> None:
        """Calls the backend's `stop`, once no other `stop` or `inspect` is under way."""
        with self._turns.take():
            self.backend.stop(handle, grace_s)
        self._ask_soon()

    def _ask_soon(self) -> None:
        self._poll_due = 0.0
        self._bell.set()

    def _keep_asking(self) -> None:
        while True:
            self._bell.clear()
            with self._lock:
                wait_s = self._ask_what_is_due()
            if wait_s is None:
                self._bell.wait()
            else:
                self._clock.wait(self._bell, wait_s)

    def _ask_what_is_due(self) -> float | None:
        """Returns the seconds until something more is due, or None if no attempt is watched."""
        now = self._clock.uptime()
        for watch in self._watches:
            if watch.call and now >= watch.due:
                self._fail(watch, TimeoutError(f"it has not returned within {watch.patience_s:g} s"), retry_s=0)
                watch.patience_s *= 2
            if watch.alone and not watch.call and now >= watch.due:
                self._ask([watch])
        together = [watch for watch in self._watches if not watch.alone]
        if together and now >= self._poll_due and not any(watch.call for watch in together):
            self._poll_due = now + min(self.backend.poll_s, MAX_POLL_S)
            self._ask(together)
        dues = [watch.due for watch in self._watches if watch.call or watch.alone]
        if together and not any(watch.call for watch in together):
            dues.append(self._poll_due)
        return max(min(dues) - now, 0) if dues else None

    def _ask(self, watches: list[Subscription]) -> None:
        call = in_background(partial(self._inspect, [watch.handle for watch in watches]))
        for watch in watches:
            watch.call, watch.due = call, self._clock.uptime() + watch.patience_s
        call.add_done_callback(partial(self._deliver, watches))

    def _inspect(self, handles: list[Handle]) -> list[Status]:
        with self._turns.take():
            statuses = list(self.backend.inspect(handles))
        if len(statuses) != len(handles) or not all(isinstance(status, Status) for status in statuses):
            raise TypeError(f"it answered {statuses!r} about {len(handles)} attempts")
        return statuses

    def _deliver(self, watches: list[Subscription], call: Future[list[Status]]) -> None:
        error = call.exception()
        with self._lock:
            for index, watch in enumerate(watches):
                if isinstance(watch.answer, Exited | Lost) or (error and watch.call is not call):
                    continue
                if isinstance(error, BackendUnavailable):  # which says nothing about any one attempt
                    self._poll_due = self._clock.uptime() + RETRY_S
                    self._answer(watch, error)
                elif isinstance(error, Exception):
                    self._fail(watch, error, retry_s=RETRY_S if len(watches) == 1 else 0)
                else:
                    self._answer(watch, call.result()[index])
        self._bell.set()

    def _answer(self, watch: Subscription, answer: Status | BackendUnavailable) -> None:
        watch.call, watch.alone, watch.patience_s = None, False, PATIENCE_S
        if isinstance(answer, Exited | Lost):
            self.remove(watch)
        if answer != watch.answer:
            watch.answer = answer
            watch.notify()

    def _fail(self, watch: Subscription, error: Exception, retry_s: float) -> None:
        if watch.alone:  # otherwise the error may be another attempt's
            watch.answer = error
            watch.notify()
        watch.call, watch.alone, watch.due = None, True, self._clock.uptime() + retry_s
