"""What `ls`, `show` and `status` print. These field names are the JSON that users script against."""

from msgspec import Struct

from task_agent.model.attempt import Facts, Reason, State
from task_agent.model.units import format_size


class AttemptView(Struct, frozen=True):
    """One attempt, in the output of `show`."""

    number: int
    state: State
    reason: Reason | None
    exit_code: int | None
    worker: str
    gpus: tuple[str, ...]
    folder: str
    phases: dict[str, float]  # seconds spent in each, in order
    facts: Facts


class TaskView(Struct, frozen=True):
    """One task, in the output of `ls`."""

    id: str
    name: str
    queue: str
    state: State
    reason: Reason | None
    message: str
    exit_code: int | None
    worker: str | None
    gpus: tuple[str, ...]
    workdir: str | None
    attempts: int
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    waiting: str  # why it is not running yet


class TaskDetail(TaskView, frozen=True):
    """The output of `show`."""

    command: tuple[str, ...]
    in_place: bool
    after: tuple[str, ...]
    output_dir: str
    outputs: tuple[str, ...]
    output_count: int
    outputs_in: str | None
    left_behind: tuple[str, ...]
    history: tuple[AttemptView, ...]


class ProcessView(Struct, frozen=True):
    pid: int


class WorkerView(Struct, frozen=True):
    name: str
    pid: int | None
    gpus: tuple[str, ...]
    tasks: tuple[str, ...]
    queues: tuple[str, ...]


class QueueView(Struct, frozen=True):
    name: str
    source: str
    backend: str
    priority: int
    slots: int
    queued: int
    running: int
    problem: str  # why it starts nothing just now


class GpuView(Struct, frozen=True):
    id: str
    uuid: str
    name: str
    tasks: tuple[str, ...]  # those that hold its lease
    problem: str  # why it cannot be leased just now


class DeletedTasks(Struct, frozen=True):
    """Tasks that were deleted on their server, and whose files and logs are still here."""

    count: int = 0
    bytes: int = 0

    @property
    def notice(self) -> str:
        """The sentence that tells users about them, or an empty string if there are none."""
        if not self.count:
            return ""
        subject = "1 task that was" if self.count == 1 else f"{self.count} tasks that were"
        size = format_size(self.bytes)
        return f"the files of {subject} deleted on the server take {size} here; `task-agent rm --deleted` frees them"


class DaemonStatus(Struct, frozen=True):
    """The output of `status`."""

    version: str
    supervisor: ProcessView
    dispatcher: ProcessView
    draining: bool
    problems: tuple[str, ...]
    workers: tuple[WorkerView, ...]
    queues: tuple[QueueView, ...]
    gpus: tuple[GpuView, ...]
    profiles: tuple[str, ...]
    unreported: int  # ended attempts that a source has yet to report
    notices: tuple[str, ...] = ()  # events that users should know of, but that block nothing
    deleted: DeletedTasks = DeletedTasks()


class Statistics(Struct):
    """Totals since the dispatcher started, by queue."""

    outcomes: dict[str, dict[Reason, int]] = {}
    started: dict[str, int] = {}
    wait_s: dict[str, float] = {}  # from submit to lease, over the attempts that started
    setup_s: dict[str, float] = {}  # from lease to start
    environments_reused: dict[str, int] = {}
    environments_built: dict[str, int] = {}
