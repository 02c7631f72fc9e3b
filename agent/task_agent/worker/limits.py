"""How much one worker takes on at once."""

import resource

from task_agent.node.clock import Clock
from task_agent.worker.poller import PATIENCE_S
from task_agent.worker.semaphore import FairSemaphore

SETUPS_AT_ONCE = 16  # not counting those that have taken longer than PATIENCE_S
WANTED_FILES = 16384
FILES_OF_THE_WORKER = 32
FILES_PER_ATTEMPT = 8


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED_FILES)), hard))


class Limits:
    def __init__(self, clock: Clock) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.attempts = FairSemaphore(max((files - FILES_OF_THE_WORKER) // FILES_PER_ATTEMPT, 1), clock)
        self.setups = FairSemaphore(SETUPS_AT_ONCE, clock, PATIENCE_S)
