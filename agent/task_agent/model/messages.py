"""Messages between processes. A request's type parameter is the type of its reply."""

from typing import Generic, TypeVar

from msgspec import Struct

from task_agent.model.attempt import Attempt, Progress, State
from task_agent.model.logs import Chunk, Cursor
from task_agent.model.settings import QueueSettings
from task_agent.model.task import TaskSpec
from task_agent.model.views import Status, TaskDetail, TaskView

PROTOCOL = b"1"
ReplyT = TypeVar("ReplyT")


class Request(Struct, Generic[ReplyT], frozen=True, tag=True, omit_defaults=True):
    """Safe to send twice: a client sends it again when the dispatcher restarts before replying."""


class Submitted(Struct, frozen=True):
    ids: tuple[str, ...]  # empty if the snapshot store lacks objects that the client counted on


class Submit(Request[Submitted], frozen=True):
    token: str  # makes a repeat harmless
    spec: TaskSpec
    queue: str | None = None
    after: tuple[str, ...] = ()
    sweep: dict[str, tuple[str, ...]] = {}
    upload: str | None = None  # the name of a pack of git objects in the spool folder


class ListTasks(Request[tuple[TaskView, ...]], frozen=True):
    states: tuple[State, ...] = ()
    queue: str | None = None
    limit: int | None = None  # the newest


class ShowTask(Request[TaskDetail], frozen=True):
    task: str


class ReadLog(Request[Chunk], frozen=True):
    task: str
    cursor: Cursor
    follow: bool = False  # hold the reply until there is something new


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


class GetStatus(Request[Status], frozen=True):
    pass


class Reload(Request[None], frozen=True):
    pass


class SetProfile(Request[bool], frozen=True):
    """Adds or replaces a named set of queues, or with None removes it. Replies whether it existed."""

    name: str
    queues: tuple[QueueSettings, ...] | None


class Drain(Request[None], frozen=True):
    draining: bool
    wait: bool = False  # reply once no attempt is left


class Interrupt(Request[None], frozen=True):
    """The machine is going down: start nothing more, stop what runs on it, and reply when all of that has ended."""


class PruneCache(Request[int], frozen=True):
    max_bytes: int


class Report(Struct, frozen=True, tag=True):
    """Worker to dispatcher. With `complete`, it names every attempt that the worker holds."""

    pid: int
    progress: dict[str, Progress]
    complete: bool = False
    problems: dict[str, str] = {}  # by queue: why its backend is unusable


class Assign(Struct, frozen=True, tag=True):
    """Dispatcher to worker: attempts that are new or were told to stop. With `complete`, all that it should hold."""

    attempts: tuple[Attempt, ...]
    complete: bool = False
    queues: tuple[QueueSettings, ...] = ()
