"""How commands reach the daemon, and what they do when there is none."""

import time
from contextlib import suppress
from typing import Any, TypeVar

import click

from task_agent.cli.output import printable, say
from task_agent.host.account import become_daemons_user
from task_agent.host.paths import Paths
from task_agent.ipc.client import Client
from task_agent.ipc.sockets import supervisor_pid
from task_agent.model.errors import TaskAgentError, Unreachable
from task_agent.model.messages import GetStatus, ListTasks, Request

ReplyT = TypeVar("ReplyT")


def starting_client(paths: Paths | None = None) -> Client:
    """Starts a daemon if there is none, and again after a crash. One that was stopped meanwhile is waited for."""
    paths = paths or Paths.find()
    connected, told = supervisor_pid(paths) is not None, False

    def absent() -> None:
        nonlocal connected, told
        from task_agent.supervisor.launch import crashed, ensure_daemon

        if not connected:
            ensure_daemon(paths)
            connected = True
            return
        if crashed(paths):
            with suppress(Unreachable):  # a service is not ours to start, and comes back by itself
                return ensure_daemon(paths)
        if not told:
            told = True
            say("the daemon has stopped; running tasks go on, and this waits until it is back")
        time.sleep(0.25)

    return Client(paths, absent)


class Reader:
    """Answers questions about tasks: through the daemon, or with none running from what it left on disk."""

    def __init__(self) -> None:
        self._paths = Paths.find()
        self._client = Client(self._paths)
        self._history: Any = None

    def call(self, request: Request[ReplyT]) -> ReplyT:
        if self._history is None:
            try:
                return self._client.call(request)
            except Unreachable:
                if not become_daemons_user(self._paths):
                    raise
            from task_agent.dispatcher.history import History
            from task_agent.dispatcher.store import Store

            store = Store(self._paths.internal, read_only=True)
            if store.open_attempts:
                say("the daemon is not running, so tasks that were under way may have ended since")
            self._history = History(self._paths, store, lambda row: "the daemon is not running")
        return self._history.answer(request)  # type: ignore[no-any-return]


def complete_task(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    with suppress(TaskAgentError, OSError):
        tasks = Client(Paths.find()).call(ListTasks(limit=200), timeout_s=2)
        matching = (task for task in tasks if task.id.startswith(typed))
        return [CompletionItem(task.id, help=f"{task.state}: {printable(task.name)}") for task in matching]
    return []


def complete_queue(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    with suppress(TaskAgentError, OSError):
        queues = Client(Paths.find()).call(GetStatus(), timeout_s=2).queues
        return [queue.name for queue in queues if queue.name.startswith(typed)]
    return []
