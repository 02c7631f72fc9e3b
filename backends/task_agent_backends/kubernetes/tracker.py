"""Takes one attempt's pod through its stages, a step at each look and without ever waiting."""

import time
from concurrent.futures import Future
from typing import Any

import msgspec
from msgspec.structs import replace

from task_agent.backend import Exited, Lost, Pending, PrepareFailed, Reason, Running, Status
from task_agent.host.attempt_folder import AttemptFolder
from task_agent.host.files import append
from task_agent.model.attempt import Facts
from task_agent.model.logs import Part
from task_agent_backends.kubernetes import reasons
from task_agent_backends.kubernetes.errands import Errands
from task_agent_backends.kubernetes.manifests import SIDECAR
from task_agent_backends.kubernetes.objects import Object
from task_agent_backends.kubernetes.record import Record, Stage
from task_agent_backends.kubernetes.watcher import Watcher

_USUAL_WAIT_S = 3.0  # after this, it is worth asking why a pod is missing or has not started
_DRAIN_S = 10.0  # for the bytes that were on their way when a pod ended
_MAX_RETRY_PAUSE_S = 15.0
_KILL_PATIENCE_S = 60.0
_SIGKILL_CODE = 137
_ACTIVITIES = {Stage.DELIVERING: "copying the code into its pod", Stage.SETUP: "building the environment in its pod"}


