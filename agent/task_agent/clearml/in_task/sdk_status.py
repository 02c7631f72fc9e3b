"""Adapts the SDK's calls that change the status of the task that it runs in.

`completed` and `published` tell others that the results are there, which is true only once the script has ended and its
files are on disk. So these calls are only recorded in the task's `runtime`, and the agent sets the status then.
"""

import inspect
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
    """Keep `Task.init` from marking the task started again, which would undo an abort that the agent has yet to see."""
    started, init_code = Task.started, Task.init.__code__

    def started_unless_by_init(task: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_reported(task):
            _deferred.clear()
        if sys._getframe(1).f_code is init_code and task.id == os.environ.get("CLEARML_TASK_ID"):
            on_attach(task)
            if task.status != "completed":  # as one of the task's earlier scripts may have marked it
                return None
        return started(task, *args, **kwargs)

    Task.started = started_unless_by_init


def _record(task: Any, key: str, value: Any) -> bool:
    """Put a value into the task's `runtime`, where the agent reads it. Return False if this SDK has no way to."""
    try:
        task._set_runtime_properties({key: value})
    except (AttributeError, TypeError):
        return False
    return True


def defer_completion(Task: Any) -> bool:
    """Leave `completed` and `published` to the agent. Return False if the SDK lacks the public methods for that."""
    name = "mark_completed" if hasattr(Task, "mark_completed") else "completed"  # before 1.1
    if not all(hasattr(Task, each) for each in (name, "publish", "get_status")):
        return False
    complete, publish, get_status = getattr(Task, name), Task.publish, Task.get_status

    def complete_at_the_end(task: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_reported(task):
            return complete(task, *args, **kwargs)
        message = inspect.signature(complete).bind(task, *args, **kwargs).arguments.get("status_message")
        if message:
            _record(task, MESSAGE_KEY, str(message))
        _deferred.append("completed")
        return None

    def publish_at_the_end(task: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_reported(task) or task.get_status() not in ("stopped", "completed"):  # which the SDK refuses
            return publish(task, *args, **kwargs)
        if _record(task, PUBLISH_KEY, True):
            _deferred.append("published")
        elif _deferred and hasattr(task, "publish_on_completion"):
            task.publish_on_completion()
            _deferred.append("published")
        else:
            print("task-agent: this SDK cannot defer `publish`, so the task is published now", file=sys.stderr)
            if _deferred:
                complete(task)
            return publish(task, *args, **kwargs)
        return None

    def get_status_as_set(task: Any) -> Any:
        status = get_status(task)
        return _deferred[-1] if _deferred and _is_reported(task) and status == "in_progress" else status

    setattr(Task, name, complete_at_the_end)
    Task.publish, Task.get_status = publish_at_the_end, get_status_as_set
    return True


def _sign_own_stop(Task: Any) -> None:
    """Give a stop by the script a reason that tells it from a user's abort, which leaves no time to end by itself."""
    stopped = Task.stopped

    def stopped_by_script(
        task: Any, ignore_errors: bool = True, force: bool = False, status_reason: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if _is_reported(task):
            status_reason = f"{STOPPED_BY_SCRIPT}: {status_reason}" if status_reason else STOPPED_BY_SCRIPT
        return stopped(task, ignore_errors, force, status_reason, *args, **kwargs)

    Task.stopped = stopped_by_script


def adapt(Task: Any, on_attach: Any) -> None:
    """Make the changes that rely on the SDK's internals. `on_attach` gets the task when `Task.init` attaches to it."""
    _skip_second_start(Task, on_attach)
    if list(inspect.signature(Task.stopped).parameters)[1:4] == ["ignore_errors", "force", "status_reason"]:  # from 1.1
        _sign_own_stop(Task)
