"""Endings that the one-node rigs cannot bring about, from the states that the clusters document."""

import msgspec
import pytest

from task_agent.backend import Reason
from task_agent_backends.kubernetes import endings
from task_agent_backends.kubernetes.objects import Object


@pytest.mark.parametrize(
    ("cause", "reason"),
    [("PreemptionByScheduler", Reason.PREEMPTED), ("DeletionByTaintManager", Reason.NODE_FAILED)],
)
def test_a_disrupted_pod_is_not_taken_for_a_deleted_one(cause, reason):
    status = {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": cause}]}
    pod = msgspec.convert({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}, "status": status}, Object)
    assert endings.disruption(pod, 143).reason == reason


def test_a_pod_that_its_node_refused_may_be_tried_again():
    pod = msgspec.convert({"status": {"phase": "Failed", "reason": "UnexpectedAdmissionError"}}, Object)
    assert endings.failure_to_start(pod).reason.is_interruption
