"""What a backend is given, what it does, and what it answers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from task_agent.backend.setup import Setup
from task_agent.model.attempt import Facts, Gpu, Handle, Reason
from task_agent.model.base import Section
from task_agent.model.conventions import Conventions
from task_agent.model.settings import QueueSettings
from task_agent.model.task import TaskSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.paths import Paths
from task_agent.plugins import source_conventions

OptionsT = TypeVar("OptionsT", bound=Section)
PreparedT = TypeVar("PreparedT")


@dataclass(frozen=True)
class BackendContext:
    name: str  # the backend's own
    paths: Paths
    agent_id: str  # unique to this state folder; put it in the names and labels of what is made elsewhere
    wake: Callable[[], None] = lambda: None  # from any thread: have `inspect` called now

    def folder(self, attempt: str) -> AttemptFolder:
        return AttemptFolder.of(self.paths, attempt)


@dataclass(frozen=True)
class Job:
    """An attempt whose code is in place."""

    attempt: str  # "TASK.NUMBER"; TASK is letters and digits
    spec: TaskSpec
    queue: QueueSettings
    gpus: tuple[Gpu, ...]  # leased on this machine; the task must see these and no others
    folder: AttemptFolder
    root: Path  # of the code
    cwd: Path
    # The queue's and the task's variables, PYTHONPATH and TASK_AGENT_*. Neither the daemon's own nor those for GPUs.
    environment: dict[str, str]
    setup: Setup
    # Differs if the attempt is set up again, so that what is made then is not taken for what is still being removed.
    nonce: str = field(default_factory=lambda: os.urandom(4).hex())

    @property
    def conventions(self) -> Conventions:
        """Which variables have a special meaning to the tasks of this job's source."""
        return source_conventions().get(self.queue.source, Conventions())


@dataclass(frozen=True)
class Check:
    """One thing that a backend needs, and whether it is there."""

    subject: str
    ok: bool
    detail: str = ""
    fix: str = ""  # best of all, a command


@dataclass(frozen=True)
class Pending:
    why: str


@dataclass(frozen=True)
class Running:
    facts: Facts | None = None  # those that became known only after `start`


@dataclass(frozen=True)
class Exited:
    """Nothing of the attempt runs any more, and its log is whole."""

    code: int | None  # 128 + N after signal N; None if the command never ran or its code cannot be known
    reason: Reason | None = None  # where the code does not tell the story
    message: str = ""
    facts: Facts | None = None
    never_ran: bool = False  # proof that the command did not start, so that running it again harms nothing
    at: float | None = None  # when, if that is known: it may be long ago
    by_itself: bool = False  # proof that it had ended before any `stop` reached it, so that its own result stands
    synced: bool = False  # proof that its files and log are on disk. Without it, a success does not outlast a reboot.
    killed: tuple[str, ...] = ()  # the command lines of what the command left running, and the backend then ended


@dataclass(frozen=True)
class Lost:
    """Proof that nothing of the attempt runs any more, and that its result cannot be known."""

    why: str


Status = Pending | Running | Exited | Lost


class Backend(ABC, Generic[OptionsT, PreparedT]):
    """Runs attempts. The worker may be killed between or within any calls; a new object then takes over.

    `prepare`, `start`, `find` and `destroy` are called for several attempts at once. Calls of `inspect` and `stop` take
    turns, except that one which has not returned after ten seconds no longer holds up the others. Any method may raise
    BackendUnavailable, and is then called again later. Any other error, or a hang, affects only its own attempt.
    """

    Options: ClassVar[type[Section]] = Section  # the queue file's section of the backend's name
    runs_images: ClassVar[bool] = False  # it honours a task's container image
    places_tasks: ClassVar[bool] = False  # a cluster: no GPUs are leased here, and attempts outlive this machine
    place_keys: ClassVar[tuple[str, ...]] = ()  # of a cluster's section: queues that agree in these share slots
    poll_s: float = 1.0  # between calls of `inspect`, unless the backend calls `wake`

    def __init__(self, options: OptionsT, context: BackendContext) -> None:
        """Does no I/O."""
        self.options = options
        self.context = context

    def probe(self, thorough: bool = False) -> list[Check]:
        """Is it usable here? While a check fails, its queues wait. `thorough` is for `doctor`, and may be slow."""
        return []

    @abstractmethod
    def prepare(self, job: Job) -> PreparedT:
        """Builds the environment. Slow, cancellable through `job.setup`, and safe to repeat."""

    @abstractmethod
    def start(self, job: Job, prepared: PreparedT) -> Handle:
        """Launches the command, with stdout and stderr appended to `job.folder.log(Part.TASK)`.

        It must outlive the worker. A second call for the same attempt launches nothing, and returns the handle.
        """

    @abstractmethod
    def find(self, attempt: str) -> Handle | None:
        """For a `start` whose handle was never saved. None is a promise that the command has not run and will not."""

    @abstractmethod
    def inspect(self, handles: Sequence[Handle]) -> list[Status]:
        """The status of each, in order. A backend whose tasks cannot write to their logs appends to them here.

        It is given all running attempts at once. After an error, it is given each alone until it answers for that one.
        """

    @abstractmethod
    def stop(self, handle: Handle, grace_s: float) -> None:
        """Sends SIGTERM and returns without waiting; with no grace, SIGKILL. The result stays for `inspect`.

        The worker calls it again with no grace when that has run out. An attempt that has ended is no error.
        """

    @abstractmethod
    def destroy(self, attempt: str) -> None:
        """Removes what `prepare` and `start` made, except the task's files. Repeatable, also if it never started."""

    def sweep(self, live: Callable[[str], bool]) -> None:
        """Now and then: removes this agent's leftovers whose attempt is not `live`."""
