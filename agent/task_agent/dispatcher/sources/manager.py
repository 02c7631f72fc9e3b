"""Every call to a source. What one raises holds up the task or the queue that it was about, and nothing else."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from task_agent.dispatcher.lifecycle import Ledger
from task_agent.dispatcher.sources.contract import Offer, Source, WorkerInfo
from task_agent.dispatcher.sources.context import SourceLink
from task_agent.dispatcher.store import StoreFailed
from task_agent.model.attempt import Attempt, Outcome, Reason
from task_agent.model.errors import TaskAgentError
from task_agent.model.settings import QueueSettings
from task_agent.node.clock import Clock
from task_agent.plugins import load_plugin

T = TypeVar("T")
RETRY_CLAIM_S = 5.0
UNANSWERED_S = 30.0
log = logging.getLogger(__name__)


class Sources:
    def __init__(self, link: SourceLink, ledger: Ledger, clock: Clock) -> None:
        self.by_kind: dict[str, Source] = {}
        self._link, self._ledger, self._clock = link, ledger, clock
        self._errors: dict[tuple[str, str, str], str] = {}  # by kind, method and queue, until that call succeeds
        self._failed_claims: dict[str, tuple[float, str, str]] = {}  # by task: when, in which queue, and why
        self._inherited = {id for id, attempt in ledger.store.open_attempts.items() if _is_unanswered(attempt)}
        self._started_at = clock.uptime()
        self._to_release: set[str] = set()
        self._failed_updates = 0

    def _call(self, kind: str, method: str, queue: str, call: Callable[[], T], instead: T) -> T:
        try:
            result = call()
        except Exception as error:
            problem = f'the source "{kind}" failed in {method}: {_describe(error)}'
            if self._errors.get((kind, method, queue)) != problem:
                self._errors[kind, method, queue] = problem
                log.error("%s%s", f"queue {queue}: " * bool(queue), problem, exc_info=_is_unexpected(error))
            return instead
        self._errors.pop((kind, method, queue), None)
        return result

    def configure(self, kind: str, queues: Sequence[QueueSettings]) -> None:
        """Starts the source if need be."""

        def configure() -> None:
            if kind not in self.by_kind:
                self.by_kind[kind] = load_plugin("source", kind)(self._link)
            self.by_kind[kind].configure(queues)

        self._call(kind, "configure", "", configure, None)

    def close(self) -> None:
        for kind, source in self.by_kind.items():
            self._call(kind, "close", "", source.close, None)

    def takes_submissions(self, queue: QueueSettings) -> bool:
        return queue.source in self.by_kind and self.by_kind[queue.source].takes_submissions

    def offers(self, queue: QueueSettings) -> list[Offer]:
        """Leaves out what is malformed, and for a while each task whose claim has failed."""
        if not (source := self.by_kind.get(queue.source)):
            return []
        return self._call(
            queue.source, "offers", queue.name, lambda: list(filter(self._is_fit, source.offers(queue.name))), []
        )

    def _is_fit(self, offer: Offer) -> bool:
        is_well_formed = re.fullmatch("[A-Za-z0-9]{1,64}", offer.task) and isinstance(offer.gpus, int | None)
        return bool(is_well_formed) and offer.task not in self._failed_claims

    def depth(self, queue: QueueSettings) -> int:
        source = self.by_kind.get(queue.source)
        return self._call(queue.source, "depth", queue.name, lambda: int(source.depth(queue.name)), 0) if source else 0

    def problem(self, queue: QueueSettings) -> str:
        """What the source says is wrong, or else how it has last failed."""
        kind, source = queue.source, self.by_kind.get(queue.source)
        if source and (
            said := self._call(kind, "problem", queue.name, lambda: str(source.problem(queue.name) or ""), "")
        ):
            return said
        errors = [
            error
            for (its_kind, _, name), error in self._errors.items()
            if its_kind == kind and name in ("", queue.name)
        ]
        errors += (why for _, name, why in self._failed_claims.values() if name == queue.name)
        return errors[0] if errors else ""

    def claim(self, attempt: Attempt) -> None:
        source = self.by_kind[attempt.queue.source]
        try:
            source.claim(attempt)
        except Exception as error:
            if source.takes_submissions and not isinstance(error, StoreFailed):
                # It is ours for certain, and left at the head of its queue it would keep the rest waiting.
                log.exception("task %s cannot be started", attempt.task)
                self._to_release.add(attempt.id)
                outcome = Outcome(Reason.SETUP_FAILED, f"it cannot be started: {_describe(error)}")
                return self._link.refused(attempt.id, self._ledger.store.task(attempt.task).name, outcome)
            self.postpone(attempt.task, attempt.queue.name, error)
            self._to_release.add(attempt.id)

    def postpone(self, task: str, queue: str, error: Exception) -> None:
        """Passes over a task that could not be taken, for a while."""
        why = f"task {task} could not be taken, and is tried again: {_describe(error)}"
        self._failed_claims[task] = (self._clock.uptime(), queue, why)
        log.error("%s", why, exc_info=error if _is_unexpected(error) else None)

    def release_failed_claims(self) -> None:
        """Ends the leases of claims that will get no answer."""
        now, open_attempts = self._clock.uptime(), self._ledger.store.open_attempts
        self._failed_claims = {
            task: failure for task, failure in self._failed_claims.items() if now - failure[0] < RETRY_CLAIM_S
        }
        # A claim of the last dispatcher's is answered in `update`, or not at all.
        self._inherited = {id for id in self._inherited if id in open_attempts and _is_unanswered(open_attempts[id])}
        if now - self._started_at > UNANSWERED_S:
            self._to_release |= {id for id in self._inherited if self._cannot_answer(open_attempts[id].queue.source)}
        for id in list(self._to_release):
            if id in open_attempts and _is_unanswered(open_attempts[id]):
                self._link.unclaimed(id)
            self._to_release.remove(id)

    def _cannot_answer(self, kind: str) -> bool:
        return kind not in self.by_kind or (kind, "update", "") in self._errors

    def update(self, kind: str, attempts: list[Attempt], workers: Collection[WorkerInfo]) -> bool:
        """Returns whether the source took it in."""
        if attempts and (kind, "update", "") in self._errors:
            # Each gets its turn to come first, or none behind the one that it fails on would ever be reported.
            self._failed_updates += 1
            first = self._failed_updates % len(attempts)
            attempts = attempts[first:] + attempts[:first]

        def update() -> bool:
            self.by_kind[kind].update(attempts, list(workers))
            return True

        return self._call(kind, "update", "", update, False)


def _is_unanswered(attempt: Attempt) -> bool:
    return attempt.spec is None and not attempt.outcome


def _is_unexpected(error: Exception) -> bool:
    return not isinstance(error, TaskAgentError | OSError)


def _describe(error: Exception) -> str:
    return repr(error) if _is_unexpected(error) else str(error)
