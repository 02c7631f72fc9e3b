"""The interface that a backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from task_agent.backend.job import Job
from task_agent.backend.status import Status
from task_agent.model.attempt import Handle
from task_agent.model.base import Section
from task_agent.model.errors import InvalidSpec
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.paths import Paths

OptionsT = TypeVar("OptionsT", bound=Section)
PreparedT = TypeVar("PreparedT")


@dataclass(frozen=True)
class BackendContext:
    """What a backend knows about the agent that has loaded it.

    Attributes:
        name: The name under which the backend is registered.
        paths: The agent's folders.
        agent_id: Unique to the agent's state folder. Put it in the names and labels of remote objects.
        wake: Has the worker call `inspect` now. Any thread may call it.
    """

    name: str
    paths: Paths
    agent_id: str
    wake: Callable[[], None] = lambda: None

    def folder(self, attempt: str) -> AttemptFolder:
        """Return the folders of the attempt with this id."""
        return AttemptFolder.of(self.paths, attempt)


@dataclass(frozen=True)
class Check:
    """The result of checking one thing that a backend or a source needs.

    Attributes:
        subject: What was checked, such as "docker".
        ok: Whether it is usable.
        detail: What was found.
        fix: How to fix it if it is not usable, preferably as a command.
    """

    subject: str
    ok: bool
    detail: str = ""
    fix: str = ""


class Backend(ABC, Generic[OptionsT, PreparedT]):
    """Base class of backends, which run attempts. Its type arguments are `Options` and what `prepare` returns.

    The worker may be killed at any moment, and a new backend object then takes over. So keep what must survive in the
    handle, or in the attempt's `scratch` folder.

    `prepare`, `start`, `find` and `destroy` are called on several threads at once, for different attempts. Calls of
    `inspect` and `stop` take turns, except that one which has not returned after ten seconds no longer blocks the
    others. Any method may raise BackendUnavailable, and is then called again later. Any other error, or a hang, affects
    only its own attempt.

    Attributes:
        Options: The class of the backend's section in a queue file, which has the backend's name. A subclass with
            options must set this: the type argument alone does not.
        runs_images: It runs a task in the container image that the task names.
        places_tasks: It hands tasks to a cluster. No GPUs are leased here, and attempts outlive this machine.
        runs_on_host: Its commands are ordinary processes of this machine. The setup's tools then get the task's own
            variables, and the worker kills the processes itself if `stop` fails. A class that sets `runs_images` or
            `places_tasks` has this off unless it says otherwise.
        place_keys: Keys of a cluster's section. Queues that agree in them share a worker and its slots.
        poll_s: The time between calls of `inspect`, unless the backend calls `context.wake`.
    """

    Options: ClassVar[type[Section]] = Section
    runs_images: ClassVar[bool] = False
    places_tasks: ClassVar[bool] = False
    runs_on_host: ClassVar[bool] = True
    place_keys: ClassVar[tuple[str, ...]] = ()
    poll_s: float = 1.0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        declared = vars(cls)
        if "runs_on_host" not in declared and (declared.get("runs_images") or declared.get("places_tasks")):
            cls.runs_on_host = False

    def __init__(self, options: OptionsT, context: BackendContext) -> None:
        """Store the arguments. This must do no I/O.

        Args:
            options: The backend's section of the queue file.
            context: The agent's side.
        """
        self.options = options
        self.context = context

    def probe(self, thorough: bool = False) -> list[Check]:
        """Check that the backend is usable. While a check fails, its queues wait.

        Args:
            thorough: Also make slow checks. `task-agent doctor` sets this.

        Returns:
            The checks that were made, whether they passed or not.
        """
        return []

    @abstractmethod
    def prepare(self, job: Job) -> PreparedT:
        """Build the task's environment. This may be slow, must be safe to repeat, and must not launch the command.

        Args:
            job: The attempt. Run tools and wait through `job.setup`, so that an abort can cancel them.

        Returns:
            Whatever `start` needs. It is not stored: after a crash, `destroy` and `prepare` are called again.

        Raises:
            PrepareFailed: The environment cannot be built. The task fails.
            InvalidSpec: The task asks for something that is wrong or not allowed. The task fails.
        """

    @abstractmethod
    def start(self, job: Job, prepared: PreparedT) -> Handle:
        """Launch the command so that it outlives the worker. A second call for the same attempt launches nothing.

        Give the command what `job.compose` returns, and append its stdout and stderr to `job.folder.log(Part.TASK)`.

        Args:
            job: The attempt.
            prepared: What `prepare` returned.

        Returns:
            The handle by which any later backend object can find the command.

        Raises:
            PrepareFailed: The command cannot be launched. The task fails, unless `find` then finds it.
        """

    @abstractmethod
    def find(self, attempt: str) -> Handle | None:
        """Look for a command whose `start` failed, or whose handle was lost in a crash.

        Args:
            attempt: The attempt's id.

        Returns:
            Its handle, or None if it is certain that the command has not run and will not.
        """

    @abstractmethod
    def inspect(self, handles: Sequence[Handle]) -> list[Status]:
        """Report on attempts. If a backend's tasks cannot write to their logs, it appends their new output here.

        Args:
            handles: All running attempts. After an error, each is passed alone until a call for it succeeds.

        Returns:
            The status of each, in the same order. A result stays available until `destroy`.
        """

    @abstractmethod
    def stop(self, handle: Handle, grace_s: float) -> None:
        """Signal the command, and return without waiting. An attempt that has already ended is no error.

        Args:
            handle: The attempt.
            grace_s: If positive, send SIGTERM; the worker calls again with 0 after this time. If 0, send SIGKILL.
        """

    @abstractmethod
    def destroy(self, attempt: str) -> None:
        """Remove what `prepare` and `start` made, except the task's files. This must be safe to repeat.

        Args:
            attempt: The attempt's id. It may never have started.
        """

    def sweep(self, live: Callable[[str], bool]) -> None:
        """Remove what this agent's past attempts have left behind. It is called about once a minute.

        Args:
            live: Tells from an attempt's id whether that attempt is still live.
        """

    def export(self, job: Job, target: str, globally: bool) -> Path:
        """Build an image that holds the task's code and environment, for `task-agent build`.

        Args:
            job: The task.
            target: The image's name.
            globally: Install into the image's interpreter, with no virtual environment.

        Returns:
            The folder in the image that holds `code`, `env` and `output`.

        Raises:
            InvalidSpec: The backend builds no images, which is the default.
        """
        raise InvalidSpec(f"the backend {self.context.name} cannot build images", "use --docker or --podman")
