"""Endings that the one-node rigs cannot bring about, from the states that the clusters document."""

import pytest

from task_agent.backend import Cause, Exited, ExitRecord, Lost, Reason, Running
from task_agent_backends.slurm.controller import ListedJob
from task_agent_backends.slurm.status import FORGOTTEN, JobFiles, status_of


@pytest.mark.parametrize(("cause", "by_itself"), [("itself", True), ("agent", False)])
def test_a_job_tells_whether_a_stop_reached_its_command(tmp_path, cause, by_itself):
    assert status_of(JobFiles(True, ExitRecord(0, Cause(cause))), None, tmp_path).by_itself == by_itself


def test_a_killed_command_waits_for_slurms_word(tmp_path):
    def status(state):
        return status_of(
            JobFiles(True, ExitRecord(137, Cause("itself"))), state and ListedJob("5", state, "n1", "None"), tmp_path
        )

    assert status(None) == status("COMPLETING") == Running()
    assert status("OUT_OF_MEMORY").reason == Reason.OUT_OF_MEMORY
    assert status("FAILED") == Exited(137)


@pytest.mark.parametrize("files", [JobFiles(), JobFiles(True), JobFiles(True, ExitRecord(0, Cause("outside")))])
def test_a_forgotten_job_that_left_no_word_is_no_success(tmp_path, files):
    assert isinstance(status_of(files, FORGOTTEN, tmp_path), Lost)
