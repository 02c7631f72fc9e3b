"""Where an environment is built, if not on this machine itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from task_agent.backend.setup import ToolResult


class Mount(NamedTuple):
    """A path of this machine that must appear at the same path in a container."""

    path: Path
    writable: bool = False


class ContainerRunner(Protocol):
    """Runs commands in fresh containers of one image, with the task's variables."""

    @property
    def identity(self) -> str:
        """The image's id, and whatever else shapes an installation in it."""

    def run(self, argv: Sequence[str], mounts: Sequence[Mount]) -> ToolResult:
        """With its output in the log. A failure is a result."""

    def spawn(self, argv: Sequence[str], mounts: Sequence[Mount]) -> None:
        """Detached and unlogged."""
