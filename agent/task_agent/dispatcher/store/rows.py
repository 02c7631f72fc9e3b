"""The types of the database's rows, and the checksummed encoding of its BLOBs."""

import zlib
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict, TypeVar

import msgspec
from msgspec import json

from task_agent.dispatcher.store.errors import StoreDamaged
from task_agent.model.attempt import Outcome, State
from task_agent.model.base import Value
from task_agent.model.resources import ResourceRequest
from task_agent.model.task import TaskSpec

T = TypeVar("T")
_CHECKSUM_BYTES = 9


class TaskRow(NamedTuple):
    """A row of the table `tasks`. `format_2.SCHEMA` explains the columns."""

    seq: int
    id: str
    name: str
    source: str
    queue: str
    state: State
    outcome: Outcome | None
    attempts: int
    failures: int
    interrupts: int
    blocked: bool
    batch: int
    resources: ResourceRequest
    submitted_at: float
    ended_at: float | None
    has_files: bool


TASK_COLUMNS = ", ".join(TaskRow._fields)


class TaskChanges(TypedDict, total=False):
    """The columns of `TaskRow` that may be updated, as typed keyword arguments."""

    name: str
    queue: str
    state: State
    outcome: Outcome | None
    attempts: int
    failures: int
    interrupts: int
    blocked: bool
    ended_at: float | None
    has_files: bool


class Submission(Value, frozen=True):
    """What the tasks of one submit have in common."""

    source: str
    queue: str
    at: float
    owner: int | None = None
    project: str | None = None
    paths: tuple[str, ...] = ()  # the real paths of those in its arguments and variables


class NewTask(NamedTuple):
    seq: int
    id: str
    spec: TaskSpec | None = None
    params: dict[str, str] | None = None


class Sweep(Value, frozen=True):
    """A template and a grid of values. Its tasks have the numbers from `first_seq` on, in the order of the grid."""

    id: int
    first_seq: int
    size: int
    submission: Submission
    template: TaskSpec
    grid: dict[str, tuple[str, ...]]  # emptied once every task has its row, so that `rm` takes a task's values along


class Counters(Value, frozen=True):
    """Numbers that only grow. A database whose counters are lower than those seen before is an older copy."""

    last_seq: int = 0
    last_sweep: int = 0
    commits: int = 0
    withdrawals: int = 0  # aborts of queued tasks, and removals: nothing outside the database shows them


def local_number(task: str) -> int | None:
    """Return the id as a number, if a local task could have it."""
    return int(task) if task.isascii() and task.isdecimal() and len(task) < 19 and task[0] != "0" else None


def pack(value: Any) -> bytes:
    """Encode as JSON plus a checksum. SQLite has none, and a spec with one changed digit would still run."""
    return add_checksum(json.encode(value))


def add_checksum(text: bytes) -> bytes:
    return b"%s\n%08x" % (text, zlib.crc32(text))


def unpack(stored: Any, kind: type[T]) -> T:
    """Decode what `pack` returned. Raises StoreDamaged for anything else."""
    if not isinstance(stored, bytes) or stored != add_checksum(stored[:-_CHECKSUM_BYTES]):
        raise StoreDamaged("a record does not match its checksum")
    try:
        return json.decode(stored[:-_CHECKSUM_BYTES], type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise StoreDamaged(f"a record cannot be read: {error}") from error


@lru_cache(256)
def read_resources(stored: Any) -> ResourceRequest:
    return unpack(stored, ResourceRequest)


def read_task(columns: tuple[Any, ...]) -> TaskRow:
    """Decode the values of TASK_COLUMNS. Raises StoreDamaged if they are not a task's."""
    raw = TaskRow._make(columns)
    outcome = None if raw.outcome is None else unpack(raw.outcome, Outcome)
    unchecked = tuple(raw._replace(outcome=outcome, resources=read_resources(raw.resources)))
    try:
        return msgspec.convert(unchecked, TaskRow, strict=False)
    except msgspec.ValidationError as error:
        raise StoreDamaged(f"the row of task {raw.id} cannot be read: {error}") from error
