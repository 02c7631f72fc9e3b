"""A semaphore that one hung holder cannot block for good."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from task_agent.node.clock import Clock

_RECHECK_S = 0.25


class FairSemaphore:
    """Lets `limit` threads in at once, first come first served. One that stays past `patience_s` no longer counts."""

    def __init__(self, limit: int, clock: Clock, patience_s: float = math.inf) -> None:
        self.limit = limit
        self._clock, self._patience_s = clock, patience_s
        self._lock = threading.Lock()
        self._line: deque[threading.Event] = deque()
        self._entered_at: dict[threading.Event, float] = {}

    @contextmanager
    def take(self, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Waits for a turn. `while_waiting` is called a few times a second meanwhile, and may raise to give up."""
        ticket = threading.Event()
        with self._lock:
            self._line.append(ticket)
        try:
            while not self._enter(ticket):
                while_waiting()
                self._clock.wait(ticket, _RECHECK_S)
                ticket.clear()
            yield
        finally:
            with self._lock:
                if self._entered_at.pop(ticket, None) is None:
                    self._line.remove(ticket)
                self._call_next()

    def _enter(self, ticket: threading.Event) -> bool:
        with self._lock:
            if self._line[0] is not ticket:
                return False
            now = self._clock.uptime()
            if sum(now - since < self._patience_s for since in self._entered_at.values()) >= self.limit:
                return False
            self._entered_at[self._line.popleft()] = now
            self._call_next()
            return True

    def _call_next(self) -> None:
        if self._line:
            self._line[0].set()
