"""One run of a task: what it was given, how far it has got, and how it ended."""

from enum import StrEnum
from typing import Any

from msgspec.structs import asdict, replace

from task_agent.model.base import Value
from task_agent.model.settings import QueueSettings
from task_agent.model.task import TaskSpec


class State(StrEnum):
    QUEUED = "queued"
    PREPARING = "preparing"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    STOPPED = "stopped"

    @property
    def ended(self) -> bool:
        return self in (State.COMPLETED, State.FAILED, State.STOPPED)


class Reason(StrEnum):
    """Stable codes that scripts may rely on."""

    SUCCESS = "success"
    EXIT_CODE = "exit-code"
    SETUP_FAILED = "setup-failed"
    ABORTED = "aborted"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out-of-memory"
    INTERRUPTED = "interrupted"
    DEPENDENCY_FAILED = "dependency-failed"
    MARKED_FAILED = "marked-failed"  # at its source, by the task itself or by a user
    IMAGE_PULL_FAILED = "image-pull-failed"
    EVICTED = "evicted"
    PREEMPTED = "preempted"
    NODE_FAILED = "node-failed"
    CANCELLED = "cancelled"  # by someone else, through the cluster: scancel, or a deleted pod

    @property
    def is_interruption(self) -> bool:
        """The task is not to blame, so `on_interrupt` applies and `retries` does not."""
        return self in (Reason.INTERRUPTED, Reason.EVICTED, Reason.PREEMPTED, Reason.NODE_FAILED)


class Outcome(Value, frozen=True):
    reason: Reason
    message: str = ""
    exit_code: int | None = None  # 128 + N after signal N
    never_ran: bool = False  # it was launched, and ended before its command could start

    @property
    def state(self) -> State:
        if self.reason is Reason.SUCCESS:
            return State.COMPLETED
        return State.STOPPED if self.reason in (Reason.ABORTED, Reason.CANCELLED) else State.FAILED


class Moment(Value, frozen=True):
    """A point in time that setting the clock does not move."""

    boot_id: str
    uptime: float
    wall: float  # for when the machine has restarted since


class Stop(Value, frozen=True):
    """Our intent to end an attempt. It outranks the exit code."""

    reason: Reason
    message: str = ""
    grace_s: float | None = None  # None: the queue's stop_grace
    delay_s: float = 0  # before the signal, in which a task that has been told in another way may end by itself

    def grace_or(self, queue_grace_s: float) -> float:
        """Return the grace period, which is the queue's unless this request has its own."""
        return queue_grace_s if self.grace_s is None else self.grace_s

    def merged_with(self, earlier: "Stop | None", queue_grace_s: float) -> "Stop":
        """Combine two requests. The shorter times apply, and the earlier reason unless only this one is an abort."""
        if earlier is None:
            return self
        grace_s = min(self.grace_or(queue_grace_s), earlier.grace_or(queue_grace_s))
        decisive = self if self.reason is Reason.ABORTED and earlier.reason is not Reason.ABORTED else earlier
        return Stop(decisive.reason, decisive.message, grace_s, min(self.delay_s, earlier.delay_s))


class Gpu(Value, frozen=True):
    id: str  # "0", or "0:1" for a MIG instance of GPU 0
    uuid: str = ""  # empty where the GPU was declared, not detected
    name: str = ""

    @property
    def cuda_name(self) -> str:
        """How CUDA_VISIBLE_DEVICES names it."""
        return self.uuid if self.uuid.startswith("MIG-") else self.id


class Handle(Value, frozen=True):
    """All that a new backend object needs to find an attempt again."""

    backend: str
    attempt: str
    state: dict[str, Any] = {}
    version: int = 1


class Phase(Value, frozen=True):
    name: str
    started_at: float


class Facts(Value, frozen=True):
    """What the attempt really got. Sources write these back."""

    commit: str | None = None
    python: str | None = None
    packages: tuple[str, ...] | None = None  # frozen, without credentials
    conda_packages: tuple[str, ...] | None = None
    image: str | None = None
    environment_reused: bool | None = None
    substitutions: tuple[str, ...] = ()  # each allowed difference from what the task asked for

    def merged_with(self, later: "Facts") -> "Facts":
        """Return these facts with every field that `later` sets, and with the substitutions of both."""
        merged = replace(self, **{name: value for name, value in asdict(later).items() if value})
        return replace(merged, substitutions=tuple(dict.fromkeys((*self.substitutions, *later.substitutions))))


class Progress(Value, frozen=True):
    """A worker's record of an attempt. It is kept in the attempt's folder and sent to the dispatcher."""

    attempt: str = ""  # its id, so that no other file is taken for this record
    boot_id: str = ""  # of the lease
    phases: tuple[Phase, ...] = ()
    facts: Facts = Facts()
    waiting: str = ""  # why it cannot go on just now: a pending pod, an engine that does not answer
    setups: int = 0  # how often setup was begun
    workdir: str | None = None
    launched_at: float | None = None  # saved before the launch, so that recovery looks for it
    handle: Handle | None = None
    started_at: float | None = None  # when the command was first seen running
    running_since: Moment | None = None  # the same, for its timeout
    stop: Stop | None = None
    kill_due: Moment | None = None  # saved before SIGTERM is sent
    outcome: Outcome | None = None
    files_in_boot: str | None = None  # saved with a success: the boot whose memory may still hold some of its files
    released_at: float | None = None  # set when nothing of it runs any more, which frees its GPUs
    outputs: tuple[str, ...] = ()  # the first of the files that the task wrote
    output_count: int = 0
    outputs_in: str | None = None  # the deepest folder that holds them all
    kept_files: bool = False  # something of it is left for `keep_outputs`, if only in its environment
    ended_at: float | None = None  # set when its files and its log are on disk, which makes the outcome final
    ended: Moment | None = None  # the same, for `keep_outputs`

    @property
    def phase(self) -> str | None:
        """The name of the latest phase."""
        return self.phases[-1].name if self.phases else None


class Attempt(Value, frozen=True):
    """The dispatcher's record of an attempt. While it `holds_gpus` it is also their lease."""

    task: str
    number: int
    queue: QueueSettings  # as it was at the claim: a reload does not touch it
    worker: str
    gpus: tuple[Gpu, ...]
    created_at: float
    spec: TaskSpec | None = None  # None while the source is still taking the task
    stop: Stop | None = None
    progress: Progress = Progress()
    again: bool = False  # it has ended, and `retries` or `on_interrupt` asks for another attempt

    @property
    def id(self) -> str:
        return f"{self.task}.{self.number}"

    @property
    def outcome(self) -> Outcome | None:
        return self.progress.outcome if self.progress.ended_at else None

    @property
    def holds_gpus(self) -> bool:
        """Also its slot. It lets go of both before its files are synced, and so before it has an `outcome`."""
        return not (self.progress.released_at or self.progress.ended_at)

    @property
    def state(self) -> State:
        if self.outcome:
            return self.outcome.state
        return State.RUNNING if self.progress.started_at else State.PREPARING
