"""What the supervisor's children run, from their first moment to their last."""

import ctypes
import logging
import os
import signal
import time
from typing import NoReturn

from task_agent.dispatcher.main import run_dispatcher
from task_agent.model.errors import TaskAgentError
from task_agent.node.clock import Clock
from task_agent.node.logs.daemon_log import MaskingFormatter
from task_agent.node.paths import Paths
from task_agent.node.process_title import set_title
from task_agent.protocol import restarts
from task_agent.worker.main import run_worker

PR_SET_PDEATHSIG = 1


def take_name(name: str) -> None:
    """For `ps` and for the log."""
    set_title(f"task-agent: {name}")
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    handler = logging.StreamHandler()
    handler.setFormatter(MaskingFormatter(f"{stamp}{name.replace('%', '%%')}: %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


def serve(supervisor: int, role: str, arguments: list[str]) -> NoReturn:
    name, paths, clock = " ".join((role, *arguments)), Paths.find(), Clock()
    take_name(name)
    restarts.note_start(paths, name, clock.uptime())
    # A child dies with its supervisor, which leaves its place free for the next one's.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        if os.getppid() == supervisor:
            _run(paths, role, arguments)
    except Exception as error:
        logging.error("cannot go on: %s", error, exc_info=not isinstance(error, TaskAgentError))
        time.sleep(restarts.note_failure(paths, name, clock.uptime(), str(error).replace("\nhint: ", "; ")))
    os._exit(1)  # without waiting for threads


def _run(paths: Paths, role: str, arguments: list[str]) -> None:
    match role:
        case "dispatcher":
            run_dispatcher(paths)
        case "worker":
            run_worker(paths, arguments[0])
        case "metrics":
            from task_agent.supervisor.metrics import run_metrics  # which few daemons need

            run_metrics(arguments[0], int(arguments[1]))
