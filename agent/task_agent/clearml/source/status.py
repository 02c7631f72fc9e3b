"""A task's status on the server, and the marks by which an attempt knows that the task is still its own."""

import math
import socket
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from task_agent.clearml.in_task.sdk_status import MESSAGE_KEY, PUBLISH_KEY, STOPPED_BY_SCRIPT
from task_agent.clearml.source.api import ClearmlApi, Json
from task_agent.model.attempt import Attempt

CLAIM_KEY, HOST_KEY = "_task_agent_claim", "_exec_agent_hostname"  # in `runtime`; clearml-agent writes the second too
CALLBACK_KEYS = ("_abort_callback_timeout", "_abort_poll_freq", "_abort_callback_completed")
PUBLISH_ON_COMPLETION_KEY = "_publish_on_complete"  # the SDK's, which may be set before the task is enqueued
_RUN_KEYS = (*CALLBACK_KEYS, MESSAGE_KEY, PUBLISH_KEY)  # what a script says about one run
_FIELDS = ["status", "status_message", "status_reason", "status_changed", "execution.queue"]
_FIELDS += [f"runtime.{key}" for key in (CLAIM_KEY, HOST_KEY, PUBLISH_ON_COMPLETION_KEY, *_RUN_KEYS)]
_TAKEN = "taken by task-agent at "


def claim_token(attempt: Attempt) -> str:
    """Tells one attempt from every other, on any machine, even from one that has its number."""
    return _TAKEN + datetime.fromtimestamp(attempt.created_at, UTC).isoformat(timespec="microseconds")


def marked_runtime(runtime: Json, attempt: Attempt) -> Json:
    """Only a reset clears `runtime`, so it may still announce the abort callback of an earlier run."""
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
        queue, runtime = (task.get("execution") or {}).get("queue") or "", task.get("runtime") or {}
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
        """The script has called `publish`, which was put off until it has ended."""
        return bool(self.runtime.get(PUBLISH_KEY))

    @property
    def open(self) -> bool:
        """Nobody has decided how it ends."""
        return self.name == "in_progress" or self.by_watchdog

    def taken_from(self, attempt: Attempt) -> bool:
        """Another agent has started the task. Between two looks, or in an outage, nothing else may show that."""
        claim = claim_token(attempt)
        if attempt.spec is None:  # `runtime` has no mark of ours yet
            return self.name == "in_progress" and self.reason != claim and not self.stop_requested
        if self.reason.startswith(_TAKEN) and self.reason != claim:
            return True
        host = self.runtime.get(HOST_KEY)
        return host is not None and self.runtime.get(CLAIM_KEY) != f"{claim} on {host}"

    def number(self, key: str) -> float:
        """A value in `runtime`, where a script can put anything. Never negative, but perhaps infinite."""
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
