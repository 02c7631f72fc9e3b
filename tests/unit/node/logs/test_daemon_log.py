"""Secrets in the daemon's own log."""

import logging

from task_agent.node.logs.daemon_log import MaskingFormatter
from task_agent.node.logs.secret_list import add_secrets


def test_the_daemons_log_masks_the_secrets_of_attempts_in_tracebacks(folder):
    add_secrets(folder, ["CANARY\\daemon"])
    error = ValueError(["CANARY\\daemon", "https://me:CANARY-other@host/x"])
    record = logging.LogRecord("", logging.ERROR, "", 0, "setup failed", (), (ValueError, error, None))
    assert MaskingFormatter().format(record) == "setup failed\nValueError: ['********', 'https://me:********@host/x']"
