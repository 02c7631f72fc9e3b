"""Expected errors, one class for each way that a caller reacts."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from task_agent.model.attempt import Reason


class TaskAgentError(Exception):
    """Base of all expected errors, which are shown without a traceback.

    Args:
        message: What went wrong, and why.
        hint: What the user can do about it.
    """

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class InvalidConfig(TaskAgentError):
    """A configuration file is wrong. The current settings stay in force."""


class InvalidSpec(TaskAgentError):
    """A request or a task is wrong, and is rejected."""


class NoSuchTask(TaskAgentError):
    """A request names a task that does not exist."""


class Conflict(TaskAgentError):
    """The state of a task does not allow the request now. The same request may succeed later."""


class Unreachable(TaskAgentError):
    """The daemon does not answer."""


class BackendUnavailable(TaskAgentError):
    """An engine or a cluster does not answer. The call is retried, and the task does not fail."""


class PrepareFailed(TaskAgentError):
    """The task's code or environment cannot be prepared. The task fails and keeps its log.

    Attributes:
        reason: A subclass may set this to a Reason that is more specific than `setup-failed`.
    """

    reason: "Reason | None" = None


class ToolKilled(TaskAgentError):
    """A setup tool was killed from outside. That is not the task's fault, so the setup is retried."""


class Cancelled(TaskAgentError):
    """The attempt was told to stop while it was being set up."""

    def __init__(self, message: str = "the attempt was told to stop") -> None:
        super().__init__(message)


def on_one_line(error: Exception | str) -> str:
    """Return an error's text with its hint on the same line, for a status or a table."""
    return str(error).replace("\nhint: ", "; ")
