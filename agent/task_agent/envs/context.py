"""What a backend hands over when it asks for an environment."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from task_agent.host.setup import Result, Setup
from task_agent.model.attempt import Gpu
from task_agent.model.settings import QueueSettings
from task_agent.model.task import TaskSpec


class Job(Protocol):
    """The part of a backend's Job that matters here."""

    @property
    def spec(self) -> TaskSpec: ...
    @property
    def queue(self) -> QueueSettings: ...
    @property
    def gpus(self) -> tuple[Gpu, ...]: ...
    @property
    def root(self) -> Path: ...
    @property
    def cwd(self) -> Path: ...
    @property
    def environment(self) -> dict[str, str]: ...
    @property
    def setup(self) -> Setup: ...


class Mount(NamedTuple):
    """A path of this machine that must appear at the same path in a container."""

    path: Path
    writable: bool = False


class Runner(Protocol):
    """Runs commands in fresh containers of one image, with the task's variables."""

    @property
    def identity(self) -> str:
        """The image's id, and whatever else shapes an installation in it."""

    def run(self, argv: Sequence[str], mounts: Sequence[Mount]) -> Result:
        """With its output in the log. A failure is a result."""

    def spawn(self, argv: Sequence[str], mounts: Sequence[Mount]) -> None:
        """Detached and unlogged."""
