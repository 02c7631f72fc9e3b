import fcntl
import os
import subprocess

import psutil

from task_agent.node.attempts.processes import kill_attempt_processes
from task_agent.node.disk.locks import try_lock
from task_agent.node.environment import MARKER
from tests.support.waiting import wait_for


def test_a_process_that_daemonises_during_the_search_is_found(tmp_path, monkeypatch):
    with open(tmp_path / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command, marked = ["sh", "-c", "read go; setsid sleep 600 &"], {**os.environ, MARKER: str(tmp_path)}
        parent = subprocess.Popen(command, env=marked, stdin=subprocess.PIPE, pass_fds=[lock.fileno()])

    def list_and_then_fork(pids=psutil.pids):
        listed = pids()
        if parent.poll() is None:
            parent.communicate(b"\n")
            wait_for(lambda: any(each.info["cmdline"] == ["sleep", "600"] for each in psutil.process_iter(["cmdline"])))
        return listed

    monkeypatch.setattr(psutil, "pids", list_and_then_fork)
    kill_attempt_processes(tmp_path)
    with open(tmp_path / "lock") as lock:
        wait_for(lambda: try_lock(lock.fileno()), "the daemon to be gone")
