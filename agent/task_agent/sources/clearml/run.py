"""One attempt's dealings with the server, from the claim to the final status, on a thread of its own."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from task_agent.config.clearml.options import ClearmlOptions
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.model.attempt import Attempt, Outcome, Reason
from task_agent.model.errors import InvalidSpec, TaskAgentError
from task_agent.model.task import TaskSpec
from task_agent.sources.clearml import claiming, sdk
from task_agent.sources.clearml.aborts import Watch, abort_reason
from task_agent.sources.clearml.api import MAX_INTERNAL_ERRORS, InternalError, Rejected, ServerError, backoff_s
from task_agent.sources.clearml.documents import read_document
from task_agent.sources.clearml.doubts import Doubt
from task_agent.sources.clearml.link import Link
from task_agent.sources.clearml.queues import Turn
from task_agent.sources.clearml.reporter import Reporter
from task_agent.sources.clearml.status import Status, claim_of, marked_runtime
from task_agent.sources.contract import SourceContext

T = TypeVar("T")
TICK_S = 0.1  # between looks at the log
log = logging.getLogger(__name__)


def pinned_key(queue: str) -> str:
    return f"clearml/pinned/{queue}"


class Run:
    """The dispatcher's thread replaces `attempt` and `link`, so each step reads them anew."""

    def __init__(
        self,
        context: SourceContext,
        link: Link,
        attempt: Attempt,
        options: ClearmlOptions,
        worker: str,
        turn: Turn | None,
    ) -> None:
        """`turn` is its place among the pops of its queue. A pinned task has none, nor one found after a restart."""
        self.link, self.attempt, self.options, self.worker, self.turn = link, attempt, options, worker, turn
        self.watch = Watch(context, options)
        self._context = context
        self._folder = AttemptFolder.of(context.paths, attempt.id)
        self._reporter = Reporter(self._folder, attempt, options, worker, self.watch, resumed=not self.is_claiming)
        self._name, self._internal_errors = attempt.task, 0
        self._changed = threading.Event()
        threading.Thread(target=self._main, name=f"clearml {attempt.id}", daemon=True).start()

    def update(self, attempt: Attempt) -> None:
        if attempt is not self.attempt:
            self.attempt = attempt
            self._changed.set()
            self.link.stir()

    @property
    def is_claiming(self) -> bool:
        return self.attempt.spec is None and not self.attempt.outcome

    def _main(self) -> None:
        context, reporter, id = self._context, self._reporter, self.attempt.id
        if self.is_claiming:
            if not (self.options.task or self._take()):
                self._insist(lambda: context.unclaimed(id))
                return
            self._insist(self._accept)
            while self.is_claiming:  # until the dispatcher's record shows our answer
                self._sleep(TICK_S)
        if self.options.task:
            self._insist(lambda: context.remember(pinned_key(self.attempt.queue.name), True))
        if not (self.turn and self.attempt.spec):  # before anything is written: it may not be ours
            self._insist(lambda: reporter.look(self.link.api, self.attempt))
        while not self._insist(lambda: reporter.follow(self.link.api, self.attempt, self.link.log_pause_s)):
            self._sleep(0 if reporter.behind else TICK_S)
        outcome = self._insist(lambda: reporter.conclude(self.link.api, self.attempt))
        while not self._insist(lambda: reporter.finish_log(self.link.api, self.attempt)):
            self._sleep(0 if reporter.behind else 1)
        self._insist(lambda: context.reported(id, outcome))

    def _sleep(self, at_most_s: float) -> None:
        if self._changed.wait(at_most_s):
            self._changed.clear()

    def _insist(self, step: Callable[[], T]) -> T:
        """Until it succeeds: an outage or a full disk delays an attempt's report, and never loses it."""
        failures = 0
        while True:
            try:
                return step()
            except Exception as error:
                if not failures:
                    expected = isinstance(error, TaskAgentError | OSError)
                    log.warning("task %s: %s", self.attempt.task, error, exc_info=not expected)
                self.link.wait_for_recovery(backoff_s(failures))
                failures += 1

    def _take(self) -> bool:
        attempt, task = self.attempt, self.attempt.task
        claim, timeout_s = claim_of(attempt), self.options.claim_timeout_s
        if self.turn:  # without one, the dispatcher died while it was claiming
            try:
                if claiming.take(self.link.api, self.turn, task, claim, self.worker, timeout_s):
                    return True
                self.link.poll_queues()  # or the same task would be offered again at once
                return False
            except claiming.InDoubt as error:
                log.warning("%s", error)
                task = error.task
        doubt = Doubt(task, claim, timeout_s, attempt.queue.name, self.link.api.server)
        self._insist(lambda: self.link.doubts.add(doubt))
        return False

    def _accept(self) -> None:
        try:
            answer = self._read_task()
        except InternalError as error:
            self._internal_errors += 1
            if self._internal_errors < MAX_INTERNAL_ERRORS:
                raise
            answer = Outcome(Reason.SETUP_FAILED, str(error))
        except (ServerError, OSError):
            raise
        except Exception as error:  # whatever a document does to us, it fails alone
            if not isinstance(error, InvalidSpec | Rejected):
                log.exception("task %s cannot be read", self.attempt.task)
            answer = Outcome(Reason.SETUP_FAILED, str(error))
        if isinstance(answer, Outcome):
            self._context.refused(self.attempt.id, self._name, answer)
        else:
            self._context.claimed(self.attempt.id, answer)

    def _read_task(self) -> TaskSpec | Outcome:
        attempt, api, private = self.attempt, self.link.api, self._folder.private
        if attempt.stop:
            return Outcome(attempt.stop.reason, attempt.stop.message)
        if self.options.task:
            claiming.start_pinned(api, self.options, claim_of(attempt), self.worker)
        document = api.call("tasks.get_by_id", task=attempt.task)["task"]
        self._name, status = str(document.get("name")), Status.of(document)
        if why := abort_reason(status, taken=status.taken_from(attempt) and not self.options.task):
            return Outcome(Reason.ABORTED, why)
        spec = read_document(document, self.options, sdk.launcher(private), api.download)
        if self.options.report:
            api.call("tasks.edit", task=attempt.task, force=True, runtime=marked_runtime(status.runtime, attempt))
        self._folder.create()
        return sdk.equip(spec, private, api, self.options, attempt, self.worker)
