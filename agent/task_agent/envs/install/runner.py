"""What a container backend provides, so that an environment can be built inside the task's image."""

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
        """The image's id, and whatever else shapes an installation in it. It is part of each cache key."""

    def run(self, argv: Sequence[str], mounts: Sequence[Mount]) -> ToolResult:
        """Run a command to its end, with its output in the setup log. A failure is a result, not an error."""

    def spawn(self, argv: Sequence[str], mounts: Sequence[Mount]) -> None:
        """Start a command and do not wait for it. Its output is dropped, and it may outlive the attempt."""
