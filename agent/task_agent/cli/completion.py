"""Shell completion of task ids and queue names. It never starts a daemon, and offers nothing without one."""

from contextlib import suppress
from typing import Any

import click

from task_agent.cli.output import printable
from task_agent.client import Client
from task_agent.model.errors import TaskAgentError

TIMEOUT_S = 2.0


def complete_task(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    with suppress(TaskAgentError, OSError):
        tasks = Client(timeout_s=TIMEOUT_S).tasks(limit=200)
        matching = (task for task in tasks if task.id.startswith(typed))
        return [CompletionItem(task.id, help=f"{task.state}: {printable(task.name)}") for task in matching]
    return []


def complete_queue(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    with suppress(TaskAgentError, OSError):
        queues = Client(timeout_s=TIMEOUT_S).status().queues
        return [queue.name for queue in queues if queue.name.startswith(typed)]
    return []
