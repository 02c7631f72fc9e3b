"""The contract between the dispatcher and a source of tasks.

A source is a subclass of `Source`, registered under the entry point group `task_agent.sources`. A queue selects it with
`source = NAME`. A task passes through it in four steps:

1. `Source.offers` names the tasks at the head of a queue.
2. The dispatcher picks one, leases GPUs for a new attempt, stores that attempt, and calls `Source.claim`.
3. The source takes the task from its queue, and answers with `SourceContext.claimed`, `refused` or `unclaimed`.
4. `Source.update` shows the attempt's progress. Once it has ended and the source has passed that on, the source calls
   `SourceContext.reported`.

An attempt is stored from step 2 until `reported`, so a dispatcher that restarts passes it to `update` again.
`LocalSource` is the smallest example.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from task_agent.backend import Check
from task_agent.model.attempt import Attempt, Gpu, Outcome, Stop
from task_agent.model.base import Section
from task_agent.model.settings import QueueSettings
from task_agent.model.task import TaskSpec
from task_agent.node.paths import Paths


@dataclass(frozen=True)
class Offer:
    """A task that could be claimed now.

    Attributes:
        task: Its id: 1 to 64 ASCII letters and digits. An offer with any other id is ignored.
        gpus: How many GPUs it asks for, or None for as many as its queue gives.
    """

    task: str
    gpus: int | None = None


@dataclass(frozen=True)
class WorkerInfo:
    """A worker that serves some of a source's queues, for a source that shows workers to its users.

    Attributes:
        name: Such as "gpu0", "gpu0,1" or "cpu". A pool of GPUs is listed as "dgpu0-3", once for each of its queues.
        gpus: The GPUs that it serves.
        queues: The names of the source's queues that it serves, or of which it still has attempts.
    """

    name: str
    gpus: tuple[Gpu, ...]
    queues: tuple[str, ...]


@dataclass(frozen=True)
class EndedTask:
    """A task that has ended and been reported, and that the dispatcher still lists.

    Attributes:
        id: The task's id.
        last_attempt: The id of its last attempt.
        queue: The name of the queue that it came from, which may have been removed since.
    """

    id: str
    last_attempt: str
    queue: str


class SourceContext(Protocol):
    """The dispatcher, as a source sees it.

    Its methods may be called from any thread, and return once their effect is on disk. One that cannot be written, as
    on a full disk, raises TaskAgentError and has no effect, so it can be repeated. `attempt` is always an attempt's id.

    Attributes:
        paths: The agent's folders.
    """

    paths: Paths

    def wake(self) -> None:
        """Have the dispatcher ask for offers and problems again, because they have changed. Returns at once."""

    def stored_offers(self, queue: str) -> list[Offer]:
        """Return the first ready tasks that were submitted to this queue, for a source that takes submissions."""

    def stored_spec(self, task: str) -> TaskSpec:
        """Return the spec of a task that `stored_offers` has offered."""

    def claimed(self, attempt: str, spec: TaskSpec) -> None:
        """Answer a claim: the task is ours, and the attempt goes to its worker.

        Args:
            attempt: The attempt that was passed to `Source.claim`. Any files that the source puts in its folder's
                `private` must be there by now.
            spec: What to run. If it asks for more GPUs than the queue allows, the attempt is refused instead.
        """

    def refused(self, attempt: str, name: str, outcome: Outcome) -> None:
        """Answer a claim: the task is ours, but cannot run. The attempt ends, and must still be `reported`.

        Args:
            attempt: The attempt that was passed to `Source.claim`.
            name: The task's name, for listings.
            outcome: Why it cannot run. Its message is also written to the attempt's log.
        """

    def unclaimed(self, attempt: str) -> None:
        """Answer a claim: the task is not ours, as when another agent took it. The attempt and its lease are undone."""

    def stop(self, attempt: str, stop: Stop) -> None:
        """Ask an attempt to stop, in any phase. Does not wait for its end, and ignores one that has ended.

        Args:
            attempt: The attempt to stop.
            stop: The reason and the grace period. A later call can only shorten the grace.
        """

    def reported(self, attempt: str, outcome: Outcome | None = None) -> None:
        """Close an ended attempt, which `Source.update` then no longer gets. A second call does nothing.

        Args:
            attempt: An attempt that has an outcome.
            outcome: Replaces the recorded outcome, for a source that knows better.
        """

    def remember(self, key: str, value: Any) -> None:
        """Store a value across restarts.

        Args:
            key: Any text. All sources share one set of keys, so begin it with the source's name.
            value: Anything that can be written as JSON, or None to delete the key.
        """

    def recall(self, key: str) -> Any:
        """Return what `remember` has stored, as plain JSON data, or None."""


class Source(ABC):
    """Where the tasks of some queues come from. One object serves all queues that name this source.

    Methods are called on the dispatcher's only thread, and must not block unless they say so. A source that talks to a
    server does that on threads of its own. An exception is logged and shown as the queue's problem, and the call is
    made again later; `configure` is called again at the next reload.

    Args:
        context: The dispatcher. It is kept as `self.context`.

    Attributes:
        Options: The type of the section that has the source's name in a queue's file.
        takes_submissions: Whether `submit` may add tasks to its queues. Those wait in the dispatcher's database.
    """

    Options: ClassVar[type[Section]] = Section
    takes_submissions: ClassVar[bool] = False

    def __init__(self, context: SourceContext) -> None:
        self.context = context

    @staticmethod
    def queue_defaults(options: Any, backend: str | None = None) -> dict[str, Any]:
        """Return queue keys that the source's own configuration implies. Called without a dispatcher, and may block.

        They override `defaults` in agent.conf, and the queue's file overrides them.

        Args:
            options: The queue's section for this source, as an `Options`.
            backend: The backend that the queue's file or `defaults` names, if any.

        Raises:
            InvalidConfig: That configuration is wrong.
        """
        return {}

    @classmethod
    def probe(cls, queue: QueueSettings) -> list[Check]:
        """Check, for `doctor`, that the queue's tasks can be reached. Called without a dispatcher, and may block.

        Returns:
            One result for each thing that was checked. Checking must change nothing.
        """
        return []

    def configure(self, queues: Sequence[QueueSettings]) -> None:  # noqa: B027 - optional
        """Serve these queues from now on. Called at the start, and after each change of the settings.

        Args:
            queues: All queues of this source. It may be empty while attempts of former queues are still open.
        """

    def close(self) -> None:  # noqa: B027 - optional
        """Finish up, as the dispatcher stops. May block for 2 s, and must not call the context. A crash skips it."""

    @abstractmethod
    def offers(self, queue: str) -> Sequence[Offer]:
        """Return the tasks at the head of the queue, as last seen, without any that is being claimed.

        It is called after every event, so it must be quick. Call `context.wake` when the answer changes.

        Args:
            queue: The queue's name.
        """

    def problem(self, queue: str) -> str | None:
        """Return why the queue of this name offers nothing, or None if nothing is wrong. `status` shows it."""
        return None

    def depth(self, queue: str) -> int:
        """Return how many tasks are known to wait in the queue of this name, outside the dispatcher's database."""
        return 0

    def find_deleted(self, tasks: Sequence[EndedTask]) -> Sequence[str]:
        """Return the ids of those tasks that were deleted at the source. Called on another thread, and may block.

        `rm --deleted` removes their files, so leave out any that is in doubt.
        """
        return ()

    @abstractmethod
    def claim(self, attempt: Attempt) -> None:
        """Take an offered task from its queue, and answer with `context.claimed`, `refused` or `unclaimed`.

        The answer may come later, from another thread; the GPUs stay leased until then. If this raises, the lease ends
        and the task's offers are ignored for a few seconds. A task that was submitted here fails instead.

        Args:
            attempt: The new attempt. It is stored and holds its GPUs, and has no spec yet.
        """

    @abstractmethod
    def update(self, attempts: Sequence[Attempt], workers: Sequence[WorkerInfo]) -> None:
        """Take in the current state. Called after every change, and often with nothing new.

        An attempt with an outcome needs `context.reported`. One with neither spec nor outcome, for which this object
        got no `claim`, was being claimed when the last dispatcher died, and needs an answer as in `claim`.

        Args:
            attempts: All attempts of this source that are not yet reported: its outbox.
            workers: The workers that serve its queues.
        """
