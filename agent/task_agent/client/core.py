"""The Client class. Quick commands import this module, so it imports what only some methods need inside them."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from task_agent.model.attempt import State
from task_agent.model.errors import Unreachable
from task_agent.model.logs import Chunk, Cursor
from task_agent.model.settings import QueueSettings
from task_agent.model.views import DaemonStatus, Statistics, TaskDetail, TaskView
from task_agent.node.paths import Paths
from task_agent.protocol import messages as m
from task_agent.protocol.connection import TIMEOUT_S, Connection
from task_agent.protocol.transport import IpcTransport, Transport

if TYPE_CHECKING:
    from task_agent.client.offline import OfflineHandler
    from task_agent.client.options import TaskOptions

ReplyT = TypeVar("ReplyT")
PAGE_SIZE = 1000
_WORK_OFFLINE = (m.ListTasks, m.ShowTask, m.ReadLog, m.ListCache, m.PruneCache)


class IfStopped(Enum):
    """What a client does when no daemon is running."""

    FAIL = auto()
    """Raise Unreachable."""
    START = auto()
    """Start one, and start it again after a crash. If someone stops it later, wait until it is back."""
    USE_DISK = auto()
    """Read tasks and logs, and list or prune the cache, without it. Everything else fails.

    If root does this on the packaged service, the process becomes the service's user for good.
    """


class Client:
    """Talks to one daemon. It connects on first use, and is not thread-safe.

    A request is repeated if the dispatcher restarts before replying, and still takes effect only once. Wherever a task
    is named, a unique prefix of a server's id will do. Any method may raise Unreachable, or a plain TaskAgentError if
    the daemon itself fails, as on a full disk.

    Args:
        paths: The daemon's folders. By default, those that the `task-agent` command would use.
        if_stopped: What to do when no daemon is running, or a function to call then, which may start one, sleep or
            raise.
        variables: The user's environment variables, for git, for `submit` and for a daemon that this starts. By
            default, this process's.
        notify: Called with each notice for the user, such as that the daemon does not answer.
        timeout_s: How long to wait for a reply, or None for no limit. Methods that say that they wait ignore it.
        transport: What carries the messages. By default, the control socket in `paths`.
    """

    def __init__(
        self,
        paths: Paths | None = None,
        if_stopped: IfStopped | Callable[[], None] = IfStopped.FAIL,
        *,
        variables: Mapping[str, str] = os.environ,
        notify: Callable[[str], None] = lambda notice: None,
        timeout_s: float | None = TIMEOUT_S,
        transport: Transport | None = None,
    ) -> None:
        self.paths = paths or Paths.find()
        self.timeout_s = timeout_s
        self._if_stopped, self._variables, self._notify = if_stopped, variables, notify
        self._offline: OfflineHandler | None = None
        transport = transport or IpcTransport(self.paths)
        self._has_had_daemon = if_stopped is IfStopped.START and transport.daemon_is_running()
        self._has_reported_stop = False
        on_stopped = self._start_or_await_daemon if if_stopped is IfStopped.START else if_stopped
        self._connection = Connection(transport, on_stopped if callable(on_stopped) else None, self._report_stall)

    def close(self) -> None:
        """Release the socket, and the database if that was opened. The next request connects again."""
        self._connection.close()
        if self._offline:
            self._offline.close()
        self._offline = None

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Tasks

    def submit(self, options: "TaskOptions", folder: Path) -> tuple[str, ...]:
        """Queue a task, or the tasks of a sweep, and wait until they and their snapshot are on the daemon's disk.

        After a KeyboardInterrupt, any tasks that were queued all the same are aborted.

        Args:
            options: What to run, and how.
            folder: The task's working folder. Its project is the git work tree that holds it, or else the folder.

        Returns:
            The ids of the new tasks.

        Raises:
            InvalidSpec: An option is wrong, the project is too large or unreadable, or no queue takes the task.
            NoSuchTask: A task that it should come after does not exist.
        """
        from task_agent.client.submitting import submit

        return submit(self._connection, self.paths, options, folder.resolve(), self._variables, self._notify)

    def tasks(
        self, states: Sequence[State] = (), queue: str | None = None, limit: int | None = None, oldest: bool = False
    ) -> list[TaskView]:
        """List tasks, in the order of their submission.

        Args:
            states: Only tasks in one of these states.
            queue: Only tasks of this queue.
            limit: Only this many of the newest, and besides them all that are preparing or running.
            oldest: With `limit`, take exactly the oldest instead.

        Returns:
            The matching tasks, oldest first.
        """
        request = m.ListTasks(tuple(states), queue, limit, oldest)
        if limit:
            return self._call(request)
        # In pages, so that no single reply keeps the dispatcher busy for long.
        request = replace(request, limit=PAGE_SIZE, oldest=True)
        tasks: list[TaskView] = []
        while True:
            page = self._call(request)
            tasks += page
            if len(page) < PAGE_SIZE:
                return tasks
            request = replace(request, after=page[-1].id)

    def show(self, task: str) -> TaskDetail:
        """Return a task's state, command, output files and attempts.

        Raises:
            NoSuchTask: No task has this id.
            InvalidSpec: The prefix fits several tasks.
        """
        return self._call(m.ShowTask(task))

    def read_log(
        self, task: str, follow: bool = False, attempt: int | None = None, start: Cursor | None = None
    ) -> Iterator[Chunk]:
        """Read a task's log, with secrets masked.

        Args:
            task: The task's id.
            follow: Wait for more until the task has ended. Otherwise stop at the present end of the log.
            attempt: Read only this attempt. By default, read all in order.
            start: Resume from here: the `next` of an earlier chunk.

        Yields:
            The log in chunks. A chunk may have no data. While following, one comes about every second and whenever
            the task's activity changes.

        Raises:
            NoSuchTask: No task has this id.
            InvalidSpec: The task has not had that attempt, and `follow` is off.
        """
        request = m.ReadLog(task, start or Cursor(attempt or 1), follow, later_attempts=attempt is None)
        changed_at = time.monotonic()
        while True:
            chunk = self._call(request, waits=follow)
            yield chunk
            has_advanced = bool(chunk.data) or chunk.next.attempt != request.cursor.attempt
            if (chunk.done and not chunk.data) or not (follow or has_advanced):
                return
            if has_advanced or chunk.activity != request.activity:
                changed_at = time.monotonic()
            quiet_s = time.monotonic() - changed_at
            request = replace(request, cursor=chunk.next, activity=chunk.activity, quiet_s=quiet_s)

    def wait(self, tasks: Sequence[str]) -> list[TaskView]:
        """Wait until all of these tasks have ended.

        Returns:
            The ended tasks, in the order given.

        Raises:
            NoSuchTask: One of them does not exist, or is removed meanwhile.
        """
        return self._call(m.WaitTasks(tuple(tasks)), waits=True)

    def abort(self, tasks: Sequence[str], grace_s: float | None = None) -> None:
        """Tell tasks to stop, without waiting until they have. Those that have ended stay as they are.

        Args:
            tasks: Their ids.
            grace_s: The time between SIGTERM and SIGKILL. By default, the queue's `stop_grace`.

        Raises:
            NoSuchTask: One of them does not exist. None was aborted.
        """
        self._call(m.Abort(tuple(tasks), grace_s))

    def retry(self, task: str) -> int:
        """Queue an ended task again, with the same id and code.

        Returns:
            The number of its next attempt.

        Raises:
            NoSuchTask: No task has this id.
            Conflict: It has not ended, or it comes after a task that did not complete.
            InvalidSpec: It came from a server, or its command was lost.
        """
        return self._call(m.Retry(task, m.new_token()))

    def remove(self, tasks: Sequence[str], force: bool = False) -> None:
        """Delete tasks with their logs and files: all of them, or none if one is refused.

        Args:
            tasks: Their ids.
            force: Delete them even if other tasks use their files.

        Raises:
            NoSuchTask: One of them does not exist.
            Conflict: One is under way or not yet reported to its server, or another task uses its files.
        """
        self._call(m.Remove(tuple(tasks), m.new_token(), force))

    def find_deleted_tasks(self) -> tuple[str, ...]:
        """Ask the servers, and return the ids of the ended tasks that were deleted there but are still kept here."""
        return self._call(m.FindDeletedTasks())

    # The daemon

    def status(self) -> DaemonStatus:
        """Return the daemon's queues, workers, GPUs and problems."""
        return self._call(m.GetStatus())

    def statistics(self) -> Statistics:
        """Return the totals for each queue since the dispatcher started."""
        return self._call(m.GetStatistics())

    def reload(self) -> tuple[str, ...]:
        """Apply the configuration files.

        Returns:
            A notice for each queue that this removes, and for the tasks that no queue can run any more.

        Raises:
            InvalidConfig: A file is wrong. The old settings stay in force.
        """
        return self._call(m.Reload())

    def set_profile(self, name: str, queues: Sequence[QueueSettings] | None) -> bool:
        """Add, replace or remove a profile: a named set of queues that come from no file.

        Args:
            name: The profile's name.
            queues: Its queues, or None to remove it.

        Returns:
            Whether it existed before.

        Raises:
            InvalidConfig: Another queue has the name of one of these.
        """
        return self._call(m.SetProfile(name, None if queues is None else tuple(queues)))

    def drain(self, wait: bool = False) -> None:
        """Start no more tasks until `resume`, even after a restart.

        Args:
            wait: Also wait until no task is running.
        """
        self._call(m.Drain(draining=True, wait=wait), waits=True)

    def resume(self) -> None:
        """Start tasks again after `drain` or `interrupt`."""
        self._call(m.Drain(draining=False))

    def interrupt(self) -> None:
        """Prepare for a shutdown: start no more tasks, stop those on this machine, and wait until they have ended."""
        self._call(m.Interrupt(), waits=True)

    def cache_entries(self) -> list[dict[str, Any]]:
        """Wait until the cache is measured, and return each entry's kind, key, bytes, last_used and in_use."""
        return self._call(m.ListCache(), waits=True)

    def prune_cache(self, max_bytes: int = 0) -> int:
        """Delete cache entries that no task is using, least recently used first, and wait until that is done.

        Args:
            max_bytes: Stop once the cache is this small.

        Returns:
            The bytes freed.
        """
        return self._call(m.PruneCache(max_bytes), waits=True)

    def _call(self, request: m.Request[ReplyT], waits: bool = False) -> ReplyT:
        """Return the daemon's reply, or the one from its files. A request that `waits` has no time limit."""
        works_offline = self._if_stopped is IfStopped.USE_DISK and type(request) in _WORK_OFFLINE
        if not (works_offline and self._offline):
            try:
                return self._connection.call(request, None if waits else self.timeout_s)
            except Unreachable as error:
                if not works_offline:
                    raise
                from task_agent.client.offline import OfflineHandler

                self._offline = OfflineHandler(self.paths, error, self._notify)
        return self._offline.handle(request)  # type: ignore[arg-type, no-any-return]

    def _start_or_await_daemon(self) -> None:
        from task_agent.client import daemon

        if not self._has_had_daemon:
            for notice in daemon.ensure_daemon(self.paths, self._variables):
                self._notify(notice)
            self._has_had_daemon = True
        elif not daemon.restart_if_crashed(self.paths, self._variables):
            if not self._has_reported_stop:
                self._has_reported_stop = True
                self._notify("the daemon has stopped; running tasks go on, and this waits until it is back")
            time.sleep(0.25)

    def _report_stall(self, reason: str) -> None:
        self._notify(f"{reason}; this waits for it, and `task-agent doctor` says more")
