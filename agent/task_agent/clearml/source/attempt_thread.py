"""The thread that takes one attempt from its claim to its final status on the server."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from task_agent.clearml.source import claiming, sdk_config
from task_agent.clearml.source.api import (
    MAX_INTERNAL_ERRORS,
    InternalError,
    Json,
    Rejected,
    ServerError,
    server_backoff,
)
from task_agent.clearml.source.diffs import with_inherited_diff
from task_agent.clearml.source.documents import read_document
from task_agent.clearml.source.failures import log_failure
from task_agent.clearml.source.origins import record_origin
from task_agent.clearml.source.poller import ServerPoller
from task_agent.clearml.source.queues import PopTurn
from task_agent.clearml.source.reporter import SUBSTITUTED_TAG, AttemptReporter
from task_agent.clearml.source.status import TaskStatus, claim_token, marked_runtime
from task_agent.clearml.source.status_watch import StatusWatch, stop_for
from task_agent.clearml.source.uncertain_claims import UncertainClaim, UncertainClaims
from task_agent.dispatcher.sources.contract import SourceContext
from task_agent.model.attempt import Attempt, Outcome, Reason
from task_agent.model.errors import InvalidSpec
from task_agent.model.task import TaskSpec
from task_agent.node.attempts.folder import AttemptFolder

T = TypeVar("T")
log = logging.getLogger(__name__)


def pinned_key(queue: str) -> str:
    """Return the key under which the dispatcher remembers that this queue's `clearml.task` has been run."""
    return f"clearml/pinned/{queue}"


class AttemptThread:
    """Claims and reports one attempt. It starts when it is created.

    The dispatcher's thread replaces `poller` and `watch.attempt`, so each step reads them again. `turn` is None for a
    pinned task, and for an attempt that is resumed after a restart.
    """

    def __init__(
        self,
        context: SourceContext,
        poller: ServerPoller,
        uncertain_claims: UncertainClaims,
        watch: StatusWatch,
        turn: PopTurn | None,
    ) -> None:
        self.poller, self.watch, self.turn = poller, watch, turn
        self._context, self._uncertain_claims = context, uncertain_claims
        self._folder = AttemptFolder.of(context.paths, watch.attempt.id)
        self._reporter = AttemptReporter(self._folder, watch)
        self._name, self._internal_errors = watch.attempt.task, 0
        self._changed = threading.Event()
        threading.Thread(target=self._main, name=f"clearml {watch.attempt.id}", daemon=True).start()

    @property
    def attempt(self) -> Attempt:
        return self.watch.attempt

    def update(self, attempt: Attempt) -> None:
        if attempt is not self.attempt:
            self.watch.attempt = attempt
            self._changed.set()
            self.poller.poll_fast()

    def _main(self) -> None:
        context, watch, reporter, id = self._context, self.watch, self._reporter, self.attempt.id
        if watch.is_claiming:
            if not (watch.options.task or self._take()):
                self._retry_forever(lambda: context.unclaimed(id))
                return
            self._retry_forever(self._accept)
            while watch.is_claiming:  # until the dispatcher's record shows our answer
                self._sleep(1)
        if watch.options.task:
            self._retry_forever(lambda: context.remember(pinned_key(self.attempt.queue.name), True))
        if not (self.turn and self.attempt.spec):  # before anything is written: it may not be ours
            self._retry_forever(lambda: watch.refresh(self.poller.api))
        while not self._retry_forever(lambda: reporter.follow(self.poller.api, self.poller.log_pause_s)):
            self._sleep(0 if reporter.behind else self.poller.log_pause_s / 2)
        outcome = self._retry_forever(lambda: reporter.conclude(self.poller.api))
        while not self._retry_forever(lambda: reporter.finish_log(self.poller.api)):
            self._sleep(0 if reporter.behind else 1)
        self._retry_forever(lambda: context.reported(id, outcome))

    def _sleep(self, at_most_s: float) -> None:
        if self._changed.wait(at_most_s):
            self._changed.clear()

    def _retry_forever(self, step: Callable[[], T]) -> T:
        """Call `step` until it succeeds: an outage or a full disk may delay a report, but must not lose it."""
        backoff = server_backoff()
        while True:
            try:
                return step()
            except Exception as error:
                if not backoff.failures:
                    log_failure(self.attempt.task, "its report to the server is delayed", error)
                self.poller.wait_for_recovery(backoff.next_s())

    def _take(self) -> bool:
        """Claim the task on the server, and return whether it is ours. An unknown result counts as not ours."""
        attempt, task = self.attempt, self.attempt.task
        claim, timeout_s = claim_token(attempt), self.watch.options.claim_timeout_s
        if self.turn:  # without one, the dispatcher died while it was claiming
            try:
                if claiming.take(self.poller.api, self.turn, task, claim, self.watch.worker, timeout_s):
                    return True
                self.poller.poll_queues()  # or the same task would be offered again at once
                return False
            except claiming.ClaimResultUnknown as error:
                log.warning("%s", error)
                task = error.task
        uncertain = UncertainClaim(task, claim, timeout_s, attempt.queue.name, self.poller.api.server)
        self._retry_forever(lambda: self._uncertain_claims.add(uncertain))
        return False

    def _accept(self) -> None:
        """Give the dispatcher the claimed task's spec, or the outcome that says why it cannot run."""
        try:
            answer = self._read_task()
        except InternalError as error:
            self._internal_errors += 1
            if self._internal_errors < MAX_INTERNAL_ERRORS:
                raise
            answer = Outcome(Reason.SETUP_FAILED, str(error))
        except (PermissionError, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            answer = Outcome(Reason.SETUP_FAILED, f"its folder cannot be used: {error}")  # waiting would not fix it
        except (ServerError, OSError):
            raise
        except Exception as error:  # a document that we cannot read fails only its own task
            if not isinstance(error, InvalidSpec | Rejected):
                log.exception("task %s cannot be read", self.attempt.task)
            answer = Outcome(Reason.SETUP_FAILED, str(error))
        if isinstance(answer, Outcome):
            self._context.refused(self.attempt.id, self._name, answer)
        else:
            self._context.claimed(self.attempt.id, answer)

    def _read_task(self) -> TaskSpec | Outcome:
        """Read the task and mark it as this attempt's. Return an Outcome if it has been stopped meanwhile."""
        attempt, options, worker, api = self.attempt, self.watch.options, self.watch.worker, self.poller.api
        if attempt.stop:
            return Outcome(attempt.stop.reason, attempt.stop.message)
        if options.task:
            claiming.start_pinned(api, options, claim_token(attempt), worker)
        document = api.call("tasks.get_by_id", task=attempt.task)["task"]
        self._folder.create()
        record_origin(self._folder, api, document)
        self._name, status = str(document.get("name")), TaskStatus.of(document)
        if stop := stop_for(status, taken=status.taken_from(attempt) and not options.task):
            return Outcome(stop.reason, stop.message)
        document = with_inherited_diff(api, document)
        spec = read_document(document, options, self._folder.private / sdk_config.LAUNCHER, api.download)
        if options.report:
            marks: Json = {"runtime": marked_runtime(status.runtime, attempt)}
            if SUBSTITUTED_TAG in document.get("tags", ()):  # of an earlier run, or of the task that this is a clone of
                marks["tags"] = [tag for tag in document["tags"] if tag != SUBSTITUTED_TAG]
            api.call("tasks.edit", task=attempt.task, force=True, **marks)
        return sdk_config.inject_sdk_config(spec, self._folder.private, api, options, attempt, worker)
