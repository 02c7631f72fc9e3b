"""An attempt, which is one run of a task: what it was given, how far it has got, and how it ended."""

from enum import StrEnum
from typing import Any

from msgspec.structs import asdict, replace

from task_agent.model.base import Value
from task_agent.model.settings import QueueSettings
from task_agent.model.task import TaskSpec


class State(StrEnum):
    """The state of a task or an attempt, as `ls` shows it."""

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
    """Why an attempt ended. The values are stable, so scripts may rely on them."""

    SUCCESS = "success"
    EXIT_CODE = "exit-code"  # the command exited with another code than 0
    SETUP_FAILED = "setup-failed"
    ABORTED = "aborted"  # by a user
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out-of-memory"
    INTERRUPTED = "interrupted"  # by a reboot, a shutdown, or the loss of its process
    DEPENDENCY_FAILED = "dependency-failed"  # a task that it waited for did not complete
    MARKED_FAILED = "marked-failed"  # at its source, by the task itself or by a user
    IMAGE_PULL_FAILED = "image-pull-failed"
    EVICTED = "evicted"
    PREEMPTED = "preempted"
    NODE_FAILED = "node-failed"
    CANCELLED = "cancelled"  # by someone else, through the cluster: scancel, or a deleted pod

    @property
    def is_interruption(self) -> bool:
        """Whether the task is not to blame, in which case `on_interrupt` applies and `retries` does not."""
        return self in (Reason.INTERRUPTED, Reason.EVICTED, Reason.PREEMPTED, Reason.NODE_FAILED)


class Outcome(Value, frozen=True):
    """How an attempt ended.

    Attributes:
        reason: The cause, as a stable code.
        message: The cause in words, for users.
        exit_code: The command's exit code, which is 128 + N after signal N. None if it is unknown or there was none.
        never_ran: The attempt was launched but ended before its command could start, so it is safe to run again.
    """

    reason: Reason
    message: str = ""
    exit_code: int | None = None
    never_ran: bool = False

    @property
    def state(self) -> State:
        """The state in which this outcome leaves the attempt."""
        if self.reason is Reason.SUCCESS:
            return State.COMPLETED
        return State.STOPPED if self.reason in (Reason.ABORTED, Reason.CANCELLED) else State.FAILED


class Moment(Value, frozen=True):
    """A point in time that is not affected by changes to the system clock. `Clock` makes and compares them.

    Attributes:
        boot_id: The boot that `uptime` belongs to.
        uptime: Seconds on that boot's monotonic clock.
        wall: Unix time, which is used only if the machine has rebooted since.
    """

    boot_id: str
    uptime: float
    wall: float


class Stop(Value, frozen=True):
    """A request to end an attempt. Once the command is signalled, this reason takes precedence over its exit code.

    Attributes:
        reason: The reason that the outcome will have.
        message: The message that the outcome will have.
        grace_s: The time between SIGTERM and SIGKILL. None means the queue's `stop_grace`.
        delay_s: The time before SIGTERM, in which a task that its source has told to stop may end by itself.
    """

    reason: Reason
    message: str = ""
    grace_s: float | None = None
    delay_s: float = 0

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
    """A GPU or a MIG instance of this machine.

    Attributes:
        id: Its index, such as "0", or "0:1" for a MIG instance of GPU 0.
        uuid: Its UUID. Empty if it was declared in `gpus.devices` and not detected.
        name: Its model name, if it was detected.
    """

    id: str
    uuid: str = ""
    name: str = ""

    @property
    def cuda_name(self) -> str:
        """The GPU's name in CUDA_VISIBLE_DEVICES."""
        return self.uuid if self.uuid.startswith("MIG-") else self.id


class Handle(Value, frozen=True):
    """What a backend needs to find a launched attempt again. It is stored, so it outlives restarts and upgrades.

    Attributes:
        backend: The name under which the backend is registered.
        attempt: The attempt's id.
        state: Whatever else the backend needs, such as a job id. It must survive a round trip through JSON.
        version: The version of the format of `state`, for the backend to raise when it changes that.
    """

    backend: str
    attempt: str
    state: dict[str, Any] = {}
    version: int = 1


class Phase(Value, frozen=True):
    """A timed part of an attempt, such as "code" or "run". It lasts until the next begins. Times are Unix times."""

    name: str
    started_at: float


