"""A task's status on the server, and the marks in it that show which attempt owns the task."""

import math
import socket
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from task_agent.clearml.in_task.sdk_status import MESSAGE_KEY, PUBLISH_KEY, STOPPED_BY_SCRIPT
from task_agent.clearml.source.api import ClearmlApi, Json
from task_agent.config.tree import get
from task_agent.model.attempt import Attempt

CLAIM_KEY, HOST_KEY = "_task_agent_claim", "_exec_agent_hostname"  # in `runtime`; clearml-agent writes the second too
CALLBACK_KEYS = ("_abort_callback_timeout", "_abort_poll_freq", "_abort_callback_completed")
PUBLISH_ON_COMPLETION_KEY = "_publish_on_complete"  # the SDK's, which may be set before the task is enqueued
_RUN_KEYS = (*CALLBACK_KEYS, MESSAGE_KEY, PUBLISH_KEY)  # what a script says about one run
_FIELDS = ["status", "status_message", "status_reason", "status_changed", "execution.queue"]
_FIELDS += [f"runtime.{key}" for key in (CLAIM_KEY, HOST_KEY, PUBLISH_ON_COMPLETION_KEY, *_RUN_KEYS)]
_TAKEN = "taken by task-agent at "


def claim_token(attempt: Attempt) -> str:
    """Return the text that identifies this attempt among all others, on any machine, even one with its number."""
    return _TAKEN + datetime.fromtimestamp(attempt.created_at, UTC).isoformat(timespec="microseconds")


def marked_runtime(runtime: Json, attempt: Attempt) -> Json:
    """Return the task's `runtime` with this attempt as its owner, and without what an earlier run's script set.

    The server clears `runtime` only on a reset, so it may still announce the abort callback of an earlier run.
    """
    kept = {key: value for key, value in runtime.items() if key not in _RUN_KEYS}
    host = socket.gethostname()
    return {**kept, CLAIM_KEY: f"{claim_token(attempt)} on {host}", HOST_KEY: host}


class TaskStatus(NamedTuple):
    name: str  # the server's, or "deleted"
    message: str
    reason: str
    changed: str
    queue: str
    runtime: Json

    @classmethod
    def of(cls, task: Json) -> "TaskStatus":
        texts = (task.get(key) or "" for key in ("status_message", "status_reason", "status_changed"))
        queue, runtime = get(task, "execution.queue", ""), task.get("runtime") or {}
        return cls._make((task.get("status", "deleted"), *texts, queue, runtime))

    @property
    def stop_requested(self) -> bool:
        return self.message == "stopping"

    @property
    def by_watchdog(self) -> bool:
        return self.name == "stopped" and self.reason == "Forced stop (non-responsive)"

    @property
    def stopped_by_script(self) -> bool:
        return self.name == "stopped" and self.reason.startswith(STOPPED_BY_SCRIPT)

    @property
    def publish_requested(self) -> bool:
        """Whether the script has called `publish`, which is deferred until the script has ended."""
        return bool(self.runtime.get(PUBLISH_KEY))

    @property
    def open(self) -> bool:
        """Whether neither the script nor a user has set a final status."""
        return self.name == "in_progress" or self.by_watchdog

    def taken_from(self, attempt: Attempt) -> bool:
        """Return whether another agent has started the task, perhaps between two polls or during an outage."""
        claim = claim_token(attempt)
        if attempt.spec is None:  # `runtime` has no mark of ours yet
            return self.name == "in_progress" and self.reason != claim and not self.stop_requested
        if self.reason.startswith(_TAKEN) and self.reason != claim:
            return True
        host = self.runtime.get(HOST_KEY)
        return host is not None and self.runtime.get(CLAIM_KEY) != f"{claim} on {host}"

    def number(self, key: str) -> float:
        """Return a value of `runtime` as a number from 0 to infinity. A script can put anything there."""
        value: Any = self.runtime.get(key)
        try:
            return 0.0 if math.isnan(float(value)) else max(float(value), 0.0)
        except (TypeError, ValueError):
            return 0.0


def read_statuses(api: ClearmlApi, tasks: Sequence[str]) -> dict[str, TaskStatus]:
    found = {task["id"]: task for task in api.get_all("tasks", _FIELDS, id=tasks)}
    return {task: TaskStatus.of(found.get(task, {})) for task in tasks}


def read_status(api: ClearmlApi, task: str) -> TaskStatus:
    return read_statuses(api, [task])[task]
