"""The story of one attempt's pod. It is told by generators, which go on at each look and so need no thread."""

import dataclasses
import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from task_agent.backend import BackendUnavailable, Exited, Lost, Pending, PrepareFailed, Reason, Running, Status
from task_agent.model.attempt import Facts
from task_agent.model.logs import Part
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.clock import Clock
from task_agent.node.disk.files import append
from task_agent_backends.kubernetes import endings
from task_agent_backends.kubernetes.manifests import SIDECAR
from task_agent_backends.kubernetes.objects import Object
from task_agent_backends.kubernetes.pod import Pod
from task_agent_backends.kubernetes.record import Record, Stage
from task_agent_backends.kubernetes.watcher import Watcher

T = TypeVar("T")
Waiting = Generator[None, None, T]  # each yield waits for the next look

_USUAL_WAIT_S = 3.0  # after this, it is worth asking why a pod is missing or has not started
_DRAIN_S = 10.0  # for the bytes that were on their way when a pod ended
_CONNECTED_S = 40.0  # a call that lasts so long has got through, and earlier failures no longer count
_MAX_RETRY_PAUSE_S = 15.0
_KILL_PATIENCE_S = 60.0
_CHORES_S = 2.0
_ACTIVITIES = {Stage.DELIVERING: "copying the code into its pod", Stage.SETUP: "building the environment in its pod"}


class _OutOfReach(Exception):
    """The container that a call needs has ended."""


