"""A semaphore that one hung holder cannot block for good."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from task_agent.node.clock import Clock

_RECHECK_S = 0.25


class FairSemaphore:
    """Admits `limit` threads at once, in order of arrival. A holder no longer counts after `hung_after_s`."""

    def __init__(self, limit: int, clock: Clock, hung_after_s: float | None = None) -> None:
        self.limit = limit
        self._clock, self._hung_after_s = clock, hung_after_s
        self._lock = threading.Lock()
        self._waiters: deque[threading.Event] = deque()
        self._entered_at: dict[threading.Event, float] = {}

    @contextmanager
    def acquire(self, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Hold the semaphore. Until then, `while_waiting` is called a few times a second, and may raise to give up."""
        ticket = threading.Event()
        with self._lock:
            self._waiters.append(ticket)
        try:
            while not self._try_enter(ticket):
                while_waiting()
                self._clock.wait(ticket, _RECHECK_S)
                ticket.clear()
            yield
        finally:
            with self._lock:
                if self._entered_at.pop(ticket, None) is None:
                    self._waiters.remove(ticket)
                self._wake_next()

    def _try_enter(self, ticket: threading.Event) -> bool:
        with self._lock:
            if self._waiters[0] is not ticket:
                return False
            now = self._clock.uptime()
            held_for_s = (now - since for since in self._entered_at.values())
            holders = sum(self._hung_after_s is None or each_s < self._hung_after_s for each_s in held_for_s)
            if holders >= self.limit:
                return False
            self._entered_at[self._waiters.popleft()] = now
            self._wake_next()
            return True

    def _wake_next(self) -> None:
        if self._waiters:
            self._waiters[0].set()
