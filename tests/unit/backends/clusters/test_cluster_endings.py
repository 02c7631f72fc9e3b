"""Endings that the one-node rigs cannot bring about, from the states that the clusters document."""

import msgspec
import pytest

from task_agent.backend import Exited, Lost, Reason, Running
from task_agent_backends.kubernetes import endings
from task_agent_backends.kubernetes.objects import Object
from task_agent_backends.slurm.controller import Listed
from task_agent_backends.slurm.status import FORGOTTEN, Traces, status_of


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


@pytest.mark.parametrize(("cause", "by_itself"), [("itself", True), ("agent", False)])
def test_a_job_tells_whether_a_stop_reached_its_command(tmp_path, cause, by_itself):
    assert status_of(Traces(True, 0, cause), None, tmp_path).by_itself == by_itself


def test_a_killed_command_waits_for_slurms_word(tmp_path):
    def status(state):
        return status_of(Traces(True, 137, "itself"), state and Listed("5", state, "n1", "None"), tmp_path)

    assert status(None) == status("COMPLETING") == Running()
    assert status("OUT_OF_MEMORY").reason == Reason.OUT_OF_MEMORY
    assert status("FAILED") == Exited(137)


@pytest.mark.parametrize("traces", [Traces(), Traces(True), Traces(True, 0, "slurm")])
def test_a_forgotten_job_that_left_no_word_is_no_success(tmp_path, traces):
    assert isinstance(status_of(traces, FORGOTTEN, tmp_path), Lost)
