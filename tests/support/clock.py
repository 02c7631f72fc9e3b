"""A clock that stands still until the test moves it."""

import copy
import os
import threading

from task_agent.node.clock import Clock


class MovableClock(Clock):
    def __init__(self):
        self._wall, self._uptime, self._boot_id = 1_800_000_000.0, 1000.0, os.urandom(8).hex()
        self._abandoned = False

    def advance(self, seconds):
        self._wall += seconds
        self._uptime += seconds

    def step_wall(self, seconds):
        """As `date --set` or NTP does."""
        self._wall += seconds

    def reboot(self):
        self._uptime, self._boot_id = 10.0, os.urandom(8).hex()

    def abandon(self):
        """Stops for good each thread that next waits on this clock. Returns one that goes on from the same time."""
        successor, self._abandoned = copy.copy(self), True
        return successor

    def wall(self):
        return self._wall

    def uptime(self):
        return self._uptime

    def boot_id(self):
        return self._boot_id

    def wait(self, event, timeout_s):
        deadline = self._uptime + timeout_s
        while not self._abandoned and self._uptime < deadline and not event.wait(0.003):
            pass
        if self._abandoned:
            threading.Event().wait()
        return event.is_set()
