"""Why a pod waits, and why it ended."""

import re
import time

from task_agent.backend import Exited, Reason
from task_agent_backends.kubernetes.manifests import SIDECAR
from task_agent_backends.kubernetes.objects import Condition, Object, StateDetail

_DISRUPTIONS = {
    "Evicted": Reason.EVICTED,
    "EvictionByEvictionAPI": Reason.EVICTED,
    "TerminationByKubelet": Reason.EVICTED,
    "PodFailurePolicy": Reason.EVICTED,  # a Job's word for any of these, once the pod is gone
    "Preempting": Reason.PREEMPTED,
    "PreemptionByScheduler": Reason.PREEMPTED,
    "DeletionByPodGC": Reason.NODE_FAILED,
    "DeletionByTaintManager": Reason.NODE_FAILED,
    "NodeLost": Reason.NODE_FAILED,
    "NodeShutdown": Reason.NODE_FAILED,
    "Terminated": Reason.NODE_FAILED,
    "DeadlineExceeded": Reason.TIMEOUT,
}
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_HOPELESS_PULL = re.compile("NeverPull|InvalidImageName|not found|manifest unknown|unauthorized|denied", re.IGNORECASE)


def _text(detail: StateDetail | Condition) -> str:
    return ": ".join(filter(None, (detail.reason, detail.message.strip())))


def _waiting(pod: Object) -> list[StateDetail]:
    containers = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    return [container.state.waiting for container in containers if container.state.waiting]


def pull_error(pod: Object) -> str:
    errors = (_text(detail) for detail in _waiting(pod) if detail.reason in _PULL_ERRORS)
    return next((error for error in errors if "QPS exceeded" not in error), "")  # that is only the kubelet's pacing


def is_hopeless(error: str) -> bool:
    return bool(_HOPELESS_PULL.search(error))


def why_waiting(pod: Object) -> str:
    """Nothing, if the pod itself gives no reason."""
    details = (pod.condition("PodScheduled", "False"), *_waiting(pod))
    return next((_text(detail) for detail in details if detail and detail.message), "")


def is_over(pod: Object) -> bool:
    return pod.gone or pod.status.phase in ("Failed", "Succeeded")


def disruption(pod: Object, code: int | None) -> Exited | None:
    """What the cluster did to the pod, if anything."""
    for cause in (Condition(reason=pod.status.reason, message=pod.status.message), pod.condition("DisruptionTarget")):
        if cause and cause.reason in _DISRUPTIONS:
            return Exited(code, _DISRUPTIONS[cause.reason], f"Kubernetes ended its pod: {_text(cause)}")
    if pod.gone or pod.metadata.deletion_timestamp:
        return Exited(code, Reason.CANCELLED, "its pod was deleted")
    return None


def failure_to_start(pod: Object) -> Exited | None:
    """For a pod that has not been given the code."""
    if ending := disruption(pod, None):
        return ending
    for container in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        if (end := container.state.terminated) and end.exit_code and not pod.status.reason:
            hint = "; the image needs sh" if end.reason == "StartError" else ""
            return Exited(
                None,
                Reason.SETUP_FAILED,
                f"the container {container.name} failed ({end.exit_code}): {_text(end)}{hint}",
            )
    refusal = f"its node refused the pod: {pod.status.reason} {pod.status.message}"
    return Exited(None, Reason.INTERRUPTED, refusal) if is_over(pod) else None


def ended_at(pod: Object, container: str) -> float | None:
    """Only if that was a while ago: Kubernetes keeps whole seconds, by the node's clock."""
    end = pod.container(container).state.terminated
    at = end and end.finished_at and end.finished_at.timestamp()
    return at if at and at < time.time() - 10 else None


def sidecar_end(pod: Object) -> str:
    end = pod.container(SIDECAR).state.terminated or StateDetail(pod.status.reason, pod.status.message)
    return f"its pod's container {SIDECAR} ended too soon ({_text(end)})"


def without_pod(job: Object | None, had_pod: bool, code: int | None) -> Exited | None:
    """For a pod that went while nobody watched, or that is yet to be made."""
    if not job or job.metadata.deletion_timestamp:
        return Exited(code, Reason.CANCELLED, "its Job was deleted")
    failed = job.condition("FailureTarget") or job.condition("Failed")
    if failed and failed.reason in _DISRUPTIONS:
        return Exited(code, _DISRUPTIONS[failed.reason], f"Kubernetes ended its pod: {failed.message}")
    return Exited(code, Reason.CANCELLED, "its pod was deleted") if failed or had_pod else None
