"""Naming the attempt in each line of the daemon's log, whichever module or plugin writes the line."""

import logging
from contextvars import ContextVar
from typing import Any

from task_agent.model.attempt import Attempt

_prefix: ContextVar[str] = ContextVar("prefix", default="")


def prefix_log_lines(attempt: Attempt) -> None:
    """Name the attempt in what this thread logs, and any thread that it starts through `in_background`."""
    _prefix.set(f"task {attempt.task}, attempt {attempt.number}: ")
    logging.setLogRecordFactory(_make_record)


def _make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
    record = logging.LogRecord(*args, **kwargs)
    record.msg = f"{_prefix.get()}{record.msg}"
    return record