class Tracker:
    def __init__(self, record: Record, folder: AttemptFolder, errands: Errands, watcher: Watcher) -> None:
        self.record, self._folder, self._errands, self._watcher = record, folder, errands, watcher
        self._first_seen: dict[str, float] = {}
        self._step: Future[Any] | None = None
        self._trouble, self._failures, self._retry_at = "", 0, 0.0
        self._signal = ""
        self._signalling: Future[None] | None = None

    def stop(self, kill: bool) -> None:
        if self.record.stage < Stage.DELIVERING and not self._result():
            self._save(exited=Exited(None, Reason.CANCELLED, "it was stopped before its pod started"))
        elif self._signal != (name := "KILL" if kill else "TERM") and self.record.stage <= Stage.TASK:
            self._signal, self._signalling = name, self._errands.signal(self.record, name)

    def gives_up(self) -> bool:
        """True now and then once SIGKILL has long failed to end it, as when its node does not answer."""
        return self._signal == "KILL" and self.record.stage <= Stage.TASK and self._every("kill", _KILL_PATIENCE_S)

    def look(self, pods: list[Object] | None) -> Status:
        """`pods` are its Job's, or None while they are unknown."""
        if not self._result() and pods is not None:
            pod = self._own(pods)
            unstarted = self._wait(pod) if self.record.stage is Stage.WAITING else None
            if isinstance(unstarted, Pending):
                return Pending(self._watcher.trouble or unstarted.why)
            if ending := unstarted or self._advance(pod):
                self._end(ending, pod)
        if result := self._result():
            return result
        trouble = self._watcher.trouble or (self._trouble if self._failures > 1 else "")
        if self.record.facts and not trouble:
            return Running(self.record.facts)
        return Pending(trouble or _ACTIVITIES.get(self.record.stage, "waiting for its pod"))

    def _own(self, pods: list[Object]) -> Object | None:
        mine = [pod for pod in pods if self.record.pod in ("", pod.metadata.name)]
        return min(mine, key=reasons.is_over, default=None)

    def _wait(self, pod: Object | None) -> Pending | Exited | None:
        """None once the pod runs."""
        record, watcher = self.record, self._watcher
        if not pod:
            why = watcher.warnings.get(record.job, "waiting for Kubernetes to make its pod")
            return (self._lasted("no pod") > _USUAL_WAIT_S and self._without_pod()) or Pending(why)
        if failure := reasons.failure_to_start(pod):
            return failure
        if all(pod.container(name).state.running for name in (record.container, SIDECAR)):
            log = self._folder.log(Part.SETUP)
            start, deadline = log.stat().st_size if log.exists() else 0, time.time() + record.setup_timeout_s
            self._save(stage=Stage.DELIVERING, pod=pod.metadata.name, setup_log_start=start, setup_deadline=deadline)
            return None
        error = reasons.pull_error(pod)
        if error and (reasons.is_hopeless(error) or self._lasted("pull error") > record.pull_timeout_s):
            return Exited(None, Reason.IMAGE_PULL_FAILED, error)
        if not (why := reasons.why_waiting(pod)) and self._lasted("no reason") > _USUAL_WAIT_S:
            watcher.survey()
            why = watcher.warnings.get(pod.metadata.name, "")
        return Pending(f"its pod is pending: {why}" if why else "its pod is starting")

    def _advance(self, pod: Object | None) -> Exited | Lost | None:
        if self._step and self._step.done():
            step, self._step = self._step, None
            try:
                self._finish_step(step.result())
                self._trouble, self._failures = "", 0
            except PrepareFailed as error:
                return (pod and reasons.disruption(pod, None)) or Exited(None, Reason.SETUP_FAILED, error.message)
            except Exception as error:  # the connection, the cluster or this disk: each step can be done again
                self._trouble, self._failures = str(error), self._failures + 1
                self._retry_at = time.monotonic() + min(0.1 * 2 ** min(self._failures, 10), _MAX_RETRY_PAUSE_S)
        if not pod or reasons.is_over(pod) or pod.container(SIDECAR).state.terminated:
            if pod and pod.container(self.record.container).state.running and not reasons.is_over(pod):
                self.stop(kill=True)  # nobody keeps its log any more
                self._keep_signalling()
            return None if self._step and self._lasted("over") < _DRAIN_S else self._conclude(pod)
        undeliverable = self.record.stage is Stage.DELIVERING and self._failures and not self._step
        if undeliverable and pod.container(self.record.container).state.terminated:
            self._save(stage=Stage.SETUP)  # there is nowhere to deliver to; the sidecar knows how far it got
        if self.record.stage is Stage.COLLECTED:
            return self._conclude(pod)
        if not self._step and time.monotonic() >= self._retry_at:
            self._step = self._begin_step(pod)
        self._keep_signalling()
        return None

    def _begin_step(self, pod: Object) -> Future[Any]:
        record, folder = self.record, self._folder
        if record.stage is Stage.DELIVERING:
            return self._errands.deliver(record, folder, pod.container(record.container).image_id)
        if record.stage is Stage.COLLECTING:
            return self._errands.collect(record, folder)
        return self._errands.follow(record, folder, Part.SETUP if record.stage is Stage.SETUP else Part.TASK)

    def _finish_step(self, result: Any) -> None:
        fields: dict[str, Any] = {"stage": Stage(self.record.stage + 1)}
        if self.record.stage is Stage.SETUP and result:
            try:
                fields["facts"] = msgspec.json.decode(result, type=Facts)
            except msgspec.MsgspecError:
                fields["facts"] = Facts()
        elif self.record.stage is Stage.TASK:
            code, _, cause = result.strip().partition(b" ")
            fields |= {"code": int(code) if code.isdigit() else None, "signalled_by_cluster": cause == b"cluster"}
            fields["by_itself"] = cause == b"itself" and bool(self.record.facts)
        elif self.record.stage is Stage.COLLECTING:
            fields["remarks"] = tuple(result)
        self._save(**fields)

    def _keep_signalling(self) -> None:
        record = self.record
        if record.stage <= Stage.SETUP and time.time() > record.setup_deadline and not record.setup_timed_out:
            self._save(setup_timed_out=True)
        if self.record.setup_timed_out:
            self.stop(kill=True)
        if self._signalling and self._signalling.done() and self._signalling.exception() and self._every("signal", 2):
            self._signalling = self._errands.signal(record, self._signal)

    def _conclude(self, pod: Object | None) -> Exited | Lost | None:
        """None while the cluster has yet to say what happened."""
        record = self.record
        whole, code = record.stage is Stage.COLLECTED, record.code
        if record.setup_timed_out:
            return Exited(None, Reason.SETUP_FAILED, "building its environment took longer than setup_timeout")
        if whole and code not in (None, _SIGKILL_CODE) and not record.signalled_by_cluster:
            return self._own_end(code)
        if not pod:
            return self._without_pod()
        end = pod.container(record.container).state.terminated
        if not reasons.is_over(pod) and (not end or record.signalled_by_cluster or self._cut_short()):
            return None
        code = end.exit_code if code is None and end else code
        if end and end.reason == "OOMKilled":
            return Exited(code, Reason.OUT_OF_MEMORY, "it went over its pod's memory limit")
        if ending := reasons.disruption(pod, code):
            return ending
        return self._own_end(code) if whole and not record.signalled_by_cluster else Lost(reasons.sidecar_end(pod))

    def _cut_short(self) -> bool:
        """The sidecar has gone before its time, and the pod may be about to say why."""
        return self.record.stage < Stage.COLLECTED and self._lasted("cut short") < _DRAIN_S

    def _own_end(self, code: int | None) -> Exited:
        if self.record.facts and code == 0 and self.record.remarks:
            return Exited(code, Reason.INTERRUPTED, "it succeeded, but some of its files could not be brought back")
        if self.record.facts:
            return Exited(code)
        return Exited(None, Reason.SETUP_FAILED, f"the setup in its pod ended with code {code}; its output is above")

    def _without_pod(self) -> Exited | None:
        missing_since = self._first_seen.setdefault("missing", time.monotonic())
        self._watcher.survey()
        if self._watcher.surveyed_at < missing_since:
            return None
        return reasons.without_pod(self._watcher.jobs.get(self.record.job), bool(self.record.pod), self.record.code)

    def _end(self, ending: Exited | Lost, pod: Object | None) -> None:
        record, remarks = self.record, self.record.remarks
        if self._step:
            self._step.cancel()
        if record.facts and record.stage < Stage.COLLECTED:
            remarks = ("its pod was gone before its files, and perhaps the end of its log, could be brought back",)
        if isinstance(ending, Lost):
            self._save(lost=Lost("; ".join((ending.why, *remarks))))
            return
        if remarks:
            append(self._folder.log(Part.CLOSING), "".join(f"task-agent: {text}\n" for text in remarks[:20]).encode())
        code, at = ending.code if record.facts else None, reasons.ended_at(pod, record.container) if pod else None
        never_ran = record.stage < Stage.DELIVERING or (record.stage > Stage.SETUP and not record.facts)
        self._save(exited=Exited(code, ending.reason, ending.message, record.facts, never_ran, at, record.by_itself))

    def _result(self) -> Exited | Lost | None:
        return self.record.exited or self.record.lost

    def _lasted(self, condition: str) -> float:
        """Seconds since this was first asked."""
        now = time.monotonic()
        return now - self._first_seen.setdefault(condition, now)

    def _every(self, what: str, interval_s: float) -> bool:
        return self._lasted(what) > interval_s and bool(self._first_seen.pop(what))

    def _save(self, **fields: Any) -> None:
        record = replace(self.record, **fields)
        record.write(self._folder.scratch)
        self.record = record
