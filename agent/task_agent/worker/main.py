"""A worker's process."""

import fcntl
import sysconfig

from task_agent.host.paths import Paths
from task_agent.ipc.loop import Loop
from task_agent.worker.core import Worker


def run_worker(paths: Paths, name: str) -> None:
    with (paths.internal / f"worker {name}.lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # two of one name would both launch its attempts
        sysconfig.get_config_vars()  # before Python 3.12, a second thread could see them half loaded
        loop = Loop()
        Worker(name, paths, loop)
        while True:
            loop.turn(60)
