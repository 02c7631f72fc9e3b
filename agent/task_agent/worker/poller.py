"""Polling a backend for the status of all its attempts in one call."""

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

HUNG_AFTER_S = 10.0  # after this a call of the backend counts as hung, and others are made beside it
MAX_POLL_INTERVAL_S = 2.0
RETRY_S = 1.0


@dataclass(eq=False)
class Subscription:
    """One attempt's subscription to its status. `notify` is called whenever `answer` has changed."""

    handle: Handle
    notify: Callable[[], None]
    answer: Status | Exception | None = None
    isolated: bool = False  # a call that included it failed, so it gets a call of its own
    call: Future[list[Status]] | None = None  # the latest call that includes it, until that returns
    due: float = 0.0  # when that call counts as hung; or, after a failure, when to call again
    timeout_s: float = HUNG_AFTER_S


class StatusPoller:
    """Calls a backend's `inspect` on a thread of its own, and gives each subscriber its answer.

    If a call raises or hangs, each attempt in it is polled separately until it gets an answer. So an attempt that
    the backend cannot cope with delays the others once, and costs them no result.
    """

    def __init__(self, queue: QueueSettings, paths: Paths, clock: Clock) -> None:
        self._wakeup = threading.Event()
        self.backend: Backend[Any, Any] = make_backend(queue, paths, self._poll_soon)
        self._clock = clock
        self._backend_calls = FairSemaphore(1, clock, HUNG_AFTER_S)
        self._lock = threading.RLock()
        self._subscribers: list[Subscription] = []
        self._poll_due = 0.0
        threading.Thread(target=self._run, daemon=True).start()

    def subscribe(self, handle: Handle, notify: Callable[[], None]) -> Subscription:
        subscriber = Subscription(handle, notify)
        with self._lock:
            self._subscribers.append(subscriber)
        self._poll_soon()
        return subscriber

    def unsubscribe(self, subscriber: Subscription) -> None:
        with self._lock:
            if subscriber in self._subscribers:
                self._subscribers.remove(subscriber)

    def stop(self, handle: Handle, grace_s: float) -> None:
        """Call the backend's `stop`, once no other `stop` or `inspect` is under way."""
        with self._backend_calls.acquire():
            self.backend.stop(handle, grace_s)
        self._poll_soon()

    def _poll_soon(self) -> None:
        self._poll_due = 0.0
        self._wakeup.set()

    def _run(self) -> None:
        while True:
            self._wakeup.clear()
            with self._lock:
                wait_s = self._start_due_calls()
            if wait_s is None:
                self._wakeup.wait()
            else:
                self._clock.wait(self._wakeup, wait_s)

    def _start_due_calls(self) -> float | None:
        """Start the calls that are due. Return the seconds until the next is, or None if nobody subscribes."""
        now = self._clock.uptime()
        for subscriber in self._subscribers:
            if subscriber.call and now >= subscriber.due:
                error = TimeoutError(f"it has not returned within {subscriber.timeout_s:g} s")
                self._isolate(subscriber, error, retry_s=0)
                subscriber.timeout_s *= 2
            if subscriber.isolated and not subscriber.call and now >= subscriber.due:
                self._start_call([subscriber])
        batch = [subscriber for subscriber in self._subscribers if not subscriber.isolated]
        if batch and now >= self._poll_due and not any(subscriber.call for subscriber in batch):
            self._poll_due = now + min(self.backend.poll_s, MAX_POLL_INTERVAL_S)
            self._start_call(batch)
        deadlines = [subscriber.due for subscriber in self._subscribers if subscriber.call or subscriber.isolated]
        if batch and not any(subscriber.call for subscriber in batch):
            deadlines.append(self._poll_due)
        return max(min(deadlines) - now, 0) if deadlines else None

    def _start_call(self, subscribers: list[Subscription]) -> None:
        call = in_background(partial(self._inspect, [subscriber.handle for subscriber in subscribers]))
        for subscriber in subscribers:
            subscriber.call, subscriber.due = call, self._clock.uptime() + subscriber.timeout_s
        call.add_done_callback(partial(self._deliver, subscribers))

    def _inspect(self, handles: list[Handle]) -> list[Status]:
        with self._backend_calls.acquire():
            statuses = list(self.backend.inspect(handles))
        if len(statuses) != len(handles) or not all(isinstance(status, Status) for status in statuses):
            raise TypeError(f"it answered {statuses!r} about {len(handles)} attempts")
        return statuses

    def _deliver(self, subscribers: list[Subscription], call: Future[list[Status]]) -> None:
        """Hand out the result of a call. A late answer still counts, but a late error does not."""
        error = call.exception()
        with self._lock:
            for index, subscriber in enumerate(subscribers):
                if isinstance(subscriber.answer, Exited | Lost) or (error and subscriber.call is not call):
                    continue
                if isinstance(error, BackendUnavailable):  # which says nothing about any one attempt
                    self._poll_due = self._clock.uptime() + RETRY_S
                    self._set_answer(subscriber, error)
                elif isinstance(error, Exception):
                    self._isolate(subscriber, error, retry_s=RETRY_S if len(subscribers) == 1 else 0)
                else:
                    self._set_answer(subscriber, call.result()[index])
        self._wakeup.set()

    def _set_answer(self, subscriber: Subscription, answer: Status | BackendUnavailable) -> None:
        subscriber.call, subscriber.isolated, subscriber.timeout_s = None, False, HUNG_AFTER_S
        if isinstance(answer, Exited | Lost):
            self.unsubscribe(subscriber)
        if answer != subscriber.answer:
            subscriber.answer = answer
            subscriber.notify()

    def _isolate(self, subscriber: Subscription, error: Exception, retry_s: float) -> None:
        """Poll this attempt separately from now on, first in `retry_s`."""
        if subscriber.isolated:  # otherwise the error may be another attempt's
            subscriber.answer = error
            subscriber.notify()
        subscriber.call, subscriber.isolated, subscriber.due = None, True, self._clock.uptime() + retry_s
