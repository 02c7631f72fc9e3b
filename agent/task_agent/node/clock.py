"""The time, from one object that a test can replace."""

import threading
import time
from functools import cache
from pathlib import Path

from task_agent.model.attempt import Moment


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Clock:
    """Deadlines go by `uptime`, which nobody can set. The wall time is only for showing."""

    def wall(self) -> float:
        return time.time()

    def uptime(self) -> float:
        """Seconds that this machine has been awake. All its processes agree on them."""
        return time.monotonic()

    def boot_id(self) -> str:
        return boot_id()

    def wait(self, event: threading.Event, timeout_s: float) -> bool:
        """Returns whether the event was set within that time."""
        return event.wait(timeout_s)

    def now(self, plus_s: float = 0) -> Moment:
        return Moment(self.boot_id(), self.uptime() + plus_s, self.wall() + plus_s)

    def seconds_until(self, moment: Moment) -> float:
        """Negative if it has passed. Only the wall clock reaches back to an earlier boot."""
        if moment.boot_id == self.boot_id():
            return moment.uptime - self.uptime()
        return moment.wall - self.wall()

    def seconds_since(self, moment: Moment) -> float:
        return -self.seconds_until(moment)
