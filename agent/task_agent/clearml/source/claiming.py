"""Claiming a task so that no two agents run it, and requeueing it so that it is not lost.

The pop is the only exclusive step, and the server does not record who made it. So the winner starts the task within
half of `claim_timeout` or not at all. An agent that is unsure whether it won requeues the task only once it has been
untouched for the whole of `claim_timeout`.
"""

import logging
import time
from contextlib import suppress

from task_agent.clearml.config.options import ClearmlOptions
from task_agent.clearml.source.api import ClearmlApi, Json, NotSent, Rejected, ServerError, server_backoff
from task_agent.clearml.source.queues import PopTurn, is_in_queue
from task_agent.clearml.source.status import read_status
from task_agent.model.errors import InvalidSpec

log = logging.getLogger(__name__)


class ClaimResultUnknown(Exception):
    """A request failed in a way that leaves it unknown whether this agent popped or started the task."""

    def __init__(self, task: str, cause: object) -> None:
        super().__init__(f"task {task} is not run, since it may be another agent's: {cause}")
        self.task = task


def take(api: ClearmlApi, turn: PopTurn, task: str, claim: str, worker: str, timeout_s: float) -> bool:
    """Pop the task and mark it started. Return whether it is ours to run, or raise ClaimResultUnknown."""
    try:
        with turn.taken():
            deadline = time.monotonic() + timeout_s / 2
            entry = api.call("queues.get_next_task", queue=turn.queue.id, task=task).get("entry")
    except (NotSent, Rejected):
        return False
    except Exception as error:
        raise ClaimResultUnknown(task, error) from error
    if entry and entry["task"] != task:
        raise ClaimResultUnknown(entry["task"], "this server knows no conditional pop")
    try:
        return entry is not None and _start(api, entry, claim, worker, deadline)
    except Exception as error:
        raise ClaimResultUnknown(task, error) from error


def _start(api: ClearmlApi, entry: Json, claim: str, worker: str, deadline: float) -> bool:
    """Mark a popped task started, retrying until the deadline. Return False if it is no longer meant to run."""
    task, backoff = entry["task"], server_backoff()
    while True:
        try:
            # Read last of all, since `started` would revive a task that its user has just stopped.
            status = read_status(api, task)
            if status.name == "in_progress" and status.reason == claim:  # only the reply was lost
                return True
            changed = status.changed > entry["added"]
            if status.name != "queued" and (changed or status.name != "created"):  # queues.add_task leaves a draft
                log.info("task %s was in a ClearML queue but is %s, so it is not run", task, status.name)
                return False
            if changed and is_in_queue(api, task, status.queue):  # enqueued anew since our pop
                return False
            if time.monotonic() > deadline:
                raise ServerError("the server was too slow")
            api.call("tasks.started", task=task, status_reason=claim, status_message=f"on {worker}")
            return True
        except ServerError:
            pause_s = min(backoff.next_s(), 1)
            if time.monotonic() + pause_s > deadline:
                raise
            time.sleep(pause_s)


def start_pinned(api: ClearmlApi, options: ClearmlOptions, claim: str, worker: str) -> None:
    """Mark the one task that `clearml.task` names started, whatever its status, and take it out of its queue."""
    task = options.task
    status = read_status(api, task)
    if status.name == "deleted":
        raise InvalidSpec(f"the ClearML server {api.server.api} has no task {task}", "check the id")
    if options.require_queue and status.name != "queued" and status.reason != claim:
        raise InvalidSpec(f"task {task} is {status.name}, not queued", "enqueue it, or leave out --require-queue")
    if status.name == "queued":
        with suppress(Rejected):
            api.call("queues.remove_task", queue=status.queue, task=task)
    if options.report:
        api.call("tasks.started", task=task, force=True, status_reason=claim, status_message=f"on {worker}")
    elif status.name != "in_progress":  # whoever reports it may have started it already
        api.call("tasks.started", task=task, force=True)


def requeue(api: ClearmlApi, task: str, queue: str, why: str, force: bool, front: bool) -> None:
    """Enqueue the task again. If the server refuses, mark the task failed with the server's message."""
    try:
        api.call("tasks.enqueue", task=task, queue=queue, force=force, status_message=why)
    except Rejected as refusal:
        status = read_status(api, task)
        if status.name == ("in_progress" if force else "queued") and not is_in_queue(api, task, status.queue):
            message = f"{why}; it could not be enqueued again: {refusal.message}"
            api.call("tasks.failed", task=task, force=True, status_reason="interrupted", status_message=message)
        return
    if front:
        with suppress(Rejected):  # an agent has it already
            api.call("queues.move_task_to_front", queue=queue, task=task)
