"""What a child of the supervisor runs after the fork: the dispatcher, a worker or the metrics server."""

import ctypes
import logging
import os
import signal
import time
from typing import NoReturn

from task_agent.dispatcher.main import run_dispatcher
from task_agent.model.errors import TaskAgentError, on_one_line
from task_agent.node.clock import Clock
from task_agent.node.logs.daemon_log import MaskingFormatter
from task_agent.node.paths import Paths
from task_agent.node.process_title import set_title
from task_agent.protocol import restarts
from task_agent.worker.main import run_worker

PR_SET_PDEATHSIG = 1


def set_process_name(name: str) -> None:
    """Set the name under which `ps` shows this process, and send its log to stderr with that name on each line."""
    set_title(f"task-agent: {name}")
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    handler = logging.StreamHandler()
    handler.setFormatter(MaskingFormatter(f"{stamp}{name.replace('%', '%%')}: %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


def run_child(supervisor_pid: int, role: str, arguments: list[str]) -> NoReturn:
    """Run the role until it fails. Then wait before exiting, longer after each failure in a row."""
    name, paths, clock = " ".join((role, *arguments)), Paths.find(), Clock()
    set_process_name(name)
    restarts.note_start(paths, name, clock.uptime())
    # A child dies with its supervisor, which leaves its place free for the next one's.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        if os.getppid() == supervisor_pid:  # it may have died before the line above
            _run_role(paths, role, arguments)
    except Exception as error:
        logging.error("cannot go on: %s", error, exc_info=not isinstance(error, TaskAgentError))
        time.sleep(restarts.note_failure(paths, name, clock.uptime(), on_one_line(error)))
    os._exit(1)  # without waiting for threads


def _run_role(paths: Paths, role: str, arguments: list[str]) -> None:
    match role:
        case "dispatcher":
            run_dispatcher(paths)
        case "worker":
            run_worker(paths, arguments[0])
        case "metrics":
            from task_agent.supervisor.metrics import run_metrics  # which few daemons need

            run_metrics(arguments[0], int(arguments[1]))
