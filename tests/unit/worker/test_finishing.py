"""GPUs are freed first, and a success counts only once its files are on disk. The sync itself is faked here."""

import errno
import threading

import pytest

from task_agent.backend import BackendUnavailable, Exited, Reason
from task_agent.model.attempt import State
from task_agent.model.settings import Hooks
from task_agent.model.task import InPlace


class Disk:
    def __init__(self):
        self.asked, self.done, self.error = [], threading.Event(), None

    def sync(self, places):
        self.asked.append(list(places))
        self.done.wait()
        if self.error:
            raise self.error


@pytest.fixture
def disk(monkeypatch):
    disk = Disk()
    monkeypatch.setattr("task_agent.worker.finishing.sync_disks", disk.sync)
    return disk


def exit_and_sync(bench, disk, **spec):
    bench.run("1.1", **spec)
    bench.engine.end("1.1", Exited(0))
    bench.until(lambda: disk.asked and not bench.attempts["1.1"].holds_gpus)


def test_the_gpus_are_free_while_the_task_is_not_completed_yet(bench, disk, tmp_path):
    exit_and_sync(bench, disk, code=InPlace(str(tmp_path)), links={"data": "/usr"})
    assert bench.attempts["1.1"].state is State.RUNNING
    assert [str(path) for path in disk.asked[0][1:]] == [str(tmp_path), "/usr"]
    bench.waits("1.1", "written to disk")
    disk.done.set()
    assert bench.outcome("1.1").reason is Reason.SUCCESS


def test_a_successor_in_the_same_boot_syncs_again_and_does_not_take_the_gpus_back(bench, disk):
    exit_and_sync(bench, disk)
    bench.reports.clear()
    bench.start_worker()
    bench.until(lambda: len(disk.asked) == 2)
    disk.done.set()
    assert bench.outcome("1.1").reason is Reason.SUCCESS
    assert all(progress.released_at for progress in bench.reports["1.1"])


def test_a_power_cut_during_the_sync_is_an_interruption(bench, disk):
    exit_and_sync(bench, disk)
    with bench.worker_dead():
        bench.clock.reboot()
        disk.done = threading.Event()
        disk.done.set()
    assert (bench.outcome("1.1").reason, bench.outcome("1.1").exit_code) == (Reason.INTERRUPTED, 0)


@pytest.mark.parametrize(("synced", "reason"), [(True, Reason.SUCCESS), (False, Reason.INTERRUPTED)])
def test_an_exit_before_a_reboot_counts_only_with_proof(bench, synced, reason):
    bench.run("1.1")
    with bench.worker_dead():
        bench.engine.end("1.1", Exited(0, synced=synced))
        bench.clock.reboot()
    assert bench.outcome("1.1").reason is reason


def test_a_disk_that_reports_an_error_is_no_success(bench, disk):
    exit_and_sync(bench, disk)
    disk.error = OSError(errno.EIO, "Input/output error")
    disk.done.set()
    assert "could not be written to disk: Input/output error" in bench.outcome("1.1").message
    assert bench.attempts["1.1"].state is State.FAILED


def test_an_abort_ends_the_wait_for_a_disk_that_never_answers(bench, disk):
    exit_and_sync(bench, disk)
    bench.abort("1.1")
    assert bench.outcome("1.1", step_s=1).state is State.FAILED


@pytest.mark.parametrize("cause", ["abort", "setup_timeout"])
def test_an_after_hook_that_never_ends_is_cancelled_and_changes_no_result(bench, tmp_path, cause):
    hooks = Hooks(after=f"touch {tmp_path}/began; sleep 600")
    bench.run("1.1", {"hooks": hooks, "setup_timeout_s": 100})
    bench.engine.end("1.1", Exited(0, by_itself=True))
    bench.until((tmp_path / "began").exists)
    assert bench.attempts["1.1"].holds_gpus
    if cause == "abort":
        bench.abort("1.1")
    else:
        bench.until(lambda: not bench.attempts["1.1"].holds_gpus, step_s=1)
    assert bench.outcome("1.1").reason is Reason.SUCCESS


def test_the_gpus_stay_leased_until_an_engine_that_is_away_has_cleaned_up(bench):
    bench.run("1.1")
    bench.engine.faults["destroy", "1.1"] = BackendUnavailable("the engine is away")
    bench.engine.end("1.1", Exited(0, by_itself=True))
    bench.until(lambda: len(bench.engine.calls["destroy"]) > 2, step_s=0.1)
    assert bench.attempts["1.1"].holds_gpus
    bench.engine.recover()
    assert bench.outcome("1.1", step_s=0.1).reason is Reason.SUCCESS
