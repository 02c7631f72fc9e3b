"""How the supervisor's children run."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable

from task_agent.host.paths import Paths
from task_agent.host.processes import die_with_parent
from task_agent.model.errors import TaskAgentError

EXIT_CANNOT_RUN = 3
MAX_BACK_OFF_S = 60


def command(module: str, supervisor: int, *arguments: str) -> list[str]:
    """With -P, nothing in the current folder can stand in for a module."""
    return [sys.executable, "-P", "-m", module, str(supervisor), *arguments]


def start_logging(name: str) -> None:
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    logging.basicConfig(level=logging.INFO, format=f"{stamp}{name.replace('%', '%%')}: %(message)s")


def serve(name: str, main: Callable[[Paths], None]) -> None:
    """Runs `main`."""
    die_with_parent(int(sys.argv[1]))
    start_logging(name)
    paths = Paths.find()
    began = time.monotonic()
    try:
        main(paths)
    except Exception as error:
        logging.error("cannot go on: %s", error, exc_info=not isinstance(error, TaskAgentError))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        time.sleep(_back_off_s(paths, name, time.monotonic() - began))
    os._exit(EXIT_CANNOT_RUN)  # without waiting for threads


def _back_off_s(paths: Paths, name: str, ran_s: float) -> float:
    """circus restarts a child at once however often it fails, so the child itself counts its failures in a row."""
    record = paths.internal / f"{name.replace('/', '_')}.failures"
    try:
        record.touch()
        recent = ran_s < MAX_BACK_OFF_S and record.stat().st_size < 1000
        failures = record.stat().st_size + 1 if recent else 1
        os.truncate(record, failures)
    except OSError:
        return 5
    return float(min(0.25 * 2 ** (failures - 1), MAX_BACK_OFF_S))
