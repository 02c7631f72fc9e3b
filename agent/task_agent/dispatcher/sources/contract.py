"""The contract between the dispatcher and a source of tasks."""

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
    """A task that could be taken now."""

    task: str  # letters and digits, 64 at most
    gpus: int | None = None


@dataclass(frozen=True)
class WorkerInfo:
    name: str  # "gpu0", "gpu0,1", "cpu"; or "dgpu0-3", a pool, once for each of its queues
    gpus: tuple[Gpu, ...]
    queues: tuple[str, ...]


@dataclass(frozen=True)
class EndedTask:
    id: str
    last_attempt: str
    queue: str


class SourceContext(Protocol):
    """The dispatcher, as a source sees it. Calls may come from any thread, and return once their effect is durable.

    One that cannot be made durable (a full disk) raises TaskAgentError and has no effect. Attempts are named by id.
    """

    paths: Paths

    def wake(self) -> None:
        """Offers or problems have changed. Returns at once."""

    def stored_offers(self, queue: str) -> list[Offer]:
        """The first tasks that were submitted to this machine and are ready."""

    def stored_spec(self, task: str) -> TaskSpec: ...

    def claimed(self, attempt: str, spec: TaskSpec) -> None:
        """The task is ours: the attempt goes to its worker. Files in its folder's `private` must be there by now."""

    def refused(self, attempt: str, name: str, outcome: Outcome) -> None:
        """The task is ours but cannot run: the attempt ends with this outcome, whose message is put in its log."""

    def unclaimed(self, attempt: str) -> None:
        """The task is not ours after all: the attempt is forgotten, and its GPUs are free."""

    def stop(self, attempt: str, stop: Stop) -> None:
        """Ends an attempt in any phase. A later call can only shorten the grace."""

    def reported(self, attempt: str, outcome: Outcome | None = None) -> None:
        """An ended attempt needs nothing more from the source. `outcome` corrects it, if the source knows better."""

    def remember(self, key: str, value: Any) -> None:
        """Keeps plain data across restarts. None forgets it."""

    def recall(self, key: str) -> Any: ...


class Source(ABC):
    """One object serves all queues of its kind. The dispatcher's only thread calls it, so no method may block.

    What a method raises is shown as the problem of its queue, and the call is made again later. A `claim` that raises
    counts as `unclaimed`.
    """

    Options: ClassVar[type[Section]] = Section  # the queue file's section of the source's name
    takes_submissions: ClassVar[bool] = False  # its tasks wait in the dispatcher's database

    def __init__(self, context: SourceContext) -> None:
        self.context = context

    @classmethod
    def probe(cls, queue: QueueSettings) -> list[Check]:
        """For `doctor`, with no dispatcher: can this queue's tasks be reached? It may block, and changes nothing."""
        return []

    def configure(self, queues: Sequence[QueueSettings]) -> None:  # noqa: B027 - optional
        """At the start and after each reload; perhaps with no queues, while attempts of former ones remain."""

    def close(self) -> None:  # noqa: B027 - optional
        """The dispatcher is being stopped. This alone may block, 2 s at most, and must not call the context."""

    @abstractmethod
    def offers(self, queue: str) -> Sequence[Offer]:
        """The head of the queue, as last seen. A task that is being claimed is no longer offered."""

    def problem(self, queue: str) -> str:
        """Why the queue offers nothing, if something is wrong."""
        return ""

    def depth(self, queue: str) -> int:
        """How many tasks are known to wait at the source, outside the dispatcher's database."""
        return 0

    def find_deleted(self, tasks: Sequence[EndedTask]) -> Sequence[str]:
        """The ids of those that were deleted at the source. It is called on another thread, and may block."""
        return ()

    @abstractmethod
    def claim(self, attempt: Attempt) -> None:
        """GPUs are leased and the intent is journalled. Answer `claimed`, `refused` or `unclaimed`, now or later."""

    @abstractmethod
    def update(self, attempts: Sequence[Attempt], workers: Sequence[WorkerInfo]) -> None:
        """After every change: the source's outbox, that is all its attempts not yet `reported`, and its workers.

        An attempt with no spec and no outcome, for which this object had no `claim`, was being claimed when the
        dispatcher died. It needs an answer too.
        """
