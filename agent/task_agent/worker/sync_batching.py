"""Letting short attempts that follow each other share their flushes to disk."""

import threading
import time

INTERVAL_S = 2.0


class SyncBatcher:
    """Delays a sync by up to INTERVAL_S while a newer attempt of this worker may be just as short.

    A sync flushes a whole file system, with the checkouts of other attempts. In a sweep of short tasks, a sync after
    each would write out every checkout just before it is deleted. This only affects speed, so it uses the real clock.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._began_at: dict[str, float] = {}  # of the attempts that have not reached their sync

    def note_setup(self, attempt: str) -> None:
        with self._changed:
            self._began_at[attempt] = time.monotonic()

    def note_finished(self, attempt: str) -> None:
        """Note that the attempt's checkout has been deleted, or is there to stay."""
        with self._changed:
            self._began_at.pop(attempt, None)
            if not self._has_new_attempt():
                self._changed.notify_all()

    def wait_for_batch(self) -> None:
        """Wait for the next multiple of INTERVAL_S, on which all workers agree, or until no new attempt is left."""
        with self._changed:
            self._changed.wait_for(lambda: not self._has_new_attempt(), INTERVAL_S - time.monotonic() % INTERVAL_S)

    def _has_new_attempt(self) -> bool:
        return time.monotonic() - max(self._began_at.values(), default=-INTERVAL_S) < INTERVAL_S
