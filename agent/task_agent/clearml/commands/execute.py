"""The `execute` command: run one ClearML task, through a profile that lasts as long as the command."""

import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any, BinaryIO

import click

from task_agent.clearml.commands.flags import queue_flags, switch
from task_agent.clearml.commands.foreground import end_profile
from task_agent.clearml.commands.parsing import CompatCommand
from task_agent.clearml.commands.queues import single_task_queue
from task_agent.cli.following import follow_to_the_end
from task_agent.cli.output import say
from task_agent.client import Client, IfStopped
from task_agent.client.daemon import stop_daemon
from task_agent.dispatcher.profile_marks import Mark, changing_marks, write_mark
from task_agent.model.errors import InvalidSpec, TaskAgentError
from task_agent.model.settings import QueueSettings
from task_agent.model.views import TaskDetail
from task_agent.node.paths import Paths

PROBLEM_WAIT_S = 30.0
REPORT_WAIT_S = 120.0


@click.command(cls=CompatCommand)
@click.option("--id", "task", required=True, metavar="ID", help="The task on the ClearML server.")
@switch("--clone", help="Run a copy of the task.")
@switch("--require-queue", help="Fail unless the task is queued.")
@switch("--disable-monitoring", help="Send the server neither the log nor the final status.")
@switch("--full-monitoring", hidden=True, expose_value=False)  # which is how it always runs
@click.option("--log-file", type=click.File("wb", lazy=False), metavar="FILE", help="Copy the output to this file.")
@queue_flags
def execute(
    task: str, clone: bool, require_queue: bool, disable_monitoring: bool, log_file: BinaryIO | None, **flags: Any
) -> None:
    """Run one ClearML task now, whatever its status, and exit with its code."""
    from task_agent.clearml.source.api import ClearmlApi
    from task_agent.clearml.source.queues import server_of

    name, shared = f"execute-{os.urandom(4).hex()}", Paths.find()
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID")
    # A cluster's job has its GPUs already, and takes all of its processes with it when it ends.
    paths = _own_folder(shared, name) if rank or "SLURM_JOB_ID" in os.environ else shared
    report = not disable_monitoring and rank in (None, "0")
    queue = single_task_queue(name, flags, paths, task=task, require_queue=require_queue and not clone, report=report)
    api = ClearmlApi(server_of(queue))
    found = api.task(task, "name", "status")
    if not found:
        raise InvalidSpec(f"there is no task {task!r} on {api.server.api}", "copy its id from the web UI")
    if require_queue and found["status"] != "queued":
        raise InvalidSpec(f"task {task} is {found['status']}, not queued", "enqueue it, or leave out --require-queue")
    if clone:
        task = api.call("tasks.clone", task=task, new_task_name=f"Clone of {found['name']}")["id"]
        queue.sections["clearml"]["task"] = task
        say(f"running the copy {task}")

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    client = Client(paths, IfStopped.START, notify=say)
    try:
        code = _run(client, queue, task, log_file)
    finally:
        end_profile(paths, name)
        if paths != shared:
            stop_daemon(paths)
    sys.exit(code)


def _own_folder(shared: Paths, name: str) -> Paths:
    """Return the folders of a daemon that serves only this command."""
    if shared.packaged:
        from platformdirs import user_cache_path, user_state_path

        shared = shared._replace(state=user_state_path("task-agent"), cache=user_cache_path("task-agent"))
    return shared._replace(state=shared.state / "jobs" / name)


def _run(client: Client, queue: QueueSettings, task: str, log_file: BinaryIO | None) -> int:
    """Have the daemon run the task, follow it, and return its exit code."""
    client.status()  # which starts the daemon
    client.timeout_s = None  # the daemon may be stopped for a long time while the task waits for its GPUs
    before = _known(client, task)
    if before and not before.state.ended:
        raise InvalidSpec(f"task {task} is running here already", f"follow it with: task-agent logs -f {task}")
    with changing_marks(client.paths):
        write_mark(client.paths, Mark(queue.name, worker=queue.name))  # held until this process ends
    client.set_profile(queue.name, [queue])
    attempt = _wait_for_claim(client, queue.name, task)
    code = follow_to_the_end(client, [task], attempt=attempt, copy=log_file)
    # In a pod or a batch job the daemon ends with this command, so the server must have heard by then.
    deadline = time.monotonic() + REPORT_WAIT_S
    client.timeout_s = REPORT_WAIT_S
    while client.status().unreported:
        if time.monotonic() > deadline:
            say("the server has not taken every report yet; the daemon keeps trying for as long as it runs")
            break
        time.sleep(0.02)
    return code


def _known(client: Client, task: str) -> TaskDetail | None:
    with suppress(TaskAgentError):
        return client.show(task)
    return None


def _wait_for_claim(client: Client, name: str, task: str) -> int:
    """Wait until the queue `name` has claimed the task, and return the attempt's number.

    Busy GPUs are waited for without limit. A problem, such as a missing GPU or engine, fails after PROBLEM_WAIT_S.
    """
    said: str | None = None
    began = healthy_at = time.monotonic()
    while True:
        known = _known(client, task)
        if known and known.name:  # a task has no name until it is claimed
            if known.queue == name:
                return known.attempts
            if not known.state.ended:
                hint = "follow it with `task-agent logs`"
                raise InvalidSpec(f"the queue {known.queue} has just taken task {task}", hint)
        status, now = client.status(), time.monotonic()
        queue = next((queue for queue in status.queues if queue.name == name), None)
        if queue is None:
            raise TaskAgentError("this command was stopped before its task began")
        if not queue.problem:
            healthy_at = now
        elif now - healthy_at > PROBLEM_WAIT_S:
            hint = "`task-agent doctor` checks this machine"
            raise TaskAgentError(f"task {task} was not started: {queue.problem}", hint)
        drained = "the daemon is drained; `task-agent resume` ends that" if status.draining else None
        why = queue.problem or drained or "; ".join(status.problems) or "waiting for its turn on the GPUs"
        if why != said and now - began > 2:
            say(why)
            said = why
        time.sleep(0.25 if said else 0.02)
