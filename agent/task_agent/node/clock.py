"""The machine's clocks, behind one object that tests can replace."""

import threading
import time
from functools import cache
from pathlib import Path

from task_agent.model.attempt import Moment


@cache
def boot_id() -> str:
    """Return the kernel's id of the current boot."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Clock:
    """Deadlines use `uptime`, which nobody can set. The wall time is only for display."""

    def wall(self) -> float:
        """Return the Unix time."""
        return time.time()

    def uptime(self) -> float:
        """Return the seconds that this machine has been awake. All its processes agree on them."""
        return time.monotonic()

    def boot_id(self) -> str:
        return boot_id()

    def wait(self, event: threading.Event, timeout_s: float) -> bool:
        """Wait for the event, and return whether it was set in time."""
        return event.wait(timeout_s)

    def now(self, plus_s: float = 0) -> Moment:
        """Return the current moment, or the one `plus_s` later."""
        return Moment(self.boot_id(), self.uptime() + plus_s, self.wall() + plus_s)

    def seconds_until(self, moment: Moment) -> float:
        """Return the time left, which is negative once it has passed. Across a reboot, this uses the wall clock."""
        if moment.boot_id == self.boot_id():
            return moment.uptime - self.uptime()
        return moment.wall - self.wall()

    def seconds_since(self, moment: Moment) -> float:
        return -self.seconds_until(moment)
