"""Exponential back-off between retries."""

import random
import time
from collections.abc import Callable


class Backoff:
    """Pauses that double after each failure, up to a limit. Not thread-safe.

    Args:
        first_s: The first pause.
        max_s: The longest pause.
        sleep: What `wait` calls with the pause. Pass `Event.wait` or `Setup.check` to make the pause cancellable.
        jitter: Shorten each pause by up to half, at random, so that many clients do not all retry at once.

    Attributes:
        failures: How many pauses have been taken since the last `reset`.
    """

    def __init__(
        self, first_s: float, max_s: float, sleep: Callable[[float], object] = time.sleep, jitter: bool = False
    ) -> None:
        self._first_s, self._max_s, self._sleep, self._jitter = first_s, max_s, sleep, jitter
        self.failures = 0

    def next_s(self) -> float:
        """Count a failure and return the pause that should follow it, for callers that do their own waiting."""
        doublings = min(self.failures, 64)  # more would overflow after a long outage
        pause_s = min(self._first_s * 2.0**doublings, self._max_s)
        self.failures += 1
        return pause_s * random.SystemRandom().uniform(0.5, 1) if self._jitter else pause_s

    def wait(self) -> None:
        """Count a failure and sleep. Whatever `sleep` raises, such as Cancelled, passes through."""
        self._sleep(self.next_s())

    def reset(self) -> None:
        """Start again from the first pause, after a success."""
        self.failures = 0
