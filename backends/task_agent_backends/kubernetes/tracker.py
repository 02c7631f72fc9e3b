"""The state machine for one attempt's pod, advanced by each `inspect`.

It is written as generators, so that it reads from top to bottom and needs no thread: each `yield` waits for the next
`inspect`. Every step is saved in the pod's record, from which a new worker goes on.
"""

import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import msgspec

from task_agent.backend import (
    AttemptFolder,
    BackendUnavailable,
    Backoff,
    Clock,
    Exited,
    ExitRecord,
    Facts,
    Lost,
    Part,
    Pending,
    PrepareFailed,
    Reason,
    Running,
    Status,
)
from task_agent_backends.kubernetes import endings
from task_agent_backends.kubernetes.manifests import SIDECAR
from task_agent_backends.kubernetes.objects import Object
from task_agent_backends.kubernetes.pod import Pod
from task_agent_backends.kubernetes.record import PodRecord, PodStage
from task_agent_backends.kubernetes.watcher import PodWatcher

T = TypeVar("T")
Steps = Generator[None, None, T]

_USUAL_WAIT_S = 3.0  # after this, it is worth asking why a pod is missing or has not started
_DRAIN_S = 10.0  # for the bytes that were on their way when a pod ended
_CONNECTED_S = 40.0  # a call that lasts so long has got through, and earlier failures no longer count
_KILL_TIMEOUT_S = 60.0
_UPKEEP_INTERVAL_S = 2.0
_ACTIVITIES = {
    PodStage.DELIVERING: "copying the code into its pod",
    PodStage.SETUP: "building the environment in its pod",
}


class _ContainerEnded(Exception):
    """The container that a call needs has ended."""


