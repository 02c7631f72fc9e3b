"""Messages between processes. A request's type parameter is the type of its reply."""

import os
from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, Struct

from task_agent.model.attempt import Attempt, Progress, State, Stop
from task_agent.model.logs import Chunk, Cursor
from task_agent.model.settings import QueueSettings
from task_agent.model.task import Snapshot, TaskSpec
from task_agent.model.views import DaemonStatus, Statistics, TaskDetail, TaskView

PROTOCOL = b"2"
OK = b"ok"  # the status of a reply that is no error
MAX_MESSAGE_BYTES = 64 << 20
MAX_CHUNK_BYTES = 4 << 20
MAX_PACKS = 2  # the files, and the history
ReplyT = TypeVar("ReplyT")


class Request(Struct, Generic[ReplyT], frozen=True, tag=True, omit_defaults=True):
    """Base of all requests. Each must be safe to repeat: a client sends it again if the dispatcher restarts."""


def new_token() -> str:
    """Return a token by which the dispatcher knows a repeated request, and answers it as it did the first time."""
    return os.urandom(16).hex()


class Submitted(Struct, frozen=True):
    ids: tuple[str, ...]
    notices: tuple[str, ...] = ()


class PackChunk(Struct, frozen=True):
    """Up to MAX_CHUNK_BYTES of one of the git packs that hold a snapshot's new objects."""

    pack: int  # an index into `Submit.pack_sizes`
    offset: int
    data: bytes


class Submit(Request[Submitted], frozen=True):
    """Queue a task or a sweep. The reply comes once the tasks and their snapshot are on disk.

    If the packs are not all in `chunks`, the reply may be the error UploadRequired. The client then sends them with
    UploadChunk, and repeats this request.
    """

    token: str
    spec: TaskSpec
    queue: str | None = None
    after: tuple[str, ...] = ()
    sweep: dict[str, tuple[str, ...]] = {}
    base: Snapshot | None = None  # an earlier snapshot, whose objects the packs leave out
    pack_sizes: Annotated[tuple[int, ...], Meta(max_length=MAX_PACKS)] = ()
    chunks: tuple[PackChunk, ...] = ()
    project: str | None = None  # the root of the project that it was submitted from
    real_paths: tuple[str, ...] = ()  # where the paths in its arguments and variables lead through links


class UploadChunk(Request[None], frozen=True):
    """Send the next chunk for the Submit with this token. The error UploadRequired means: repeat that Submit."""

    token: str
    chunk: PackChunk


class ListTasks(Request[list[TaskView]], frozen=True):
    states: tuple[State, ...] = ()
    queue: str | None = None
    limit: int | None = None
    oldest: bool = False  # with `limit`, take the oldest instead of the newest
    after: str | None = None  # with `oldest`, only those that were submitted after this one


class ShowTask(Request[TaskDetail], frozen=True):
    task: str


class ReadLog(Request[Chunk], frozen=True):
    task: str
    cursor: Cursor
    follow: bool = False  # wait up to a second for output, or for an activity other than `activity`
    activity: str = ""
    later_attempts: bool = True  # go on to the next attempt at the end of this one
    quiet_s: float = 0.0  # since the client last got output; a quiet log is read less often


class WaitTasks(Request[list[TaskView]], frozen=True):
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
    """Ask the sources which ended tasks they no longer have. The status then shows what was found."""


class GetStatistics(Request[Statistics], frozen=True):
    pass


class Reload(Request[tuple[str, ...]], frozen=True):
    """Apply the configuration files. The reply has a notice for each removed queue, and for stranded tasks."""


class SetProfile(Request[bool], frozen=True):
    """Add or replace a named set of queues, or with None remove it. The reply says whether it existed."""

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
    """Worker to dispatcher: the progress of its attempts, and the state of its backends."""

    pid: int
    progress: dict[str, Progress]
    held: dict[str, Stop | None] | None = None  # every attempt that it holds, with the last stop that it was told
    problems: dict[str, str | None] = {}  # for each queue whose backend was probed: why that is unusable, if it is
    introduced: bool = True  # it has been told its queues


class Assign(Struct, frozen=True, tag=True):
    """Dispatcher to worker: attempts that it does not hold yet, or that were told to stop."""

    attempts: tuple[Attempt, ...] = ()
    queues: tuple[QueueSettings, ...] | None = None  # after connecting and after a reload; answered with `held`
