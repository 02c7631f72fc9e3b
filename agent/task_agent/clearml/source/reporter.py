"""Reporting an attempt to the server: pings, its log, the commit and packages that it got, and its final status."""

import logging
import time

from task_agent.clearml.in_task.sdk_status import MESSAGE_KEY
from task_agent.clearml.source.api import ClearmlApi, Json, Rejected
from task_agent.clearml.source.claiming import requeue
from task_agent.clearml.source.failures import RetriedWrite
from task_agent.clearml.source.hints import reword_hint
from task_agent.clearml.source.logs import LogShipper
from task_agent.clearml.source.package_lists import with_frozen_lists
from task_agent.clearml.source.status import PUBLISH_ON_COMPLETION_KEY, TaskStatus, claim_token
from task_agent.clearml.source.status_watch import MARKED_FAILED, STOP_REQUESTED, StatusWatch
from task_agent.config.tree import get
from task_agent.model.attempt import Attempt, Facts, Outcome, Reason, State
from task_agent.model.secrets import mask_secrets
from task_agent.model.task import Repository
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.logs.secret_list import stored_secrets

FINAL_CALLS = {State.COMPLETED: "tasks.completed", State.FAILED: "tasks.failed", State.STOPPED: "tasks.stopped"}
INTERRUPTED_CODES = (130, 254)  # SIGINT, and sys.exit(-2): how scripts tell clearml-agent that they were stopped
MAX_MESSAGE_LENGTH = 2000
SUBSTITUTED_TAG = "substituted"
log = logging.getLogger(__name__)


def _corrected(outcome: Outcome, status: TaskStatus) -> Outcome:
    """Correct an outcome by the status on the server, which the script may have set after the last poll."""
    if status.name == "failed" and (outcome.reason is Reason.SUCCESS or _is_interrupt(outcome)):
        return Outcome(Reason.MARKED_FAILED, MARKED_FAILED, outcome.exit_code)
    if status.stopped_by_script and outcome.reason is Reason.SUCCESS and not status.publish_requested:
        return Outcome(Reason.ABORTED, status.reason, outcome.exit_code)
    if status.stop_requested and outcome.state is State.FAILED:  # after its abort callback the SDK kills itself
        return Outcome(Reason.ABORTED, STOP_REQUESTED, outcome.exit_code)
    if _is_interrupt(outcome):
        return Outcome(Reason.ABORTED, outcome.message, outcome.exit_code)
    return outcome


def _is_interrupt(outcome: Outcome) -> bool:
    return outcome.reason is Reason.EXIT_CODE and outcome.exit_code in INTERRUPTED_CODES