class Tracker:
    def __init__(self, record: Record, folder: AttemptFolder, watcher: Watcher) -> None:
        self.record, self._folder, self._watcher = record, folder, watcher
        self._seen: Object | None = None  # its pod, at the latest look
        self._since = self._chores_at = time.monotonic()
        self._why = ""  # it cannot go on just now
        self._signal, self._signalled_at = "", 0.0
        self._signalling: Future[str] | None = None
        self._freed = ""
        self._story = self._live()

    def look(self) -> Status:
        if not self.record.result and (pods := self._watcher.pods_of(self.record.job)) is not None:
            own = (pod for pod in pods if self.record.pod in ("", pod.metadata.name))
            self._seen = min(own, key=lambda pod: pod.over, default=None)
            next(self._story, None)
            with suppress(OSError, BackendUnavailable):  # their turn comes again
                self._do_chores()
        record, why = self.record, self._watcher.trouble or self._why
        if record.result:
            return record.result
        if record.facts and not why:
            return Running(record.facts)
        return Pending(why or _ACTIVITIES.get(record.stage, "waiting for its pod"))

    def stop(self, kill: bool) -> None:
        if self.record.result or self.record.stage > Stage.TASK:
            return
        if self.record.stage < Stage.DELIVERING:
            self._save(exited=Exited(None, Reason.CANCELLED, "it was stopped before its pod started"))
        elif self._signal not in ("KILL", name := "KILL" if kill else "TERM"):
            self._signal, self._signalled_at = name, time.monotonic()
            self._signalling = self._pod().tell("signal", name)

    def _live(self) -> Waiting[None]:
        while not self.record.result:
            try:
                self._end((yield from self._await_start()) or (yield from self._run()))
            except Exception as error:  # as on a full disk: the story goes on from its record
                self._why = f"its pod cannot be followed just now: {error}"
                yield
                self._why = ""

    def _await_start(self) -> Waiting[Exited | None]:
        """Gives an ending if the pod never runs."""
        record, watcher = self.record, self._watcher
        if record.stage > Stage.WAITING:
            return None
        explained_at = pulled_well_at = time.monotonic()
        while not (self._seen and self._seen.runs(record.container, SIDECAR)):
            pod, now = self._seen, time.monotonic()
            puzzling = now - explained_at > _USUAL_WAIT_S
            if not pod:
                if puzzling and (ending := self._ask_job()):
                    return ending
                self._why = watcher.warnings.get(record.job, "waiting for Kubernetes to make its pod")
            elif ending := endings.failure_to_start(pod, pull_is_late=now - pulled_well_at > record.pull_timeout_s):
                return ending
            else:
                pulled_well_at = pulled_well_at if pod.pull_error else now
                if why := pod.why_waiting:
                    explained_at = now
                elif puzzling:
                    watcher.survey()
                    why = watcher.warnings.get(pod.metadata.name, "")
                self._why = f"its pod is pending: {why}" if why else "its pod is starting"
            yield
        log, self._why = self._folder.log(Part.SETUP), ""
        start, due = log.stat().st_size if log.exists() else 0, Clock().now(plus_s=record.setup_timeout_s)
        self._save(stage=Stage.DELIVERING, pod=self._seen.metadata.name, setup_log_start=start, setup_due=due)
        return None

    def _run(self) -> Waiting[Exited | Lost]:
        try:
            with suppress(_OutOfReach):
                yield from self._work()
        except PrepareFailed as error:
            return endings.failed_delivery(self.record, self._seen, error.message)
        return (yield from self._await_verdict())

    def _work(self) -> Waiting[None]:
        if self.record.stage is Stage.DELIVERING:
            container = self.record.container
            image_id = self._seen.container(container).image_id if self._seen else ""
            with suppress(_OutOfReach):  # there is nowhere to deliver to; the sidecar knows how far it got
                yield from self._call(container, lambda pod: pod.deliver(image_id))
            self._save(stage=Stage.SETUP)
        if self.record.stage is Stage.SETUP:
            result = yield from self._call(SIDECAR, lambda pod: pod.follow(Part.SETUP))
            self._save(stage=Stage.TASK, facts=_facts(result) if result else None)
        if self.record.stage is Stage.TASK:
            result = yield from self._call(SIDECAR, lambda pod: pod.follow(Part.TASK))
            ending, _, leftovers = result.partition(b"\n")
            code, _, cause = ending.partition(b" ")
            self._save(
                stage=Stage.COLLECTING,
                code=int(code) if code.isdigit() else None,
                signalled_by_cluster=cause == b"cluster",
                by_itself=cause == b"itself" and bool(self.record.facts),
                killed=tuple(filter(None, leftovers.decode(errors="replace").splitlines()))[:100],
            )
        if self.record.stage is Stage.COLLECTING:
            remarks = yield from self._call(SIDECAR, Pod.collect)
            self._save(stage=Stage.COLLECTED, remarks=tuple(remarks))

    def _call(self, container: str, begin: Callable[[Pod], Future[T]]) -> Waiting[T]:
        """Again and again, until it succeeds or that container has ended."""
        pause_s = 0.1
        while not self._ended(container):
            call = begin(self._pod())
            call.add_done_callback(lambda _: self._watcher.wake())
            settled_at = time.monotonic() + _CONNECTED_S
            while not (call.done() or self._ended(container)):
                if time.monotonic() > settled_at:
                    self._why, pause_s = "", 0.1
                yield
            yield from _until(call.done, _DRAIN_S)
            try:
                result, self._why = call.result(timeout=0), ""
                return result
            except PrepareFailed:
                raise
            except Exception as error:  # the connection, the cluster or this disk
                call.cancel()
                self._why = str(error) if pause_s > 0.1 else ""  # one failure is not worth a word
            yield from _until(lambda: self._ended(container), pause_s := min(pause_s * 2, _MAX_RETRY_PAUSE_S))
        self._why = ""
        raise _OutOfReach

    def _await_verdict(self) -> Waiting[Exited | Lost]:
        record = self.record
        if ending := endings.from_record(record):
            return ending
        # Otherwise it is for the cluster to say what happened.
        yield from _until(self._ended if record.signalled_by_cluster else lambda: self._ended(record.container))
        if record.stage < Stage.COLLECTED:  # the sidecar has gone before its time, and the pod may be about to say why
            yield from _until(self._ended, _DRAIN_S)
        while not (verdict := endings.from_pod(record, self._seen) if self._seen else self._ask_job()):
            yield
        return verdict

    def _end(self, ending: Exited | Lost) -> None:
        record, remarks = self.record, self.record.remarks
        if record.facts and record.stage < Stage.COLLECTED:
            remarks = ("its pod was gone before its files, and perhaps the end of its log, could be brought back",)
        if isinstance(ending, Lost):
            return self._save(lost=Lost("; ".join((ending.why, *remarks))))
        if remarks:
            append(self._folder.log(Part.CLOSING), "".join(f"task-agent: {text}\n" for text in remarks[:20]).encode())
        code, at = ending.code if record.facts else None, self._seen.ended_at(record.container) if self._seen else None
        never_ran = record.stage < Stage.DELIVERING or (record.stage > Stage.SETUP and not record.facts)
        exited = Exited(code, ending.reason, ending.message, record.facts, never_ran, at, record.by_itself)
        self._save(exited=dataclasses.replace(exited, synced=record.stage is Stage.COLLECTED, killed=record.killed))

    def _do_chores(self) -> None:
        """What goes on beside the story while the task's container is at work."""
        record, now = self.record, time.monotonic()
        if now - self._chores_at < _CHORES_S or record.result or not Stage.DELIVERING <= record.stage <= Stage.TASK:
            return
        self._chores_at = now
        is_late = record.setup_due is not None and Clock().seconds_until(record.setup_due) < 0
        if record.stage <= Stage.SETUP and is_late and not record.setup_timed_out:
            self._save(setup_timed_out=True)
        if self.record.setup_timed_out or self._ended(SIDECAR):  # without that, nobody keeps its log
            self.stop(kill=True)
        if (sent := self._signalling) and sent.done() and (sent.exception() or sent.result()):
            self._signalling = self._pod().tell("signal", self._signal)
        if self._signal == "KILL" and now - self._signalled_at > _KILL_PATIENCE_S:  # as when its node does not answer
            self._signalled_at = now
            self._watcher.delete_job(record.job)
        if self._folder.log_gap.exists() and (gap := self._folder.log_gap.read_text()) != self._freed:
            self._freed = gap
            self._pod().tell("trim", *gap.split())

    def _ended(self, container: str = "") -> bool:
        """The pod, or that container of it."""
        return not self._seen or self._seen.over or bool(self._seen.container(container).state.terminated)

    def _ask_job(self) -> Exited | None:
        self._watcher.survey()
        current = self._watcher.surveyed_at > self._since  # an earlier survey may have missed a new Job
        return endings.from_job(self.record, self._watcher.jobs.get(self.record.job)) if current else None

    def _pod(self) -> Pod:
        return Pod(self._watcher.api, self.record, self._folder)

    def _save(self, **fields: Any) -> None:
        record = replace(self.record, **fields)
        record.write(self._folder.scratch)
        self.record = record


def _until(condition: Callable[[], bool], limit_s: float = math.inf) -> Waiting[None]:
    deadline = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline:
        yield


def _facts(written: bytes) -> Facts:
    try:
        return msgspec.json.decode(written, type=Facts)
    except msgspec.MsgspecError:  # the task can reach that file
        return Facts()
