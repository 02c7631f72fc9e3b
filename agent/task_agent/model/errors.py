"""Expected errors, one class for each way that a caller reacts."""


class TaskAgentError(Exception):
    """Says what went wrong and why; `hint` says what to do next."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class InvalidConfig(TaskAgentError):
    """A configuration file is wrong. The settings in force stay."""


class InvalidSpec(TaskAgentError):
    """A request or a task is wrong, and is refused."""


class Unreachable(TaskAgentError):
    """The daemon does not answer."""


class BackendUnavailable(TaskAgentError):
    """An engine or a cluster does not answer. It is asked again; the task is not blamed."""


class PrepareFailed(TaskAgentError):
    """Code or environment cannot be built. The task fails and keeps its log.

    A subclass may have a `reason` that says more than `setup-failed`.
    """


class ToolKilled(TaskAgentError):
    """Something else killed a tool of the setup. That says nothing about the task, so the setup is done again."""


class Cancelled(TaskAgentError):
    """The attempt was told to stop while it was being set up."""

    def __init__(self, message: str = "the attempt was told to stop") -> None:
        super().__init__(message)
