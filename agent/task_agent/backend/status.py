"""What `Backend.inspect` can say about an attempt."""

from dataclasses import dataclass

from task_agent.model.attempt import Facts, Reason


@dataclass(frozen=True)
class Pending:
    """The attempt is waiting, as for a free node.

    Attributes:
        why: What it waits for. `task-agent show` prints this.
    """

    why: str


@dataclass(frozen=True)
class Running:
    """The command is running.

    Attributes:
        facts: Facts that became known only after `start`, such as the packages that a pod installed.
    """

    facts: Facts | None = None


@dataclass(frozen=True)
class Exited:
    """Nothing of the attempt runs any more, and its log is complete.

    Set a flag only with proof: the defaults are the safe answers.

    Attributes:
        code: The exit code, which is 128 + N after signal N. None if the command never ran or its code is unknown.
        reason: Why it ended, where the code does not tell, as after an eviction. It outranks the code.
        message: The same, for the user.
        facts: As in `Running`.
        never_ran: The command did not start, so running the task again harms nothing.
        at: When it ended, in seconds since the epoch. That may be long ago if the agent was down.
        by_itself: It had ended before any `stop` reached it, so its own result stands.
        synced: Its files and log are on disk. Otherwise a reboot before the worker has synced them voids a success.
        killed: The command lines of the processes that the command left running, and that the backend then killed.
    """

    code: int | None
    reason: Reason | None = None
    message: str = ""
    facts: Facts | None = None
    never_ran: bool = False
    at: float | None = None
    by_itself: bool = False
    synced: bool = False
    killed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Lost:
    """Nothing of the attempt runs any more, and its result cannot be known.

    This needs proof, since the attempt's GPUs go to the next task. In doubt, return `Pending`.

    Attributes:
        why: What happened, for the user.
    """

    why: str


Status = Pending | Running | Exited | Lost