class Facts(Value, frozen=True):
    """What an attempt actually ran with. `show` prints these, and sources write them back. None means unknown.

    Attributes:
        commit: The full id of the commit that was checked out.
        python: The version of Python.
        packages: The installed packages as pinned requirement lines, without credentials.
        conda_packages: The installed conda packages.
        image: The container image.
        environment_reused: Whether the environment came from the cache.
        substitutions: A sentence for each allowed difference from what the task asked for.
    """

    commit: str | None = None
    python: str | None = None
    packages: tuple[str, ...] | None = None
    conda_packages: tuple[str, ...] | None = None
    image: str | None = None
    environment_reused: bool | None = None
    substitutions: tuple[str, ...] = ()

    def merged_with(self, later: "Facts") -> "Facts":
        """Return these facts with every field that `later` sets, and with the substitutions of both."""
        merged = replace(self, **{name: value for name, value in asdict(later).items() if value})
        return replace(merged, substitutions=tuple(dict.fromkeys((*self.substitutions, *later.substitutions))))


class Progress(Value, frozen=True):
    """How far an attempt has got. Its worker saves this in the attempt's folder, and reports it to the dispatcher.

    Fields that end in `_at` are Unix times.

    Attributes:
        attempt: The attempt's id, so that no other file can be mistaken for this record.
        boot_id: The boot in which its GPUs were leased.
        phases: The phases so far, in order.
        facts: What it runs with.
        waiting: Text for users on why it cannot go on just now, such as a pending pod.
        setups: How many times its setup has begun.
        workdir: The command's working folder.
        launched_at: Saved before the launch, so that recovery knows to look for a running command.
        handle: What the backend returned from `start` or `find`.
        started_at: When the command was first seen running.
        running_since: The same moment, for the timeout.
        stop: The request to end it, if there was one.
        kill_due: When its grace period ends. Saved before SIGTERM is sent.
        outcome: How it ended. A success may still be withdrawn until `ended_at` is set.
        files_in_boot: The boot during which its files may be only in memory. After a reboot, its success is withdrawn.
        released_at: When its GPUs were released, which is once nothing of it runs any more.
        outputs: The first few of the files that the task wrote.
        output_count: How many files it wrote.
        outputs_in: The deepest folder that holds them all.
        kept_files: Whether anything is left for `keep_outputs` to delete, if only in its environment.
        ended_at: When its files and its log were on disk, which makes the outcome final.
        ended: The same moment, for `keep_outputs`.
    """

    attempt: str = ""
    boot_id: str = ""
    phases: tuple[Phase, ...] = ()
    facts: Facts = Facts()
    waiting: str = ""
    setups: int = 0
    workdir: str | None = None
    launched_at: float | None = None
    handle: Handle | None = None
    started_at: float | None = None
    running_since: Moment | None = None
    stop: Stop | None = None
    kill_due: Moment | None = None
    outcome: Outcome | None = None
    files_in_boot: str | None = None
    released_at: float | None = None
    outputs: tuple[str, ...] = ()
    output_count: int = 0
    outputs_in: str | None = None
    kept_files: bool = False
    ended_at: float | None = None
    ended: Moment | None = None

    @property
    def phase(self) -> str | None:
        """The name of the latest phase."""
        return self.phases[-1].name if self.phases else None


class Attempt(Value, frozen=True):
    """An attempt, as the dispatcher stores it. While `holds_gpus` is true, it is also the lease on those GPUs.

    Attributes:
        task: The task's id.
        number: Counts the task's attempts, from 1.
        queue: The queue's settings when the attempt began. A reload does not change them.
        worker: The name of the worker that runs it.
        gpus: The GPUs that are leased to it.
        created_at: The Unix time of the lease.
        spec: What to run. None while the source is still claiming the task.
        stop: The dispatcher's request to end it.
        progress: The worker's latest report.
        again: It has ended, and `retries` or `on_interrupt` calls for another attempt.
    """

    task: str
    number: int
    queue: QueueSettings
    worker: str
    gpus: tuple[Gpu, ...]
    created_at: float
    spec: TaskSpec | None = None
    stop: Stop | None = None
    progress: Progress = Progress()
    again: bool = False

    @property
    def id(self) -> str:
        """The task's id and the attempt's number, as in "41.2"."""
        return f"{self.task}.{self.number}"

    @property
    def outcome(self) -> Outcome | None:
        """The final outcome, or None until the attempt's files and log are on disk."""
        return self.progress.outcome if self.progress.ended_at else None

    @property
    def holds_gpus(self) -> bool:
        """Whether it still holds its GPUs and its slot. Both are released before the `outcome` is final."""
        return not (self.progress.released_at or self.progress.ended_at)

    @property
    def state(self) -> State:
        if self.outcome:
            return self.outcome.state
        return State.RUNNING if self.progress.started_at else State.PREPARING
