"""Started by the supervisor, with the worker's name as its last argument."""

import fcntl
import signal
import sys
import sysconfig

from task_agent.host.paths import Paths
from task_agent.host.service import serve
from task_agent.ipc.loop import Loop
from task_agent.worker.core import Worker

NAME = sys.argv[-1]


def main(paths: Paths) -> None:
    # circus passes a reload on to every child. Not SIG_IGN, which tools and tasks would inherit.
    signal.signal(signal.SIGHUP, lambda *_: None)
    with (paths.internal / f"worker {NAME}.lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # two of one name would both launch its attempts
        sysconfig.get_config_vars()  # before Python 3.12, a second thread could see them half loaded
        loop = Loop()
        Worker(NAME, paths, loop)
        while True:
            loop.turn(60)


serve(f"worker {NAME}", main)
