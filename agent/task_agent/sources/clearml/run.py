"""One attempt's dealings with the server, from the claim to the final status, on a thread of its own."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from task_agent.config.clearml.options import ClearmlOptions
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.logs import read_secrets
from task_agent.model.attempt import Attempt, Facts, Outcome, Reason, State
from task_agent.model.errors import InvalidSpec, TaskAgentError
from task_agent.model.secrets import hide
from task_agent.model.task import TaskSpec
from task_agent.sources.clearml import api as client
from task_agent.sources.clearml import claiming, results, sdk
from task_agent.sources.clearml.aborts import Watch, abort_reason
from task_agent.sources.clearml.api import InternalError, Rejected, ServerError, backoff_s
from task_agent.sources.clearml.documents import read_document
from task_agent.sources.clearml.doubts import Doubt
from task_agent.sources.clearml.link import Link
from task_agent.sources.clearml.logs import LogShipper
from task_agent.sources.clearml.queues import Turn
from task_agent.sources.clearml.status import Status, claim_of, marked_runtime, read_status
from task_agent.sources.contract import SourceContext

T = TypeVar("T")
TICK_S = 0.1  # between looks at the log
log = logging.getLogger(__name__)


class Run:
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
        self.link, self.attempt, self.worker, self.turn = link, attempt, worker, turn
        self.options = options
        self.watch = Watch(context, attempt, options)
        self._context = context
        self._folder = AttemptFolder.of(context.paths, attempt.id)
        resumed = not self.is_claiming
        self._log = LogShipper(self._folder, attempt, worker, self.options.collapse_progress, resumed)
        self._changed = threading.Event()
        self._name = attempt.task
        self._written, self._waiting = Facts(), ""
        self._ping_at = self._ship_at = 0.0
        self._internal_errors: Counter[str] = Counter()
        self._given_up: dict[str, str] = {}
        self._thread = threading.Thread(target=self._main, name=f"clearml {attempt.id}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def update(self, attempt: Attempt) -> None:
        if attempt is not self.attempt:
            self.attempt = attempt
            self._changed.set()
            self.link.stir()

    @property
    def is_claiming(self) -> bool:
        return self.attempt.spec is None and not self.attempt.outcome

    def _main(self) -> None:
        if self.is_claiming:
            if not (self.options.task or self._take()):
                self._insist(lambda: self._context.unclaimed(self.attempt.id))
                return
            self._insist(self._accept)
            while self.is_claiming:  # until the dispatcher's record shows our answer
                self._sleep(TICK_S)
        if not (self.turn and self.attempt.spec):
            self._insist(self._look)  # before anything is written: it may not be ours
        if self.options.task:
            self._insist(lambda: self._context.remember(pinned_key(self.attempt.queue.name), True))
        self._ping_at = time.monotonic() + self.options.ping_interval_s
        while not self._insist(self._follow):
            self._sleep(0 if self._log.behind and self._may_send("the log") else TICK_S)
        outcome = self._insist(self._conclude)
        self._insist(lambda: self._context.reported(self.attempt.id, outcome))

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
                    log.warning("task %s: %s; trying again", self.attempt.task, error, exc_info=not expected)
                self.link.wait_for_recovery(backoff_s(failures))
                failures += 1

    # Claiming

    def _take(self) -> bool:
        attempt, task = self.attempt, self.attempt.task
        claim, timeout_s = claim_of(attempt), self.options.claim_timeout_s
        if self.turn:  # without one, the dispatcher died while it was claiming
            try:
                if claiming.take(self.link.api, self.turn, task, claim, self.worker, timeout_s):
                    return True
                self.link.poll_queues()  # or the same task would be offered again at once
                return False
            except claiming.InDoubt as doubt:
                log.warning("%s", doubt)
                task = doubt.task
        doubt_of_task = Doubt(task, claim, timeout_s, attempt.queue.name, self.link.api.server)
        self._insist(lambda: self.link.doubts.add(doubt_of_task))
        return False

    def _accept(self) -> None:
        try:
            with self._patience("the task document"):
                answer = self._read_task()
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
        self._name = str(document.get("name"))
        status = Status.of(document)
        if why := abort_reason(status, taken=status.taken_from(attempt) and not self.options.task):
            return Outcome(Reason.ABORTED, why)
        spec = read_document(document, self.options, sdk.launcher(private), api.download)
        if self.options.report:
            runtime = marked_runtime(document.get("runtime") or {}, attempt)
            api.call("tasks.edit", task=attempt.task, force=True, runtime=runtime)
        self._folder.create()
        return sdk.equip(spec, private, api, self.options, attempt, self.worker)

    @contextmanager
    def _patience(self, what: str) -> Iterator[None]:
        """The server answers 500 to passing and to lasting faults alike. Time tells them apart."""
        try:
            yield
        except InternalError as error:
            self._internal_errors[what] += 1
            if self._internal_errors[what] < client.MAX_INTERNAL_ERRORS:
                raise
            raise Rejected(error.message, 500) from error
        self._internal_errors[what] = 0

    # Following

    def _look(self) -> Status:
        self.watch.see(status := read_status(self.link.api, self.attempt.task), self.attempt)
        return status

    def _follow(self) -> bool:
        """Does what is due. True once the attempt has ended, and nothing is left but its final status."""
        attempt, now = self.attempt, time.monotonic()
        self.watch.enforce(attempt)
        if not attempt.outcome and not self.watch.silenced:
            self._keep_alive(attempt)
        if attempt.outcome or self._log.behind or now >= self._ship_at:
            self._send("the log", lambda: self._ship(attempt))
        if attempt.progress.facts != self._written:
            self._send("the commit and packages", lambda: self._write_back(attempt))
        return bool(attempt.outcome) and (self._log.done or not self._may_send("the log"))

    def _keep_alive(self, attempt: Attempt) -> None:
        api, seen, waiting = self.link.api, self.watch.status, attempt.progress.waiting
        if time.monotonic() >= self._ping_at:
            api.call("tasks.ping", task=attempt.task)
            self._ping_at = time.monotonic() + self.options.ping_interval_s
        if self.watch.abort or not (waiting != self._waiting or (seen and seen.by_watchdog)):
            return
        status = self._look()  # either call would erase a stop request that we have not seen
        message = self._masked(waiting) or f"on {self.worker}"
        if status.by_watchdog and not self.watch.abort:
            log.warning("task %s was stopped by the server's watchdog, but is alive; reviving it", attempt.task)
            api.call("tasks.started", task=attempt.task, status_reason=claim_of(attempt), status_message=message)
        elif status.open and not self.watch.abort:
            self._send(
                "the status message", lambda: api.call("tasks.update", task=attempt.task, status_message=message)
            )
        self._waiting = waiting

    def _ship(self, attempt: Attempt) -> None:
        try:
            if self._log.ship(self.link.api, attempt.outcome is not None):
                self._ship_at = time.monotonic() + self.link.log_pause_s
        except InternalError:
            if not attempt.outcome:  # while the task runs, there is no hurry to give up
                self._internal_errors["the log"] = 0
            raise

    def _write_back(self, attempt: Attempt) -> None:
        results.write_back(self.link.api, attempt, attempt.progress.facts, self._written)
        self._written = attempt.progress.facts

    def _may_send(self, what: str) -> bool:
        return self.options.report and what not in self._given_up and not self.watch.silenced

    def _send(self, what: str, send: Callable[[], object]) -> None:
        """What the server refuses for good does not hold up the rest. The final status tells of it."""
        try:
            if self._may_send(what):
                with self._patience(what):
                    send()
        except Rejected as refusal:
            log.warning("task %s: the server refused %s: %s", self.attempt.task, what, refusal.message)
            self._given_up[what] = f"; the server refused {what} ({refusal.message})"

    def _conclude(self) -> Outcome:
        attempt, api, status = self.attempt, self.link.api, self._look()
        assert attempt.outcome
        outcome = results.true_outcome(attempt.outcome, self.watch.abort, status)
        if not status.open or self.watch.taken or not self.options.report:
            return outcome
        said = outcome.message.partition("\nhint: ")[0] or outcome.state
        message = self._masked(f"{said} (on {self.worker}){''.join(self._given_up.values())}")[:2000]
        try:
            if attempt.again and outcome.state is State.FAILED and not self.options.task:
                claiming.requeue(api, attempt.task, status.queue, message, force=True, front=outcome.reason.interrupts)
            else:
                results.set_final_status(api, attempt.task, outcome, message)
        except Rejected as refusal:
            log.error("task %s: the server refused its final status: %s", attempt.task, refusal.message)
        return outcome

    def _masked(self, text: str) -> str:
        return str(hide(text, read_secrets(self._folder))).encode(errors="replace").decode()


def pinned_key(queue: str) -> str:
    return f"clearml/pinned/{queue}"
