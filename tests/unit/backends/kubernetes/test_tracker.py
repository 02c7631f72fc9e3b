"""What the rig cannot bring about. The cluster, the calls into the pod and the clock are stand-ins."""

from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from task_agent.backend import BackendUnavailable, Lost, Pending, Reason, Running
from task_agent.model.attempt import Facts
from task_agent.node.attempts.folder import AttemptFolder
from task_agent_backends.kubernetes import tracker
from task_agent_backends.kubernetes.manifests import SIDECAR
from task_agent_backends.kubernetes.objects import Object
from task_agent_backends.kubernetes.pod import Pod
from task_agent_backends.kubernetes.record import PodRecord, PodStage

RUNS, KILLED = {"running": {}}, {"terminated": {"reason": "Error", "exitCode": 137}}


class Attempt:
    """Its command is running."""

    def __init__(self, folder):
        folder.scratch.mkdir()
        self.now, self.calls, self.watcher = 0, [], Mock(error=None)
        self.folder = folder
        self.show()

    def show(self, task=RUNS, sidecar=RUNS, **status):
        containers = [{"name": "task", "state": task}, {"name": SIDECAR, "state": sidecar}]
        pod = {"metadata": {"name": "pod"}, "status": {"containerStatuses": containers, **status}}
        self.watcher.pods_of.return_value = [msgspec.convert(pod, Object)]

    def call(self, *arguments):
        self.calls.append((arguments, Future()))
        return self.calls[-1][1]

    def after(self, seconds):
        for _ in range(seconds):
            self.now += 1
            status = self.tracker.advance()
        return status


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    attempt = Attempt(AttemptFolder(tmp_path, tmp_path / "7/1"))
    monkeypatch.setattr(tracker, "time", SimpleNamespace(monotonic=lambda: attempt.now, time=lambda: attempt.now))
    for name in ("follow", "collect", "call"):
        monkeypatch.setattr(Pod, name, lambda _, *arguments: attempt.call(*arguments))
    record = PodRecord("space", "job", "task", False, True, 60, 60, PodStage.TASK, "pod", facts=Facts())
    attempt.tracker = tracker.PodTracker(record, attempt.folder, attempt.watcher)
    assert attempt.after(1) == Running(Facts())
    return attempt


def test_a_log_that_flows_again_is_no_longer_said_to_be_broken(attempt):
    for _ in range(2):
        attempt.calls[-1][1].set_exception(BackendUnavailable("it broke"))
        status = attempt.after(3)
    assert status == Pending("it broke")
    assert attempt.after(60) == Running(Facts())


def test_a_task_whose_sidecar_died_is_killed_before_it_is_given_up(attempt):
    attempt.show(sidecar=KILLED)
    assert attempt.after(30) == Running(Facts())
    assert attempt.calls[-1][0] == ("signal", "KILL")
    attempt.show(task=KILLED, sidecar=KILLED, phase="Failed")
    status = attempt.after(1)
    assert isinstance(status, Lost) and "ended too soon" in status.why


def test_a_task_on_a_silent_node_ends_only_with_its_pod(attempt):
    attempt.tracker.stop(kill=True)
    assert attempt.after(100) == Running(Facts())
    attempt.watcher.delete_job.assert_called_once_with("job")
    attempt.show(
        phase="Failed", conditions=[{"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}]
    )
    assert attempt.after(20).reason == Reason.NODE_FAILED


def test_it_goes_on_once_its_record_can_be_written_again(attempt):
    attempt.folder.scratch.rmdir()
    attempt.calls[-1][1].set_result(b"exit 3 itself\n")
    assert "cannot be followed" in attempt.after(1).why
    attempt.folder.scratch.mkdir()
    for result in (b"exit 3 itself\n", []):
        attempt.after(1)
        attempt.calls[-1][1].set_result(result)
    assert attempt.after(1).code == 3
