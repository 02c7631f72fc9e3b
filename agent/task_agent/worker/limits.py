"""Limits on how many attempts and setups one worker runs at once, and on how often it syncs."""

import resource

from task_agent.node.clock import Clock
from task_agent.worker.poller import HUNG_AFTER_S
from task_agent.worker.semaphore import FairSemaphore
from task_agent.worker.sync_batching import SyncBatcher

MAX_CONCURRENT_SETUPS = 16  # not counting those that have taken longer than HUNG_AFTER_S
WANTED_OPEN_FILES = 16384
FILES_PER_WORKER = 32
FILES_PER_ATTEMPT = 8


def raise_file_limit() -> None:
    """Raise this process's soft limit on open files, as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED_OPEN_FILES)), hard))


class Limits:
    """`attempts` keeps the worker within its limit on open files. `setups` keeps a burst from swamping the machine."""

    def __init__(self, clock: Clock) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.attempts = FairSemaphore(max((files - FILES_PER_WORKER) // FILES_PER_ATTEMPT, 1), clock)
        self.setups = FairSemaphore(MAX_CONCURRENT_SETUPS, clock, HUNG_AFTER_S)
        self.syncs = SyncBatcher()
