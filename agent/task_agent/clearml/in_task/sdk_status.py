"""The SDK's calls that change the status of the task that it runs in.

`completed` and `published` tell others that the results are there, which is true only once the script has ended and its
files are on disk. So the script's wish is noted in the task's `runtime`, and the agent carries it out then.
"""

import os
import sys
from typing import Any

REPORTED_TASK = "TASK_AGENT_CLEARML_TASK"  # the variable that names the task whose final status the agent sets
MESSAGE_KEY, PUBLISH_KEY = "_task_agent_status_message", "_task_agent_publish"  # in `runtime`
STOPPED_BY_SCRIPT = "stopped by its script"  # begins the status reason

_deferred: "list[str]" = []  # the last one is the status that this process believes it has set


def _is_reported(task: Any) -> bool:
    return bool(task.id == os.environ.get(REPORTED_TASK))


def _skip_second_start(Task: Any, on_attach: Any) -> None:
    """The agent has marked the task started. Doing so again would undo an abort that the agent has yet to see."""
    started = Task.started

    def started_unless_by_init(task: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_reported(task):
            _deferred.clear()
        if sys._getframe(1).f_code.co_name == "init" and task.id == os.environ.get("CLEARML_TASK_ID"):
            on_attach(task)
            if task.status != "completed":  # as one of the task's earlier scripts may have marked it
                return None
        return started(task, *args, **kwargs)

    Task.started = started_unless_by_init


def _defer_completion(Task: Any) -> None:
    complete, publish, get_status = Task.mark_completed, Task.publish, Task.get_status

    def mark_completed(task: Any, ignore_errors: bool = True, status_message: Any = None, force: bool = False) -> Any:
        if not _is_reported(task):
            return complete(task, ignore_errors, status_message, force)
        if status_message:
            task._set_runtime_properties({MESSAGE_KEY: str(status_message)})
        _deferred.append("completed")
        return None

    def publish_at_the_end(task: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_reported(task) or task.status not in ("stopped", "completed"):  # which the SDK refuses
            return publish(task, *args, **kwargs)
        task._set_runtime_properties({PUBLISH_KEY: True})
        _deferred.append("published")
        return None

    def get_status_as_set(task: Any) -> Any:
        status = get_status(task)
        return _deferred[-1] if _deferred and _is_reported(task) and status == "in_progress" else status

    Task.mark_completed, Task.publish, Task.get_status = mark_completed, publish_at_the_end, get_status_as_set


def _sign_own_stop(Task: Any) -> None:
    """Nothing else tells it from a user's abort, after which the script gets no time to end by itself."""
    stopped = Task.stopped

    def stopped_by_script(
        task: Any, ignore_errors: bool = True, force: bool = False, status_reason: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if _is_reported(task):
            status_reason = f"{STOPPED_BY_SCRIPT}: {status_reason}" if status_reason else STOPPED_BY_SCRIPT
        return stopped(task, ignore_errors, force, status_reason, *args, **kwargs)

    Task.stopped = stopped_by_script


def adapt(Task: Any, on_attach: Any) -> None:
    """`on_attach` is called with the task when `Task.init` attaches to it."""
    _skip_second_start(Task, on_attach)
    if hasattr(Task, "mark_completed") and hasattr(Task, "_set_runtime_properties"):  # an old SDK lacks them
        _defer_completion(Task)
        _sign_own_stop(Task)
