"""Messages between processes. A request's type parameter is the type of its reply."""

import os
from typing import Any, Generic, TypeVar

from msgspec import Struct

from task_agent.model.attempt import Attempt, Progress, State, Stop
from task_agent.model.logs import Chunk, Cursor
from task_agent.model.settings import QueueSettings
from task_agent.model.task import Snapshot, TaskSpec
from task_agent.model.views import DaemonStatus, Statistics, TaskDetail, TaskView

PROTOCOL = b"2"
OK = b"ok"  # the status of a reply that is no error
MAX_MESSAGE_BYTES = 64 << 20
ReplyT = TypeVar("ReplyT")


class Request(Struct, Generic[ReplyT], frozen=True, tag=True, omit_defaults=True):
    """Safe to send twice: a client sends it again when the dispatcher restarts before replying."""


def new_token() -> str:
    """Return a token by which the dispatcher knows a repeated request, and answers it as it did the first time."""
    return os.urandom(16).hex()


class Submitted(Struct, frozen=True):
    ids: tuple[str, ...]  # empty if the snapshot store lacks objects that the client counted on
    notes: tuple[str, ...] = ()  # for the submitter to read


class Submit(Request[Submitted], frozen=True):
    token: str  # makes a repeat harmless
    spec: TaskSpec
    queue: str | None = None
    after: tuple[str, ...] = ()
    sweep: dict[str, tuple[str, ...]] = {}
    packs: tuple[str, ...] = ()  # files in the spool folder with the snapshot's git objects...
    builds_on: Snapshot | None = None  # ...except those that came with this one
    project: str | None = None  # the folder that it was submitted from
    paths: tuple[str, ...] = ()  # the real paths of those in its arguments and variables


class ListTasks(Request[tuple[TaskView, ...]], frozen=True):
    states: tuple[State, ...] = ()
    queue: str | None = None
    limit: int | None = None  # the newest, or...
    oldest: bool = False
    after: str | None = None  # with `oldest`, only those that were submitted after this one


class ShowTask(Request[TaskDetail], frozen=True):
    task: str


class ReadLog(Request[Chunk], frozen=True):
    task: str
    cursor: Cursor
    follow: bool = False  # hold the reply, a second at most, until there is output or another activity
    activity: str = ""
    later_attempts: bool = True
    quiet_s: float = 0.0  # since the client last got output; a quiet log is looked at less often


class WaitTasks(Request[tuple[TaskView, ...]], frozen=True):
    tasks: tuple[str, ...]


class Abort(Request[None], frozen=True):
    tasks: tuple[str, ...]
    grace_s: float | None = None


class Retry(Request[int], frozen=True):
    task: str
    token: str


class Remove(Request[None], frozen=True):
    tasks: tuple[str, ...]
    token: str
    force: bool = False  # even if other tasks use their files


class GetStatus(Request[DaemonStatus], frozen=True):
    pass


class FindDeletedTasks(Request[tuple[str, ...]], frozen=True):
    """Asks the sources which ended tasks they no longer have. The status then shows what was found."""


class GetStatistics(Request[Statistics], frozen=True):
    pass


class Reload(Request[tuple[str, ...]], frozen=True):
    """Replies with a notice for each queue that this removes, and for tasks that it strands."""


class SetProfile(Request[bool], frozen=True):
    """Adds or replaces a named set of queues, or with None removes it. Replies whether it existed."""

    name: str
    queues: tuple[QueueSettings, ...] | None


class Drain(Request[None], frozen=True):
    draining: bool
    wait: bool = False  # reply once no attempt is left


class Interrupt(Request[None], frozen=True):
    """The machine is going down: start nothing more, stop what runs on it, and reply when all of that has ended."""


class ListCache(Request[list[dict[str, Any]]], frozen=True):
    pass


class PruneCache(Request[int], frozen=True):
    max_bytes: int


class Report(Struct, frozen=True, tag=True):
    """Worker to dispatcher."""

    pid: int
    progress: dict[str, Progress]
    held: dict[str, Stop | None] | None = None  # every attempt that it holds, with the last stop that it was told
    problems: dict[str, str | None] = {}  # for each queue whose backend was probed: why that is unusable, if it is
    introduced: bool = True  # it has been told its queues


class Assign(Struct, frozen=True, tag=True):
    """Dispatcher to worker: attempts that it does not hold yet, or that were told to stop."""

    attempts: tuple[Attempt, ...] = ()
    queues: tuple[QueueSettings, ...] | None = None  # after connecting and after a reload; answered with `held`
