"""The values that describe how a command is launched. `Job.compose` makes a `LaunchSpec` from a `Launch`."""

from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from task_agent.model.attempt import Gpu


class View(NamedTuple):
    """A task's private view of the folders that tasks share, as `task_agent.envs.private_view` returns it.

    Attributes:
        writable: Folders in which the task's writes stay its own.
        read_only: Folders that it cannot change.
        changes: Where its writes are kept.
        work: A folder for the kernel, on the same file system as `changes`.
        forced: Whether to use a user namespace even if that hides ids which the account needs.
    """

    writable: list[str]
    read_only: list[str]
    changes: str
    work: str
    forced: bool


@dataclass(frozen=True)
class Launch:
    """A backend's own part of a launch: the command line, and what activates the environment that it has built.

    Attributes:
        argv: The command line. Usually `job.spec.command.argv(python)`.
        environment: Variables such as PATH. They outrank the queue's and the task's.
        view: A private view in which to run the command.
    """

    argv: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    view: View | None = None


class GpuNumbering(Enum):
    """How CUDA numbers the GPUs where the command runs.

    Attributes:
        HOST: As this machine does: the command can reach all of them.
        CONTAINER: From 0: the command can reach only its own.
        PRIVILEGED: As this machine does, in a container that can reach all of them.
        CLUSTER: The cluster picks the GPUs and sets their variables.
    """

    HOST = auto()
    CONTAINER = auto()
    PRIVILEGED = auto()
    CLUSTER = auto()


@dataclass(frozen=True)
class LaunchSpec:
    """Everything that a command gets. A backend carries it out as it is.

    Attributes:
        argv: The command line.
        cwd: The working folder.
        variables: The final environment variables. Only an image or a cluster adds to them.
        folders: The attempt's folders. The command needs to write to them, at these paths.
        external_paths: The user's paths that it also needs: the targets of `--link`, and an `--in-place` folder.
        gpus: The GPUs that are leased to it on this machine. It must see no others.
        gpu_count: How many GPUs it asks for, which is what counts on a cluster.
        stop_grace_s: The time from SIGTERM to SIGKILL, if it is stopped from outside.
        view: A private view in which to run it.
    """

    argv: list[str]
    cwd: Path
    variables: dict[str, str]
    folders: tuple[Path, ...]
    external_paths: tuple[Path, ...]
    gpus: tuple[Gpu, ...]
    gpu_count: int
    stop_grace_s: float
    view: View | None
