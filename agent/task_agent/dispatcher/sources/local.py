"""The embedded queue. Its tasks are already in the dispatcher's database, so there is nothing to fetch or report."""

from collections.abc import Sequence

from task_agent.dispatcher.sources.contract import Offer, Source, WorkerInfo
from task_agent.model.attempt import Attempt


class LocalSource(Source):
    takes_submissions = True

    def offers(self, queue: str) -> Sequence[Offer]:
        return self.context.stored_offers(queue)

    def claim(self, attempt: Attempt) -> None:
        self.context.claimed(attempt.id, self.context.stored_spec(attempt.task))

    def update(self, attempts: Sequence[Attempt], workers: Sequence[WorkerInfo]) -> None:
        for attempt in attempts:
            if attempt.outcome:
                self.context.reported(attempt.id)
            elif attempt.spec is None:
                self.claim(attempt)