class PodTracker:
    """Takes one attempt from its Job's creation to its result."""

    def __init__(self, record: PodRecord, folder: AttemptFolder, watcher: PodWatcher) -> None:
        self.record, self._folder, self._watcher = record, folder, watcher
        self._seen: Object | None = None  # its pod, as of the latest `advance`
        self._created_at = self._upkeep_at = time.monotonic()
        self._blocked_reason: str | None = None
        self._signal: str | None = None  # the last that was sent
        self._signalled_at = 0.0
        self._signalling: Future[str | None] | None = None
        self._trimmed_gap: str | None = None
        self._steps = self._run_to_result()

    def advance(self) -> Status:
        """Take the steps that are possible now, and return the attempt's status."""
        pods = None if self.record.result else self._watcher.pods_of(self.record.job)
        if pods is not None:
            own = (pod for pod in pods if self.record.pod in (None, pod.metadata.name))
            self._seen = min(own, key=lambda pod: pod.finished, default=None)
            next(self._steps, None)
            with suppress(OSError, BackendUnavailable):  # it is tried again at a later call
                self._upkeep()
        record, why = self.record, self._watcher.error or self._blocked_reason
        if record.result:
            return record.result
        if record.facts and not why:
            return Running(record.facts)
        return Pending(why or _ACTIVITIES.get(record.stage, "waiting for its pod"))

    def stop(self, kill: bool) -> None:
        """Send SIGTERM, or SIGKILL with `kill`, unless that has been sent already."""
        name = "KILL" if kill else "TERM"
        if self.record.result or self.record.stage > PodStage.TASK:
            return
        if self.record.stage < PodStage.DELIVERING:
            cancelled = Exited(None, Reason.CANCELLED, "it was stopped before its pod started")
            self._save(replace(self.record, exited=cancelled))
        elif self._signal not in ("KILL", name):
            self._signal, self._signalled_at = name, time.monotonic()
            self._signalling = self._pod().call("signal", name)

    def _run_to_result(self) -> Steps[None]:
        while not self.record.result:
            try:
                ending = yield from self._run()
                self._save_result(ending)
            except Exception as error:  # as on a full disk: start again from the record
                self._blocked_reason = f"its pod cannot be followed just now: {error}"
                yield
                self._blocked_reason = None

    def _await_start(self) -> Steps[Exited | None]:
        """Wait until both containers run. Return an ending if they never will."""
        record, watcher = self.record, self._watcher
        explained_at = no_pull_error_at = time.monotonic()
        while not (self._seen and self._seen.runs(record.container, SIDECAR)):
            pod, now = self._seen, time.monotonic()
            unexplained = now - explained_at > _USUAL_WAIT_S
            if pod:
                ending = endings.failure_to_start(pod, pull_is_late=now - no_pull_error_at > record.pull_timeout_s)
                if ending:
                    return ending
                no_pull_error_at = no_pull_error_at if pod.pull_error else now
                why = pod.why_waiting
                if why:
                    explained_at = now
                elif unexplained:
                    watcher.refresh_jobs()
                    why = watcher.warnings.get(pod.metadata.name)
                self._blocked_reason = f"its pod is pending: {why}" if why else "its pod is starting"
            else:
                ending = self._ending_from_job() if unexplained else None
                if ending:
                    return ending
                self._blocked_reason = watcher.warnings.get(record.job, "waiting for Kubernetes to make its pod")
            yield
        self._blocked_reason = None
        log = self._folder.log(Part.SETUP)
        start, due = log.stat().st_size if log.exists() else 0, Clock().now(plus_s=record.setup_timeout_s)
        name = self._seen.metadata.name
        self._save(replace(self.record, stage=PodStage.DELIVERING, pod=name, setup_log_start=start, setup_due=due))
        return None

    def _run(self) -> Steps[Exited | Lost]:
        """Go on from the record's stage, and return how the attempt ended."""
        if self.record.stage <= PodStage.WAITING:
            failure = yield from self._await_start()
            if failure:
                return failure
        try:
            with suppress(_ContainerEnded):
                yield from self._run_stages()
        except PrepareFailed as error:
            return endings.failed_delivery(self.record, self._seen, error.message)
        return (yield from self._await_ending())

    def _run_stages(self) -> Steps[None]:
        """Copy the code in, follow the setup's log and the task's, and copy the files out."""
        if self.record.stage is PodStage.DELIVERING:
            container = self.record.container
            image_id = self._seen.container(container).image_id if self._seen else ""
            with suppress(_ContainerEnded):  # there is nowhere to deliver to; the sidecar knows how far it got
                yield from self._retry(container, lambda pod: pod.deliver(image_id))
            self._save(replace(self.record, stage=PodStage.SETUP))
        if self.record.stage is PodStage.SETUP:
            result = yield from self._retry(SIDECAR, lambda pod: pod.follow(Part.SETUP))
            self._save(replace(self.record, stage=PodStage.TASK, facts=_decode_facts(result) if result else None))
        if self.record.stage is PodStage.TASK:
            result = yield from self._retry(SIDECAR, lambda pod: pod.follow(Part.TASK))
            self._save(replace(self.record, stage=PodStage.COLLECTING, exit=ExitRecord.decode(result)))
        if self.record.stage is PodStage.COLLECTING:
            remarks = yield from self._retry(SIDECAR, Pod.collect)
            self._save(replace(self.record, stage=PodStage.COLLECTED, remarks=tuple(remarks)))

    def _retry(self, container: str, begin: Callable[[Pod], Future[T]]) -> Steps[T]:
        """Repeat a call into the pod until it succeeds. Raise _ContainerEnded if that container ends first."""
        backoff = Backoff(0.2, 15)
        while not self._ended(container):
            call = begin(self._pod())
            call.add_done_callback(lambda _: self._watcher.wake())
            connected_at = time.monotonic() + _CONNECTED_S
            while not (call.done() or self._ended(container)):
                if time.monotonic() > connected_at:
                    self._blocked_reason = None
                    backoff.reset()
                yield
            yield from _until(call.done, _DRAIN_S)
            try:
                result = call.result(timeout=0)
                self._blocked_reason = None
                return result
            except PrepareFailed:
                raise
            except Exception as error:  # the connection, the cluster or this disk
                call.cancel()
                self._blocked_reason = str(error) if backoff.failures else None  # a single failure is not shown
            yield from _until(lambda: self._ended(container), backoff.next_s())
        self._blocked_reason = None
        raise _ContainerEnded

    def _await_ending(self) -> Steps[Exited | Lost]:
        """Return how the attempt ended, waiting for the cluster's account if the record does not tell."""
        record = self.record
        if ending := endings.from_record(record):
            return ending
        yield from _until(self._ended if record.signalled_by_cluster else lambda: self._ended(record.container))
        if record.stage < PodStage.COLLECTED:  # the sidecar has ended early, and the pod may be about to say why
            yield from _until(self._ended, _DRAIN_S)
        while True:
            verdict = endings.from_pod(record, self._seen) if self._seen else self._ending_from_job()
            if verdict:
                return verdict
            yield

    def _save_result(self, ending: Exited | Lost) -> None:
        """Complete an ending with what the record knows, and save it."""
        record, remarks = self.record, self.record.remarks
        if record.facts and record.stage < PodStage.COLLECTED:
            remarks = ("its pod was gone before its files, and perhaps the end of its log, could be brought back",)
        if isinstance(ending, Lost):
            return self._save(replace(record, lost=Lost("; ".join((ending.why, *remarks)))))
        if remarks:
            log = self._folder.log(Part.CLOSING)
            log.touch(0o600)
            with log.open("ab") as file:
                file.writelines(f"task-agent: {text}\n".encode() for text in remarks[:20])
        of_command = record.exit.status() if record.exit and record.facts else Exited(None)
        exited = replace(
            of_command,
            code=ending.code if record.facts else None,
            reason=ending.reason,
            message=ending.message,
            facts=record.facts,
            never_ran=record.stage < PodStage.DELIVERING or (record.stage > PodStage.SETUP and not record.facts),
            at=self._seen.ended_at(record.container) if self._seen else None,
            synced=record.stage is PodStage.COLLECTED,
        )
        self._save(replace(record, exited=exited))

    def _upkeep(self) -> None:
        """While the task's container runs: enforce `setup_timeout`, resend a lost signal, and trim the pod's log."""
        record, now = self.record, time.monotonic()
        running = PodStage.DELIVERING <= record.stage <= PodStage.TASK and not record.result
        if not running or now - self._upkeep_at < _UPKEEP_INTERVAL_S:
            return
        self._upkeep_at = now
        is_late = record.setup_due is not None and Clock().seconds_until(record.setup_due) < 0
        if record.stage <= PodStage.SETUP and is_late and not record.setup_timed_out:
            self._save(replace(record, setup_timed_out=True))
        if self.record.setup_timed_out or self._ended(SIDECAR):  # without the sidecar, nobody keeps its log
            self.stop(kill=True)
        sent = self._signalling
        if self._signal and sent and sent.done() and (sent.exception() or sent.result()):
            self._signalling = self._pod().call("signal", self._signal)
        if self._signal == "KILL" and now - self._signalled_at > _KILL_TIMEOUT_S:  # as when its node does not answer
            self._signalled_at = now
            self._watcher.delete_job(record.job)
        gap = self._folder.log_gap.read_text() if self._folder.log_gap.exists() else None
        if gap and gap != self._trimmed_gap:
            self._trimmed_gap = gap
            self._pod().call("trim", *gap.split())

    def _ended(self, container: str | None = None) -> bool:
        """Return whether the pod, or this container of it, has ended."""
        if not self._seen or self._seen.finished:
            return True
        return bool(container and self._seen.container(container).state.terminated)

    def _ending_from_job(self) -> Exited | None:
        self._watcher.refresh_jobs()
        current = self._watcher.refreshed_at > self._created_at  # an earlier listing may have missed a new Job
        return endings.from_job(self.record, self._watcher.jobs.get(self.record.job)) if current else None

    def _pod(self) -> Pod:
        return Pod(self._watcher.api, self.record, self._folder)

    def _save(self, record: PodRecord) -> None:
        record.write(self._folder.scratch)
        self.record = record


def _until(condition: Callable[[], bool], limit_s: float = math.inf) -> Steps[None]:
    deadline = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline:
        yield


def _decode_facts(written: bytes) -> Facts:
    try:
        return msgspec.json.decode(written, type=Facts)
    except msgspec.MsgspecError:  # the task can write to that file
        return Facts()