class AttemptReporter:
    """Sends one attempt's reports. Each method raises in an outage, and is then safe to call again."""

    def __init__(self, folder: AttemptFolder, watch: StatusWatch) -> None:
        attempt, options, resumed = watch.attempt, watch.options, not watch.is_claiming
        self._folder, self._watch, self._options, self._worker = folder, watch, options, watch.worker
        self._log = LogShipper(folder, attempt, watch.worker, options.collapse_progress, resumed)
        self._shipping = RetriedWrite(attempt.task, "the log")
        self._recording = RetriedWrite(attempt.task, "commit and packages")
        self._pinging = RetriedWrite(attempt.task, "pings")
        self._written, self._waiting = Facts(), ""
        self._ping_at = 0.0 if resumed else time.monotonic() + options.ping_interval_s
        self._ship_at = 0.0

    @property
    def behind(self) -> bool:
        """Whether more of the log is ready to send without a pause."""
        return self._log.behind and self._writes and not self._shipping.problem

    @property
    def _writes(self) -> bool:
        return self._options.report and not self._watch.read_only

    def follow(self, api: ClearmlApi, log_pause_s: float) -> bool:
        """Send whatever is due. Return True once the attempt has ended and only its final status is left to send."""
        attempt = self._watch.attempt
        ended, facts = attempt.outcome is not None, attempt.progress.facts
        if not self._writes:
            return ended
        if not ended:
            self._pinging.run(lambda: self._keep_alive(api, attempt))
        if ended or self._log.behind or time.monotonic() >= self._ship_at:
            self._shipping.run(lambda: self._ship(api, ended, log_pause_s))
        self._recording.run(lambda: self._write_back(api, attempt))
        return ended and (self._log.done or self._shipping.stuck) and (facts == self._written or self._recording.stuck)

    def conclude(self, api: ClearmlApi) -> Outcome:
        """Set the final status, unless the script or a user has. Return the corrected outcome."""
        attempt, status = self._watch.attempt, self._watch.refresh(api)
        assert attempt.outcome
        outcome = attempt.outcome if self._watch.taken else _corrected(attempt.outcome, status)
        if self._watch.taken or not self._options.report:
            return outcome
        try:
            if status.open:
                self._set_final_status(api, outcome, status)
            elif status.stopped_by_script and status.publish_requested and outcome.state is State.COMPLETED:
                api.call("tasks.publish", task=attempt.task, status_message=self._final_message(outcome, status))
        except Rejected as refusal:  # most likely a user has just decided otherwise
            log.warning("task %s: the server refused its final status: %s", attempt.task, refusal.message)
        return outcome

    def _set_final_status(self, api: ClearmlApi, outcome: Outcome, status: TaskStatus) -> None:
        attempt, message = self._watch.attempt, self._final_message(outcome, status)
        if attempt.again and outcome.state is State.FAILED and not self._options.task:
            requeue(api, attempt.task, status.queue, message, force=True, front=outcome.reason.is_interruption)
            return
        request: Json = {"task": attempt.task, "status_reason": outcome.reason, "status_message": message}
        if outcome.state is State.COMPLETED:
            request["publish"] = status.publish_requested or bool(status.runtime.get(PUBLISH_ON_COMPLETION_KEY))
        api.call(FINAL_CALLS[outcome.state], **request)

    def _final_message(self, outcome: Outcome, status: TaskStatus) -> str:
        by_script = status.runtime.get(MESSAGE_KEY) if outcome.state is State.COMPLETED else None
        substitutions = self._watch.attempt.progress.facts.substitutions
        summary = by_script or reword_hint(outcome.message) or outcome.state
        parts = [f"{summary} (on {self._worker})", self._shipping.problem, self._recording.problem]
        parts += [f"{SUBSTITUTED_TAG}: {what}" for what in substitutions]
        return self._sanitize("; ".join(filter(None, parts)))

    def finish_log(self, api: ClearmlApi) -> bool:
        """Send log that the server could not store before the final status. Return True when there is no more to do.

        The log is given up if the task has been queued again, since it would hold up the next attempt.
        """
        status = self._watch.status
        if self._log.done or self._shipping.abandoned or not self._writes or (status and status.name == "queued"):
            return True
        self._shipping.run(lambda: self._ship(api, ended=True, pause_s=0))
        return False

    def _ship(self, api: ClearmlApi, ended: bool, pause_s: float) -> None:
        if self._log.ship(api, ended):
            self._ship_at = time.monotonic() + pause_s

    def _keep_alive(self, api: ClearmlApi, attempt: Attempt) -> None:
        """Ping the task, show why it waits as its status message, and undo a stop by the server's watchdog."""
        if time.monotonic() >= self._ping_at:
            api.call("tasks.ping", task=attempt.task)
            self._ping_at = time.monotonic() + self._options.ping_interval_s
        seen, waiting = self._watch.status, attempt.progress.waiting
        if self._watch.stop or not (waiting != self._waiting or (seen and seen.by_watchdog)):
            return
        status = self._watch.refresh(api)  # either call below would erase a stop request that we have not seen
        message = self._sanitize(waiting or f"on {self._worker}")
        if status.by_watchdog and not self._watch.stop:
            log.warning("task %s was stopped by the server's watchdog, but is alive; reviving it", attempt.task)
            api.call("tasks.started", task=attempt.task, status_reason=claim_token(attempt), status_message=message)
        elif status.open and not self._watch.stop:
            api.call("tasks.update", task=attempt.task, status_message=message)
        self._waiting = waiting

    def _write_back(self, api: ClearmlApi, attempt: Attempt) -> None:
        """Record what the task got, so that a clone gets the same, and tag it if that is not what it asked for."""
        facts, written, spec, queue = attempt.progress.facts, self._written, attempt.spec, attempt.queue
        if not spec:
            return
        if facts.substitutions and not written.substitutions:
            tags = get(api.task(attempt.task, "tags"), "tags", [])
            if SUBSTITUTED_TAG not in tags:
                api.call("tasks.update", task=attempt.task, tags=[*tags, SUBSTITUTED_TAG])
        if facts.commit != written.commit and isinstance(spec.code, Repository) and not spec.code.commit:
            api.call("tasks.edit", task=attempt.task, force=True, script={"version_num": facts.commit})
        # A task that names an image does not get `image_arguments`, and those may hold secrets, or mounts.
        is_all_it_got = not queue.sections.get(queue.backend, {}).get("image_arguments")
        if facts.image not in (None, written.image) and not spec.container.image and is_all_it_got:
            container = get(api.task(attempt.task, "container"), "container", {})
            api.call("tasks.edit", task=attempt.task, force=True, container={**container, "image": facts.image})
        installed = (facts.packages, facts.conda_packages)
        if any(installed) and installed != (written.packages, written.conda_packages):
            lists = get(api.task(attempt.task, "script.requirements"), "script.requirements") or {}
            frozen = with_frozen_lists(lists, spec.requirements, facts)
            if frozen != lists:
                api.call("tasks.set_requirements", task=attempt.task, requirements=frozen)
        self._written = facts

    def _sanitize(self, message: str) -> str:
        """Return the message shortened, without secrets, and without lone surrogates, which the server refuses."""
        secrets = stored_secrets(self._folder)
        if secrets is None:
            return f"the message is withheld, since the list of secrets to mask in it is damaged (on {self._worker})"
        return str(mask_secrets(message, secrets))[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
