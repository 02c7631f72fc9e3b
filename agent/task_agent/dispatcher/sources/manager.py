"""Loading sources and calling them. An exception from one holds up only the task or the queue that it was about."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from task_agent.dispatcher.sources.context import DispatcherContext
from task_agent.dispatcher.sources.contract import Offer, Source, WorkerInfo
from task_agent.dispatcher.store import Store, StoreFailed
from task_agent.model.attempt import Attempt, Outcome, Reason
from task_agent.model.errors import TaskAgentError
from task_agent.model.settings import QueueSettings
from task_agent.node.clock import Clock
from task_agent.plugins import load_plugin

T = TypeVar("T")
RETRY_CLAIM_S = 5.0
UNANSWERED_S = 30.0
log = logging.getLogger(__name__)


class _Call(NamedTuple):
    kind: str
    method: str
    queue: str | None = None


class _FailedClaim(NamedTuple):
    retry_at: float
    queue: str
    problem: str


class SourceManager:
    def __init__(self, context: DispatcherContext, store: Store, clock: Clock) -> None:
        self.by_kind: dict[str, Source] = {}
        self._context, self._store, self._clock = context, store, clock
        self._errors: dict[_Call, str] = {}  # each until that call succeeds
        self._failed_claims: dict[str, _FailedClaim] = {}  # by task
        self._inherited_claims = set(filter(self._is_unanswered, store.open_attempts))  # from the last dispatcher
        self._started_at = clock.uptime()
        self._to_release: set[str] = set()
        self._failed_updates = 0

    def _call(self, kind: str, method: str, call: Callable[[], T], queue: str | None = None) -> T | None:
        """Return the call's result. If it raises, note a problem of the queue or the source, and return None."""
        key = _Call(kind, method, queue)
        try:
            result = call()
        except Exception as error:
            problem = f'the source "{kind}" failed in {method}: {_describe(error)}'
            if self._errors.get(key) != problem:
                self._errors[key] = problem
                log.error("%s%s", f"queue {queue}: " if queue else "", problem, exc_info=_is_unexpected(error))
            return None
        self._errors.pop(key, None)
        return result

    def _ask(self, queue: QueueSettings, method: str, call: Callable[[Source], T]) -> T | None:
        """Call the queue's source about that queue. Return None if it raises, or could not be created."""
        source = self.by_kind.get(queue.source)
        return self._call(queue.source, method, lambda: call(source), queue.name) if source else None

    def configure(self, kind: str, queues: Sequence[QueueSettings]) -> None:
        """Give the source of this kind its queues, and create it first if need be."""

        def configure() -> None:
            if kind not in self.by_kind:
                self.by_kind[kind] = load_plugin("source", kind)(self._context)
            self.by_kind[kind].configure(queues)

        self._call(kind, "configure", configure)

    def close(self) -> None:
        for kind, source in self.by_kind.items():
            self._call(kind, "close", source.close)

    def takes_submissions(self, queue: QueueSettings) -> bool:
        return queue.source in self.by_kind and self.by_kind[queue.source].takes_submissions

    def offers(self, queue: QueueSettings) -> list[Offer]:
        """Return the queue's offers, without malformed ones and without tasks whose claim has just failed."""
        return self._ask(queue, "offers", lambda source: list(filter(self._is_usable, source.offers(queue.name)))) or []

    def _is_usable(self, offer: Offer) -> bool:
        is_well_formed = re.fullmatch("[A-Za-z0-9]{1,64}", offer.task) and isinstance(offer.gpus, int | None)
        return bool(is_well_formed) and offer.task not in self._failed_claims

    def depth(self, queue: QueueSettings) -> int:
        return self._ask(queue, "depth", lambda source: int(source.depth(queue.name))) or 0

    def problem(self, queue: QueueSettings) -> str | None:
        """Return what the source says is wrong with the queue, or else how a call to it has failed."""
        problems = [self._ask(queue, "problem", lambda source: str(source.problem(queue.name) or ""))]
        for call, error in self._errors.items():
            if call.kind == queue.source and call.queue in (None, queue.name):
                problems.append(error)
        problems += (claim.problem for claim in self._failed_claims.values() if claim.queue == queue.name)
        return next(filter(None, problems), None)

    def claim(self, attempt: Attempt) -> None:
        """Ask the source to claim a leased attempt's task. If that raises, the lease ends at the next step."""
        source = self.by_kind[attempt.queue.source]
        try:
            source.claim(attempt)
        except Exception as error:
            self._to_release.add(attempt.id)
            if source.takes_submissions and not isinstance(error, StoreFailed):
                # It is ours for certain, and left at the head of its queue it would keep the rest waiting.
                log.exception("task %s cannot be started", attempt.task)
                outcome = Outcome(Reason.SETUP_FAILED, f"it cannot be started: {_describe(error)}")
                return self._context.refused(attempt.id, self._store.task(attempt.task).name, outcome)
            self.postpone(attempt.task, attempt.queue.name, error)

    def postpone(self, task: str, queue: str, error: Exception) -> None:
        """Ignore the offers of a task that could not be taken, for a few seconds."""
        why = f"task {task} could not be taken, and is tried again: {_describe(error)}"
        self._failed_claims[task] = _FailedClaim(self._clock.uptime() + RETRY_CLAIM_S, queue, why)
        log.error("%s", why, exc_info=error if _is_unexpected(error) else None)

    def release_failed_claims(self) -> None:
        """End the leases of claims that will get no answer."""
        now = self._clock.uptime()
        self._failed_claims = {task: claim for task, claim in self._failed_claims.items() if now < claim.retry_at}
        # A claim of the last dispatcher's is answered in `update`, or not at all.
        self._inherited_claims = set(filter(self._is_unanswered, self._inherited_claims))
        if now - self._started_at > UNANSWERED_S:
            self._to_release.update(filter(self._has_broken_source, self._inherited_claims))
        for attempt_id in list(self._to_release):
            if self._is_unanswered(attempt_id):
                self._context.unclaimed(attempt_id)
            self._to_release.remove(attempt_id)

    def _is_unanswered(self, attempt_id: str) -> bool:
        attempt = self._store.open_attempts.get(attempt_id)
        return attempt is not None and attempt.spec is None and not attempt.outcome

    def _has_broken_source(self, attempt_id: str) -> bool:
        kind = self._store.open_attempts[attempt_id].queue.source
        return kind not in self.by_kind or _Call(kind, "update") in self._errors

    def update(self, kind: str, attempts: list[Attempt], workers: list[WorkerInfo]) -> bool:
        """Call the source's `update`, and return whether that succeeded."""
        if attempts and _Call(kind, "update") in self._errors:
            # Each gets its turn to come first, or none behind the one that it fails on would ever be reported.
            self._failed_updates += 1
            first = self._failed_updates % len(attempts)
            attempts = attempts[first:] + attempts[:first]
        self._call(kind, "update", lambda: self.by_kind[kind].update(attempts, workers))
        return _Call(kind, "update") not in self._errors


def _is_unexpected(error: Exception) -> bool:
    return not isinstance(error, TaskAgentError | OSError)


def _describe(error: Exception) -> str:
    return repr(error) if _is_unexpected(error) else str(error)
