"""Masking secrets in the daemon's own log, whose errors quote tools, engines and servers."""

import logging
import os
import threading
from collections.abc import Iterable

from task_agent.model.secrets import mask_secrets, secrets_in

_MAX_REMEMBERED = 1000
_recent: dict[str, None] = {}  # the secrets that this process has met, with the latest last
_lock = threading.Lock()


def mask_in_daemon_log(secrets: Iterable[str]) -> None:
    """Mask these secrets in what this process logs from now on. Only the most recent are remembered."""
    with _lock:
        for secret in secrets:
            _recent.pop(secret, None)
            _recent[secret] = None
        while len(_recent) > _MAX_REMEMBERED:
            del _recent[next(iter(_recent))]


class MaskingFormatter(logging.Formatter):
    """Masks secrets in warnings and errors, tracebacks included. Routine lines hold only ids and states."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.levelno < logging.WARNING:
            return text
        with _lock:
            known = list(_recent)
        return str(mask_secrets(text, [*known, *secrets_in(os.environ)]))
