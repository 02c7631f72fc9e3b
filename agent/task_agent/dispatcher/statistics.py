"""Running totals for the metrics endpoint."""

from typing import Any

from task_agent.model.attempt import Attempt
from task_agent.model.views import Statistics


def count(totals: Statistics, before: Attempt, after: Attempt, submitted_at: float) -> None:
    def add(table: dict[Any, Any], key: str, amount: float = 1) -> None:
        table[key] = table.get(key, 0) + amount

    queue, progress = after.queue.name, after.progress
    if progress.started_at and not before.progress.started_at:
        add(totals.started, queue)
        add(totals.wait_s, queue, max(0, after.created_at - submitted_at))  # the clock may have been set back
        add(totals.setup_s, queue, max(0, progress.started_at - after.created_at))
        if progress.facts.environment_reused is not None:
            add(totals.environments_reused if progress.facts.environment_reused else totals.environments_built, queue)
    if after.outcome:
        add(totals.outcomes.setdefault(queue, {}), after.outcome.reason)
