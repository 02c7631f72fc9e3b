"""Requeueing tasks that this agent may have popped, or even marked started, but will not run."""

import logging
import threading
import time
from collections.abc import Callable

import msgspec

from task_agent.clearml.config.server import Server
from task_agent.clearml.source.api import ClearmlApi
from task_agent.clearml.source.claiming import requeue
from task_agent.clearml.source.queues import is_in_queue
from task_agent.clearml.source.status import read_status
from task_agent.dispatcher.sources.contract import SourceContext
from task_agent.model.errors import TaskAgentError

KEY = "clearml/doubts"  # in the database, so it cannot be renamed
WHY = "an agent took it, and could not start it"
log = logging.getLogger(__name__)


class UncertainClaim(msgspec.Struct, frozen=True):
    task: str
    claim: str
    timeout_s: float
    queue: str  # the local name
    server: Server


def _recall(context: SourceContext) -> list[UncertainClaim]:
    """Return the stored claims. A damaged one is dropped, since it must not keep the source from starting."""
    uncertain_claims = []
    for record in context.recall(KEY) or []:
        try:
            uncertain_claims.append(msgspec.convert(record, UncertainClaim))
        except msgspec.ValidationError as error:
            task = record.get("task") if isinstance(record, dict) else None
            log.warning("task %s: the record of its claim is damaged (%s); if it hangs, enqueue it again", task, error)
    return uncertain_claims


class UncertainClaims:
    """Watches each uncertain claim, also across restarts, until its task is back in a queue or has moved on."""

    def __init__(self, context: SourceContext, api_for: Callable[[str, Server], ClearmlApi]) -> None:
        self._context, self._api_for = context, api_for
        self._open = _recall(context)
        self._seen: dict[UncertainClaim, tuple[object, float]] = {}  # what a task looked like, and since when
        self._lock = threading.Lock()
        self._added = threading.Event()
        self._thread = threading.Thread(target=self._main, name="clearml claims", daemon=True)

    def start(self) -> None:
        if not self._thread.ident:
            self._thread.start()

    def add(self, uncertain: UncertainClaim) -> None:
        with self._lock:
            self._keep([*self._open, uncertain])
        self._added.set()

    def _keep(self, uncertain_claims: list[UncertainClaim]) -> None:
        self._context.remember(KEY, msgspec.to_builtins(uncertain_claims) or None)
        self._open = uncertain_claims

    def _main(self) -> None:
        while True:
            self._added.clear()
            for uncertain in self._open:
                try:
                    if self._settle(uncertain):
                        with self._lock:
                            self._keep([other for other in self._open if other != uncertain])
                        self._seen.pop(uncertain, None)
                except TaskAgentError as error:
                    log.debug("the claim of task %s is still uncertain: %s", uncertain.task, error)
                except Exception:
                    log.exception("the claim of task %s is still uncertain", uncertain.task)
            self._added.wait(min((uncertain.timeout_s / 10 for uncertain in self._open), default=None))

    def _settle(self, uncertain: UncertainClaim) -> bool:
        """Check the task once, and requeue it if it is stranded. Return whether the claim can be forgotten."""
        api, task = self._api_for(uncertain.queue, uncertain.server), uncertain.task
        status = read_status(api, task)
        if status.name == "in_progress" and status.reason == uncertain.claim:
            requeue(api, task, status.queue, WHY, force=True, front=True)
            return True
        if status.name != "queued":
            return True
        # One that is still in its queue is watched as well, since our pop may yet be on its way.
        waiting = is_in_queue(api, task, status.queue)
        state = (status.changed, waiting)
        last_state, since = self._seen.get(uncertain, (None, 0.0))
        if state != last_state:
            since = time.monotonic()
            self._seen[uncertain] = state, since
        if time.monotonic() - since < uncertain.timeout_s:
            return False
        if not waiting and read_status(api, task) == status:
            log.warning("task %s was popped and never started; enqueueing it again", task)
            requeue(api, task, status.queue, WHY, force=False, front=True)
        return waiting
