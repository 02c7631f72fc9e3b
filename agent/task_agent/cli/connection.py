"""How commands reach the daemon, and what they do when there is none."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import click

from task_agent.cli.output import printable, say
from task_agent.model.errors import TaskAgentError, Unreachable
from task_agent.node.paths import Paths
from task_agent.node.service_user import become_service_user
from task_agent.protocol.connection import Client
from task_agent.protocol.messages import GetStatus, ListTasks, Request
from task_agent.protocol.sockets import supervisor_pid

ReplyT = TypeVar("ReplyT")


def starting_client(paths: Paths | None = None) -> Client:
    """Starts a daemon if there is none, and again after a crash. One that was stopped meanwhile is waited for."""
    paths = paths or Paths.find()
    connected, told = supervisor_pid(paths) is not None, False

    def absent() -> None:
        nonlocal connected, told
        from task_agent.supervisor.launch import crashed, ensure_daemon

        if not connected:
            for notice in ensure_daemon(paths):
                say(notice)
            connected = True
            return
        if crashed(paths):
            with suppress(Unreachable):  # a service is not ours to start, and comes back by itself
                ensure_daemon(paths)
                return
        if not told:
            told = True
            say("the daemon has stopped; running tasks go on, and this waits until it is back")
        time.sleep(0.25)

    return Client(paths, absent, _say_stalled)


def _say_stalled(why: str) -> None:
    say(f"{why}; this waits for it, and `task-agent doctor` says more")


class Reader:
    """Answers questions about tasks: through the daemon, or with none running from what it left on disk."""

    def __init__(self) -> None:
        self._paths = Paths.find()
        self._client = Client(self._paths, stalled=_say_stalled)
        self._offline: Callable[[Any], Any] | None = None

    def call(self, request: Request[ReplyT]) -> ReplyT:
        if self._offline is None:
            try:
                return self._client.call(request)
            except Unreachable as error:
                if not become_service_user(self._paths):
                    raise
                self._offline = _offline_answers(self._paths, error.message)
        return self._offline(request)  # type: ignore[no-any-return]


def _offline_answers(paths: Paths, why: str) -> Callable[[Any], Any]:
    from task_agent.dispatcher.requests.history import History
    from task_agent.dispatcher.store import Store

    store = Store(paths, read_only=True)
    if store.open_attempts:
        say(f"{why}, so tasks that were under way may have ended since")
    history = History(paths, store, lambda row: why)
    has_warned = False

    def answer(request: Any) -> Any:
        nonlocal has_warned
        try:
            return store.retry_after_rebuild(lambda: history.answer(request))
        finally:
            if not has_warned and (doubt := store.retry_after_rebuild(store.db.doubt)):
                has_warned = True
                say(f"the database needs repair ({doubt}), which the daemon's next start does; tasks may be missing")

    return answer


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
