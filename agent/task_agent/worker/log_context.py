"""Names the task in each line that the daemon logs on its behalf, whichever module or plugin writes the line."""

import logging
from contextvars import ContextVar
from typing import Any

from task_agent.model.attempt import Attempt

_subject: ContextVar[str] = ContextVar("subject", default="")


def log_as(attempt: Attempt) -> None:
    """Applies to this thread, and to those that it starts through `in_background`."""
    _subject.set(f"task {attempt.task}, attempt {attempt.number}: ")
    logging.setLogRecordFactory(_make_record)


def _make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
    record = logging.LogRecord(*args, **kwargs)
    record.msg = f"{_subject.get()}{record.msg}"
    return record
