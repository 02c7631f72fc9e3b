"""Deriving how an attempt ended from its record and from what the cluster says."""

import re

from task_agent.backend import Exited, Lost, Reason
from task_agent_backends.kubernetes.manifests import SIDECAR
from task_agent_backends.kubernetes.objects import Object
from task_agent_backends.kubernetes.record import PodRecord, PodStage

_DISRUPTIONS = {
    "Evicted": Reason.EVICTED,
    "EvictionByEvictionAPI": Reason.EVICTED,
    "TerminationByKubelet": Reason.EVICTED,
    "PodFailurePolicy": Reason.EVICTED,  # a Job's reason for any of these, once the pod is gone
    "Preempting": Reason.PREEMPTED,
    "PreemptionByScheduler": Reason.PREEMPTED,
    "DeletionByPodGC": Reason.NODE_FAILED,
    "DeletionByTaintManager": Reason.NODE_FAILED,
    "NodeLost": Reason.NODE_FAILED,
    "NodeShutdown": Reason.NODE_FAILED,
    "Terminated": Reason.NODE_FAILED,
    "DeadlineExceeded": Reason.TIMEOUT,
}
_PERMANENT_PULL_ERROR = re.compile(
    "NeverPull|InvalidImageName|not found|manifest unknown|unauthorized|denied", re.IGNORECASE
)
_SIGKILL_CODE = 137


def disruption(pod: Object, code: int | None = None) -> Exited | None:
    """Return the ending of a pod that the cluster has evicted, preempted or deleted, or else None."""
    for cause in (pod.status, pod.condition("DisruptionTarget")):
        if cause and cause.reason in _DISRUPTIONS:
            return Exited(code, _DISRUPTIONS[cause.reason], f"Kubernetes ended its pod: {cause}")
    return Exited(code, Reason.CANCELLED, "its pod was deleted") if pod.deleted else None


def failure_to_start(pod: Object, pull_is_late: bool = False) -> Exited | None:
    """Return the ending of a pod that will never get as far as receiving the code, or else None."""
    if ending := disruption(pod):
        return ending
    for container in pod.containers:
        end = container.state.terminated
        if end and end.exit_code and not pod.status.reason:
            hint = "; the image needs sh" if end.reason == "StartError" else ""
            message = f"the container {container.name} failed ({end.exit_code}): {end}{hint}"
            return Exited(None, Reason.SETUP_FAILED, message)
    if pod.finished:
        return Exited(None, Reason.INTERRUPTED, f"its node refused the pod: {pod.status}")
    error = pod.pull_error
    if error and (pull_is_late or _PERMANENT_PULL_ERROR.search(error)):
        return Exited(None, Reason.IMAGE_PULL_FAILED, error)
    return None


def failed_delivery(record: PodRecord, pod: Object | None, message: str) -> Exited:
    """Return the ending of an attempt whose code could not be unpacked in its pod."""
    return from_record(record) or (pod and disruption(pod)) or Exited(None, Reason.SETUP_FAILED, message)


def from_record(record: PodRecord) -> Exited | None:
    """Return the ending that the record shows, or None if the cluster may know more."""
    if record.setup_timed_out:
        return Exited(None, Reason.SETUP_FAILED, "building its environment took longer than setup_timeout")
    return _command_ending(record, record.code) if record.code not in (None, _SIGKILL_CODE) else None


def from_pod(record: PodRecord, pod: Object) -> Exited | Lost:
    """Return the ending of an attempt whose container has ended."""
    end = pod.container(record.container).state.terminated
    code = end.exit_code if record.code is None and end else record.code
    if end and end.reason == "OOMKilled":
        return Exited(code, Reason.OUT_OF_MEMORY, "it went over its pod's memory limit")
    cause = pod.container(SIDECAR).state.terminated or pod.status
    cut_short = Lost(f"its pod's container {SIDECAR} ended too soon ({cause})")
    return disruption(pod, code) or _command_ending(record, code) or cut_short


def from_job(record: PodRecord, job: Object | None) -> Exited | None:
    """Return the ending of an attempt whose pod is missing, or None if the pod is yet to be made."""
    if not job or job.deleted:
        return Exited(record.code, Reason.CANCELLED, "its Job was deleted")
    failed = job.condition("FailureTarget") or job.condition("Failed")
    if failed and failed.reason in _DISRUPTIONS:
        return Exited(record.code, _DISRUPTIONS[failed.reason], f"Kubernetes ended its pod: {failed.message}")
    return Exited(record.code, Reason.CANCELLED, "its pod was deleted") if failed or record.pod else None


def _command_ending(record: PodRecord, code: int | None) -> Exited | None:
    if record.stage < PodStage.COLLECTED or record.signalled_by_cluster:
        return None
    if not record.facts:
        return Exited(None, Reason.SETUP_FAILED, f"the setup in its pod ended with code {code}; its output is above")
    if code == 0 and record.remarks:
        return Exited(code, Reason.INTERRUPTED, "it succeeded, but some of its files could not be brought back")
    return Exited(code)
